"""Forwards a call to the process that owns its session. The database is the transport, so no broker is needed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import InterfaceError, OperationalError
from django.utils import timezone

from calls.outcomes import DeliveryStatus, Outcome
from catalog.models import ForwardedCall
from core import event_loop
from core.event_loop import run_shielded
from core.leases import get_lease_expiry, is_lease_active, match_active_lease, renew_lease, renew_until_cancelled

log = logging.getLogger(__name__)

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.02, 0.2
MAX_CLAIMED_AT_ONCE = 100
DATABASE_ERRORS = (OperationalError, InterfaceError)

Handler = Callable[[UUID, dict[str, Any]], Awaitable[Outcome]]


async def forward_call(owner_id: UUID, connection_id: UUID, request: dict[str, Any]) -> Outcome | None:
    """Wait for process `owner_id` to send `request`. Return None if it was not sent and can no longer be sent."""
    # The deadline is shorter than the rest of the attempt's lease, so an abandoned attempt is not sent afterwards.
    lease_expires_at = get_lease_expiry(settings.LEASE / 3)
    row = ForwardedCall(
        owner_id=owner_id, connection_id=connection_id, request=request, lease_expires_at=lease_expires_at
    )
    interval = MIN_POLL_SECONDS
    try:
        await event_loop.run_in_thread(row.save, force_insert=True)
        while True:
            await asyncio.sleep(interval)
            interval = min(interval * 1.2, MAX_POLL_SECONDS)
            with suppress(*DATABASE_ERRORS):
                is_finished, outcome = await event_loop.run_in_thread(_poll_outcome, row.pk)
                if is_finished:
                    return outcome
    finally:
        with suppress(*DATABASE_ERRORS):  # the sweep deletes it otherwise
            await run_shielded(event_loop.run_in_thread(ForwardedCall.objects.filter(pk=row.pk).delete))


async def serve_calls(owner_id: UUID, handler: Handler, is_needed: Callable[[], bool]) -> None:
    """Send the calls that are forwarded to `owner_id`, for as long as `is_needed()`."""
    interval, tasks = MAX_POLL_SECONDS, set[asyncio.Task[None]]()
    while is_needed():
        interval = min(interval * 1.1, MAX_POLL_SECONDS)
        with suppress(*DATABASE_ERRORS):
            for row in await event_loop.run_in_thread(_claim_calls, owner_id):
                interval = MIN_POLL_SECONDS
                tasks.add(task := asyncio.create_task(run_shielded(_execute_call(row, handler))))
                task.add_done_callback(tasks.discard)
        await asyncio.sleep(interval)


def delete_abandoned_calls() -> None:
    abandoned = ForwardedCall.objects.filter(lease_expires_at__lt=timezone.now() - 10 * settings.LEASE)
    if abandoned.exists():  # a DELETE on every tick would take SQLite's write lock
        abandoned.delete()


def _poll_outcome(pk: UUID) -> tuple[bool, Outcome | None]:
    rows = ForwardedCall.objects.filter(pk=pk)
    row = rows.defer("request").first()
    if row and row.outcome:
        return True, Outcome(**row.outcome | {"delivery": DeliveryStatus(row.outcome["delivery"])})
    if row and is_lease_active(row.lease_expires_at):
        return False, None
    if row and not row.claimed:
        deleted_count, _ = rows.filter(claimed=False).delete()
        return bool(deleted_count), None
    return True, Outcome.from_failure(
        DeliveryStatus.UNANSWERED, "The process that owned its session stopped while sending it."
    )


def _claim_calls(owner_id: UUID) -> list[ForwardedCall]:
    pending = ForwardedCall.objects.filter(match_active_lease(), owner_id=owner_id, claimed=False)
    rows = list(pending.order_by("id")[:MAX_CLAIMED_AT_ONCE])
    return [row for row in rows if renew_lease(pending.filter(pk=row.pk), claimed=True)]


async def _execute_call(row: ForwardedCall, handler: Handler) -> None:
    rows = ForwardedCall.objects.filter(pk=row.pk)
    renewal = asyncio.create_task(renew_until_cancelled(rows, str(row)))
    try:
        outcome = await handler(row.connection_id, row.request)
        while True:  # the outcome exists only in this process, so it is kept through a database outage
            with suppress(*DATABASE_ERRORS):
                await event_loop.run_in_thread(rows.update, outcome=asdict(outcome))
                return
            await asyncio.sleep(0.5)
    except Exception:
        log.exception("The outcome of %s was not recorded; its lease will expire", row)
    finally:
        renewal.cancel()
