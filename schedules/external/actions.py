"""Creating, changing, reconciling and removing external schedules outside a file."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone

from accounts.audit import record_event, update_and_record
from accounts.models import Member
from core.exceptions import ConflictError, UserFacingError
from schedules.external.definitions import ExternalScheduleDefinition, serialize_external_schedule
from schedules.external.evidence import load_evidence
from schedules.external.reconciliation import get_declarable_schedule
from schedules.findings import review_external_schedules
from schedules.models import ExternalSchedule, SchedulerEntry, generate_check_in_secret


def create_external_schedule(definition: ExternalScheduleDefinition, *, by: Member) -> ExternalSchedule:
    values = definition.to_field_values()
    with transaction.atomic():
        by.org.lock_row()
        same_code = ExternalSchedule.objects.filter(org=by.org, code=definition.code)
        same_code.filter(active=False, overridden=False).delete()
        if existing := same_code.first():
            raise ConflictError(
                f"There is already an external schedule {existing}. Pick another code."
                if existing.active
                else f"{existing} was removed, but the organization's file still declares it.",
                code="external_schedule_code_taken",
            )
        schedule = ExternalSchedule.objects.create(org=by.org, **values)
        declaration = serialize_external_schedule(schedule)
        record_event("external_schedule.added", subject=schedule, by=by, declaration=declaration)
        review_external_schedules(by.org, ExternalSchedule.objects.filter(pk=schedule.pk))
    return schedule


def update_external_schedule(schedule: ExternalSchedule, definition: ExternalScheduleDefinition, *, by: Member) -> None:
    if definition.code != schedule.code:
        raise UserFacingError(
            f"The code of {schedule} cannot be changed, because its scheduler's entries refer to it.",
            code="external_schedule_code_immutable",
        )
    values = definition.to_field_values()
    with _update_atomically(schedule):
        update_and_record("external_schedule.changed", schedule, by=by, **values)


def remove_external_schedule(schedule: ExternalSchedule, *, by: Member) -> None:
    """Delete `schedule`. One that a file declares is only deactivated, because the file's value can be restored."""
    with transaction.atomic():
        with _update_atomically(schedule):
            update_and_record("external_schedule.removed", schedule, by=by, active=False)
        if not schedule.source:
            schedule.delete()


def declare_effective_schedule(schedule: ExternalSchedule, *, by: Member) -> None:
    """Resolve a mismatch by declaring the time that fires."""
    with _update_atomically(schedule):
        (evidence,) = load_evidence([schedule])
        if not evidence.mismatch:
            raise ConflictError(
                f"Nothing was changed: {schedule} already fires when it is declared to.",
                code="schedule_already_matches",
            )
        timing = get_declarable_schedule(evidence)
        if timing is None:
            raise ConflictError(
                f"Nothing was changed: no single cron expression agrees with the entries and runs of {schedule}.",
                code="schedule_not_declarable",
            )
        update_and_record(
            "schedule.reconciled", schedule, by=by, declared_cron=timing.cron, declared_timezone=timing.timezone
        )


def rotate_check_in_url(schedule: ExternalSchedule, *, by: Member) -> None:
    with _update_atomically(schedule):
        schedule.check_in_secret = generate_check_in_secret()
        schedule.save(update_fields=["check_in_secret"])
        record_event("external_schedule.url_rotated", subject=schedule, by=by)


def clear_scheduler_entries(schedule: ExternalSchedule, *, by: Member) -> None:
    """Delete the scanned entries, such as those of a retired host. The next scan restores the ones that exist."""
    with _update_atomically(schedule):
        entry_count, _ = SchedulerEntry.objects.filter(org=schedule.org_id, code=schedule.code).delete()
        if entry_count:
            record_event("external_schedule.entries_cleared", subject=schedule, by=by, entry_count=entry_count)


@contextmanager
def _update_atomically(schedule: ExternalSchedule) -> Iterator[None]:
    """Lock and reload `schedule`, and refresh its findings after the block."""
    org, row = schedule.org, ExternalSchedule.objects.filter(pk=schedule.pk)
    with transaction.atomic():
        org.lock_row()
        if not row.filter(active=True).update(review_at=timezone.now()):
            raise ConflictError(f"Nothing was changed: {schedule} was removed.", code="external_schedule_removed")
        schedule.refresh_from_db()
        yield
        review_external_schedules(org, row)
        schedule.refresh_from_db()
