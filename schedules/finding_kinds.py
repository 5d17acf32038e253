"""The kinds of finding.

To add a kind:

1. Add a member to `FindingKind` and its entry to `FINDING_KIND_SPECS`, then run `makemigrations schedules`.
2. For a finding about a standing agent, yield the kind and its detail text from a detector in
   `schedules.finding_detection`, and for an external schedule, from `schedules.external.finding_detection`. For any
   other subject, set `is_per_standing_agent=False` and call `schedules.findings.sync_findings` from the code that
   detects it.

Pages, REST, reminders and notifications handle every kind alike.
"""

from dataclasses import dataclass

from django.db import models


class FindingKind(models.TextChoices):
    SCHEDULE_MISMATCH = "schedule_mismatch", "Schedule mismatch"
    UNRESOLVABLE_TOOL = "unresolvable_tool", "Unresolvable tool"
    NOT_ARMED = "not_armed", "Not armed"
    NO_TOOL_CALLS = "no_tool_calls", "Ran without calling"
    FAILING_RUNS = "failing_runs", "Runs keep failing"
    LAPSED_SIGN_IN = "lapsed_sign_in", "Lapsed sign-in"
    LOST_CHANNEL = "lost_channel", "Lost channel"
    MISSED_SLOTS = "missed_slots", "Missed slots"
    SKIPPED_SLOTS = "skipped_slots", "Skipping slots"
    CLOCK_JUMP = "clock_jump", "Clock jump"
    UNUSABLE_MODEL = "unusable_model", "No usable model"
    LATE_RUN = "late_run", "Late run"
    BROKEN_SCHEDULE = "broken_schedule", "Broken schedule"
    FAILED_RUN = "failed_run", "Failed run"
    OVERRAN = "overran", "Overran"
    SUSPENDED_ENTRY = "suspended_entry", "Suspended in its scheduler"
    REMOVED_ENTRY = "removed_entry", "Removed from its scheduler"
    MISSING_WORKERS = "missing_workers", "No worker"
    SILENT_SCHEDULER = "silent_scheduler", "Silent scheduler"
    FILE_MISMATCH = "file_mismatch", "Differs from its file"
    SUSPENDED_POLICY = "suspended_policy", "Suspended policy"


@dataclass(frozen=True)
class FindingKindSpec:
    closes_when: str  # displayed on the finding's page
    is_author_owned: bool = False  # assigned to `StandingAgent.responsible_member` instead of the operators
    is_per_standing_agent: bool = True  # opened and closed according to `detect_findings`
    url_name: str = "standing_agent"  # the page that resolves it, reversed with the standing agent's code
    external_closes_when: str = ""  # replaces `closes_when` for an external schedule


FINDING_KIND_SPECS = {
    FindingKind.SCHEDULE_MISMATCH: FindingKindSpec(
        "An operator picks one of the two schedules, or a file that agrees is published.",
        url_name="reconcile",
        external_closes_when="The declaration, the latest scan and the check-ins agree.",
    ),
    FindingKind.UNRESOLVABLE_TOOL: FindingKindSpec(
        "Every declared tool resolves again, or is no longer declared.", is_author_owned=True
    ),
    FindingKind.NOT_ARMED: FindingKindSpec("A dry run passes.", is_author_owned=True),
    FindingKind.NO_TOOL_CALLS: FindingKindSpec("A later run calls one of its tools.", is_author_owned=True),
    FindingKind.FAILING_RUNS: FindingKindSpec("A later run goes through.", is_author_owned=True),
    FindingKind.LAPSED_SIGN_IN: FindingKindSpec("They sign in again, or it is handed to a service account or removed."),
    FindingKind.LOST_CHANNEL: FindingKindSpec(
        "The channel is back, or its output is sent elsewhere.", is_author_owned=True
    ),
    FindingKind.MISSED_SLOTS: FindingKindSpec(
        "Its next slot fires, or someone runs it now.", external_closes_when="It checks in."
    ),
    FindingKind.SKIPPED_SLOTS: FindingKindSpec("Its open run ends or is stopped."),
    FindingKind.CLOCK_JUMP: FindingKindSpec("Its next slot fires, or someone runs it now."),
    FindingKind.UNUSABLE_MODEL: FindingKindSpec("Its agent has a usable provider binding again."),
    FindingKind.LATE_RUN: FindingKindSpec("A later run starts on time."),
    FindingKind.BROKEN_SCHEDULE: FindingKindSpec("It is given a schedule that can be read."),
    FindingKind.FAILED_RUN: FindingKindSpec("A later run exits with status 0.", is_per_standing_agent=False),
    FindingKind.OVERRAN: FindingKindSpec("A later run finishes within its limit.", is_per_standing_agent=False),
    FindingKind.SUSPENDED_ENTRY: FindingKindSpec("A scan finds its entry active.", is_per_standing_agent=False),
    FindingKind.REMOVED_ENTRY: FindingKindSpec(
        "A scan finds an entry for it, or its entries are cleared.", is_per_standing_agent=False
    ),
    FindingKind.MISSING_WORKERS: FindingKindSpec("A worker starts.", is_per_standing_agent=False),
    FindingKind.SILENT_SCHEDULER: FindingKindSpec("The scheduler makes a pass.", is_per_standing_agent=False),
    FindingKind.FILE_MISMATCH: FindingKindSpec("The file and the console agree again.", is_per_standing_agent=False),
    FindingKind.SUSPENDED_POLICY: FindingKindSpec(
        "An admin switches the policy on again or off, or removes it.", is_per_standing_agent=False
    ),
}
