"""Deleting records older than an organization's `retention_days`. Open calls and runs are never deleted."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import AuditEvent, Organization
from calls.effect_keys import EFFECT_PERIOD
from calls.models import OPEN_CALL_STATES, Call, CallState, Tally
from calls.windows.backfill import fill_organization
from calls.windows.totals import filter_buckets_before
from core.date_ranges import get_min_uuid7
from notifications.models import Delivery
from policies.models import Rule
from runs.models import OPEN_RUN_STATUSES, Run, Thread
from schedules.models import ExternalRun, Finding, Slot

BATCH_SIZE = 1000


def prune_old_records(org: Organization) -> bool:
    """Delete up to `BATCH_SIZE` records of each kind. Return whether more may remain."""
    if not org.retention_days:
        return False
    fill_organization(org.pk)  # tallies decide which calls to keep, so backfill them first
    now = timezone.now()
    cutoff = now - timedelta(days=org.retention_days)
    windows = Rule.objects.filter(org=org, active=True, window__isnull=False).values_list("window", flat=True)
    max_window = max(filter(None, windows), default=timedelta())
    calls = (
        Call.objects.filter(org=org, id__lt=get_min_uuid7(cutoff), finished_at__lt=cutoff)
        .exclude(state__in=[*OPEN_CALL_STATES, CallState.UNKNOWN])
        # An open run needs its calls in order not to repeat them, and a window needs those that it still counts.
        .exclude(run_id__in=Run.objects.filter(org=org, status__in=OPEN_RUN_STATUSES).values("pk"))
        .exclude(pk__in=Tally.objects.filter(rule__org=org, at__gt=now - max_window).values("call"))
        .exclude(effect_digest__isnull=False, finished_at__gte=now - EFFECT_PERIOD)
    )
    events = AuditEvent.objects.filter(org=org, is_notified=True).order_by("id")
    oldest_events = [pk for pk, at in events.values_list("pk", "at")[:BATCH_SIZE] if at < cutoff]
    expired_rows: dict[str, QuerySet[Any]] = {
        "calls": calls,
        "runs": Run.objects.filter(org=org, id__lt=get_min_uuid7(cutoff), finished_at__lt=cutoff),
        "threads": Thread.objects.filter(org=org, created_at__lt=cutoff, runs=None),
        "slots": Slot.objects.filter(standing_agent__org=org, at__lt=cutoff),
        # The last run stays, because it shows which fire is awaited.
        "external_runs": ExternalRun.objects.filter(external_schedule__org=org, at__lt=cutoff).filter(
            Exists(ExternalRun.objects.filter(external_schedule=OuterRef("external_schedule"), at__gt=OuterRef("at")))
        ),
        "findings": Finding.objects.filter(org=org, closed_at__lt=cutoff),
        "deliveries": Delivery.objects.filter(org=org, id__lt=get_min_uuid7(cutoff), due_at=None),
        "events": events.filter(pk__in=oldest_events),
    }
    with transaction.atomic():
        bucket_count = _delete_batch(filter_buckets_before(org.pk, min(cutoff, now - max_window)))
        deleted_counts = {kind: _delete_batch(rows) for kind, rows in expired_rows.items()}
        if any(count for kind, count in deleted_counts.items() if kind != "events"):
            record_event("organization.pruned", subject=org, by=None, before=cutoff, **deleted_counts)
    return BATCH_SIZE in (bucket_count, *deleted_counts.values())


def _delete_batch(rows: QuerySet[Any]) -> int:
    primary_keys = list(rows.values_list("pk", flat=True)[:BATCH_SIZE])
    rows.model._default_manager.filter(pk__in=primary_keys).only("pk").delete()
    return len(primary_keys)
