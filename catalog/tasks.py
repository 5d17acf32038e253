"""Periodic health checks of servers."""

import logging
from datetime import timedelta
from threading import BoundedSemaphore

from celery import shared_task
from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from catalog.models import Server
from catalog.sync import check_server
from core.exceptions import UserFacingError
from core.leases import hold_lease, match_active_lease
from core.task_queue import enqueue_task

log = logging.getLogger(__name__)

MAX_CONCURRENT_CHECKS = 4  # unresponsive servers occupy at most this many maintenance threads

_check_slots = BoundedSemaphore(MAX_CONCURRENT_CHECKS)


def get_due_servers() -> QuerySet[Server]:
    servers = Server.objects.filter(active=True, next_check_at__lte=timezone.now()).exclude(match_active_lease())
    return servers.exclude(kind__in=(Server.Kind.BUILT_IN, Server.Kind.CLIENT)).exclude(
        kind=Server.Kind.LOCAL, host_approved=False
    )


def enqueue_server_checks() -> None:
    for _ in range(get_due_servers()[:MAX_CONCURRENT_CHECKS].count()):
        enqueue_task("catalog.check_servers")


@shared_task(name="catalog.check_servers")
def check_servers() -> None:
    """Check the due servers one after another, each under a lease."""
    if not _check_slots.acquire(blocking=False):
        return
    try:
        while server := get_due_servers().order_by("next_check_at").first():
            with hold_lease(get_due_servers(), server.pk) as is_acquired:
                if is_acquired:
                    _check_and_reschedule(server)
    finally:
        _check_slots.release()


def _check_and_reschedule(server: Server) -> None:
    # Set first, so that a check that fails without recording the server's health is not repeated immediately.
    next_check_at = timezone.now() + timedelta(seconds=settings.SYNC_SECONDS)
    Server.objects.filter(pk=server.pk).update(next_check_at=next_check_at)
    try:
        check_server(server)
    except UserFacingError as error:
        log.info("The check of %s failed: %s", server, error)
