"""Explains the preflight's verdict for one member and one tool, gate by gate and rule by rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.urls import reverse
from django.utils import timezone

from accounts.models import Organization
from catalog.models import Agent, Tool
from core.fields import sanitize_text
from core.organization_urls import build_organization_url
from policies.auto_approvals import Mismatch, find_caller_mismatch, find_state_mismatch, find_tool_mismatch
from policies.callers import Caller
from policies.gates import GRANT_GATES, Gate, check_org_grant, check_user_grant
from policies.models import AutoApproval, Rule
from policies.preflight import CallHistory, Verdict, get_call_variable, needs_reviewer, preflight
from policies.rules import RuleEvaluator
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class GateExplanation:
    gate: Gate
    passed: bool
    reason: str


@dataclass(frozen=True)
class RuleExplanation:
    rule: Rule
    outcome: str  # "matched", "errored", "not_matched" or, without arguments, "depends"
    counted: float | None  # the member's current window total


@dataclass(frozen=True)
class PolicyExplanation:
    policy: AutoApproval
    outcome: str  # "covers", a `Mismatch` or, without arguments, "depends"

    @property
    def reason(self) -> str:
        return f"It does not apply, because {self.outcome.description}." if isinstance(self.outcome, Mismatch) else ""


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    gates: list[GateExplanation] = field(default_factory=list)
    rules: list[RuleExplanation] = field(default_factory=list)
    other_agents: list[tuple[Agent, str]] = field(default_factory=list)  # other claiming agents, with why each lost
    policies: list[PolicyExplanation] = field(default_factory=list)


def build_explanation_url(org: Organization, member: str, tool: str, call_id: UUID | None = None) -> str:
    """Return the absolute URL of the page that explains a refusal."""
    query = {"member": member, "tool": sanitize_text(tool, 200), **({"call": call_id} if call_id else {})}
    return build_organization_url(org.slug, f"{reverse('why')}?{urlencode(query, safe='@')}")


def explain_verdict(
    snapshot: PolicySnapshot,
    caller: Caller,
    name: str,
    arguments: dict[str, Any] | None,
    totals: Mapping[int, float],
    history: CallHistory | None = None,
) -> Explanation:
    """Run the preflight, then evaluate every grant gate and rule, including those after the first refusal."""
    verdict = preflight(snapshot, caller, name, arguments, totals, history)
    tool, owner = verdict.tool, verdict.owner
    if tool is None or owner is None:
        return Explanation(verdict)
    gate_explanations = []
    for gate, check in GRANT_GATES:
        refusal = check(snapshot, caller.member_id, owner, tool)
        gate_explanations.append(
            GateExplanation(
                gate, not refusal, refusal or _format_passed_gate(snapshot, caller.member_id, owner, tool, gate)
            )
        )
    call_variable = get_call_variable(snapshot, tool, arguments, history)
    evaluator = RuleEvaluator(snapshot, caller.member_id, caller.route, owner, tool, arguments, call_variable)
    rule_explanations = []
    for rule in snapshot.get_rules(tool):
        result = evaluator.evaluate_rule(rule, totals.get(rule.pk, 0))
        outcome = "errored" if result.errored else "matched" if result.matched else "not_matched"
        if arguments is None and rule.needs_arguments:
            outcome = "depends"
        rule_explanations.append(RuleExplanation(rule, outcome, totals.get(rule.pk, 0) if rule.window else None))
    other_agents = [] if caller.agent else [agent for agent in snapshot.get_claiming_agents(tool) if agent != owner]
    return Explanation(
        verdict,
        gate_explanations,
        rule_explanations,
        [(agent, _format_not_owner_reason(snapshot, caller, agent, owner, tool)) for agent in other_agents],
        _explain_policies(snapshot, caller, owner, tool, verdict),
    )


def _explain_policies(
    snapshot: PolicySnapshot, caller: Caller, owner: Agent, tool: Tool, verdict: Verdict
) -> list[PolicyExplanation]:
    if verdict.policy:
        return [PolicyExplanation(verdict.policy, Mismatch.SAMPLED if verdict.holds else "covers")]
    if not verdict.holds or not needs_reviewer(owner, tool):
        return []
    return [
        PolicyExplanation(
            policy,
            verdict.policy_mismatches.get(policy.name)
            or find_state_mismatch(policy, tool, timezone.now().date())
            or find_tool_mismatch(policy, tool)
            or find_caller_mismatch(policy, owner, snapshot.members[caller.member_id])
            or (Mismatch.RULE if verdict.rules else "depends"),
        )
        for policy in snapshot.get_auto_approvals(tool)
    ]


def _format_passed_gate(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool, gate: Gate) -> str:
    if gate == Gate.ORG_GRANT:
        return f"{agent.code} is enabled, and its grant allows {tool.code}."
    if gate == Gate.USER_GRANT:
        return f"{snapshot.members[member_id]} has opted into {agent.code}, for this tool too."
    if gate == Gate.TOOL_CODES:
        return f"{agent.code} claims {tool.code}."
    roles = snapshot.get_roles(member_id, tool.server.code)
    sentences = (
        f"The role {min(snapshot.permissions[code] & roles)} grants {code}." for code in tool.requires_permissions
    )
    return " ".join(sentences) or f"{tool.code} needs no permission."


def _format_not_owner_reason(snapshot: PolicySnapshot, caller: Caller, agent: Agent, owner: Agent, tool: Tool) -> str:
    if not agent.expose_to_mcp:
        return f"{agent.code} is not exposed to MCP."
    for check in (check_org_grant, check_user_grant):
        if refusal := check(snapshot, caller.member_id, agent, tool):
            return refusal
    if agent.commit_mode != owner.commit_mode:
        return "An agent whose writes wait for approval comes before one whose writes do not."
    if len(snapshot.get_claimed_codes(agent)) != len(snapshot.get_claimed_codes(owner)):
        return f"{owner.code} has fewer tools."
    return f"{owner.code} comes first by code."
