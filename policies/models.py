from datetime import timedelta
from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import cached_property

from accounts.models import ManagedModel, Member, Organization
from catalog.codes import CodeMatcher
from core.durations import format_duration
from core.fields import JSONTextField
from policies.conditions import get_referenced_fields

DEFAULT_LIMIT_CALLS, DEFAULT_LIMIT_WINDOW = 60, timedelta(hours=1)
DEFAULT_SAMPLE_PERCENT = 5


class Rule(ManagedModel):
    """Holds or denies matching calls. With a `window`, only calls that take the total above `window_limit` match."""

    class Effect(models.TextChoices):
        HOLD = "hold", "Hold for approval"
        DENY = "deny", "Deny"

    name = models.CharField(max_length=200)
    tool_codes = models.JSONField(default=list)
    when = models.TextField(blank=True)  # CEL; "" matches every call
    effect = models.CharField(max_length=4, choices=Effect)
    window = models.DurationField(null=True, blank=True)
    window_sum = models.TextField(blank=True)  # CEL; "" counts calls
    window_limit = models.FloatField(null=True, blank=True)
    role = models.CharField(max_length=64, blank=True)
    quorum = models.PositiveSmallIntegerField(default=1)
    second_person = models.BooleanField(null=True, blank=True)  # NULL means true for a quorum above 1
    expires_after = models.DurationField(null=True, blank=True)
    counted = models.CharField(max_length=64, blank=True)  # the version of its window; see `calls.windows`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "name"], name="one_rule_per_name")]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("rule", args=[self.pk])

    @cached_property
    def tools(self) -> CodeMatcher:
        return CodeMatcher(self.tool_codes)

    @cached_property
    def needs_arguments(self) -> bool:
        """Whether the rule reads `args`, `call` or a window total, none of which is available in a listing."""
        fields = get_referenced_fields(self.when)
        return bool(self.window) or any(path[0] in ("args", "call") for path in fields.read | fields.tested)

    @cached_property
    def references_call(self) -> bool:
        references = map(get_referenced_fields, (self.when, self.window_sum))
        return any(path[0] == "call" for fields in references for path in fields.read | fields.tested)

    @cached_property
    def references_agent(self) -> bool:
        read = get_referenced_fields(self.when).read | get_referenced_fields(self.window_sum).read
        return not read.isdisjoint({("agent",), ("agent", "code")})

    @property
    def excludes_requesters(self) -> bool:
        """Whether a call's requesters cannot approve it. Always true if `role` is set."""
        return bool(self.role) or (self.quorum > 1 if self.second_person is None else self.second_person)

    @property
    def text(self) -> str:
        """The condition as one line of text. Held calls store a copy, which survives changes to the rule."""
        parts = [self.when] if self.when else []
        if self.window:
            measure = f"the sum of {self.window_sum}" if self.window_sum else "the number of calls"
            parts.append(f"{measure} within {format_duration(self.window)} is over {self.window_limit:.15g}")
        return ", and ".join(parts) or "every call"


class Allowance(models.TextChoices):
    """What a policy covers only if its `allow` names it."""

    DESTRUCTIVE = "destructive", "destructive tools"
    NEW_DESTINATIONS = "new_destinations", "new destinations"
    SENSITIVE_DATA = "sensitive_data", "sensitive data"


class AutoApproval(ManagedModel):
    """An auto-approval policy: it satisfies the `hitl` hold of the calls that it matches."""

    name = models.CharField(max_length=200)
    tool_codes = models.JSONField(default=list)
    when = models.TextField(blank=True)  # CEL; "" matches every call to a tool that declares its destinations
    agents = models.JSONField(default=list, blank=True)  # codes; empty for every agent
    members = models.JSONField(default=list, blank=True)  # names; empty for every member
    allow = models.JSONField(default=list, blank=True)  # `Allowance` values
    limit_calls = models.PositiveIntegerField(default=DEFAULT_LIMIT_CALLS)  # for each member
    limit_window = models.DurationField(default=DEFAULT_LIMIT_WINDOW)
    sample_percent = models.FloatField(default=DEFAULT_SAMPLE_PERCENT)
    expires_on = models.DateField(null=True, blank=True)  # the last day on which it applies, in UTC
    # The admin who last confirmed it. NULL if only the command line has.
    owner = models.ForeignKey(Member, models.PROTECT, null=True, blank=True, related_name="+")
    confirmed_definitions = JSONTextField(default=dict, blank=True)  # `Tool.definition_digest` by tool code
    suspended_at = models.DateTimeField(null=True, blank=True)
    rejected_call_id = models.UUIDField(null=True, blank=True)  # the sampled call whose rejection suspended it

    # Not stored: the required argument values of the unsaved policy that stands for an advance approval.
    fixed_arguments: dict[str, Any] | None = None

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "name"], name="one_auto_approval_per_name")]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("policy", args=[self.pk])

    @cached_property
    def tools(self) -> CodeMatcher:
        return CodeMatcher(self.tool_codes)

    @property
    def state(self) -> str:
        """One of "off", "suspended", "expired" and "active"."""
        if not self.active or self.suspended_at:
            return "suspended" if self.active else "off"
        return "expired" if self.expires_on and timezone.now().date() > self.expires_on else "active"

    @property
    def text(self) -> str:
        """The policy as one line of text. Covered calls store a copy, which survives changes to the policy."""
        parts = [f"calls to {', '.join(self.tool_codes)}" + (f" when {self.when}" if self.when else "")]
        if self.agents:
            parts.append(f"under {', '.join(self.agents)}")
        if self.members:
            parts.append(f"for {', '.join(self.members)}")
        if self.allow:
            parts.append(f"including {' and '.join(Allowance(value).label for value in self.allow)}")
        parts.append(f"up to {self.limit_calls} within {format_duration(self.limit_window)} for each member")
        parts.append(f"{self.sample_percent:g}% sampled")
        if self.expires_on:
            parts.append(f"until {self.expires_on}")
        return "; ".join(parts)


class KnownDestination(models.Model):
    """A destination on one server to which a person approved a call."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    server = models.CharField(max_length=64)
    digest = models.CharField(max_length=64)  # of `Destination.key`, which can be too long for an index
    kind = models.CharField(max_length=12)
    value = models.TextField()
    # Set if the requester approved their own call, which makes the destination known for that member only.
    member = models.ForeignKey(Member, models.CASCADE, null=True, related_name="+")
    approved_by = models.ForeignKey(Member, models.PROTECT, related_name="+")
    approved_at = models.DateTimeField(default=timezone.now)
    call_id = models.UUIDField()

    class Meta:
        indexes = [
            models.Index(fields=["org", "server", "digest"], name="known_destinations_by_digest"),
            models.Index(fields=["call_id"], name="known_destinations_of_call"),
        ]

    def __str__(self) -> str:
        return f"{self.value} on {self.server}"
