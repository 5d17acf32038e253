"""Advance approvals: a reviewer approves one member's future calls to one write tool for a limited time."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from approvals.models import AdvanceApproval, Decision
from approvals.permissions import can_decide_alone
from calls.admission import mask_arguments, serialize_arguments
from calls.duplicates import find_unknown_duplicate
from calls.ledger import transition_call
from calls.models import Call, CallState
from catalog.coding_agents import may_change_client_settings
from catalog.models import SideEffects, Tool
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from policies.auto_approvals import PolicyCandidate, find_mismatch, find_state_mismatch
from policies.snapshot import PolicySnapshot, get_snapshot

MAX_DURATION = timedelta(hours=8)


def get_visible_advance_approvals(member: Member) -> QuerySet[AdvanceApproval]:
    approvals = AdvanceApproval.objects.filter(org_id=member.org_id).select_related("member", "given_by")
    if member.has_role("reviewer", "admin", "auditor"):
        return approvals
    reviewed_servers = member.roles.filter(name="reviewer", active=True).values("server")
    return approvals.filter(Q(member=member) | Q(given_by=member) | Q(server__in=reviewed_servers))


def get_advance_approval_error(
    snapshot: PolicySnapshot, tool: Tool, member_id: int, by: Member
) -> UserFacingError | None:
    """Return the error that prevents `by` from approving the calls of `member_id` to `tool` in advance, or None."""
    if by.is_service_account or "reviewer" not in snapshot.get_roles(by.pk, tool.server.code):
        return ForbiddenError("Approving ahead needs a person with the reviewer role.", code="reviewer_role_required")
    if member_id == by.pk and snapshot.org.second_person:
        return ForbiddenError(
            "This organization needs a second person, so you cannot approve your own calls ahead.",
            code="second_person_required",
        )
    if tool.side_effects != SideEffects.WRITE:
        return UserFacingError(
            f"Only a write tool can be approved ahead, and {tool.code} is {tool.side_effects}.", code="tool_not_write"
        )
    return None


def create_advance_approval(
    member: Member, tool_code: str, duration: timedelta, arguments: dict[str, Any], *, by: Member
) -> AdvanceApproval:
    snapshot = get_snapshot(by.org_id)
    tool = snapshot.find_tool(tool_code)
    if tool is None or not tool.active:
        raise UserFacingError(f"There is no tool {tool_code} in the catalog.", code="tool_not_found")
    if error := get_advance_approval_error(snapshot, tool, member.pk, by):
        raise error
    if not timedelta(0) < duration <= MAX_DURATION:
        raise UserFacingError("Calls can be approved ahead for up to 8 hours.", code="invalid_duration")
    _check_fixed_arguments(tool, arguments)
    with transaction.atomic():
        advance = AdvanceApproval.objects.create(
            org_id=by.org_id,
            member=member,
            tool=tool.code,
            server=tool.server.code,
            definition_digest=tool.definition_digest,
            arguments=arguments,
            given_by=by,
            ends_at=timezone.now() + duration,
        )
        record_event("advance_approval.given", subject=advance, by=by, until=advance.ends_at, fixed=list(arguments))
    return advance


def can_end_advance_approval(snapshot: PolicySnapshot, advance: AdvanceApproval, member: Member) -> bool:
    roles = snapshot.get_roles(member.pk, advance.server)
    return member.pk in (advance.member_id, advance.given_by_id) or "reviewer" in roles or member.has_role("admin")


def end_advance_approval(advance: AdvanceApproval, *, by: Member) -> None:
    if not can_end_advance_approval(get_snapshot(by.org_id), advance, by):
        raise ForbiddenError(
            "Only a reviewer, an admin or the member whom it covers can end this approval.",
            code="cannot_end_advance_approval",
        )
    now = timezone.now()
    with transaction.atomic():
        if not AdvanceApproval.objects.filter(pk=advance.pk, ends_at__gt=now).update(ends_at=now):
            raise ConflictError("Nothing was changed: this approval has ended already.", code="advance_approval_ended")
        advance.ends_at = now
        record_event("advance_approval.ended", subject=advance, by=by)


def apply_advance_approval(snapshot: PolicySnapshot, call: Call) -> bool:
    """Approve a newly held call if a matching advance approval's reviewer can still decide it alone.

    Return whether `call` was approved. A call that a rule holds, or that repeats an effect, is never covered.
    """
    if call.repeated_call_id or any(hold.rule for hold in call.holds):
        return False
    if may_change_client_settings(snapshot.tools[call.tool], call.full_arguments):
        return False
    now, tool = timezone.now(), snapshot.tools[call.tool]
    roles = snapshot.get_roles(call.member_id, call.server)
    candidate = PolicyCandidate(
        tool, snapshot.agents[call.agent], snapshot.members[call.member_id], roles, call.full_arguments
    )
    active_approvals = AdvanceApproval.objects.filter(member_id=call.member_id, tool=call.tool, ends_at__gt=now)
    for advance in active_approvals.select_related("given_by"):
        by, policy = advance.given_by, advance.build_policy()
        if find_state_mismatch(policy, tool, now.date()) or find_mismatch(policy, candidate):
            continue
        is_reviewer = "reviewer" in snapshot.get_roles(by.pk, call.server)
        if is_reviewer and can_decide_alone(snapshot, call, by.pk):
            if find_unknown_duplicate(call):  # a reviewer must see the duplicate warning
                return False
            by.route = "ahead"
            Decision.objects.create(
                call=call, member=by, verdict=Decision.Verdict.APPROVE, role="reviewer", route=by.route, advance=advance
            )
            return transition_call(call, CallState.APPROVED, by=by)
    return False


def _check_fixed_arguments(tool: Tool, arguments: dict[str, Any]) -> None:
    serialize_arguments(arguments)
    properties = tool.schema.public_schema.get("properties")
    if properties and (unknown_names := [name for name in arguments if name not in properties]):
        raise UserFacingError(
            f"{tool.code} has no argument {unknown_names[0]!r}. It has {', '.join(properties)}.",
            code="unknown_argument",
        )
    if mask_arguments(tool, arguments) != arguments:
        raise UserFacingError(
            "A secret or sensitive argument cannot be fixed, because the list of approvals would show it.",
            code="secret_argument",
        )
