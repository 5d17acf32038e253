"""Opening, closing, snoozing and assigning findings. `schedules.finding_kinds` explains how to add a kind."""

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta

from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from accounts.actions.tokens import get_members_with_expired_sign_in
from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from policies.snapshot import get_snapshot
from runs.models import OPEN_RUN_STATUSES
from schedules.cron import UTC_TIME_FORMAT
from schedules.external.evidence import load_evidence
from schedules.external.finding_detection import get_external_schedules_to_review, review_external_schedule
from schedules.finding_detection import LATE_THRESHOLD, detect_findings
from schedules.finding_kinds import FINDING_KIND_SPECS, FindingKind
from schedules.models import ExternalSchedule, Finding, Review, Schedule, StandingAgent
from schedules.permissions import can_manage_finding
from schedules.scheduler import get_last_heartbeat, get_silence_start

BATCH_SIZE = 200  # standing agents reviewed at a time
EXTERNAL_BATCH_SIZE = 50
STANDING_AGENT_KINDS = {kind for kind, spec in FINDING_KIND_SPECS.items() if spec.is_per_standing_agent}
FINDING_REMINDER_INTERVAL = timedelta(days=1)
MAX_SNOOZE = timedelta(days=90)


def sync_findings(org: Organization, scope: QuerySet[Finding], detected: Iterable[Finding]) -> None:
    """Make the open findings in `scope` match `detected`: open new ones, update existing ones, close the rest."""
    with transaction.atomic():
        org.lock_row()
        open_findings = {(finding.kind, finding.subject): finding for finding in scope.filter(org=org, closed_at=None)}
        for finding in detected:
            existing = open_findings.pop((finding.kind, finding.subject), None)
            if existing is None:
                finding.org, finding.remind_at = org, timezone.now() + FINDING_REMINDER_INTERVAL
                finding.save()
                record_event("finding.opened", subject=finding, by=None, detail=finding.detail)
            elif (existing.detail, existing.link) != (finding.detail, finding.link):
                Finding.objects.filter(pk=existing.pk).update(detail=finding.detail, link=finding.link)
        for resolved in open_findings.values():
            Finding.objects.filter(pk=resolved.pk).update(closed_at=timezone.now())
            record_event("finding.closed", subject=resolved, by=None)


def refresh_findings_for_page(org: Organization) -> None:
    """Refresh findings, but leave a full review of more than `BATCH_SIZE` standing agents to the next sweep."""
    overflow = StandingAgent.objects.filter(org=org, active=True)[BATCH_SIZE:]
    if _is_revision_reviewed(org) or not overflow.exists():
        _refresh_standing_agent_findings(org)
    refresh_scheduler_finding(org)
    _review_external_batch(org)


def refresh_findings(org: Organization) -> None:
    """Refresh the findings of `org`, examining only what has changed since the last refresh."""
    refresh_scheduler_finding(org)
    _refresh_standing_agent_findings(org)
    while _review_external_batch(org) == EXTERNAL_BATCH_SIZE:
        pass


def review_external_schedules(org: Organization, schedules: QuerySet[ExternalSchedule]) -> None:
    get_snapshot(org.pk)  # load the snapshot before locking, to hold the lock for less time
    with transaction.atomic():
        org.lock_row()
        snapshot, locked = get_snapshot(org.pk), list(schedules.select_for_update(no_key=True).order_by("pk"))
        detected = [
            finding for evidence in load_evidence(locked) for finding in review_external_schedule(snapshot, evidence)
        ]
        sync_findings(org, Finding.objects.filter(external_schedule__in=locked), detected)


def _review_external_batch(org: Organization) -> int:
    due = get_external_schedules_to_review().filter(org=org).order_by(F("review_at").asc(nulls_last=True))
    if ids := list(due.values_list("pk", flat=True)[:EXTERNAL_BATCH_SIZE]):
        review_external_schedules(org, ExternalSchedule.objects.filter(pk__in=ids))
    return len(ids)


def _refresh_standing_agent_findings(org: Organization) -> None:
    if not _is_revision_reviewed(org):
        _refresh_all_agents(org)
    while get_schedules_to_review().filter(standing_agent__org=org).exists():
        get_snapshot(org.pk)  # load the snapshot before locking, to hold the lock for less time
        with transaction.atomic():
            org.lock_row()
            changed_ids = _take_flagged_agents(org)
            sync_findings(org, _get_agent_findings(changed_ids), detect_findings(org, changed_ids))
        if len(changed_ids) < BATCH_SIZE:
            break


def get_schedules_to_review() -> QuerySet[Schedule]:
    flagged = Schedule.objects.filter(review_at__isnull=False)
    return flagged.filter(Q(review_at__lte=timezone.now()) | ~Q(last_run__status__in=OPEN_RUN_STATUSES))


def flag_sign_in_changes() -> None:
    """Set `review_at` where the principal's sign-in expired or was renewed. Neither changes the revision."""
    open_findings = Finding.objects.filter_open().filter(kind=FindingKind.LAPSED_SIGN_IN)
    expired_members = get_members_with_expired_sign_in()
    newly_expired = StandingAgent.objects.filter(active=True, member__in=expired_members).exclude(
        pk__in=open_findings.values("standing_agent")
    )
    renewed = open_findings.exclude(standing_agent__member__in=expired_members)
    if changed_ids := [
        *newly_expired.values_list("pk", flat=True)[:500],
        *renewed.values_list("standing_agent", flat=True)[:500],
    ]:
        Schedule.objects.filter(standing_agent__in=changed_ids).update(review_at=timezone.now())


def send_finding_reminders() -> None:
    now = timezone.now()
    due = Finding.objects.filter_open().filter(remind_at__lte=now)
    for finding in due.order_by("remind_at")[:200]:
        with transaction.atomic():
            if due.filter(pk=finding.pk).update(remind_at=now + FINDING_REMINDER_INTERVAL):
                days = (now - finding.opened_at).days
                record_event("finding.reminder", subject=finding, by=None, detail=finding.detail, days_open=days)


def snooze_finding(finding: Finding, until: date | None, *, by: Member) -> None:
    """Suspend reminders until the start of `until` in the current time zone. None ends the snooze."""
    now = timezone.now()
    snoozed_until = datetime.combine(until, time(), timezone.get_current_timezone()) if until else None
    if until and not timezone.localdate() < until <= timezone.localdate() + MAX_SNOOZE:
        raise UserFacingError(
            f"The snooze date {until} must be between tomorrow and {MAX_SNOOZE.days} days ahead.",
            code="snooze_date_out_of_range",
        )
    action = "finding.snoozed" if until else "finding.woken"
    _update_finding(
        action, finding, by, snoozed_until=snoozed_until, remind_at=snoozed_until or now + FINDING_REMINDER_INTERVAL
    )


def assign_finding(finding: Finding, owner: Member | None, *, by: Member) -> None:
    if owner and owner.is_service_account:
        raise UserFacingError(
            f"{owner} is a service account. Give the finding to a person.", code="finding_owner_not_person"
        )
    _update_finding("finding.assigned", finding, by, owner=owner)


def _update_finding(action: str, finding: Finding, by: Member, **values: object) -> None:
    if not can_manage_finding(by, finding):
        raise ForbiddenError(
            "Only its owner, an operator or an admin can snooze or reassign a finding.", code="finding_manage_forbidden"
        )
    if finding.closed_at:
        raise ConflictError("Nothing was changed: this finding has closed.", code="finding_closed")
    with transaction.atomic():
        update_and_record(action, finding, by=by, **values)


def _refresh_all_agents(org: Organization) -> None:
    """Review every standing agent. Revocations need the organization lock too, so take it only for changed batches."""
    revision = get_snapshot(org.pk).org.revision
    all_ids = list(StandingAgent.objects.filter(org=org).values_list("pk", flat=True))
    for batch in (all_ids[start : start + BATCH_SIZE] for start in range(0, len(all_ids), BATCH_SIZE)):
        open_findings = _get_agent_findings(batch).filter(closed_at=None).values_list("kind", "subject", "detail")
        if set(open_findings) != {
            (finding.kind, finding.subject, finding.detail) for finding in detect_findings(org, batch)
        }:
            # The generator is lazy, so detection runs again under the organization lock.
            sync_findings(org, _get_agent_findings(batch), detect_findings(org, batch))
    Finding.objects.filter_open().filter(org=org, owner__active=False).update(owner=None)
    Review.objects.update_or_create(org=org, defaults={"revision": revision})


def _get_agent_findings(standing_agent_ids: list[int]) -> QuerySet[Finding]:
    return Finding.objects.filter(kind__in=STANDING_AGENT_KINDS, standing_agent__in=standing_agent_ids)


def _is_revision_reviewed(org: Organization) -> bool:
    return Review.objects.filter(org=org, revision=F("org__revision")).exists()


def _take_flagged_agents(org: Organization) -> list[int]:
    """Clear `review_at` on a batch of due schedules and return their standing agent ids.

    A schedule with an open run is flagged again for the time at which that run would be late.
    """
    rows = get_schedules_to_review().filter(standing_agent__org=org).select_for_update(of=["self"], skip_locked=True)
    changed_ids = list(rows.values_list("standing_agent_id", flat=True)[:BATCH_SIZE])
    schedules = Schedule.objects.filter(standing_agent__in=changed_ids)
    schedules.update(review_at=None)
    schedules.filter(last_run__status__in=OPEN_RUN_STATUSES).update(review_at=timezone.now() + LATE_THRESHOLD)
    return changed_ids


def refresh_scheduler_finding(org: Organization) -> None:
    scope, since = Finding.objects.filter(kind=FindingKind.SILENT_SCHEDULER), get_silence_start()
    detected = []
    # Expiry, reminders and check-ins need the tick too, so a stopped scheduler concerns every organization.
    due_schedules = Schedule.objects.filter(standing_agent__org=org, next_fire_at__isnull=False)
    if since and (get_last_heartbeat() or due_schedules.exists()):
        detail = f"The scheduler has been silent since {since:{UTC_TIME_FORMAT}}, so nothing fires."
        detected = [Finding(kind=FindingKind.SILENT_SCHEDULER, subject="scheduler", detail=detail)]
    if bool(detected) != scope.filter(org=org, closed_at=None).exists():
        sync_findings(org, scope, detected)
