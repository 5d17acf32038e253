from django.db import models
from django.urls import reverse
from django.utils.functional import cached_property

from accounts.models import ManagedModel, Member
from catalog.codes import CodeMatcher


class CommitMode(models.TextChoices):
    HITL = "hitl", "Writes wait for approval"
    AUTO = "auto", "Writes run without approval"


class Agent(ManagedModel):
    class Visibility(models.TextChoices):
        PLATFORM = "platform", "Any member"
        PRIVATE = "private", "Admins only"

    code = models.CharField(max_length=200)
    name = models.CharField(max_length=200)
    description = models.TextField(blank=True)
    kind = models.CharField(max_length=100, blank=True)
    product = models.CharField(max_length=100, blank=True)
    commit_mode = models.CharField(max_length=4, choices=CommitMode, default=CommitMode.HITL)
    tool_codes = models.JSONField(default=list)
    visibility = models.CharField(max_length=10, choices=Visibility, default=Visibility.PLATFORM)
    gated_by_feature = models.CharField(max_length=200, blank=True)
    expose_to_mcp = models.BooleanField(default=False)
    expose_to_workflow = models.BooleanField(default=False)
    provider_binding = models.CharField(max_length=64, blank=True)
    model = models.CharField(max_length=200, blank=True)
    temperature = models.FloatField(null=True, blank=True)
    system_prompt = models.TextField(blank=True)
    max_tokens_per_run = models.PositiveIntegerField(null=True, blank=True)
    max_cost_usd_per_run = models.DecimalField(max_digits=12, decimal_places=6, null=True, blank=True)
    writes_stopped = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "code"], name="one_agent_per_code")]

    def __str__(self) -> str:
        return self.code

    def get_absolute_url(self) -> str:
        return reverse("agent", args=[self.code])

    @cached_property
    def claims(self) -> CodeMatcher:
        return CodeMatcher(self.tool_codes)


class OrgGrant(ManagedModel):
    agent = models.OneToOneField(Agent, models.CASCADE, related_name="grant")
    allowed_tool_codes = models.JSONField(default=list)

    def __str__(self) -> str:
        return str(self.agent)

    @cached_property
    def allowed(self) -> CodeMatcher:
        return CodeMatcher(self.allowed_tool_codes)


class UserGrant(ManagedModel):
    member = models.ForeignKey(Member, models.CASCADE, related_name="grants")
    agent = models.ForeignKey(Agent, models.CASCADE, related_name="user_grants")
    allowed_tool_codes = models.JSONField(null=True, blank=True)  # None: every tool that the `OrgGrant` allows

    class Meta:
        constraints = [models.UniqueConstraint(fields=["member", "agent"], name="one_grant_per_member")]

    def __str__(self) -> str:
        return f"{self.agent} for {self.member}"

    @cached_property
    def allowed(self) -> CodeMatcher:
        return CodeMatcher(["*"] if self.allowed_tool_codes is None else self.allowed_tool_codes)
