"""State transitions of calls that the client executes.

The client holds the call's lease: while it waits for a decision, and from its claim until its report.
"""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from calls.ledger import transition_call
from calls.models import Attempt, Call, CallState
from calls.outcomes import DeliveryStatus
from catalog.models import RetryMode
from core.leases import get_lease_expiry, is_lease_active

NO_REPORT_REASON = "The client claimed it and reported no outcome. Its own permission check may have declined it."


def begin_client_attempt(call: Call, report_timeout: timedelta) -> bool:
    """Move an approved call to `running`. Return False if another request changed it first."""
    now = timezone.now()
    with transaction.atomic(savepoint=False):
        is_claimed = transition_call(
            call,
            CallState.RUNNING,
            attempt=1,
            first_attempt_at=now,
            retry={"mode": RetryMode.UNSAFE.value},
            lease_expires_at=get_lease_expiry(report_timeout),
        )
        if is_claimed:
            Attempt.objects.create(call=call, number=1, started_at=now)
    return is_claimed


def end_abandoned_call(call: Call) -> None:
    """If the client's lease on `call` has expired, cancel the call or, if it was claimed, make it `unknown`."""
    if not call.client_executed or not call.is_open or is_lease_active(call.lease_expires_at):
        return
    with transaction.atomic():
        call.refresh_from_db(from_queryset=Call.objects.select_for_update())
        if not call.is_open or is_lease_active(call.lease_expires_at):
            return
        if call.state != CallState.RUNNING:
            transition_call(call, CallState.CANCELLED, reason="The client stopped waiting, so it did not run.")
            return
        Attempt.objects.filter(call=call).update(delivery=DeliveryStatus.UNANSWERED, detail=NO_REPORT_REASON)
        # A read has no effect to settle, so it is not assigned to reviewers.
        read_values: dict[str, Any] = {"deciding_roles": call.deciding_roles} if call.side_effects == "read" else {}
        transition_call(call, CallState.UNKNOWN, reason=NO_REPORT_REASON, **read_values)
