"""What is known about an external schedule: its declared, scheduled and observed times, and its recent runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import OuterRef, Q, Subquery
from django.utils import timezone

from schedules.external.offsets import EARLY_TOLERANCE, MAX_OBSERVATIONS, Observation, Offset
from schedules.external.timing import CombinedTiming
from schedules.models import ExternalRun, ExternalSchedule, SchedulerEntry

# GitHub documents that it delays scheduled workflows under load.
JITTER_BY_SCHEDULER = {SchedulerEntry.Scheduler.GITHUB_ACTIONS.value: timedelta(minutes=30)}


@dataclass(frozen=True)
class Evidence:
    schedule: ExternalSchedule
    entries: list[SchedulerEntry]
    runs: list[ExternalRun]  # the oldest first
    now: datetime

    @property
    def present_entries(self) -> list[SchedulerEntry]:
        return [entry for entry in self.entries if not entry.removed_at]

    @property
    def active_entries(self) -> list[SchedulerEntry]:
        return [entry for entry in self.present_entries if not entry.suspended]

    @property
    def is_stopped(self) -> bool:
        """Whether every known entry is suspended or removed."""
        return bool(self.entries) and not self.active_entries

    @property
    def declared(self) -> CombinedTiming:
        return CombinedTiming((self.schedule.declared,))

    @cached_property
    def scheduled(self) -> CombinedTiming | None:
        entries = self.active_entries or self.present_entries
        return CombinedTiming.from_schedules(entry.timing for entry in entries) if entries else None

    @property
    def baseline(self) -> CombinedTiming:
        """The timing that runs are compared with."""
        return self.scheduled or self.declared

    @property
    def offset(self) -> Offset | None:
        duration = self.schedule.observed_offset
        return Offset(duration, self.schedule.observed_timezone) if duration else None

    @property
    def observed(self) -> CombinedTiming | None:
        """The timing of the runs, if it differs steadily from `baseline`."""
        return self.offset.apply_to(self.baseline) if self.offset else None

    @property
    def effective(self) -> CombinedTiming:
        """When the job really fires, by the most direct evidence."""
        return self.observed or self.baseline

    @property
    def scheduled_differs(self) -> bool:
        return self.scheduled is not None and not self.scheduled.agrees_with(self.declared, self.now)

    @property
    def mismatch(self) -> bool:
        return self.offset is not None or self.scheduled_differs

    @property
    def next_fire_at(self) -> datetime | None:
        return None if self.is_stopped else self.effective.get_next_fire(self.now)

    @property
    def last_run(self) -> ExternalRun | None:
        return self.runs[-1] if self.runs else None

    @property
    def scheduler_jitter(self) -> timedelta:
        jitters = (JITTER_BY_SCHEDULER.get(entry.scheduler, timedelta(0)) for entry in self.present_entries)
        return max(jitters, default=timedelta(0))

    @property
    def observations(self) -> list[Observation]:
        max_runtime = max(self.schedule.runtime_limit, self.schedule.grace)
        return [
            Observation(run.at, timedelta(0) if run.has_start else max_runtime)
            for run in self.runs
            if run.at >= self.schedule.baseline_since
        ]

    @property
    def expects_check_ins(self) -> bool:
        """False for a job that is stopped, or that is only scanned and has never checked in."""
        return not self.is_stopped and (self.schedule.last_check_in_at is not None or not self.entries)

    @property
    def check_in_timeout(self) -> timedelta:
        """How long after a fire its first check-in may arrive."""
        reports_only_exits = self.last_run is not None and not self.last_run.has_start
        return max(self.schedule.grace, self.schedule.runtime_limit) if reports_only_exits else self.schedule.grace

    @property
    def awaited_fire(self) -> datetime | None:
        """The first fire that no check-in has followed."""
        if not self.expects_check_ins:
            return None
        since = self.schedule.baseline_since
        return self.effective.get_next_fire(max(since, self.last_run.at + EARLY_TOLERANCE) if self.last_run else since)

    def get_run_state(self, run: ExternalRun) -> str:
        if run.exit_status:
            return "failed"
        if run.has_start and (run.finished_at or self.now) - run.at >= self.schedule.runtime_limit:
            return "overran"
        return "ok" if run.finished_at else "running"


def load_evidence(schedules: Sequence[ExternalSchedule], run_count: int = MAX_OBSERVATIONS) -> list[Evidence]:
    """Load the entries and the last `run_count` runs of `schedules`, of one organization, in three queries."""
    if not schedules:
        return []
    entries_by_code, runs_by_id, now = defaultdict(list), defaultdict(list), timezone.now()
    entries = SchedulerEntry.objects.filter(org=schedules[0].org_id, code__in=[row.code for row in schedules])
    for entry in entries.order_by("source", "id"):
        entries_by_code[entry.code].append(entry)
    newest = ExternalRun.objects.filter(external_schedule=OuterRef("pk")).order_by("-at").values("at")
    cutoffs = ExternalSchedule.objects.filter(pk__in=[row.pk for row in schedules]).values_list(
        "pk", Subquery(newest[run_count - 1 : run_count])
    )
    recent = Q(external_schedule__in=[pk for pk, cutoff in cutoffs if not cutoff])
    for pk, cutoff in cutoffs:
        recent |= Q(external_schedule=pk, at__gte=cutoff) if cutoff else Q()
    for run in ExternalRun.objects.filter(recent).order_by("at", "id"):
        runs_by_id[run.external_schedule_id].append(run)
    return [Evidence(row, entries_by_code[row.code], runs_by_id[row.pk], now) for row in schedules]
