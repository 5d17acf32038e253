"""Leases on database rows, stored in the nullable column `lease_expires_at`.

A process acquires a lease with a conditional update and renews it while it works on the row. If the process dies, the
lease expires and a periodic job hands the row to another worker. Where a previous holder must not write any more, the
caller includes a fencing value in `rows`, such as a call's `attempt`, a run's `claim` or a delivery's `batch`.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import DatabaseError, InterfaceError
from django.db.models import Q, QuerySet
from django.utils import timezone

from core.event_loop import get_event_loop, run_in_thread

log = logging.getLogger(__name__)


def get_lease_expiry(duration: timedelta | None = None) -> datetime:
    """Return when a lease that starts now expires. `duration` defaults to `settings.LEASE`."""
    return timezone.now() + (duration or settings.LEASE)


def match_active_lease() -> Q:
    return Q(lease_expires_at__gt=timezone.now())


def match_expired_lease() -> Q:
    """Match rows whose holder neither renewed nor released the lease. Rows without a lease do not match."""
    return Q(lease_expires_at__lte=timezone.now())


def is_lease_active(expires_at: datetime | None) -> bool:
    return expires_at is not None and expires_at > timezone.now()


def acquire_lease(rows: QuerySet[Any], duration: timedelta | None = None, **values: Any) -> int:
    """Lease those of `rows` that have no active lease, set `values` on them, and return their count."""
    return rows.exclude(match_active_lease()).update(lease_expires_at=get_lease_expiry(duration), **values)


def renew_lease(rows: QuerySet[Any], **values: Any) -> int:
    """Extend the leases of `rows` that have not been released, set `values` on them, and return their count."""
    return rows.filter(lease_expires_at__isnull=False).update(lease_expires_at=get_lease_expiry(), **values)


def release_lease(rows: QuerySet[Any], **values: Any) -> int:
    return rows.update(lease_expires_at=None, **values)


async def renew_until_cancelled(rows: QuerySet[Any], label: str) -> None:
    """Renew the lease three times in each `settings.LEASE`. `label` identifies `rows` in the log."""
    while True:
        await asyncio.sleep(settings.LEASE.total_seconds() / 3)
        try:
            await run_in_thread(renew_lease, rows)
        except (DatabaseError, InterfaceError) as error:
            log.warning("The lease of %s was not renewed: %s", label, error)


@contextmanager
def renew_in_background(rows: QuerySet[Any], label: str) -> Iterator[None]:
    """Renew the lease on the event loop while the block runs."""
    renewal = Context().run(asyncio.run_coroutine_threadsafe, renew_until_cancelled(rows, label), get_event_loop())
    try:
        yield
    finally:
        renewal.cancel()


@contextmanager
def hold_lease(candidates: QuerySet[Any], pk: object) -> Iterator[bool]:
    """Lease row `pk` for the block if it is among `candidates`, and yield whether the lease was acquired.

    If the block raises, the lease is left to expire, which delays the next attempt.
    """
    if not acquire_lease(candidates.filter(pk=pk)):
        yield False
        return
    row = candidates.model.objects.filter(pk=pk)
    with renew_in_background(row, f"{candidates.model.__name__} {pk}"):
        yield True
    release_lease(row)
