"""Decides whether a call runs, is held or is refused. Pure functions of a `PolicySnapshot`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from enum import StrEnum
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from django.conf import settings

from catalog.clients.encoding import find_encoding_error
from catalog.coding_agents import may_change_client_settings
from catalog.models import Agent, Tool
from core.http_client import parse_origin
from policies.auto_approvals import Mismatch, PolicyCandidate, find_caller_mismatch, find_mismatch, find_state_mismatch
from policies.callers import Caller, Route
from policies.conditions import EvaluationContext, build_variables
from policies.exemptions import get_read_condition, list_policies_in_force
from policies.gates import GRANT_GATES, Gate, can_own_call, can_see_agent, count_passed_grants
from policies.holds import Hold
from policies.inspection import CallInspection
from policies.models import AutoApproval, Rule
from policies.rules import match_rules
from policies.snapshot import PolicySnapshot

MAX_CACHED_LISTINGS = 64  # per organization


class Action(StrEnum):
    RUN = "run"
    HOLD = "hold"
    REFUSE = "refuse"


@dataclass(frozen=True, slots=True)
class Verdict:
    action: Action
    tool: Tool | None
    owner: Agent | None = None
    gate: Gate | None = None  # the gate that refused the call
    reason: str = ""
    holds: tuple[Hold, ...] = ()
    amounts: Mapping[int, float] = field(default_factory=dict)  # what the call adds to each rule's window
    rules: tuple[Rule, ...] = ()  # the rules that matched
    may_hold: bool = False  # it is held or, in a listing, a rule could hold it for some arguments
    as_read: bool = False  # the tool's `read_when` is true for the call
    policy: AutoApproval | None = None  # the policy that covers the call or, if it is held, that sampled it
    policy_mismatches: Mapping[str, Mismatch] = field(default_factory=dict)  # by policy name, for a held call
    possible_policies: tuple[AutoApproval, ...] = ()  # in a listing, those that could cover it for some arguments


@dataclass(frozen=True, slots=True)
class CallHistory:
    """The inputs of one call that come from earlier calls, the clock or chance. See `calls.history`."""

    inspection: CallInspection  # with the known destinations
    today: date
    covered_counts: Mapping[int, int] = field(default_factory=dict)  # by policy ID, within the policy's limit window
    sample_value: float = math.nextafter(100, 0)  # the call is sampled if this is below `sample_percent`
    admitted_policy_id: int | None = None  # in a recheck: no other policy has counted or sampled the call
    repeats_effect: bool = False  # an earlier call has the same `effect_key` values


def preflight(
    snapshot: PolicySnapshot,
    caller: Caller,
    name: str,
    arguments: dict[str, Any] | None = None,
    totals: Mapping[int, float] | None = None,
    history: CallHistory | None = None,
) -> Verdict:
    """Decide a call to tool `name`. `totals` has window totals by rule ID. `arguments` is None for a listing.

    Without `history`, no policy covers the call, and every destination that is not trusted is new.
    """
    tool = snapshot.find_tool(name)
    owner = None
    matched: tuple[Rule, ...] = ()

    def build_refusal(gate: Gate, reason: str) -> Verdict:
        return Verdict(Action.REFUSE, tool, owner, gate, reason, rules=matched)

    if caller.member_id not in snapshot.members:
        return build_refusal(Gate.MEMBER, "The member is suspended or has been removed.")
    # A standing agent outlives its author, so runs are exempt. Offboarding stops the runs that depend on a member.
    if caller.route in (Route.MCP, Route.API) and not all(pk in snapshot.members for pk in caller.requesters):
        return build_refusal(Gate.MEMBER, "The member who issued the token is suspended or has been removed.")
    if tool is None or not tool.active:
        return build_refusal(Gate.TOOL, f"There is no tool {name} in the catalog.")
    if not tool.server.active:
        return build_refusal(Gate.TOOL, f"{tool.code} is on the server {tool.server.code}, which is deactivated.")
    owner = select_owner(snapshot, caller, tool)
    if owner is None:
        return build_refusal(Gate.OWNER, _format_no_owner_reason(caller, tool))
    for gate, check in GRANT_GATES:
        if reason := check(snapshot, caller.member_id, owner, tool):
            return build_refusal(gate, reason)
    if caller.declared is not None and tool.code not in caller.declared:
        return build_refusal(Gate.DECLARED, f"{tool.code} is not among the tools that were declared for this caller.")
    if caller.through and caller.through != owner.code:
        for gate, check in GRANT_GATES:
            if reason := check(snapshot, caller.member_id, snapshot.agents[caller.through], tool):
                return build_refusal(gate, reason)
    if not _is_allowed_by_connection(snapshot, caller, tool):
        reason = f"This connection has no agent that offers {tool.code}. Select its agents on the Connect page."
        return build_refusal(Gate.CONNECTION, reason)
    if reason := _get_withheld_reason(caller, tool):
        return build_refusal(Gate.WITHHELD, reason)
    if arguments is not None and (errors := tool.schema.get_errors(arguments)):
        return build_refusal(Gate.ARGUMENTS, f"The arguments do not fit {tool.code}: {'; '.join(errors)}.")
    if arguments is not None and (error := find_encoding_error(tool, arguments)):
        return build_refusal(Gate.ARGUMENTS, f"{tool.code} cannot be sent with these arguments: {error}.")

    call_variable = get_call_variable(snapshot, tool, arguments, history)
    matches = match_rules(snapshot, caller, owner, tool, arguments, totals or {}, call_variable)
    matched = tuple(matches.rules)
    for rule in matched:
        if rule.effect == Rule.Effect.DENY:
            return build_refusal(
                Gate.RULE, f"The rule “{rule.name}” denies it ({rule.text}). An admin can change the rule."
            )
    as_read = _evaluate_read_condition(snapshot, caller, owner, tool, arguments, call_variable)
    holds = get_holds(
        snapshot, owner, tool, matched, as_read=as_read, is_repeat=bool(history and history.repeats_effect)
    )
    for hold in holds:
        if len(snapshot.get_deciders(hold, tool.server.code, caller.member_id, caller.requesters)) < hold.quorum:
            return build_refusal(Gate.DECIDERS, _format_no_deciders_reason(hold))
    can_wait = caller.route != Route.MCP or caller.can_prompt or snapshot.org.clients_without_prompt != "withhold"
    if holds and not can_wait:
        return build_refusal(
            Gate.WITHHELD, f"{tool.code} needs approval, and this client cannot show an approval prompt."
        )
    if arguments is not None and not tool.is_read and (snapshot.org.writes_stopped or owner.writes_stopped):
        stopped_name = snapshot.org.name if snapshot.org.writes_stopped else owner.code
        return build_refusal(
            Gate.STOPPED, f"All writes of {stopped_name} are stopped. An admin can let them run again."
        )
    may_hold = bool(holds) or (
        arguments is None
        and can_wait
        and (
            (as_read and needs_reviewer(owner, tool))
            or any(rule.effect == "hold" and rule.needs_arguments for rule in snapshot.get_rules(tool))
        )
    )
    action = Action.HOLD if holds else Action.RUN
    verdict = Verdict(
        action, tool, owner, holds=holds, amounts=matches.amounts, rules=matched, may_hold=may_hold, as_read=as_read
    )
    # Policies come last, so that they can turn a hold into a run but never change a refusal.
    if not holds or not snapshot.auto_approvals:
        return verdict
    if arguments is None:
        member = snapshot.members[caller.member_id]
        policies = list_policies_in_force(snapshot, tool) if caller.allows_policies and not matched else []
        possible = tuple(policy for policy in policies if not find_caller_mismatch(policy, owner, member))
        return replace(verdict, possible_policies=possible) if possible else verdict
    return _apply_policies(snapshot, caller, owner, tool, verdict, history) if history else verdict


def get_call_variable(
    snapshot: PolicySnapshot, tool: Tool, arguments: dict[str, Any] | None, history: CallHistory | None
) -> dict[str, Any]:
    """Return the CEL variable `call`, or nothing if neither a rule nor `read_when` reads it."""
    if arguments is None or not snapshot.reads_call_variable(tool):
        return {}
    return (history.inspection if history else CallInspection(snapshot.org, tool, arguments)).build_call_variable()


def _evaluate_read_condition(
    snapshot: PolicySnapshot,
    caller: Caller,
    owner: Agent,
    tool: Tool,
    arguments: dict[str, Any] | None,
    call_variable: Mapping[str, Any],
) -> bool:
    """Whether the tool's `read_when` is true for the call or, in a listing, may be true for some arguments."""
    if not (condition := get_read_condition(tool)):
        return False
    member, roles = snapshot.members[caller.member_id], snapshot.get_roles(caller.member_id, tool.server.code)
    variables = build_variables(tool, owner, member.name, roles, service_account=member.is_service_account)
    result = EvaluationContext({**variables, **call_variable}, arguments).evaluate_condition(condition)
    return result is not False if arguments is None else result is True


def _apply_policies(
    snapshot: PolicySnapshot, caller: Caller, owner: Agent, tool: Tool, verdict: Verdict, history: CallHistory
) -> Verdict:
    """Return the verdict of a call that would be held, under the first policy by name that covers it."""
    if not (policies := snapshot.get_auto_approvals(tool)) or not needs_reviewer(owner, tool):
        return verdict
    inspection, mismatches = history.inspection, {}
    candidate = PolicyCandidate(
        tool,
        owner,
        snapshot.members[caller.member_id],
        snapshot.get_roles(caller.member_id, tool.server.code),
        inspection.arguments,
        inspection.list_new_values(),
        inspection.sensitive_data,
    )
    is_excluded = not caller.allows_policies or may_change_client_settings(tool, inspection.arguments)
    for policy in policies:
        if mismatch := find_state_mismatch(policy, tool, history.today) or find_mismatch(policy, candidate):
            mismatches[policy.name] = mismatch
        elif history.repeats_effect:
            mismatches[policy.name] = Mismatch.REPEATED_EFFECT
        elif verdict.rules:
            mismatches[policy.name] = Mismatch.RULE
        elif is_excluded or history.admitted_policy_id not in (None, policy.pk):
            mismatches[policy.name] = Mismatch.EXCLUDED
        elif history.covered_counts.get(policy.pk, 0) >= policy.limit_calls:
            mismatches[policy.name] = Mismatch.LIMIT
        elif history.sample_value < policy.sample_percent:
            return replace(verdict, policy=policy, policy_mismatches={policy.name: Mismatch.SAMPLED})
        else:
            return replace(verdict, action=Action.RUN, holds=(), may_hold=False, policy=policy)
    return replace(verdict, policy_mismatches=mismatches)


def select_owner(snapshot: PolicySnapshot, caller: Caller, tool: Tool) -> Agent | None:
    """Return the agent that owns the call or, if none passes both grants, the one that passes the most."""
    if caller.agent is not None:
        named_agent = snapshot.agents.get(caller.agent)
        return (
            named_agent
            if named_agent and named_agent.active and (named_agent.expose_to_mcp or caller.route != Route.MCP)
            else None
        )
    opted_in = snapshot.user_grants.get(caller.member_id, {})
    for agent in snapshot.get_claiming_agents(tool):
        if agent.id in opted_in and can_own_call(snapshot, caller.member_id, agent, tool):
            return agent
    # The refusal names the returned agent, so agents that the member cannot see rank last.
    return max(
        (agent for agent in snapshot.get_claiming_agents(tool) if agent.expose_to_mcp),
        key=lambda agent: (
            can_see_agent(snapshot, caller.member_id, agent),
            count_passed_grants(snapshot, caller.member_id, agent, tool),
            agent.pk in opted_in,
        ),
        default=None,
    )


def list_allowed_tools(snapshot: PolicySnapshot, caller: Caller) -> tuple[Verdict, ...]:
    """Return the verdict of each tool that `caller` is not refused, sorted by code. Cached on `snapshot`."""
    key = replace(caller, connection="", client="", run_id=None)
    if (listing := snapshot.listings.get(key)) is None:
        codes = _get_candidate_codes(snapshot, caller) - _get_client_executed_codes(snapshot)
        verdicts = (preflight(snapshot, caller, code) for code in sorted(codes))
        listing = tuple(verdict for verdict in verdicts if verdict.action != Action.REFUSE)
        if len(snapshot.listings) >= MAX_CACHED_LISTINGS:
            snapshot.listings.clear()
        snapshot.listings[key] = listing
    return listing


def verify_declared_tools(snapshot: PolicySnapshot, caller: Caller, declared: Iterable[str]) -> dict[str, Verdict]:
    """Return the refusal of each tool in `declared` that `caller` cannot use, by code."""
    verdicts = {code: preflight(snapshot, caller, code) for code in declared}
    return {code: verdict for code, verdict in verdicts.items() if verdict.action == Action.REFUSE}


def needs_reviewer(agent: Agent, tool: Tool) -> bool:
    """Whether a reviewer is required regardless of rules. Built-in tools arm schedules, so they always need one."""
    return tool.server.kind == "built_in" or (not tool.is_read and agent.commit_mode == "hitl")


def _get_client_executed_codes(snapshot: PolicySnapshot) -> frozenset[str]:
    return snapshot.memoize(
        "client_executed_codes", lambda: frozenset(code for code, tool in snapshot.tools.items() if tool.server.client)
    )


def _get_candidate_codes(snapshot: PolicySnapshot, caller: Caller) -> frozenset[str]:
    """Return a superset of the tool codes that can pass the preflight for `caller`."""
    if caller.declared is not None:
        return caller.declared
    opted_in = snapshot.user_grants.get(caller.member_id, {})
    agents = (
        agent for agent in snapshot.agents.values() if agent.pk in opted_in and caller.agent in (None, agent.code)
    )
    return frozenset[str]().union(*map(snapshot.get_claimed_codes, agents))


def _is_allowed_by_connection(snapshot: PolicySnapshot, caller: Caller, tool: Tool) -> bool:
    """`allowed_agents` only narrows the tools. The owner is picked from all opt-ins, so no approval is lost."""
    if caller.allowed_agents is None:
        return True
    if caller.through:
        return caller.through in caller.allowed_agents
    return any(
        agent.code in caller.allowed_agents and can_own_call(snapshot, caller.member_id, agent, tool)
        for agent in snapshot.get_claiming_agents(tool)
    )


def get_holds(
    snapshot: PolicySnapshot,
    owner: Agent,
    tool: Tool,
    matched: Iterable[Rule],
    *,
    as_read: bool = False,
    is_repeat: bool = False,
) -> tuple[Hold, ...]:
    org = snapshot.org
    holds = tuple(
        Hold(
            seconds=(rule.expires_after or org.expires_after).total_seconds(),
            role=rule.role or "reviewer",
            quorum=rule.quorum,
            second_person=rule.excludes_requesters or org.second_person,
            rule=rule.name,
            rule_text=rule.text,
        )
        for rule in matched
    )
    if as_read or not (needs_reviewer(owner, tool) or (is_repeat and not tool.is_read)):
        return holds
    # A rule only tightens: a write under `hitl` still needs a reviewer, and within the organization's time.
    seconds = org.expires_after.total_seconds()
    if any(hold.role == "reviewer" for hold in holds):
        return tuple(replace(hold, seconds=min(hold.seconds, seconds)) for hold in holds)
    return (*holds, Hold(seconds, second_person=org.second_person, own_confirmation=org.members_confirm_own))


def _get_withheld_reason(caller: Caller, tool: Tool) -> str | None:
    if tool.requires_thread and caller.route != Route.CHAT:
        return f"{tool.code} needs a chat thread, so it is offered in chat only."
    if tool.server.client and caller.route in (Route.CHAT, Route.RUN):
        return f"{tool.code} is executed by its client ({tool.server.client}), so a chat or a run cannot call it."
    if tool.server.address and _is_own_address(tool.server.address, settings.URL):
        return f"{tool.code} is aimed at Countersign itself, which no tool may call."
    return None


@lru_cache(maxsize=1024)
def _is_own_address(address: str, own_url: str) -> bool:
    (host, port), (own_host, own_port) = parse_origin(address), parse_origin(own_url)
    return port == own_port and _canonicalize_host(host) == _canonicalize_host(own_host)


def _canonicalize_host(host: str) -> str:
    """Return "localhost" for any loopback or unspecified host, and otherwise `host` without a trailing dot."""
    try:
        is_local = ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        is_local = f".{host}".rstrip(".").endswith(".localhost")
    return "localhost" if is_local else host.rstrip(".")


def _format_no_owner_reason(caller: Caller, tool: Tool) -> str:
    if caller.agent is None:
        return f"No agent that is exposed to MCP claims {tool.code}. An admin can add it to one."
    return f"The agent {caller.agent} is not active{' or not exposed to MCP' if caller.route == Route.MCP else ''}."


def _format_no_deciders_reason(hold: Hold) -> str:
    requirement = f"{hold.quorum} {'other ' if hold.second_person else ''}{'person' if hold.quorum == 1 else 'people'}"
    return f"Nobody could approve it: it needs {requirement} with the {hold.role} role. An admin can give that role."
