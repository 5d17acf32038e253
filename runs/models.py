from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.text import Truncator

from accounts.models import ManagedModel, Member, Organization
from calls.models import OPEN_CALL_STATES
from core.fields import EncryptedField, JSONTextField, generate_uuid7
from policies.callers import Caller, Route

DEFAULT_BASE_URLS = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com/v1"}


class Binding(ManagedModel):
    """An organization's account with a model provider. An agent names it as its `provider_binding`."""

    class Provider(models.TextChoices):
        ANTHROPIC = "anthropic", "Anthropic"
        OPENAI = "openai", "OpenAI"
        COMPATIBLE = "openai_compatible", "OpenAI-compatible"

    code = models.CharField(max_length=64)
    provider = models.CharField(max_length=20, choices=Provider)
    address = models.CharField(max_length=2000, blank=True)  # "" selects `DEFAULT_BASE_URLS[provider]`
    host_approved = models.BooleanField(default=False)  # the host operator allowed a private `address`
    key = EncryptedField(default=str, blank=True)
    model = models.CharField(max_length=200)  # default for agents without a `model`
    max_output_tokens = models.PositiveIntegerField(default=8192)
    prices = JSONTextField(default=dict, blank=True)  # by model: {"input", "output"} in USD per million tokens
    is_default = models.BooleanField(default=False)
    tested_at = models.DateTimeField(null=True)
    test_passed = models.BooleanField(null=True)
    test_detail = models.TextField(blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["org", "code"], name="one_binding_per_code"),
            models.UniqueConstraint(fields=["org"], condition=models.Q(is_default=True), name="one_default_binding"),
        ]

    def __str__(self) -> str:
        return self.code

    def get_absolute_url(self) -> str:
        return reverse("binding", args=[self.code])

    @property
    def location(self) -> str:
        """The base URL that receives requests, and therefore the API key."""
        return self.address or DEFAULT_BASE_URLS.get(self.provider, "")

    @property
    def has_key(self) -> bool:
        return bool(self.key)


class RunStatus(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    OK = "ok", "OK"
    NO_TOOL_CALLS = "no_tool_calls", "No tool calls"
    FAILED = "failed"
    REFUSED = "refused"
    OVER_BUDGET = "over_budget", "Over budget"


OPEN_RUN_STATUSES = (RunStatus.QUEUED, RunStatus.RUNNING, RunStatus.WAITING)
FAILED_RUN_STATUSES = (RunStatus.FAILED, RunStatus.REFUSED, RunStatus.OVER_BUDGET)


class RunOrigin(models.TextChoices):
    STANDING = "standing", "Standing agent"
    CHAT = "chat"
    API = "api", "REST API"


class Thread(models.Model):
    """One member's chat with one agent. Each message in it is a run."""

    id = models.UUIDField(primary_key=True, default=generate_uuid7)
    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    member = models.ForeignKey(Member, models.PROTECT, related_name="+", db_index=False)
    agent = models.CharField(max_length=200)
    title = EncryptedField(default=str)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(fields=["member", "id"], name="threads_of_member")]

    def __str__(self) -> str:
        return f"Chat with {self.agent}"

    def get_absolute_url(self) -> str:
        return reverse("thread", args=[self.pk])

    @staticmethod
    def build_title(first_message: str) -> str:
        return Truncator(" ".join(first_message.split())).chars(80)


class Run(models.Model):
    """One run of an agent. It stores a copy of its prompt, steps and tools, so later edits do not affect it."""

    id = models.UUIDField(primary_key=True, default=generate_uuid7)
    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    member = models.ForeignKey(Member, models.PROTECT, related_name="+", db_index=False)  # the principal
    on_behalf_of = models.ForeignKey(Member, models.PROTECT, null=True, related_name="+", db_index=False)
    starter_ids = models.JSONField(default=list)  # the member who used Run now and, for a token, its issuer
    agent = models.CharField(max_length=200)
    origin = models.CharField(max_length=10, choices=RunOrigin, default=RunOrigin.STANDING)
    standing_agent = models.CharField(max_length=64, blank=True)
    thread = models.ForeignKey(Thread, models.CASCADE, null=True, related_name="runs")
    dry = models.BooleanField(default=False)
    declared_tools = models.JSONField(default=list)
    steps = EncryptedField(default=list)
    prompt = EncryptedField(default=str)
    history = models.PositiveSmallIntegerField(default=0)  # number of earlier outputs included in the prompt
    on_hold = models.CharField(max_length=10, default="wait")
    channel = models.CharField(max_length=100, blank=True)  # name of the notification channel for the output

    status = models.CharField(max_length=16, choices=RunStatus, default=RunStatus.QUEUED)
    reason = models.TextField(blank=True)
    unreachable = models.BooleanField(default=False)  # failed only because a tool's server did not respond
    output = EncryptedField(default=str)  # the final model message or step result, with secrets redacted
    called_tools = models.JSONField(default=list)  # codes of tools with a successful call
    binding = models.CharField(max_length=64, blank=True)
    model = models.CharField(max_length=200, blank=True)
    requests = models.PositiveIntegerField(default=0)
    input_tokens = models.PositiveBigIntegerField(default=0)
    output_tokens = models.PositiveBigIntegerField(default=0)
    cost_usd = models.DecimalField(max_digits=16, decimal_places=8, null=True)  # None without a model or a price

    claim = models.PositiveIntegerField(default=0)  # fencing token, incremented each time a worker claims the run
    lease_expiry_count = models.PositiveSmallIntegerField(default=0)  # number of claims whose lease expired
    due_at = models.DateTimeField(null=True, default=timezone.now)  # when to queue it; NULL while it is leased or idle
    lease_expires_at = models.DateTimeField(null=True)  # set while the run is running
    scheduled_for = models.DateTimeField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(fields=["org", "id"], name="runs_of_org"),
            models.Index(fields=["org", "standing_agent", "id"], name="runs_of_standing_agent"),
            models.Index(fields=["org", "agent", "id"], name="runs_of_agent"),
            models.Index(fields=["org", "status", "id"], name="runs_by_status"),
            models.Index(fields=["org", "origin", "id"], name="runs_by_origin"),
            models.Index(fields=["org", "finished_at"], name="runs_by_end"),
            models.Index(fields=["member", "id"], name="runs_of_member"),
            models.Index(fields=["org", "id"], condition=models.Q(dry=True), name="dry_runs"),
            models.Index(fields=["due_at"], condition=models.Q(due_at__isnull=False), name="runs_due"),
            models.Index(
                fields=["lease_expires_at"], condition=models.Q(lease_expires_at__isnull=False), name="runs_leased"
            ),
        ]

    def __str__(self) -> str:
        return self.standing_agent or self.agent

    def get_absolute_url(self) -> str:
        return reverse("run", args=[self.pk])

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_RUN_STATUSES

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def late_seconds(self) -> float | None:
        """Seconds from `scheduled_for` to `started_at`."""
        return (
            (self.started_at - self.scheduled_for).total_seconds() if self.started_at and self.scheduled_for else None
        )

    @property
    def duration_seconds(self) -> float | None:
        return (self.finished_at - self.started_at).total_seconds() if self.started_at and self.finished_at else None

    @property
    def caller(self) -> Caller:
        chat = self.thread_id is not None
        return Caller(
            self.org_id,
            self.member_id,
            Route.CHAT if chat else Route.RUN,
            connection=f"thread:{self.thread_id}" if chat else f"run:{self.pk}",
            client="Chat" if chat else str(self),
            agent=self.agent,
            declared=None if chat else frozenset(self.declared_tools),
            run_id=self.pk,
            on_behalf_of=self.on_behalf_of_id,
            other_requester_ids=tuple(self.starter_ids),
            dry_run=self.dry,
        )


class Entry(models.Model):
    """One transcript item. A call entry is stored before the call is made, with `number` as the call's `step`.

    `body` includes secrets, because later model requests need them. Pages must read it through `runs.transcript`. It
    holds `text` (for a call, the result once there is one) and these keys by `kind`:

    - prompt: `recalled`, the earlier outputs sent with the prompt
    - model: `message`, the response serialized by pydantic-ai; `cut_off`, the limit that truncated it, if any; and
      `failure`, the error message if the provider refused it
    - call: `arguments`; `shown`, the masked arguments; `secrets`; `reason`; `unreachable`; the `id` and `name` given by
      the model; and `value`, the result that a later step references
    """

    class Kind(models.TextChoices):
        PROMPT = "prompt"
        MODEL = "model"
        CALL = "call"

    run = models.ForeignKey(Run, models.CASCADE, related_name="entries", db_index=False)
    number = models.PositiveIntegerField()
    kind = models.CharField(max_length=6, choices=Kind)
    tool = models.CharField(max_length=200, blank=True)
    state = models.CharField(max_length=10, blank=True)  # last observed `CallState`, "recorded" or "skipped"
    call_id = models.UUIDField(null=True)
    is_pending = models.BooleanField(default=False)  # the call was open at the last check
    body = EncryptedField(default=dict)

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="one_entry_per_number")]
        indexes = [models.Index(fields=["call_id"], condition=models.Q(is_pending=True), name="entries_watched")]

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"

    @property
    def has_result(self) -> bool:
        return "text" in self.body

    @property
    def is_successful(self) -> bool:
        """Whether the call succeeded, is still open, or was recorded or skipped by a dry run."""
        return self.state in ("succeeded", "recorded", "skipped", *OPEN_CALL_STATES)
