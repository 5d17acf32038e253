import secrets
from datetime import datetime, timedelta
from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone as clock

from accounts.models import ManagedModel, Member, Organization
from catalog.models import Agent
from core.fields import EncryptedField, JSONTextField
from runs.models import Run
from schedules.cron import CronSchedule
from schedules.finding_kinds import FINDING_KIND_SPECS, FindingKind

# A change to any of these fields must pass verification and a dry run before the standing agent fires.
BEHAVIOR_FIELDS = ("agent_id", "member_id", "required_tools", "steps", "prompt", "history", "on_hold", "channel")


class StandingAgent(ManagedModel):
    """A scheduled agent's behavior, principal and declared schedule. Its `Schedule` row decides when it fires."""

    code = models.CharField(max_length=64)
    name = models.CharField(max_length=200)
    description = models.TextField(blank=True)
    agent = models.ForeignKey(Agent, models.PROTECT, related_name="standing_agents")
    member = models.ForeignKey(Member, models.PROTECT, related_name="standing_agents")  # the principal of its runs
    created_by = models.ForeignKey(Member, models.PROTECT, null=True, related_name="+")
    required_tools = models.JSONField()
    steps = JSONTextField(default=list)
    prompt = models.TextField(blank=True)
    on_hold = models.CharField(max_length=10, default="wait")
    history = models.PositiveSmallIntegerField(default=0)  # number of earlier outputs included in the prompt
    channel = models.CharField(max_length=100, blank=True)  # name of the notification channel for its output
    declared_cron = models.CharField(max_length=200)
    declared_timezone = models.CharField(max_length=100)
    declared_by = models.CharField(max_length=254, blank=True)  # "" for the command line
    declared_at = models.DateTimeField(default=clock.now)
    armed = models.BooleanField(default=False)
    unarmed_reason = models.TextField(blank=True)
    # Arming is retried at `retry_at` or, if `tried_revision` is set, when the organization's revision changes.
    retry_at = models.DateTimeField(null=True, default=clock.now)
    tried_revision = models.BigIntegerField(null=True)
    failed_dry_runs = models.PositiveIntegerField(default=0)
    lease_expires_at = models.DateTimeField(null=True)  # set while a process runs an arming trial
    runs_since = models.DateTimeField(null=True)  # earlier runs with this code belong to a removed standing agent

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "code"], name="one_standing_agent_per_code")]
        indexes = [models.Index(fields=["retry_at"], condition=models.Q(active=True, armed=False), name="to_arm")]

    def __str__(self) -> str:
        return self.code

    def get_absolute_url(self) -> str:
        return reverse("standing_agent", args=[self.code])

    @property
    def declared(self) -> CronSchedule:
        return CronSchedule(self.declared_cron, self.declared_timezone)

    @property
    def mismatch(self) -> bool:
        return not self.declared.agrees_with(self.schedule.timing, clock.now())

    @property
    def behavior(self) -> list[Any]:
        return [getattr(self, name) for name in BEHAVIOR_FIELDS]

    @property
    def responsible_member(self) -> Member | None:
        """The active person who can edit the standing agent, or None."""
        person = self.created_by if self.member.is_service_account else self.member
        if person is None or not person.active or person.is_service_account:
            return None
        return person if person == self.member or person.has_role("admin") else None

    def lock_row(self) -> None:
        """Lock and reload the row. Acquire this lock before any lock on the `Schedule` row."""
        self.refresh_from_db(from_queryset=StandingAgent.objects.select_for_update(no_key=True))

    def build_run(self, *, scheduled_for: datetime | None = None, dry: bool = False) -> Run:
        """Return an unsaved `Run` with a copy of the current behavior fields."""
        return Run(
            org_id=self.org_id,
            member_id=self.member_id,
            on_behalf_of_id=self.created_by_id,
            agent=self.agent.code,
            standing_agent=self.code,
            declared_tools=self.required_tools,
            steps=self.steps,
            prompt=self.prompt,
            history=self.history,
            on_hold=self.on_hold,
            channel=self.channel,
            scheduled_for=scheduled_for,
            dry=dry,
        )


class Schedule(models.Model):
    """The effective schedule. The scheduler and every page read the same `next_fire_at`."""

    standing_agent = models.OneToOneField(StandingAgent, models.CASCADE, related_name="schedule")
    cron = models.CharField(max_length=200)
    timezone = models.CharField(max_length=100)
    next_fire_at = models.DateTimeField(null=True, db_index=True)  # None while it will not fire
    paused = models.BooleanField(default=False)
    overridden = models.BooleanField(default=False)  # set by an operator, so publishing a file keeps it
    changed_by = models.CharField(max_length=254, blank=True)
    changed_at = models.DateTimeField(null=True)
    last_run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="+")
    missed_slots_message = models.TextField(blank=True)  # cleared by the next run that starts on time
    clock_jump_message = models.TextField(blank=True, db_default="")  # cleared by the next run that starts
    # Findings are refreshed at this time, or earlier if there is no open run.
    review_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["review_at"], condition=models.Q(review_at__isnull=False), name="to_review")]

    def __str__(self) -> str:
        return f"{self.cron} {self.timezone}"

    @property
    def timing(self) -> CronSchedule:
        return CronSchedule(self.cron, self.timezone)


class Slot(models.Model):
    """A scheduled fire time and its outcome. Consecutive missed slots share one row, from `at` to `last_at`."""

    class Outcome(models.TextChoices):
        FIRED = "fired"
        MISSED = "missed"
        SKIPPED = "skipped"

    standing_agent = models.ForeignKey(StandingAgent, models.CASCADE, related_name="slots", db_index=False)
    at = models.DateTimeField()
    last_at = models.DateTimeField()
    count = models.PositiveIntegerField(default=1)
    outcome = models.CharField(max_length=8, choices=Outcome)
    run = models.OneToOneField(Run, models.SET_NULL, null=True, related_name="+")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["standing_agent", "at"], name="one_row_per_slot")]
        indexes = [models.Index(fields=["standing_agent", "last_at"], name="slots_by_end")]

    def __str__(self) -> str:
        return f"{self.at} {self.outcome}"

    @property
    def state(self) -> str:
        return self.run.status if self.run else self.outcome


def generate_check_in_secret() -> str:
    return secrets.token_hex(20)


class ExternalSchedule(ManagedModel):
    """A job that cron, Kubernetes or CI fires. `SchedulerEntry` and `ExternalRun` rows show when it really does."""

    code = models.CharField(max_length=64)
    name = models.CharField(max_length=200)
    description = models.TextField(blank=True)
    declared_cron = models.CharField(max_length=200)
    declared_timezone = models.CharField(max_length=100)
    grace = models.DurationField(default=timedelta(minutes=10))
    max_runtime = models.DurationField(null=True)  # None means `grace`
    check_in_secret = EncryptedField(default=generate_check_in_secret)
    last_check_in_at = models.DateTimeField(null=True)
    check_in_count = models.PositiveIntegerField(default=0)  # in the minute of `last_check_in_at`, for the rate limit
    # The [cron, timezone] pairs that runs are compared with. Runs before `baseline_since` followed other ones.
    baseline = models.JSONField(default=list)
    baseline_since = models.DateTimeField(default=clock.now)
    # The steady offset of the runs from `baseline`, and the time zone that explains it, if any.
    observed_offset = models.DurationField(null=True)
    observed_timezone = models.CharField(max_length=100, blank=True)
    # Findings are refreshed at `review_at`, and when the organization's revision is not `reviewed_revision`.
    review_at = models.DateTimeField(null=True, default=clock.now)
    reviewed_revision = models.BigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "code"], name="one_external_schedule_per_code")]

    def __str__(self) -> str:
        return self.code

    def get_absolute_url(self) -> str:
        return reverse("external_schedule", args=[self.code])

    @property
    def declared(self) -> CronSchedule:
        return CronSchedule(self.declared_cron, self.declared_timezone)

    @property
    def runtime_limit(self) -> timedelta:
        return self.max_runtime or self.grace


class SchedulerEntry(models.Model):
    """An entry that a scan reported. It is linked by `code`, because it may be scanned before it is declared."""

    class Scheduler(models.TextChoices):
        CRON = "cron", "cron"
        KUBERNETES = "kubernetes", "Kubernetes"
        GITHUB_ACTIONS = "github_actions", "GitHub Actions"

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    source = models.CharField(max_length=500)
    scheduler = models.CharField(max_length=20, choices=Scheduler)
    code = models.CharField(max_length=253)
    cron = models.CharField(max_length=200)
    timezone = models.CharField(max_length=100)
    suspended = models.BooleanField(default=False)
    location = models.TextField(blank=True)
    expression = models.TextField(blank=True)  # as written, in the scheduler's dialect
    scanned_at = models.DateTimeField(default=clock.now)
    removed_at = models.DateTimeField(null=True)  # the first complete scan of `source` that lacked `code`

    class Meta:
        indexes = [
            models.Index(fields=["org", "code"], name="entries_by_code"),
            models.Index(fields=["org", "source"], name="entries_by_source"),
        ]

    def __str__(self) -> str:
        return f"{self.location} ({self.source})" if self.location else self.source

    @property
    def timing(self) -> CronSchedule:
        return CronSchedule(self.cron, self.timezone)


class ExternalRun(models.Model):
    """One execution of an external schedule's job, assembled from its start and exit check-ins."""

    external_schedule = models.ForeignKey(ExternalSchedule, models.CASCADE, related_name="runs", db_index=False)
    run_id = models.UUIDField(null=True)  # the `rid` query parameter
    at = models.DateTimeField()  # its first check-in
    has_start = models.BooleanField(default=False)  # otherwise `at` is the time of its exit
    finished_at = models.DateTimeField(null=True)
    exit_status = models.PositiveSmallIntegerField(null=True)
    declared_tools = JSONTextField(null=True)  # None if no check-in reported them
    called_tools = JSONTextField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["external_schedule", "run_id"], name="one_external_run_per_id")]
        indexes = [models.Index(fields=["external_schedule", "at"], name="external_runs_by_time")]

    def __str__(self) -> str:
        return f"{self.at} {self.exit_status}"

    @property
    def runtime_seconds(self) -> float | None:
        return (self.finished_at - self.at).total_seconds() if self.has_start and self.finished_at else None


class Heartbeat(models.Model):
    """The time of the scheduler's last tick. The installation has one row."""

    at = models.DateTimeField()

    def __str__(self) -> str:
        return str(self.at)


class Review(models.Model):
    """The revision of an organization at which all its standing agents were last verified."""

    org = models.OneToOneField(Organization, models.CASCADE, primary_key=True, related_name="review")
    revision = models.BigIntegerField()

    def __str__(self) -> str:
        return str(self.revision)


class FindingQuerySet(models.QuerySet["Finding"]):
    def filter_open(self) -> "FindingQuerySet":
        return self.filter(closed_at=None)

    def filter_unsnoozed(self) -> "FindingQuerySet":
        return self.filter_open().exclude(snoozed_until__gt=clock.now())


class Finding(models.Model):
    """A detected fault that stays open until its cause is removed. See `schedules.finding_kinds`."""

    Kind = FindingKind

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    kind = models.CharField(max_length=30, choices=Kind)
    subject = models.CharField(max_length=400)
    standing_agent = models.ForeignKey(StandingAgent, models.CASCADE, null=True, related_name="findings")
    external_schedule = models.ForeignKey(ExternalSchedule, models.CASCADE, null=True, related_name="findings")
    detail = models.TextField()
    link = models.CharField(max_length=400, blank=True)  # path of the page that resolves the finding
    owner = models.ForeignKey(Member, models.SET_NULL, null=True, related_name="+")  # None means the operators
    snoozed_until = models.DateTimeField(null=True)
    remind_at = models.DateTimeField(null=True)
    opened_at = models.DateTimeField(default=clock.now)
    closed_at = models.DateTimeField(null=True)

    objects = FindingQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["org", "kind", "subject"],
                condition=models.Q(closed_at=None, external_schedule=None),
                name="one_open_finding",
            ),
            # An external schedule may have the same code as a standing agent.
            models.UniqueConstraint(
                fields=["external_schedule", "kind"],
                condition=models.Q(closed_at=None),
                name="one_open_external_finding",
            ),
        ]
        indexes = [models.Index(fields=["remind_at"], condition=models.Q(closed_at=None), name="to_remind")]

    def __str__(self) -> str:
        return f"{self.get_kind_display()}: {self.subject}"

    @property
    def title(self) -> str:
        """The title for pages. Logs and notifications use `str()`, which has the standing agent's immutable code."""
        job = self.standing_agent or self.external_schedule
        return f"{self.get_kind_display()}: {job.name if job else self.subject}"

    def get_absolute_url(self) -> str:
        return reverse("finding", args=[self.pk])

    @property
    def is_snoozed(self) -> bool:
        return self.snoozed_until is not None and self.snoozed_until > clock.now()

    @property
    def closes_when(self) -> str:
        spec = FINDING_KIND_SPECS[FindingKind(self.kind)]
        return (self.external_schedule_id and spec.external_closes_when) or spec.closes_when
