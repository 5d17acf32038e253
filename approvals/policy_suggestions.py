"""Auto-approval policies that history suggests, and those that reviewers propose. Only an admin saves either."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from accounts.audit import record_event
from accounts.models import Member
from approvals.models import PolicyProposal
from approvals.permissions import get_deciding_roles
from approvals.policy_replay import Outcome, PolicyReplay, build_candidate, load_decision_history, replay_policy
from calls.models import Call
from catalog.models import SideEffects, Tool
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.fields import sanitize_text
from policies.actions import validate_policy
from policies.auto_approvals import PolicyCandidate, find_mismatch
from policies.condition_inference import infer_condition, select_examples
from policies.definitions import AutoApprovalDefinition
from policies.models import Allowance, AutoApproval
from policies.snapshot import PolicySnapshot, get_snapshot

MIN_APPROVED_CALLS = 10
MAX_SUGGESTIONS = 10
MAX_NAMED_MEMBERS = 20  # a policy for more members than this is suggested for every member
MAX_NOTE_LENGTH = 500


@dataclass(frozen=True)
class Suggestion:
    tool: Tool
    definition: AutoApprovalDefinition
    replay: PolicyReplay


def list_suggestions(snapshot: PolicySnapshot) -> list[Suggestion]:
    """Return at most one policy for each tool, those that save the most approvals first."""
    history, calls_by_tool = load_decision_history(snapshot), defaultdict(list)
    for item in history.calls:
        calls_by_tool[item.call.tool].append(item)
    # Policies that are switched off or suspended count too: an admin has already decided about their calls.
    policies = list(AutoApproval.objects.filter(org=snapshot.org))
    used_names, suggestions = {policy.name.casefold() for policy in policies}, []
    for code, calls in calls_by_tool.items():
        tool_policies = [policy for policy in policies if code in policy.tools]
        uncovered_calls = [
            item
            for item in calls
            if item.outcome != Outcome.APPROVED
            or all(find_mismatch(policy, item.candidate) for policy in tool_policies)
        ]
        approved = [item.candidate for item in uncovered_calls if item.outcome == Outcome.APPROVED]
        if len(approved) < MIN_APPROVED_CALLS or not (definition := _build_definition(snapshot, approved, used_names)):
            continue
        policy = AutoApproval(**definition.to_field_values())
        replay = replay_policy(policy, replace(history, calls=uncovered_calls))
        if replay.approved >= MIN_APPROVED_CALLS and not replay.objections:
            used_names.add(definition.name.casefold())
            suggestions.append(Suggestion(snapshot.tools[code], definition, replay))
    return sorted(suggestions, key=lambda item: (-item.replay.saved_per_week, item.tool.code))[:MAX_SUGGESTIONS]


def _build_definition(
    snapshot: PolicySnapshot, candidates: Sequence[PolicyCandidate], used_names: set[str]
) -> AutoApprovalDefinition | None:
    values = _infer_values(candidates)
    if values["when"] is None or (not values["when"] and candidates[0].tool.metadata.destinations is None):
        return None
    names = (values["name"] + (f" ({number})" if number > 1 else "") for number in count(1))
    name = next(name for name in names if name.casefold() not in used_names)
    try:
        definition = AutoApprovalDefinition.model_validate(values | {"name": name})
        validate_policy(snapshot, AutoApproval(**definition.to_field_values()))
    except (UserFacingError, ValueError):  # the tool's schema or an agent has changed since the calls
        return None
    return definition


def _infer_values(candidates: Sequence[PolicyCandidate]) -> dict[str, Any]:
    tool, members = candidates[0].tool, sorted({candidate.member.name for candidate in candidates})
    return {
        "name": f"Routine calls to {tool.code}"[:190],
        "tool_codes": [tool.code],
        "when": infer_condition(tool, select_examples(tool, [candidate.arguments for candidate in candidates])),
        "agents": sorted({candidate.agent.code for candidate in candidates}),
        "members": members if len(members) <= MAX_NAMED_MEMBERS else [],
        "allow": [Allowance.DESTRUCTIVE.value] if tool.side_effects == SideEffects.DESTRUCTIVE else [],
    }


def get_proposals(org_id: int) -> QuerySet[PolicyProposal]:
    return PolicyProposal.objects.filter(org_id=org_id).select_related("proposed_by", "call").order_by("id")


def get_proposal_error(snapshot: PolicySnapshot, call: Call, member: Member) -> UserFacingError | None:
    """Return the error that prevents `member` from proposing a policy for calls like `call`, or None."""
    if not (get_deciding_roles(snapshot, call, member) and "reviewer" in snapshot.get_roles(member.pk, call.server)):
        return ForbiddenError("Only a reviewer of this call can propose a policy for it.", code="not_decider")
    if any(hold.rule for hold in call.holds) or build_candidate(snapshot, call) is None:
        return UserFacingError(
            "No policy can cover this call, because a rule held it or its tool is not a write that policies apply to.",
            code="call_not_coverable",
        )
    return None


def propose_policy(call: Call, note: str, *, by: Member) -> PolicyProposal:
    """Ask the admins for a policy that covers calls like `call`. This does not decide `call`."""
    if error := get_proposal_error(get_snapshot(call.org_id), call, by):
        raise error
    if len(note) > MAX_NOTE_LENGTH:
        raise UserFacingError(f"note: it has {len(note):,} characters, of {MAX_NOTE_LENGTH}.", code="note_too_long")
    with transaction.atomic():
        values = {"org_id": call.org_id, "proposed_by": by, "note": sanitize_text(note.strip())}
        proposal, is_new = PolicyProposal.objects.get_or_create(call=call, defaults=values)
        if not is_new:
            raise ConflictError(f"{proposal.proposed_by} has already proposed a policy for this call.", code="proposed")
        record_event("policy_proposal.created", subject=proposal, by=by, call=call.pk, note=proposal.note)
    return proposal


def build_proposed_values(snapshot: PolicySnapshot, proposal: PolicyProposal) -> dict[str, Any]:
    """Return the keys of a policy for calls like that of `proposal`, as a draft for an admin to complete."""
    if (candidate := build_candidate(snapshot, proposal.call)) is None:
        return {"tool_codes": [proposal.call.tool]}
    values = _infer_values([replace(candidate, arguments=proposal.call.arguments)])
    return values | {"when": values["when"] or ""}


def close_proposal(proposal: PolicyProposal, policy: AutoApproval | None, *, by: Member) -> None:
    """Record that `proposal` led to `policy` or, if that is None, was declined."""
    with transaction.atomic():
        if PolicyProposal.objects.filter(pk=proposal.pk).delete()[0]:
            action, data = ("accepted", {"policy": policy.name}) if policy else ("declined", {})
            record_event(f"policy_proposal.{action}", subject=proposal, by=by, **data)
