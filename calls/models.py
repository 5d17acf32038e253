"""The call ledger, send attempts, and the tallies and buckets of rule windows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import cached_property

from accounts.models import Member, Organization
from core.fields import EncryptedField, JSONTextField, generate_uuid7
from core.organization_urls import build_organization_url
from policies.callers import Caller, Route
from policies.holds import Hold
from policies.models import AutoApproval, Rule


class CallState(models.TextChoices):
    HELD = "held", "Waiting"
    APPROVED = "approved"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"
    REJECTED = "rejected"
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    REFUSED = "refused"


OPEN_CALL_STATES = (CallState.HELD, CallState.APPROVED, CallState.RUNNING)
NO_EFFECT_STATES = (CallState.FAILED, CallState.REJECTED, CallState.EXPIRED, CallState.CANCELLED, CallState.REFUSED)
REMINDER_INTERVAL = timedelta(hours=24)


@dataclass(frozen=True)
class Edit:
    """A reviewer's change to a held call's arguments."""

    revision: int  # the revision that the edit created
    member: str
    at: str  # ISO 8601
    changed_paths: list[str]
    previous_arguments: dict[str, Any]  # masked like `Call.arguments`
    note: str = ""


class Call(models.Model):
    """One ledger row. `tool`, `server` and `agent` are codes, so the row survives their deletion."""

    id = models.UUIDField(primary_key=True, default=generate_uuid7)
    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    member = models.ForeignKey(Member, models.PROTECT, related_name="+", db_index=False)
    tool = models.CharField(max_length=200)
    server = models.CharField(max_length=64, blank=True)
    agent = models.CharField(max_length=200, blank=True)  # the owning agent, to which the call is charged
    side_effects = models.CharField(max_length=12, blank=True)
    route = models.CharField(max_length=10)
    connection = models.CharField(max_length=60)
    client = models.CharField(max_length=200, blank=True)
    run_id = models.UUIDField(null=True)
    verdict = models.CharField(max_length=6)  # the preflight's `Action` at admission
    state = models.CharField(max_length=10, choices=CallState)
    gate = models.CharField(max_length=20, blank=True)  # the `Gate` that refused the call
    reason = models.TextField(blank=True)
    arguments_text = models.TextField()  # JSON, with secret fields masked
    created_at = models.DateTimeField(default=timezone.now)
    finished_at = models.DateTimeField(null=True)
    result_digests = models.BinaryField(null=True)  # of the identifiers in a read's result; see `calls.provenance`

    # The remaining columns are NULL for a plain read, whose row is inserted after it has finished.
    encrypted_arguments = EncryptedField(null=True)  # the unmasked arguments, if any are secret
    step = models.CharField(max_length=200, null=True)  # its step in a run, or a REST Idempotency-Key
    client_executed = models.BooleanField(null=True)  # `step` is then the client's tool-use id
    deduplication_key = models.CharField(max_length=64, null=True)  # equal for identical writes
    effect_digest = models.CharField(max_length=64, null=True)  # equal for calls with the same `effect_key` values
    repeated_call_id = models.UUIDField(null=True)  # the first call with that digest, when this one was admitted
    definition_digest = models.CharField(max_length=64, null=True)
    # The `UpstreamSession` that the call is bound to. NULL if the server is stateless.
    session_scope = models.CharField(max_length=60, null=True)
    session_generation = models.PositiveIntegerField(null=True)
    session_lost_at = models.DateTimeField(null=True)  # approvals from before this time are void
    on_behalf_of = models.ForeignKey(Member, models.PROTECT, null=True, related_name="+", db_index=False)
    other_requester_ids = JSONTextField(null=True)  # count as requesters, but gain no access
    edit_count = models.PositiveSmallIntegerField(null=True)
    edit_data = JSONTextField(null=True)  # the fields of each `Edit`, oldest first
    approval_notes = JSONTextField(null=True)  # [{"member", "text"}] of the approvals that released the call
    hold_data = JSONTextField(null=True)
    deciding_roles = models.TextField(null=True)  # "|reviewer|finance|", so that a queue is one query
    expires_at = models.DateTimeField(null=True)
    remind_at = models.DateTimeField(null=True)
    last_ran_at = models.DateTimeField(null=True)  # when an identical call succeeded, before this one was held
    sequence = models.UUIDField(null=True)  # shared by one member's calls that were approved together
    # When to attempt an approved call. NULL in other states, and until the earlier calls of its sequence have ended.
    due_at = models.DateTimeField(null=True)
    lease_expires_at = models.DateTimeField(null=True)  # set while it is running, or its client waits for it
    cancel_reason = models.TextField(null=True)  # set on a running call that must get no further attempt
    retry = JSONTextField(null=True)  # the tool's approval_retry at the first attempt
    idempotency_key = models.CharField(max_length=64, null=True)
    attempt = models.PositiveIntegerField(null=True)
    first_attempt_at = models.DateTimeField(null=True)
    has_unanswered_attempt = models.BooleanField(null=True)  # an attempt may have had its effect
    may_have_acted = models.BooleanField(null=True)  # a write that failed after it reached the tool
    result = EncryptedField(null=True)  # an MCP tool result
    collected_at = models.DateTimeField(null=True)  # when the requester received the outcome
    new_destinations = JSONTextField(null=True)  # the normalized values that were new at admission, or NULL for none
    sensitive_data = JSONTextField(null=True)  # the kinds in the arguments, such as "card_number", or NULL for none
    # The auto-approval policy that covered the call or, with `is_sampled`, would have. It may have been deleted.
    policy = models.ForeignKey(
        AutoApproval, models.DO_NOTHING, null=True, related_name="+", db_index=False, db_constraint=False
    )
    policy_name = models.CharField(max_length=200, null=True)
    policy_text = models.TextField(null=True)
    is_sampled = models.BooleanField(null=True)
    policy_mismatches = JSONTextField(null=True)  # for a held call: a `Mismatch` by the name of each policy of its tool

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["run_id", "step"], condition=models.Q(step__isnull=False), name="one_call_per_step"
            )
        ]
        indexes = [
            models.Index(fields=["org", "id"], name="calls_of_org"),
            models.Index(fields=["org", "state", "id"], name="calls_by_state"),
            models.Index(fields=["org", "tool", "id"], name="calls_of_tool"),
            models.Index(fields=["org", "agent", "id"], name="calls_of_agent"),
            models.Index(
                fields=["org", "id"],
                condition=models.Q(side_effects__in=["write", "destructive"]),
                name="calls_that_write",
            ),
            models.Index(
                fields=["on_behalf_of", "id"], condition=models.Q(on_behalf_of__isnull=False), name="calls_on_behalf"
            ),
            models.Index(
                fields=["org", "deciding_roles", "id"],
                condition=models.Q(deciding_roles__isnull=False),
                name="calls_by_deciders",
            ),
            models.Index(
                fields=["org", "tool", "deciding_roles", "id"],
                condition=models.Q(deciding_roles__isnull=False),
                name="calls_of_tool_by_deciders",
            ),
            models.Index(fields=["member", "id"], name="calls_of_member"),
            models.Index(
                fields=["policy", "member", "id"], condition=models.Q(policy__isnull=False), name="calls_of_policy"
            ),
            models.Index(fields=["run_id"], condition=models.Q(run_id__isnull=False), name="calls_of_run"),
            models.Index(
                fields=["deduplication_key", "id"],
                condition=models.Q(deduplication_key__isnull=False),
                name="calls_alike",
            ),
            models.Index(
                fields=["effect_digest"], condition=models.Q(effect_digest__isnull=False), name="calls_by_effect"
            ),
            models.Index(fields=["due_at"], condition=models.Q(due_at__isnull=False), name="calls_due"),
            models.Index(
                fields=["lease_expires_at"], condition=models.Q(lease_expires_at__isnull=False), name="calls_leased"
            ),
            models.Index(fields=["expires_at"], condition=models.Q(expires_at__isnull=False), name="calls_expiring"),
            models.Index(fields=["remind_at"], condition=models.Q(remind_at__isnull=False), name="calls_to_remind_of"),
            models.Index(fields=["sequence", "id"], condition=models.Q(sequence__isnull=False), name="calls_in_turn"),
            models.Index(
                fields=["org", "server", "due_at"], condition=models.Q(due_at__isnull=False), name="calls_due_at_server"
            ),
        ]

    def __str__(self) -> str:
        return self.tool

    def get_absolute_url(self) -> str:
        return reverse("call", args=[self.pk])

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__.pop("arguments", None)  # an edit may have replaced `arguments_text`
        super().refresh_from_db(*args, **kwargs)

    @property
    def link(self) -> str:
        """The absolute URL of the call's page, for notifications and MCP results."""
        return build_organization_url(self.org.slug, self.get_absolute_url())

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_CALL_STATES

    @property
    def is_approved_by_policy(self) -> bool:
        """False once the call has been held, as a sample or because the policy stopped covering it before a retry."""
        return self.policy_id is not None and not self.hold_data

    @property
    def counts_in_windows(self) -> bool:
        return self.state not in NO_EFFECT_STATES or bool(self.may_have_acted)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments with secret fields masked."""
        return dict(json.loads(self.arguments_text))

    @property
    def full_arguments(self) -> dict[str, Any]:
        return self.encrypted_arguments or self.arguments

    @property
    def revision(self) -> int:
        """The version of the arguments. The requester's own are revision 1."""
        return 1 + (self.edit_count or 0)

    @property
    def is_edited(self) -> bool:
        return bool(self.edit_count)

    @property
    def edits(self) -> list[Edit]:
        # Lists defer `edit_data`, so it is read only for an edited call.
        return [Edit(**data) for data in self.edit_data] if self.is_edited else []

    @property
    def holds(self) -> tuple[Hold, ...]:
        return tuple(Hold(**data) for data in self.hold_data or ())

    @property
    def principal_ids(self) -> frozenset[int]:
        """The IDs of `member` and `on_behalf_of` (a standing agent's creator or a token's issuer)."""
        return frozenset(filter(None, (self.member_id, self.on_behalf_of_id)))

    @property
    def requesters(self) -> frozenset[int]:
        """The IDs of members who cannot be the second person: `principal_ids` and `other_requester_ids`."""
        return self.principal_ids.union(self.other_requester_ids or ())

    @property
    def caller(self) -> Caller:
        """The requester, bound to the owning agent. `can_prompt` is True because the call was already admitted."""
        return Caller(
            self.org_id,
            self.member_id,
            Route(self.route),
            connection=self.connection,
            client=self.client,
            agent=self.agent,
            can_prompt=True,
            on_behalf_of=self.on_behalf_of_id,
            other_requester_ids=tuple(self.other_requester_ids or ()),
            allows_policies=self.is_approved_by_policy,
        )

    @staticmethod
    def build_hold_values(holds: Iterable[Hold]) -> dict[str, Any]:
        """Return the column values of a call that enters the held state now with `holds`."""
        now, duration = timezone.now(), min(hold.duration for hold in holds)
        return {
            "hold_data": [vars(hold) for hold in holds],
            "deciding_roles": "|" + "".join(f"{role}|" for role in sorted({hold.role for hold in holds})),
            "expires_at": now + duration,
            "remind_at": now + min(duration / 2, REMINDER_INTERVAL),
        }


class Attempt(models.Model):
    """One attempt to send a call. The row is committed before the request is sent."""

    call = models.ForeignKey(Call, models.CASCADE, related_name="attempts", db_index=False)
    number = models.PositiveIntegerField()
    started_at = models.DateTimeField(default=timezone.now)
    delivery = models.CharField(max_length=12, blank=True)  # a `DeliveryStatus`, or "" while in progress
    detail = models.TextField(blank=True)

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["call", "number"], name="one_attempt_per_number")]

    def __str__(self) -> str:
        return f"attempt {self.number}"


class JoinedKey(models.Model):
    """The `Idempotency-Key` of a request that joined an earlier identical call, whose `step` has another value."""

    call = models.ForeignKey(Call, models.CASCADE, related_name="+")
    key = models.CharField(max_length=200)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "call"], name="one_joined_key_per_call")]

    def __str__(self) -> str:
        return self.key


class Tally(models.Model):
    """The amount that one call adds to one rule's window."""

    rule = models.ForeignKey(Rule, models.CASCADE, related_name="+", db_index=False)
    member = models.ForeignKey(Member, models.CASCADE, related_name="+", db_index=False)
    call = models.ForeignKey(Call, models.CASCADE, related_name="+")
    amount = models.FloatField()
    at = models.DateTimeField()
    counted = models.BooleanField(default=True)  # a copy of `call.counts_in_windows`
    stale = models.BooleanField(default=False)  # `counted` has changed since the buckets were summed

    class Meta:
        indexes = [
            models.Index(fields=["rule", "member", "at"], name="tallies_in_window"),
            models.Index(fields=["rule", "member", "stale"], condition=models.Q(stale=True), name="stale_tallies"),
        ]

    def __str__(self) -> str:
        return f"{self.amount} at {self.at}"


class WindowBucket(models.Model):
    """The sum of one member's counted tallies for one rule in one period. `windows.buckets` defines `key`."""

    rule = models.ForeignKey(Rule, models.CASCADE, related_name="+", db_index=False)
    member = models.ForeignKey(Member, models.CASCADE, related_name="+", db_index=False)
    key = models.BigIntegerField()
    amount = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["rule", "member", "key"], name="one_bucket_per_key")]

    def __str__(self) -> str:
        return f"{self.amount} in bucket {self.key}"


class WindowState(models.Model):
    """The progress of backfilling one member's tallies for one rule from the ledger."""

    rule = models.ForeignKey(Rule, models.CASCADE, related_name="+", db_index=False)
    member = models.ForeignKey(Member, models.CASCADE, related_name="+", db_index=False)
    version = models.CharField(max_length=64, null=True)  # the `Rule.counted` of the tallies; NULL while deleting them
    fill_cursor = models.UUIDField(null=True)  # the id of the last call that was read; NULL when the fill is complete

    class Meta:
        constraints = [models.UniqueConstraint(fields=["rule", "member"], name="one_window_state_per_member")]

    def __str__(self) -> str:
        return f"window of rule {self.rule_id} for member {self.member_id}"
