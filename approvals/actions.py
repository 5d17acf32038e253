"""State changes of calls that need a person: approval, rejection, cancellation, expiry and resolution."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet, Subquery
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member, Organization
from approvals.models import Decision
from approvals.permissions import (
    are_holds_satisfied,
    can_approve,
    get_deciding_roles,
    get_effective_holds,
    get_valid_approvals,
)
from approvals.warnings import check_warnings_shown
from calls.client_execution import end_abandoned_call
from calls.duplicates import mark_duplicates_as_repeats
from calls.ledger import end_unsent_call, transition_call
from calls.models import REMINDER_INTERVAL, Call, CallState
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.fields import sanitize_text
from core.queries import InSubquery, disable_index
from policies.actions import suspend_policy
from policies.destinations import forget_approvals, remember_destinations
from policies.inspection import CallInspection
from policies.snapshot import PolicySnapshot, get_snapshot

DecisionVerdict = Decision.Verdict
MAX_BULK_DECISIONS = 200
UNSENT_STATES = (CallState.HELD, CallState.APPROVED)


@dataclass(frozen=True)
class ShownState:
    """The state of a call on its approver's screen. See `approve_call`."""

    revision: int | None
    warning_codes: Collection[str] | None
    expects_session: bool = False


class AlreadyDecidedError(ConflictError):
    code = "call_already_decided"

    def __init__(self, call: Call) -> None:
        last_decision = call.decisions.last()
        if last_decision and call.state not in (CallState.HELD, CallState.EXPIRED, CallState.CANCELLED):
            verdict = last_decision.get_verdict_display().lower()
            description = f"was already {verdict} by {last_decision.member}, and is now {call.state}"
        else:
            description = f"is {call.state} now"
        super().__init__(f"Nothing was changed: this call {description}.")


def approve_call(
    call: Call,
    *,
    by: Member,
    reason: str = "",
    expects_session: bool = False,
    revision: int | None = 1,
    shown_warnings: Collection[str] | None = None,
) -> None:
    """Record an approval, and move `call` to `approved` if that satisfies all of its holds.

    `reason` is a note that the agent receives. The other parameters state what `by` was shown, and `ConflictError` is
    raised if the call differs from that. `revision` is a `Call.revision`, or None for the current one.
    `shown_warnings` has warning codes, or is None to skip that check. `expects_session` means that no lost-session
    warning was shown.
    """
    _add_approval(get_snapshot(call.org_id), call, by, reason, ShownState(revision, shown_warnings, expects_session))


def reject_call(call: Call, *, by: Member, reason: str = "", revision: int | None = None) -> None:
    """End `call` as rejected. If `revision` is given, raise `ConflictError` unless it is the current one."""
    snapshot = get_snapshot(call.org_id)
    expire_if_due(call)
    with transaction.atomic():
        if call.is_sampled:  # suspending the policy needs this lock, which comes before a call's
            snapshot.org.lock_row()
        lock_for_decision(snapshot, call, by, CallState.HELD, revision)
        decision = _record_decision(snapshot, call, DecisionVerdict.REJECT, by, reason)
        end_unsent_call(call, CallState.REJECTED, by=by, reason=decision.reason)
        if call.is_sampled and call.policy_id:
            suspend_policy(Organization.objects.get(pk=call.org_id), call.policy_id, call.pk, by=by)


def decide_calls(
    calls: Iterable[Call],
    verdict: str,
    *,
    by: Member,
    reason: str = "",
    revision: int | None = None,
    shown_warnings: Collection[str] = (),
) -> dict[UUID, str]:
    """Approve or reject each of `calls`. Return an error message by call ID for those that could not be decided.

    The calls of one member that become `approved` here form a sequence, which executes in request order. A call
    with a warning that is not in `shown_warnings` is not approved. An edited call always has one.
    """
    snapshot, errors = get_snapshot(by.org_id), {}
    shown = ShownState(revision, shown_warnings)
    sequence_ids: dict[int, UUID] = {}
    calls = sorted(calls, key=lambda call: call.pk)
    with transaction.atomic():
        if verdict == DecisionVerdict.REJECT and any(call.is_sampled for call in calls):
            snapshot.org.lock_row()  # see `reject_call`
        for call in calls:
            try:
                if verdict == DecisionVerdict.REJECT:
                    reject_call(call, by=by, reason=reason, revision=revision)
                elif call.client_executed:  # its client decides the order
                    _add_approval(snapshot, call, by, reason, shown)
                elif sequence_id := sequence_ids.get(call.member_id):
                    _add_approval(snapshot, call, by, reason, shown, sequence=sequence_id, due_at=None)
                elif _add_approval(snapshot, call, by, reason, shown, sequence=call.pk):
                    sequence_ids[call.member_id] = call.pk
            except UserFacingError as error:
                errors[call.pk] = str(error)
    return errors


def cancel_call(call: Call, *, by: Member) -> None:
    """Cancel a held or approved call. `by` must be one of `call.requesters`."""
    if by.pk not in call.requesters:
        raise ForbiddenError(
            "Only whoever asked for a call can cancel it. A reviewer can reject it.", code="not_requester"
        )
    expire_if_due(call)
    cancelled_count = cancel_calls(Call.objects.filter(pk=call.pk), by=by, reason=f"{by} cancelled it.")
    call.refresh_from_db()
    if not cancelled_count:
        raise AlreadyDecidedError(call)


def cancel_calls(calls: QuerySet[Call], *, by: Member | None, reason: str) -> int:
    """Cancel those of `calls` that are held or approved. Return the number cancelled."""
    with transaction.atomic():
        # Newest first: ending an earlier call of a sequence would make its successor due.
        locked_calls = list(calls.filter(state__in=UNSENT_STATES).select_for_update().order_by("id"))
        return sum(end_unsent_call(call, CallState.CANCELLED, by=by, reason=reason) for call in reversed(locked_calls))


def get_cancellable_calls(member: Member) -> QuerySet[Call]:
    is_requester = disable_index(Q(member=member) | Q(on_behalf_of=member))
    unsent_calls = Call.objects.filter(is_requester, org_id=member.org_id, state__in=UNSENT_STATES)
    # Without the subquery, SQLite scans the whole table in ID order to avoid sorting these few rows.
    return Call.objects.filter(InSubquery("pk", Subquery(unsent_calls.values("pk"))))


def void_decision(decision: Decision, *, by: Member | None) -> None:
    """Void `decision` if its call is still unsent. The dispatcher's recheck returns an approved call to `held`."""
    with transaction.atomic():
        call = Call.objects.select_for_update().get(pk=decision.call_id)
        if call.state not in UNSENT_STATES:
            return
        Decision.objects.filter(pk=decision.pk).update(voided_at=timezone.now())
        forget_approvals([call.pk])
        record_event("call.decision_voided", subject=call, by=by, decided_by=decision.member.name)
        if decision.verdict == DecisionVerdict.SEND_AGAIN:
            reason = f"It was not sent again, because {decision.member} can no longer decide it."
            transition_call(call, CallState.UNKNOWN, by=by, reason=reason)


def resolve_unknown_call(call: Call, verdict: str, *, by: Member, reason: str = "", attempt: int | None = None) -> None:
    """Record the `verdict` of `by` on a call whose outcome is unknown.

    `attempt` is the last attempt number that `by` saw. Raise `ConflictError` if it differs from `call.attempt`.
    """
    snapshot = get_snapshot(call.org_id)
    with transaction.atomic():
        lock_for_decision(snapshot, call, by, CallState.UNKNOWN)
        if attempt not in (None, call.attempt):
            raise ConflictError(
                "Nothing was changed: this call has been sent again since. Look at its latest attempt.",
                code="stale_attempt",
            )
        if verdict == DecisionVerdict.SEND_AGAIN and call.client_executed:
            raise ConflictError(
                "Nothing was changed: the client executes this call, so Countersign cannot send it again.",
                code="client_executed",
            )
        decision = _record_decision(snapshot, call, DecisionVerdict(verdict), by, reason)
        values = {"gate": "", "result": None, "reason": f"{decision}. {decision.reason}".strip()}
        if verdict == DecisionVerdict.SEND_AGAIN:
            transition_call(call, CallState.APPROVED, by=by, first_attempt_at=None, **values)
        else:
            transition_call(
                call, CallState.SUCCEEDED if verdict == DecisionVerdict.HAPPENED else CallState.FAILED, by=by, **values
            )
        if verdict == DecisionVerdict.HAPPENED:
            mark_duplicates_as_repeats(call)


def expire_call(call: Call) -> None:
    with transaction.atomic():
        # `expires_at` differs if the call was approved and held again after it was read.
        if Call.objects.select_for_update().filter(pk=call.pk, expires_at=call.expires_at).values("pk"):
            end_unsent_call(call, CallState.EXPIRED, reason="Nobody decided in time.")


def send_reminder(call: Call) -> None:
    next_reminder_at = timezone.now() + REMINDER_INTERVAL
    with transaction.atomic():
        if Call.objects.filter(pk=call.pk, remind_at=call.remind_at).update(remind_at=next_reminder_at):
            record_event("call.reminder", subject=call, by=None, expires_at=call.expires_at)


def _add_approval(
    snapshot: PolicySnapshot, call: Call, by: Member, reason: str, shown: ShownState, **call_values: Any
) -> bool:
    expire_if_due(call)
    with transaction.atomic():
        lock_for_decision(snapshot, call, by, CallState.HELD, shown.revision)
        if shown.expects_session and call.session_lost_at:
            raise ConflictError(
                f"Nothing was approved: the session with {call.server} was lost. Read the call's warning.",
                code="session_lost",
            )
        if not can_approve(snapshot, call, by):
            raise ConflictError(
                "This call has every approval that you can give it. It is waiting for someone else.",
                code="approval_not_needed",
            )
        check_warnings_shown(snapshot, call, shown.warning_codes)
        _record_decision(snapshot, call, DecisionVerdict.APPROVE, by, reason)
        if are_holds_satisfied(snapshot, call, call.holds):
            _remember_destinations(snapshot, call)
            notes = [
                {"member": item.member.name, "text": item.reason} for item in get_valid_approvals(call) if item.reason
            ]
            return transition_call(
                call, CallState.APPROVED, by=by, reason="", approval_notes=notes or None, **call_values
            )
        record_event("call.approval_added", subject=call, by=by)
    return False


def _remember_destinations(snapshot: PolicySnapshot, call: Call) -> None:
    """Make the destinations of `call` known, except those in a value that the ledger masks."""
    if (tool := snapshot.find_tool(call.tool)) is None:
        return
    destinations = CallInspection(snapshot.org, tool, call.full_arguments).destinations
    if destinations and call.encrypted_arguments:
        public_keys = {item.key for item in CallInspection(snapshot.org, tool, call.arguments).destinations}
        destinations = [item for item in destinations if item.key in public_keys]
    if not destinations:
        return
    approvers = [approval.member for approval in get_valid_approvals(call) if not approval.advance_id]
    other_people = [member for member in approvers if member.pk not in call.requesters]
    for member in other_people[-1:] or approvers:
        remember_destinations(call.server, destinations, call.pk, by=member, is_own_call=not other_people)


def expire_if_due(call: Call) -> None:
    """Enforce `call.expires_at` and a client's lease even if the periodic sweep has not run yet."""
    end_abandoned_call(call)
    if call.expires_at and call.expires_at <= timezone.now():
        expire_call(call)


def lock_for_decision(
    snapshot: PolicySnapshot, call: Call, by: Member, expected_state: CallState, revision: int | None = None
) -> None:
    """Lock and reload `call`. Raise unless `by` can decide it and it has `expected_state` and `revision`."""
    call.refresh_from_db(from_queryset=Call.objects.select_for_update())
    if not get_deciding_roles(snapshot, call, by):
        raise ForbiddenError(format_not_decider_reason(snapshot, call, by), code="not_decider")
    if call.state != expected_state:
        raise AlreadyDecidedError(call)
    if revision not in (None, call.revision):
        raise ConflictError(
            f"Nothing was changed: your decision is about revision {revision}, and this call is at revision "
            f"{call.revision}. Open it and review its current arguments.",
            code="stale_revision",
        )


def _record_decision(
    snapshot: PolicySnapshot, call: Call, verdict: DecisionVerdict, by: Member, reason: str
) -> Decision:
    return Decision.objects.create(
        call=call,
        member=by,
        verdict=verdict,
        role=", ".join(get_deciding_roles(snapshot, call, by))[:200],
        rules=[{"rule": hold.rule, "text": hold.rule_text} for hold in call.holds if hold.rule],
        route=by.route,
        revision=call.revision,
        reason=sanitize_text(reason.strip()),
    )


def format_not_decider_reason(snapshot: PolicySnapshot, call: Call, member: Member) -> str:
    holds = get_effective_holds(snapshot, call)
    if not holds:
        return "This call was never held, so there is nothing to decide."
    if member.is_service_account:
        return "A service account cannot decide a call. A person has to."
    if member.pk in call.requesters and any(hold.second_person for hold in holds):
        return "This call needs a second person, so whoever asked for it cannot decide it."
    return f"Deciding this call needs the {' or '.join(sorted({hold.role for hold in holds}))} role."
