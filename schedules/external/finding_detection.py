"""Detectors for findings about external schedules. `schedules.findings` stores the results."""

from collections.abc import Iterator
from datetime import datetime

from django.db.models import F, Q, QuerySet
from django.utils import timezone

from core.durations import format_duration
from core.organization_urls import reverse_unprefixed
from policies.snapshot import PolicySnapshot
from schedules.cron import UTC_TIME_FORMAT, CronSchedule
from schedules.external.evidence import Evidence
from schedules.external.offsets import detect_offset
from schedules.external.timing import CombinedTiming
from schedules.finding_kinds import FindingKind
from schedules.models import ExternalSchedule, Finding

MAX_LISTED_ITEMS = 10
Details = Iterator[tuple[FindingKind, str]]


def get_external_schedules_to_review() -> QuerySet[ExternalSchedule]:
    is_due = Q(review_at__lte=timezone.now()) | ~Q(reviewed_revision=F("org__revision"))
    return ExternalSchedule.objects.filter(is_due)


def review_external_schedule(snapshot: PolicySnapshot, evidence: Evidence) -> list[Finding]:
    """Save the observed offset and the next `review_at` to the locked `evidence.schedule`. Return unsaved findings."""
    schedule = evidence.schedule
    _update_offset(evidence)
    schedule.review_at = min((at for at in _iter_deadlines(evidence) if at > evidence.now), default=None)
    schedule.reviewed_revision = snapshot.org.revision
    schedule.save(
        update_fields=[
            "baseline",
            "baseline_since",
            "observed_offset",
            "observed_timezone",
            "review_at",
            "reviewed_revision",
        ]
    )
    if not schedule.active:
        return []
    details = [*_detect_timing_findings(evidence), *_detect_run_findings(evidence), *_detect_tools(snapshot, evidence)]
    return [
        Finding(
            kind=kind,
            subject=schedule.code,
            external_schedule=schedule,
            detail=detail,
            link=reverse_unprefixed(
                "reconcile_external" if kind == FindingKind.SCHEDULE_MISMATCH else "external_schedule", schedule.code
            ),
        )
        for kind, detail in details
    ]


def _update_offset(evidence: Evidence) -> None:
    schedule, offset = evidence.schedule, evidence.offset
    previous_baseline = CombinedTiming(tuple(CronSchedule(*pair) for pair in schedule.baseline))
    is_monitored = schedule.active and not evidence.is_stopped
    if not (is_monitored and schedule.baseline and previous_baseline.agrees_with(evidence.baseline, evidence.now)):
        # A new schedule keeps its creation time, since it may have checked in before its first review.
        if schedule.reviewed_revision:
            schedule.baseline_since = evidence.now
        offset = None
    if is_monitored and schedule.review_at and schedule.review_at <= evidence.now:
        offset = detect_offset(
            evidence.baseline, evidence.observations, previous=offset, scheduler_jitter=evidence.scheduler_jitter
        )
    # A stopped schedule has no baseline, so that resuming it misses no earlier fire.
    pairs = [[timing.cron, timing.timezone] for timing in evidence.baseline.schedules]
    schedule.baseline = pairs if is_monitored else []
    schedule.observed_offset, schedule.observed_timezone = (offset.duration, offset.timezone) if offset else (None, "")


def _iter_deadlines(evidence: Evidence) -> Iterator[datetime]:
    """Yield the times at which a finding opens unless a check-in arrives."""
    if fire := evidence.awaited_fire:
        yield fire + evidence.check_in_timeout
    yield from (run.at + evidence.schedule.runtime_limit for run in evidence.runs if not run.finished_at)


def _detect_timing_findings(evidence: Evidence) -> Details:
    if error := next(filter(None, (timing.error for timing in evidence.baseline.schedules)), ""):
        yield FindingKind.BROKEN_SCHEDULE, error
    elif evidence.mismatch:
        sentences = [f"Declared: {evidence.declared.description}."]
        if evidence.scheduled:
            sentences.append(f"Scheduled: {evidence.scheduled.description}.")
        if evidence.offset:
            sentences.append(f"Observed: its runs are steadily {evidence.offset.description}.")
        yield FindingKind.SCHEDULE_MISMATCH, " ".join(sentences)
    if suspended := [str(entry) for entry in evidence.present_entries if entry.suspended]:
        yield FindingKind.SUSPENDED_ENTRY, f"Its scheduler does not fire the entry at {_format_list(suspended)}."
    if evidence.entries and not evidence.present_entries:
        sources = sorted({entry.source for entry in evidence.entries})
        yield FindingKind.REMOVED_ENTRY, f"The latest scan of {_format_list(sources)} has no entry for it."


def _detect_run_findings(evidence: Evidence) -> Details:
    if (fire := evidence.awaited_fire) and fire + evidence.check_in_timeout <= evidence.now:
        yield FindingKind.MISSED_SLOTS, f"It was due at {fire:{UTC_TIME_FORMAT}}, and has not checked in since."
    if finished := [run for run in evidence.runs if run.finished_at]:
        run = max(reversed(finished), key=lambda run: run.finished_at or run.at)
        if run.exit_status:
            yield FindingKind.FAILED_RUN, f"Its run of {run.at:{UTC_TIME_FORMAT}} exited with status {run.exit_status}."
    limit = evidence.schedule.runtime_limit
    for run in reversed(evidence.runs):
        if run.has_start and (run.finished_at or evidence.now) - run.at >= limit:
            outcome = "took longer than" if run.finished_at else "has not finished within"
            yield FindingKind.OVERRAN, f"Its run of {run.at:{UTC_TIME_FORMAT}} {outcome} {format_duration(limit)}."
        elif not run.finished_at:
            continue
        break


def _detect_tools(snapshot: PolicySnapshot, evidence: Evidence) -> Details:
    def resolve_code(name: str) -> str:
        tool = snapshot.find_tool(name)
        return tool.code if tool else name

    if reasons := [
        f"{name} ({reason})"
        for name in get_declared_tools(evidence)
        if (reason := _get_unresolved_reason(snapshot, name))
    ]:
        yield FindingKind.UNRESOLVABLE_TOOL, f"It declares tools that do not resolve: {_format_list(reasons)}."
    run = next((run for run in reversed(evidence.runs) if run.exit_status == 0), None)
    # A wrapped job that calls no tool appends no name, so it reports nothing at all.
    reports_calls = any(run.called_tools is not None for run in evidence.runs)
    if run and run.declared_tools and reports_calls:
        called = set(map(resolve_code, run.called_tools or ()))
        if called.isdisjoint(map(resolve_code, run.declared_tools)):
            yield (
                FindingKind.NO_TOOL_CALLS,
                f"It declares {_format_list(run.declared_tools)}, and its run of {run.at:{UTC_TIME_FORMAT}} succeeded "
                "without calling any of them.",
            )


def get_declared_tools(evidence: Evidence) -> list[str]:
    """Return the tools that the last finished run declared, or that a later run declared at its start."""
    conclusive_runs = (run for run in reversed(evidence.runs) if run.finished_at or run.declared_tools is not None)
    return next((run.declared_tools or [] for run in conclusive_runs), [])


def _get_unresolved_reason(snapshot: PolicySnapshot, name: str) -> str:
    tool = snapshot.find_tool(name)
    if tool is None:
        return "not in the catalog"
    return "its server is inactive" if not tool.server.active else "" if tool.active else "inactive"


def _format_list(items: list[str]) -> str:
    remainder = f" and {len(items) - MAX_LISTED_ITEMS} more" if len(items) > MAX_LISTED_ITEMS else ""
    return ", ".join(items[:MAX_LISTED_ITEMS]) + remainder
