"""Attempts to send a recorded call: the lease, the outcome and the retry decision."""

import asyncio
import logging
from datetime import datetime, timedelta
from http import HTTPStatus
from uuid import UUID

from django.db import InterfaceError, OperationalError, transaction
from django.utils import timezone

from calls.client_execution import end_abandoned_call
from calls.ledger import transition_call
from calls.models import Attempt, Call, CallState
from calls.outcomes import DeliveryStatus, Outcome
from calls.provenance import digest_result
from calls.sender import OutgoingCall, send_call
from calls.sessions.registry import SessionRequest, handle_lost_session
from calls.signals import pre_send_checks
from catalog.clients.encoding import IdempotencyKey
from catalog.models import RetryMode, Tool
from core import event_loop
from core.crypto import compute_keyed_digest
from core.fields import sanitize_text
from core.leases import get_lease_expiry, is_lease_active, match_expired_lease, renew_until_cancelled
from policies.callers import Route
from policies.snapshot import PolicySnapshot

log = logging.getLogger(__name__)

# Services forget idempotency keys after 24 hours, so the last attempt has to start before that.
RETRY_PERIOD = timedelta(hours=23)
MAX_RETRY_DELAY = timedelta(minutes=15)
OUTCOME_SAVE_TIMEOUT = timedelta(minutes=5)
RETRYABLE_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)


def begin_attempt(call: Call, tool: Tool) -> bool:
    """Claim an approved call and record the attempt. False if another worker was first."""
    now = timezone.now()
    number = (call.attempt or 0) + 1
    with transaction.atomic():
        claimed = transition_call(
            call,
            CallState.RUNNING,
            attempt=number,
            lease_expires_at=get_lease_expiry(),
            first_attempt_at=call.first_attempt_at or now,
            retry=call.retry or ({"mode": RetryMode.INHERENT.value} if tool.is_read else tool.approval_retry),
            idempotency_key=call.idempotency_key or compute_keyed_digest("idempotency", str(call.pk))[:32],
        )
        if claimed:
            Attempt.objects.create(call=call, number=number, started_at=now)
    return claimed


async def perform_attempt(snapshot: PolicySnapshot, call: Call) -> Outcome:
    """Send the attempt that `begin_attempt` recorded, and record its outcome."""
    leased_call = Call.objects.filter(pk=call.pk, state=CallState.RUNNING, attempt=call.attempt)
    renewal = asyncio.create_task(renew_until_cancelled(leased_call, f"call {call.pk}"))
    try:
        if reason := await _run_pre_send_checks(snapshot, call):
            outcome = Outcome.from_failure(DeliveryStatus.NOT_SENT, reason)
        elif not is_lease_active(call.lease_expires_at):  # the call may already have been reported as unknown
            outcome = Outcome.from_failure(DeliveryStatus.NOT_SENT, "The process stalled before sending it.")
        else:
            tool, bypass_cache = snapshot.tools[call.tool], call.route == Route.CONSOLE
            arguments, key = call.full_arguments, _get_idempotency_key(call)
            session = SessionRequest.from_call(call)
            outcome = await send_call(
                OutgoingCall(
                    snapshot,
                    call.member_id,
                    call.agent,
                    tool,
                    arguments,
                    key,
                    bypass_cache,
                    call.on_behalf_of_id,
                    session,
                )
            )
        await _save_outcome(call, outcome)
    finally:
        renewal.cancel()
    return outcome


def finish_attempt(call_id: UUID, number: int, outcome: Outcome) -> None:
    """Record the outcome of attempt `number`. It changes the call only if no later attempt has begun."""
    with transaction.atomic():
        call = Call.objects.select_for_update().get(pk=call_id)
        Attempt.objects.filter(call=call, number=number).update(
            delivery=outcome.delivery, detail=sanitize_text(outcome.detail)
        )
        # A success that arrives after the lease expired is recorded, which avoids a retry or a manual decision.
        late_success = outcome.succeeded and call.state != CallState.SUCCEEDED
        if call.attempt != number or not (call.state == CallState.RUNNING or late_success):
            return
        if outcome.session_lost:
            handle_lost_session(call)
            return
        state, due_at = get_next_state(call, outcome, timezone.now())
        plain_read = call.side_effects == "read" and call.verdict == "run"
        may_have_acted = state == CallState.FAILED and outcome.tool_error and call.side_effects != "read"
        transition_call(
            call,
            state,
            due_at=due_at,
            may_have_acted=may_have_acted or None,
            reason=sanitize_text(f"{outcome.detail} It may have taken effect." if may_have_acted else outcome.detail),
            has_unanswered_attempt=call.side_effects != "read"
            and (call.has_unanswered_attempt or outcome.delivery == DeliveryStatus.UNANSWERED),
            result=None if due_at or plain_read else outcome.result,
            result_digests=digest_result(call.org_id, outcome.result) if call.side_effects == "read" else None,
        )


def abandon_attempt(call_id: UUID) -> None:
    """Count an attempt as unanswered, unless its sender has answered or renewed the lease after all."""
    if client_call := Call.objects.filter(pk=call_id, client_executed=True).first():
        end_abandoned_call(client_call)
        return
    with transaction.atomic():
        expired = Call.objects.select_for_update().filter(match_expired_lease(), state=CallState.RUNNING)
        if number := expired.filter(pk=call_id).values_list("attempt", flat=True).first():
            finish_attempt(
                call_id,
                number,
                Outcome.from_failure(DeliveryStatus.UNANSWERED, "The process that was sending it stopped."),
            )


def get_next_state(call: Call, outcome: Outcome, now: datetime) -> tuple[CallState, datetime | None]:
    """Return the call's state after an attempt, and the time of the next attempt if there is one."""
    if outcome.succeeded:
        return CallState.SUCCEEDED, None
    if call.side_effects == "read":
        return CallState.FAILED, None
    retry_at = now + min(timedelta(seconds=2 ** min((call.attempt or 1) - 1, 20)), MAX_RETRY_DELAY)
    if _is_retryable(call, outcome) and retry_at < (call.first_attempt_at or now) + RETRY_PERIOD:
        return CallState.APPROVED, retry_at
    may_have_acted = call.has_unanswered_attempt or outcome.delivery == DeliveryStatus.UNANSWERED
    return CallState.UNKNOWN if may_have_acted else CallState.FAILED, None


def _is_retryable(call: Call, outcome: Outcome) -> bool:
    if outcome.delivery == DeliveryStatus.NOT_SENT:
        return True
    if call.retry["mode"] == RetryMode.UNSAFE:
        return False
    # HTTP 409 means that the first request with this idempotency key is still in progress.
    is_in_progress = outcome.status == HTTPStatus.CONFLICT and bool(
        call.has_unanswered_attempt and _get_idempotency_key(call)
    )
    return outcome.delivery == DeliveryStatus.UNANSWERED or outcome.status in RETRYABLE_STATUSES or is_in_progress


def _get_idempotency_key(call: Call) -> IdempotencyKey | None:
    if call.retry["mode"] == RetryMode.IDEMPOTENCY_KEY and call.idempotency_key:
        return IdempotencyKey(call.retry["key_location"], call.retry["key_name"], call.idempotency_key)
    return None


async def _run_pre_send_checks(snapshot: PolicySnapshot, call: Call) -> str | None:
    try:
        for check in pre_send_checks:
            if reason := await check(snapshot, call):
                return reason
    except Exception:  # otherwise the lease would expire, and an unsent call would be reported as unknown
        log.exception("A check before sending call %s failed", call.pk)
        return "It could not be checked. The server's log says why."
    return None


async def _save_outcome(call: Call, outcome: Outcome) -> None:
    """Retry for up to `OUTCOME_SAVE_TIMEOUT` during a database outage, because only this process has `outcome`."""
    deadline = timezone.now() + OUTCOME_SAVE_TIMEOUT
    while True:
        try:
            return await event_loop.run_in_thread(finish_attempt, call.pk, call.attempt or 0, outcome)
        except (OperationalError, InterfaceError):
            if timezone.now() > deadline:
                raise
            await asyncio.sleep(0.5)
