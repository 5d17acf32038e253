"""Builds the query behind the "Why?" page and its REST endpoints."""

from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from django.utils import timezone

from accounts.models import Member
from calls.admission import serialize_arguments
from calls.history import load_history
from calls.models import Call
from calls.permissions import get_visible_call
from calls.refusals import TRUNCATED_KEY
from calls.windows.backfill import load_totals
from catalog.permissions import get_target_member, get_visible_agent
from policies.auto_approvals import Mismatch
from policies.callers import Caller, Route
from policies.explanations import Explanation, explain_verdict
from policies.sensitive_data import MASK_PREFIX
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class ExplanationQuery:
    viewer: Member
    member: Member
    caller: Caller
    tool: str
    arguments: dict[str, Any] | None = None
    call: Call | None = None

    def build_explanation(self, snapshot: PolicySnapshot) -> Explanation:
        tool = snapshot.find_tool(self.tool)
        if self.arguments is not None:
            serialize_arguments(self.arguments)  # applies the same limits as admission
        totals = load_totals(snapshot, self.member.pk, tool, timezone.now()) if tool else {}
        history = None
        if tool and self.arguments is not None:
            history = load_history(snapshot, self.member.pk, tool, self.arguments)
        explanation = explain_verdict(snapshot, self.caller, self.tool, self.arguments, totals, history)
        if self.viewer.has_role("admin"):
            return explanation
        # Non-admins see only matched rules, so they cannot probe the thresholds of the others.
        return replace(
            explanation,
            rules=[item for item in explanation.rules if item.rule in explanation.verdict.rules],
            policies=[item for item in explanation.policies if item.policy == explanation.verdict.policy],
            other_agents=[
                (agent, reason) for agent, reason in explanation.other_agents if agent.visibility != "private"
            ],
        )


def build_tool_query(
    viewer: Member, member: str, tool: str, *, agent: str = "", can_prompt: bool = False, arguments: Any = None
) -> ExplanationQuery:
    """Build a query about an MCP call or, if `agent` is given, a call in a chat with that agent."""
    target_member = get_target_member(viewer, member)
    agent_code = get_visible_agent(viewer, agent).code if agent else None
    caller = Caller(
        target_member.org_id,
        target_member.pk,
        Route.CHAT if agent_code else Route.MCP,
        agent=agent_code,
        can_prompt=can_prompt,
    )
    return ExplanationQuery(viewer, target_member, caller, tool.strip(), arguments)


def build_call_query(viewer: Member, snapshot: PolicySnapshot, call_id: UUID) -> ExplanationQuery:
    """Build a query that evaluates the recorded call `call_id` against the current `snapshot`."""
    call = get_visible_call(viewer, call_id)
    target_member, tool = get_target_member(viewer, call.member.name), snapshot.find_tool(call.tool)
    caller = replace(call.caller, allows_policies=Mismatch.EXCLUDED not in (call.policy_mismatches or {}).values())
    if caller.route == Route.MCP or not call.agent:
        caller = replace(caller, agent=None, can_prompt=call.gate != "withheld")
    has_full_arguments = tool is not None and not tool.schema.secret_names and call.gate != "limit"
    has_full_arguments = (
        has_full_arguments and TRUNCATED_KEY not in call.arguments and MASK_PREFIX not in call.arguments_text
    )
    return ExplanationQuery(
        viewer, target_member, caller, call.tool, call.arguments if has_full_arguments else None, call
    )
