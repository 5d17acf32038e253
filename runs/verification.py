"""Checks made before a run starts and before each model request."""

from accounts.models import Member
from catalog.models import Agent
from policies.gates import can_see_agent
from policies.preflight import Verdict, verify_declared_tools
from policies.snapshot import PolicySnapshot
from runs.models import Run


def format_unresolved_tools(unresolved: dict[str, Verdict]) -> str:
    """Format the message for unresolved declared tools, used both at creation and for refused runs."""
    return " ".join(f"Declared tool {code}: {verdict.reason}" for code, verdict in unresolved.items())


def get_usable_agents(snapshot: PolicySnapshot, member_id: int) -> dict[str, Agent]:
    """Return the enabled agents that `member_id` has opted into, by code."""
    opted_in = snapshot.user_grants.get(member_id, {}) if member_id in snapshot.members else {}
    return {
        code: agent
        for code, agent in sorted(snapshot.agents.items())
        if agent.active
        and agent.pk in opted_in
        and agent.pk in snapshot.org_grants
        and agent.gated_by_feature in ("", *snapshot.org.features)
        and can_see_agent(snapshot, member_id, agent)
    }


def format_unusable_agent(code: str) -> str:
    return f"{code} is not an enabled agent that you have opted into. That is done on the agent's page."


def format_expired_sign_in(member: Member) -> str:
    return f"It runs as {member}, whose sign-in at the identity provider has lapsed. They have to sign in again."


def get_refusal_reason(snapshot: PolicySnapshot, run: Run) -> str:
    """Return why `run` must be refused, or ""."""
    if run.declared_tools:
        return format_unresolved_tools(verify_declared_tools(snapshot, run.caller, run.declared_tools))
    if run.agent not in get_usable_agents(snapshot, run.member_id):
        return format_unusable_agent(run.agent)
    return "" if run.thread_id else f"The run declares no tools, or {run.agent} has none that it could call."
