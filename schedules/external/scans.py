"""Storing the scheduler entries that `countersign-client scan` reports."""

from dataclasses import dataclass
from typing import Annotated

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone as clock
from pydantic import Field

from accounts.audit import record_event
from accounts.models import Member
from core.exceptions import TooLargeError, UserFacingError
from core.validation import Label, Lowercased, StrictModel, Text
from schedules.cron import CronSchedule, resolve_timezone
from schedules.findings import refresh_findings
from schedules.models import ExternalSchedule, SchedulerEntry

MAX_ENTRIES_PER_SCAN = 5000
MAX_ENTRIES_PER_ORGANIZATION = 50_000
COMPARED_FIELDS = ("code", "cron", "timezone", "suspended")


class ScannedEntry(StrictModel):
    code: Annotated[Text, Lowercased, Field(min_length=1, max_length=253)]
    schedule: Text = Field(max_length=1000)
    timezone: Label = "UTC"
    suspended: bool = False
    location: Text = Field("", max_length=2000)
    expression: Text = Field("", max_length=1000)


class ScanReport(StrictModel):
    source: Text = Field(min_length=1, max_length=500, description="A name that is the same on every scan.")
    scheduler: SchedulerEntry.Scheduler
    complete: bool = Field(description="Only a complete scan marks the entries that it lacks as removed.")
    entries: list[ScannedEntry] = Field(max_length=MAX_ENTRIES_PER_SCAN)


@dataclass(frozen=True)
class ScanOutcome:
    matched: list[str]
    undeclared: list[str]
    errors: list[str]


def record_scan(report: ScanReport, *, by: Member) -> ScanOutcome:
    """Replace the entries of `report.source`. An invalid entry is reported, and makes the scan incomplete."""
    org, now = by.org, clock.now()
    entries, errors = _parse_entries(report, by.org_id)
    codes = {entry.code for entry in entries}
    with transaction.atomic():
        org.lock_row()
        schedules = ExternalSchedule.objects.filter(org=org, active=True)
        stored = SchedulerEntry.objects.filter(org=org, source=report.source)
        before = set(stored.filter(removed_at=None).values_list(*COMPARED_FIELDS))
        stored.filter(code__in=codes).delete()
        if report.complete and not errors:
            stored.exclude(code__in=schedules.values("code")).delete()
            stored.filter(removed_at=None).update(removed_at=now)
        if SchedulerEntry.objects.filter(org=org).count() + len(entries) > MAX_ENTRIES_PER_ORGANIZATION:
            raise TooLargeError(
                f"An organization can have at most {MAX_ENTRIES_PER_ORGANIZATION:,} scanned entries.",
                code="too_many_scheduler_entries",
            )
        SchedulerEntry.objects.bulk_create(entries, batch_size=500)
        after = set(stored.filter(removed_at=None).values_list(*COMPARED_FIELDS))
        if changed_codes := sorted({values[0] for values in before ^ after}):
            record_event("scheduler_entries.changed", subject=org, by=by, source=report.source, codes=changed_codes)
        # Its findings quote the locations, which change when a line moves.
        schedules.filter(code__in={*codes, *changed_codes}).update(review_at=now)
        declared_codes = set(schedules.values_list("code", flat=True))
    refresh_findings(org)
    return ScanOutcome(sorted(codes & declared_codes), sorted(codes - declared_codes), errors)


def get_undeclared_entries(org_id: int) -> QuerySet[SchedulerEntry]:
    declared_codes = ExternalSchedule.objects.filter(org=org_id, active=True).values("code")
    return SchedulerEntry.objects.filter(org=org_id, removed_at=None).exclude(code__in=declared_codes)


def _parse_entries(report: ScanReport, org_id: int) -> tuple[list[SchedulerEntry], list[str]]:
    entries, errors, now = [], [], clock.now()
    for index, entry in enumerate(report.entries):
        try:
            timing = CronSchedule(" ".join(entry.schedule.split()), resolve_timezone(entry.timezone))
            if timing.error:
                raise UserFacingError(timing.error, code="schedule_invalid")
        except UserFacingError as error:
            errors.append(f"{entry.location or f'entries.{index}'}: {error}")
            continue
        entries.append(
            SchedulerEntry(
                org_id=org_id,
                source=report.source,
                scheduler=report.scheduler,
                cron=timing.cron,
                timezone=timing.timezone,
                scanned_at=now,
                **entry.model_dump(include={"code", "suspended", "location", "expression"}),
            )
        )
    return entries, errors
