from django.db import models
from django.urls import reverse
from django.utils import timezone

from accounts.models import ManagedModel, Member, Organization
from calls.models import Call
from core.fields import EncryptedField, generate_uuid7


class Channel(ManagedModel):
    """A URL or a Slack channel that receives an organization's events."""

    name = models.CharField(max_length=64)
    kind = models.CharField(max_length=10)  # a key of `backends.CHANNEL_BACKENDS`
    url = EncryptedField()  # a chat webhook's address is its credential
    host = models.CharField(max_length=300)
    host_approved = models.BooleanField(default=False)
    secret = EncryptedField(null=True)
    events = models.JSONField(default=list)  # globs over the audit log's actions
    slack_channel = models.CharField(max_length=100, blank=True)  # replaces `url` for the kind "slack"
    # Filters. If any is set, the channel receives only the events of calls that match every one that is set.
    tool_codes = models.JSONField(default=list)
    agents = models.JSONField(default=list)
    rules = models.JSONField(default=list)
    show_arguments = models.BooleanField(default=False)
    paused_until = models.DateTimeField(null=True)  # set from the `Retry-After` header of an HTTP 429 response
    disabled_reason = models.TextField(blank=True)  # why Countersign deactivated the channel

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "name"], name="one_channel_per_name")]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("channel", args=[self.name])

    @property
    def filters(self) -> list[str]:
        return [*self.tool_codes, *self.agents, *self.rules]


class Delivery(models.Model):
    """One event to send to one channel, or to one member."""

    class State(models.TextChoices):
        QUEUED = "queued"
        DELIVERED = "delivered"
        FAILED = "failed"
        DROPPED = "dropped", "No longer needed"

    id = models.UUIDField(primary_key=True, default=generate_uuid7)
    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    channel = models.ForeignKey(Channel, models.CASCADE, null=True, related_name="deliveries", db_index=False)
    member = models.ForeignKey(Member, models.CASCADE, null=True, related_name="+", db_index=False)
    action = models.CharField(max_length=64)
    body = EncryptedField()  # a webhook's JSON, or a line of text; either may contain a run's output
    link = models.CharField(max_length=500, blank=True)
    held_call_id = models.UUIDField(null=True)  # if set, the delivery is dropped once this call is no longer held
    slack_message = models.ForeignKey("SlackMessage", models.CASCADE, null=True, related_name="+")  # replaces `body`
    state = models.CharField(max_length=10, choices=State, default=State.QUEUED)
    attempts = models.PositiveIntegerField(default=0)
    detail = models.TextField(blank=True)
    batch = models.UUIDField(null=True)  # identifies the lease holder
    due_at = models.DateTimeField(null=True)  # the time of the next attempt, or NULL if there is none
    lease_expires_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [
            models.Index(fields=["org", "id"], name="deliveries_of_org"),
            models.Index(fields=["channel", "id"], name="deliveries_of_channel"),
            models.Index(fields=["due_at"], condition=models.Q(due_at__isnull=False), name="deliveries_due"),
            models.Index(fields=["batch"], condition=models.Q(batch__isnull=False), name="deliveries_in_batch"),
        ]

    def __str__(self) -> str:
        return f"{self.action} to {self.channel or self.member}"


class Preference(models.Model):
    """How one member is notified. A member without a row has the defaults."""

    class Medium(models.TextChoices):
        MAIL = "mail"
        SLACK = "slack", "A direct message in Slack"

    class Frequency(models.TextChoices):
        IMMEDIATE = "immediate", "At once"
        DIGEST = "digest", "As an hourly digest"

    member = models.OneToOneField(Member, models.CASCADE, related_name="+")
    medium = models.CharField(max_length=10, choices=Medium, default=Medium.MAIL)
    frequency = models.CharField(max_length=10, choices=Frequency, default=Frequency.IMMEDIATE)
    paused_until = models.DateTimeField(null=True)  # the earliest time of the next message

    def __str__(self) -> str:
        return f"notification preference of {self.member}"

    @property
    def org_id(self) -> int:
        return self.member.org_id


class Escalation(ManagedModel):
    """Who else is notified when a call has been held for `after`. It grants no right to decide."""

    after = models.DurationField()
    role = models.CharField(max_length=64, blank=True)
    channel = models.CharField(max_length=64, blank=True)  # a `Channel.name`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org"], name="one_escalation_per_org")]

    def __str__(self) -> str:
        return "of undecided calls"

    def get_absolute_url(self) -> str:
        return reverse("escalation")


class CallAlert(models.Model):
    """Records that the audit event `action` was written for a call, so that it is written once for each hold."""

    call = models.ForeignKey(Call, models.CASCADE, related_name="+", db_index=False)
    action = models.CharField(max_length=64)
    call_expires_at = models.DateTimeField()  # differs if the call is held again

    class Meta:
        constraints = [models.UniqueConstraint(fields=["call", "action", "call_expires_at"], name="one_alert_per_hold")]

    def __str__(self) -> str:
        return f"{self.action} of call {self.call_id}"


class SlackApp(models.Model):
    """An organization's Slack app. Exactly one of `app_token` (Socket Mode) and `signing_secret` (HTTP) is set."""

    org = models.OneToOneField(Organization, models.CASCADE, related_name="+")
    team_id = models.CharField(max_length=32)
    team_name = models.CharField(max_length=200)
    bot_token = EncryptedField()
    app_token = EncryptedField(null=True)
    signing_secret = EncryptedField(null=True)
    allow_decisions = models.BooleanField(default=False)
    connection_id = models.UUIDField(null=True)  # identifies the lease holder, which keeps the socket open
    lease_expires_at = models.DateTimeField(null=True)
    connection_error = models.TextField(blank=True)

    def __str__(self) -> str:
        return self.team_name

    @property
    def transport(self) -> str:
        return "socket" if self.app_token else "http"


class SlackAccount(models.Model):
    """The Slack user that a member has linked."""

    app = models.ForeignKey(SlackApp, models.CASCADE, related_name="accounts", db_index=False)
    member = models.OneToOneField(Member, models.CASCADE, related_name="+")
    slack_user_id = models.CharField(max_length=32)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["app", "slack_user_id"], name="one_member_per_slack_user")]

    def __str__(self) -> str:
        return f"{self.slack_user_id} of {self.member}"


class SlackMessage(models.Model):
    """The message that shows one call in one Slack channel."""

    channel = models.ForeignKey(Channel, models.CASCADE, related_name="+")
    call = models.ForeignKey(Call, models.CASCADE, related_name="+", db_index=False)
    # Slack's identifiers of the message. Both are "" until it is posted.
    conversation_id = models.CharField(max_length=32, blank=True)
    timestamp = models.CharField(max_length=32, blank=True)
    content_digest = models.CharField(max_length=64, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["call", "channel"], name="one_slack_message_per_call")]

    def __str__(self) -> str:
        return f"call {self.call_id} in {self.channel}"


class SlackInteraction(models.Model):
    """A click that has been processed. A replay of it is refused."""

    digest = models.CharField(max_length=64, primary_key=True)
    received_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.digest
