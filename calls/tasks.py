"""The task that backfills rolling windows, and the periodic job for upstream sessions."""

from celery import shared_task

from calls.sessions.registry import end_sessions
from calls.windows.backfill import fill_organization
from catalog.models import UpstreamSession
from core.leases import match_expired_lease


@shared_task(name="calls.fill_windows")
def fill_windows(org_id: str) -> None:
    fill_organization(int(org_id))


def end_expired_sessions() -> None:
    """End the upstream sessions whose owning process has stopped renewing their leases."""
    end_sessions(UpstreamSession.objects.filter(match_expired_lease()))
