"""Reports a silent scheduler or missing workers from any process that is still alive, and pings an outside monitor."""

import asyncio
import logging
import threading
import time
from functools import partial
from uuid import UUID, uuid4

import httpx2
from django.conf import settings
from django.core.cache import cache
from django.db import connection
from django.db.models import Max
from django.utils import timezone

from accounts.models import Organization
from console.models import WorkerPulse
from console.operations.worker_heartbeat import count_live_workers
from core.event_loop import run_coroutine
from core.http_client import create_http_client
from core.leases import match_active_lease
from core.task_queue import EXECUTORS, QueueName
from notifications.delivery import deliver_batch, dispatch_deliveries
from notifications.models import Delivery
from notifications.outbox import create_deliveries
from schedules.cron import UTC_TIME_FORMAT
from schedules.findings import refresh_scheduler_finding, sync_findings
from schedules.models import Finding
from schedules.scheduler import SILENCE_THRESHOLD, get_silence_start

log = logging.getLogger(__name__)

DELIVERY_LOCK_KEY = "watchdog:delivery"
DELIVERY_LOCK_SECONDS = 120
PING_INTERVAL_SECONDS = 50  # under a minute, so that every tick from host cron pings
PING_TIMEOUT_SECONDS = 10


class Watchdog:
    def __init__(self) -> None:
        self.started_at = timezone.now()
        self.was_failing = False

    def check_installation(self) -> None:
        last_heartbeat = WorkerPulse.objects.aggregate(last=Max("at"))["last"] or self.started_at
        are_workers_missing = timezone.now() - last_heartbeat > SILENCE_THRESHOLD
        is_failing = are_workers_missing or get_silence_start() is not None
        # After a restart or a suspended host, every heartbeat is old until its process has run again.
        is_confirmed, self.was_failing = is_failing and self.was_failing, is_failing
        scope = Finding.objects.filter(kind=Finding.Kind.MISSING_WORKERS)
        alerted_org_ids = set(scope.filter(closed_at=None).values_list("org", flat=True))
        if not are_workers_missing:
            for org in Organization.objects.filter(pk__in=alerted_org_ids):
                sync_findings(org, scope, [])
        if not is_confirmed:
            return
        detail = f"No worker has run since {last_heartbeat:{UTC_TIME_FORMAT}}, so approved calls and runs wait."
        for org in Organization.objects.all():
            refresh_scheduler_finding(org)
            if are_workers_missing and org.pk not in alerted_org_ids:
                sync_findings(
                    org, scope, [Finding(kind=Finding.Kind.MISSING_WORKERS, subject="workers", detail=detail)]
                )
        _deliver_in_process()


def start_watchdog() -> threading.Event:
    """Check the installation on a daemon thread, until the returned event is set."""
    watchdog, stop_event = Watchdog(), threading.Event()

    def check_until_stopped() -> None:
        while not stop_event.wait(settings.WATCHDOG_SECONDS):
            try:
                watchdog.check_installation()
            except Exception:
                log.exception("The watchdog's check failed; it retries in %s s", settings.WATCHDOG_SECONDS)
            finally:
                connection.close()

    threading.Thread(target=check_until_stopped, name="watchdog", daemon=True).start()
    return stop_event


def ping_heartbeat_url() -> None:
    """Periodic job. It needs the database, the scheduler and a worker, so the monitor notices the loss of any."""
    key = "watchdog:ping"
    if settings.HEARTBEAT_URL and not cache.has_key(key) and cache.add(key, True, PING_INTERVAL_SECONDS):
        run_coroutine(_send_ping(settings.HEARTBEAT_URL))


async def _send_ping(url: str) -> None:
    try:
        async with (
            asyncio.timeout(PING_TIMEOUT_SECONDS),
            create_http_client(opened=url, timeout=PING_TIMEOUT_SECONDS) as http,
            http.stream("GET", url) as response,
        ):
            if not response.is_success:
                log.warning("COUNTERSIGN_HEARTBEAT_URL answered HTTP %s", response.status_code)
    except (httpx2.HTTPError, TimeoutError) as error:  # its message could contain the secret URL
        log.warning("COUNTERSIGN_HEARTBEAT_URL cannot be reached: %s", type(error).__name__)


def _deliver_in_process() -> None:
    """Send the due notifications without the broker or a worker. One process does so at a time."""
    if not cache.add(DELIVERY_LOCK_KEY, True, DELIVERY_LOCK_SECONDS):
        return
    try:
        create_deliveries()
        batches = [] if count_live_workers() else _take_queued_batches()
        dispatch_deliveries(start_batch=batches.append)
        executor = EXECUTORS[QueueName.NOTIFICATIONS]
        for batch in batches:
            executor.submit(partial(deliver_batch, batch))
        executor.join_threads(time.monotonic() + DELIVERY_LOCK_SECONDS)
    finally:
        cache.delete(DELIVERY_LOCK_KEY)


def _take_queued_batches() -> list[UUID]:
    """Give a new id to each batch that a tick queued for a worker, so that a returning worker skips it."""
    leased = Delivery.objects.filter(match_active_lease(), batch__isnull=False)
    new_ids = {batch: uuid4() for batch in leased.values_list("batch", flat=True).distinct()}
    return [new_id for batch, new_id in new_ids.items() if leased.filter(batch=batch).update(batch=new_id)]
