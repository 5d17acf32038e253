"""Rows and timeline tracks of external schedules, for the pages that also list standing agents."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from schedules.cron import DAY, MINUTE
from schedules.external.evidence import Evidence, load_evidence
from schedules.external.offsets import EARLY_TOLERANCE
from schedules.models import ExternalRun, ExternalSchedule, Finding
from schedules.overview import (
    RECENT_SLOT_COUNT,
    TONE_BY_STATE,
    TimelineTrack,
    build_track,
    get_fire_times,
    get_unhealthy_finding,
)


@dataclass(frozen=True)
class ExternalScheduleRow:
    evidence: Evidence
    findings: list[Finding]

    @property
    def recent_runs(self) -> list[tuple[ExternalRun, str, str]]:
        """(run, state, tone) for each run, the oldest first."""
        states = [(run, self.evidence.get_run_state(run)) for run in self.evidence.runs]
        return [(run, state, TONE_BY_STATE.get(state, "bad")) for run, state in states]

    @property
    def unhealthy_reason(self) -> str:
        return get_unhealthy_finding(self.findings)


def build_external_rows(
    schedules: Sequence[ExternalSchedule], run_count: int = RECENT_SLOT_COUNT
) -> list[ExternalScheduleRow]:
    findings = defaultdict(list)
    for finding in Finding.objects.filter_open().filter(external_schedule__in=schedules).order_by("id"):
        findings[finding.external_schedule_id].append(finding)
    return [
        ExternalScheduleRow(evidence, findings[evidence.schedule.pk])
        for evidence in load_evidence(schedules, run_count)
    ]


def build_external_tracks(schedules: Sequence[ExternalSchedule], start: datetime, *, past: bool) -> list[TimelineTrack]:
    """Return tracks for the 24 hours from `start`: of runs and missed fires if `past`, or else of due fires."""
    runs_by_id = defaultdict(list)
    if past:
        runs = ExternalRun.objects.filter(external_schedule__in=schedules, at__gte=start - EARLY_TOLERANCE)
        for run in runs.defer("declared_tools", "called_tools").order_by("at"):
            runs_by_id[run.external_schedule_id].append(run)
    tracks = []
    for evidence in load_evidence(schedules, 1):
        fires = [] if evidence.is_stopped else get_fire_times(evidence.effective, start, start + DAY - MINUTE)
        states = _get_past_states(evidence, fires, runs_by_id[evidence.schedule.pk]) if past else None
        spans = [(at, at, state, 1) for at, state in ([(at, "due") for at in fires] if states is None else states)]
        tracks.append(build_track(evidence.schedule, start, spans))
    return tracks


def _get_past_states(evidence: Evidence, fires: list[datetime], runs: list[ExternalRun]) -> list[tuple[datetime, str]]:
    states, run_times = [(run.at, evidence.get_run_state(run)) for run in runs], [run.at for run in runs]
    if not evidence.expects_check_ins:
        return states
    # A fire is missed if no run began between it and the next one.
    run_indexes = [*(bisect_left(run_times, fire - EARLY_TOLERANCE) for fire in fires), len(runs)]
    last_due = evidence.now - evidence.check_in_timeout
    return states + [
        (fire, "missed")
        for index, fire in enumerate(fires)
        if evidence.schedule.baseline_since < fire <= last_due and run_indexes[index] == run_indexes[index + 1]
    ]
