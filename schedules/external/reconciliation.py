"""The changes that resolve an external schedule's mismatch. Every function is pure."""

import re
from dataclasses import dataclass

from schedules.cron import CronSchedule
from schedules.external.evidence import Evidence
from schedules.external.timing import expand_shorthand
from schedules.models import SchedulerEntry


@dataclass(frozen=True)
class EntryCorrection:
    location: str
    current: str  # empty if no scan has reported an entry
    replacement: str  # empty if the entry is to be deleted
    note: str = ""


def get_declarable_schedule(evidence: Evidence) -> CronSchedule | None:
    """Return the declaration that resolves the mismatch, or None. None can if the runs contradict the entries."""
    return None if evidence.scheduled and evidence.offset else evidence.effective.single_schedule


def build_corrections(evidence: Evidence) -> list[EntryCorrection]:
    """Return the edits to the scheduler's entries after which the job fires as declared."""
    declared = evidence.schedule.declared
    if not evidence.scheduled:
        note = f"The scheduler has to read it in {declared.timezone}."
        return [EntryCorrection("Its scheduler", "", _format_expression(declared), note)] if evidence.offset else []
    if not evidence.scheduled_differs:
        return []
    entries = evidence.active_entries or evidence.present_entries
    matching = [entry for entry in entries if entry.timing.agrees_with(declared, evidence.now)]
    corrections, correct_sources = [], {entry.source for entry in matching}
    for entry in (entry for entry in entries if entry not in matching):
        if entry.source in correct_sources:
            current = _format_entry(entry.scheduler, entry.expression or entry.cron, "")
            corrections.append(EntryCorrection(str(entry), current, "", "Another entry has the declared time."))
        else:
            corrections.append(_correct_entry(entry, declared, evidence))
            correct_sources.add(entry.source)
    return corrections


def _correct_entry(entry: SchedulerEntry, declared: CronSchedule, evidence: Evidence) -> EntryCorrection:
    changes_zone = not CronSchedule(declared.cron, entry.timezone).agrees_with(declared, evidence.now)
    is_cron, notes = entry.scheduler == SchedulerEntry.Scheduler.CRON, []
    if changes_zone and is_cron:
        notes.append(
            f"The entry is read in {entry.timezone}. CRON_TZ applies to every later line, and Debian's cron ignores "
            f"it: there, set the host's time zone to {declared.timezone} instead."
        )
    expression = _format_expression(declared)
    if re.search(r"#|(?<![A-Z])L", expression.upper()):
        notes.append(f"{entry.get_scheduler_display()} does not support L or # in an expression.")
    return EntryCorrection(
        str(entry),
        _format_entry(entry.scheduler, entry.expression or entry.cron, ""),
        _format_entry(entry.scheduler, expression, declared.timezone if changes_zone else ""),
        " ".join(notes),
    )


def _format_expression(schedule: CronSchedule) -> str:
    return expand_shorthand(schedule.cron).replace("?", "*")


def _format_entry(scheduler: str, expression: str, timezone: str) -> str:
    if scheduler == SchedulerEntry.Scheduler.KUBERNETES:
        return f'schedule: "{expression}"' + (f"\ntimeZone: {timezone}" if timezone else "")
    if scheduler == SchedulerEntry.Scheduler.GITHUB_ACTIONS:
        return f'- cron: "{expression}"' + (f"\n  timezone: {timezone}" if timezone else "")
    return f"CRON_TZ={timezone}\n{expression}" if timezone else expression
