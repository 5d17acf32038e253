"""Audit events for held calls that have waited too long, or that wait for members who are away."""

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from accounts.audit import record_event
from approvals.permissions import get_hold_progress
from calls.models import Call, CallState
from notifications.models import CallAlert, Escalation
from policies.snapshot import PolicySnapshot

MAX_ESCALATIONS_PER_TICK = 500


def escalate_undecided_calls() -> None:
    """Periodic job: record `call.escalated` once for each call that has been held for `Escalation.after`."""
    for escalation in Escalation.objects.filter(active=True):
        cutoff = timezone.now() - escalation.after
        calls = _filter_unreported(Call.objects.filter(org=escalation.org_id, created_at__lte=cutoff), "call.escalated")
        for call in calls.only("org", "tool", "hold_data", "expires_at").order_by("id")[:MAX_ESCALATIONS_PER_TICK]:
            # A call that returned to the queue has been held since then, not since `created_at`.
            if call.expires_at and call.expires_at - min(hold.duration for hold in call.holds) <= cutoff:
                _record_alert(call, "call.escalated")


def report_absent_reviewers(snapshot: PolicySnapshot, calls: QuerySet[Call]) -> None:
    """Record `call.reviewers_away` once for each of `calls` that the members who are not away cannot approve."""
    away_ids = {member.pk for member in snapshot.members.values() if member.is_away}
    if not away_ids:
        return
    unreported = _filter_unreported(calls, "call.reviewers_away").defer("arguments_text", "result")
    for call in unreported.prefetch_related("decisions").iterator(chunk_size=500):
        if any(
            progress.awaited & away_ids and len(progress.awaited - away_ids) < progress.missing_count
            for progress in get_hold_progress(snapshot, call, call.holds)
        ):
            _record_alert(call, "call.reviewers_away")


def _filter_unreported(calls: QuerySet[Call], action: str) -> QuerySet[Call]:
    alerts = CallAlert.objects.filter(call=OuterRef("pk"), action=action, call_expires_at=OuterRef("expires_at"))
    return calls.filter(~Exists(alerts), state=CallState.HELD)


def _record_alert(call: Call, action: str) -> None:
    assert call.expires_at is not None  # the call is held
    with transaction.atomic():
        if CallAlert.objects.get_or_create(call=call, action=action, call_expires_at=call.expires_at)[1]:
            record_event(action, subject=call, by=None)
