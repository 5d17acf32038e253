"""Rows for the standing agent list and tracks for the timeline, built with a fixed number of queries."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby

from django.db.models import OuterRef, Prefetch, Q, Subquery

from runs.models import FAILED_RUN_STATUSES, Run, RunStatus
from schedules.cron import DAY, MINUTE, CronSchedule
from schedules.external.timing import CombinedTiming
from schedules.models import ExternalSchedule, Finding, Schedule, Slot, StandingAgent

RECENT_SLOT_COUNT = 10
CELL_DURATION = timedelta(minutes=5)
CELL_COUNT = DAY // CELL_DURATION
# In ascending priority: a timeline cell with several slots gets the highest tone.
TONES = ("plain", "good", "busy", "wait", "bad")
TONE_BY_STATE = {"due": "plain", "ok": "good", "fired": "good", "queued": "busy", "running": "busy"}
TONE_BY_STATE |= dict.fromkeys(("waiting", "skipped", "no_tool_calls"), "wait")
LARGE_RUN_FIELDS = ("prompt", "steps", "output")


@dataclass(frozen=True)
class StandingAgentRow:
    standing_agent: StandingAgent
    last_run: Run | None
    slots: list[Slot]  # the oldest first
    findings: list[Finding]

    @property
    def recent_slots(self) -> list[tuple[Slot, str]]:
        return [(slot, TONE_BY_STATE.get(slot.state, "bad")) for slot in self.slots]

    @property
    def unhealthy_reason(self) -> str:
        """Why the standing agent is unhealthy, or "". A schedule mismatch is displayed separately."""
        if reason := get_unhealthy_finding(self.findings):
            return reason
        if self.last_run and self.last_run.status == RunStatus.REFUSED:
            return "Last run refused"
        if self.last_run and self.last_run.status in FAILED_RUN_STATUSES:
            return "Server unreachable" if self.last_run.unreachable else "Last run failed"
        return "" if self.standing_agent.armed else "Not armed"


@dataclass(frozen=True)
class TimelineMark:
    tone: str
    left: float  # in percent of the day
    width: float
    at: datetime


@dataclass(frozen=True)
class TimelineTrack:
    job: StandingAgent | ExternalSchedule
    marks: list[TimelineMark]
    counts: dict[str, int]  # slot count by state


def get_unhealthy_finding(findings: Sequence[Finding]) -> str:
    """Return the label of the first finding that is not a schedule mismatch, or ""."""
    return next(
        (finding.get_kind_display() for finding in findings if finding.kind != Finding.Kind.SCHEDULE_MISMATCH), ""
    )


def compare_upcoming_fires(
    effective: CronSchedule | CombinedTiming, declared: CronSchedule | CombinedTiming, now: datetime
) -> dict[str, list[tuple[datetime, bool]]]:
    """Return a reconcile page's context: the next fires of each timing, and whether the other lacks them."""
    effective_fires, declared_fires = effective.get_upcoming_fires(now), declared.get_upcoming_fires(now)
    return {
        "firing_times": [(at, at not in declared_fires) for at in effective_fires],
        "declared_times": [(at, at not in effective_fires) for at in declared_fires],
    }


def build_rows(standing_agents: Sequence[StandingAgent], slot_count: int = RECENT_SLOT_COUNT) -> list[StandingAgentRow]:
    ids = [standing_agent.pk for standing_agent in standing_agents]
    runs = Run.objects.defer(*LARGE_RUN_FIELDS).in_bulk(
        filter(None, (standing_agent.schedule.last_run_id for standing_agent in standing_agents))
    )
    newest = Slot.objects.filter(standing_agent=OuterRef("pk")).order_by("-at").values("at")
    cutoffs = StandingAgent.objects.filter(pk__in=ids).annotate(cutoff=Subquery(newest[slot_count : slot_count + 1]))
    recent = Q(pk__in=[])
    for pk, cutoff in cutoffs.values_list("pk", "cutoff"):
        recent |= Q(standing_agent=pk, at__gt=cutoff) if cutoff else Q(standing_agent=pk)
    slots, findings = defaultdict(list), defaultdict(list)
    # Prefetch instead of joining: PostgreSQL overestimates the slot count and would scan every run.
    recent_slots = Slot.objects.filter(recent).prefetch_related(Prefetch("run", Run.objects.only("status")))
    for slot in sorted(recent_slots, key=lambda slot: slot.at):
        slots[slot.standing_agent_id].append(slot)
    for finding in Finding.objects.filter_open().filter(standing_agent__in=ids).order_by("id"):
        findings[finding.standing_agent_id].append(finding)
    return [
        StandingAgentRow(
            standing_agent,
            runs.get(standing_agent.schedule.last_run_id),
            slots[standing_agent.pk],
            findings[standing_agent.pk],
        )
        for standing_agent in standing_agents
    ]


def build_upcoming_tracks(standing_agents: Sequence[StandingAgent], start: datetime) -> list[TimelineTrack]:
    """Return tracks for the 24 hours from `start`, each beginning at its schedule's `next_fire_at`."""
    tracks = []
    for standing_agent in standing_agents:
        first = None if standing_agent.schedule.timing.error else standing_agent.schedule.next_fire_at
        times = get_fire_times(standing_agent.schedule.timing, max(first, start), start + DAY - MINUTE) if first else []
        tracks.append(build_track(standing_agent, start, [(at, at, "due", 1) for at in times]))
    return tracks


def build_past_tracks(standing_agents: Sequence[StandingAgent], start: datetime) -> list[TimelineTrack]:
    """Return tracks of the recorded slots in the 24 hours from `start`."""
    fields = ("standing_agent", "at", "last_at", "outcome", "run__status", "count")
    slots = Slot.objects.filter(
        standing_agent__in=[standing_agent.pk for standing_agent in standing_agents], last_at__gte=start
    )
    spans = defaultdict(list)
    schedules = {standing_agent.pk: standing_agent.schedule for standing_agent in standing_agents}
    for pk, at, last_at, outcome, status, count in slots.values_list(*fields):
        visible_count = count if at >= start else _count_slots_since(schedules[pk], start, at, last_at, count)
        spans[pk].append((max(at, start), last_at, status or outcome, visible_count))
    return [build_track(standing_agent, start, spans[standing_agent.pk]) for standing_agent in standing_agents]


def _count_slots_since(schedule: Schedule, start: datetime, at: datetime, last_at: datetime, count: int) -> int:
    """Return how many of the `count` slots from `at` to `last_at` are at or after `start`."""
    if schedule.timing.error or (schedule.changed_at and schedule.changed_at > at):
        # The timing of these slots is no longer known, so assume equal intervals.
        return (last_at - start) * (count - 1) // (last_at - at) + 1
    return schedule.timing.get_fire_bits(start, last_at).bit_count()


def get_fire_times(timing: CronSchedule | CombinedTiming, first: datetime, last: datetime) -> list[datetime]:
    minutes = timing.get_fire_bits(first, last)
    return [first + minute * MINUTE for minute in range(minutes.bit_length()) if minutes >> minute & 1]


def build_track(
    job: StandingAgent | ExternalSchedule, start: datetime, spans: Sequence[tuple[datetime, datetime, str, int]]
) -> TimelineTrack:
    cells: list[int] = [-1] * CELL_COUNT
    first_time_by_cell: dict[int, datetime] = {}
    counts: Counter[str] = Counter()
    for at, last_at, state, count in sorted(spans):
        counts[state] += count
        for cell in range(
            max((at - start) // CELL_DURATION, 0), min((last_at - start) // CELL_DURATION + 1, CELL_COUNT)
        ):
            cells[cell] = max(cells[cell], TONES.index(TONE_BY_STATE.get(state, "bad")))
            first_time_by_cell.setdefault(cell, at)
    marks = []
    for tone, group in groupby(range(CELL_COUNT), cells.__getitem__):
        if tone >= 0:
            cell_indexes = list(group)
            marks.append(
                TimelineMark(
                    TONES[tone],
                    cell_indexes[0] * 100 / CELL_COUNT,
                    len(cell_indexes) * 100 / CELL_COUNT,
                    first_time_by_cell[cell_indexes[0]],
                )
            )
    return TimelineTrack(job, marks, {state.replace("_", " "): count for state, count in counts.items()})
