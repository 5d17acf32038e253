from django.db import models
from django.utils import timezone

from accounts.models import Member, Organization
from calls.models import Call
from core.fields import JSONTextField
from policies.models import Allowance, AutoApproval


class AdvanceApproval(models.Model):
    """A reviewer's approval of one member's future calls to one write tool."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    member = models.ForeignKey(Member, models.PROTECT, related_name="+", db_index=False)
    tool = models.CharField(max_length=200)
    server = models.CharField(max_length=64)
    # calls stop matching if the tool's definition or address changes
    definition_digest = models.CharField(max_length=64)
    arguments = JSONTextField(default=dict)  # the argument values that a call must have to match
    given_by = models.ForeignKey(Member, models.PROTECT, related_name="+", db_index=False)
    created_at = models.DateTimeField(default=timezone.now)
    ends_at = models.DateTimeField()

    class Meta:
        indexes = [models.Index(fields=["member", "tool", "ends_at"], name="advance_approvals_in_force")]

    def __str__(self) -> str:
        return f"{self.tool} for {self.member}"

    @property
    def in_force(self) -> bool:
        return self.ends_at > timezone.now()

    def build_policy(self) -> AutoApproval:
        """Return an unsaved policy that matches the same calls. Its limit and sampling are not applied."""
        policy = AutoApproval(
            tool_codes=[self.tool],
            allow=[Allowance.NEW_DESTINATIONS, Allowance.SENSITIVE_DATA],
            confirmed_definitions={self.tool: self.definition_digest},
        )
        policy.fixed_arguments = self.arguments
        return policy


class Decision(models.Model):
    """One member's verdict on a call that was held, or whose outcome was unknown."""

    class Verdict(models.TextChoices):
        APPROVE = "approve", "Approved"
        REJECT = "reject", "Rejected"
        HAPPENED = "happened", "Recorded as done"
        DID_NOT_HAPPEN = "did_not_happen", "Recorded as not done"
        SEND_AGAIN = "send_again", "Sent again"

    call = models.ForeignKey(Call, models.CASCADE, related_name="decisions")
    member = models.ForeignKey(Member, models.PROTECT, related_name="+")
    verdict = models.CharField(max_length=16, choices=Verdict)
    role = models.CharField(max_length=200)  # the member's deciding roles at decision time
    rules = JSONTextField(default=list)  # [{"rule", "text"}]: the rules that held the call at decision time
    route = models.CharField(max_length=20)
    reason = models.TextField(blank=True)
    advance = models.ForeignKey(AdvanceApproval, models.PROTECT, null=True, related_name="decisions")
    revision = models.PositiveSmallIntegerField(default=1)  # the `Call.revision` that was decided
    at = models.DateTimeField(default=timezone.now)
    voided_at = models.DateTimeField(null=True)  # set by an edit, or if `member` lost access before the send

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.get_verdict_display()} by {self.member}"


class PolicyProposal(models.Model):
    """A reviewer's request for a policy that covers calls like `call`. It is deleted when an admin decides."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    call = models.OneToOneField(Call, models.CASCADE, related_name="+")
    proposed_by = models.ForeignKey(Member, models.PROTECT, related_name="+", db_index=False)
    note = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"policy for {self.call.tool}"
