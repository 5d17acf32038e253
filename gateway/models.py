from django.db import models
from django.utils import timezone

from accounts.models import Member, Token
from calls.models import Call
from core.fields import EncryptedField, JSONTextField


class Connection(models.Model):
    """Gateway settings and OAuth state of an `mcp` token. For a non-OAuth token the row is created on demand.

    An OAuth client keeps one `Token` row while it is connected, and each refresh replaces that token's secret. Anything
    that invalidates the token, such as a suspension, therefore also ends the connection.
    """

    token = models.OneToOneField(Token, models.CASCADE, primary_key=True, related_name="connection")
    approves_in_client = models.BooleanField(default=False)
    waits_for_decision = models.BooleanField(default=False)  # a held request stays open until its call has finished
    client = models.ForeignKey("oauth2_provider.Application", models.SET_NULL, null=True, related_name="connections")
    returns_to = models.CharField(max_length=255, blank=True)  # the redirect host shown on the consent page
    family = models.UUIDField(null=True, unique=True)  # the `token_family` of its refresh tokens
    audience = models.TextField(blank=True)
    secret_expires_at = models.DateTimeField(null=True)
    # The selected agent codes. NULL follows the member's opt-ins, except for `excluded_agents`: those that the
    # member opted into on another client's consent page.
    agents = JSONTextField(null=True)
    excluded_agents = JSONTextField(null=True)

    def __str__(self) -> str:
        return str(self.token)

    @property
    def org_id(self) -> int:
        return self.token.org_id


class ContextReading(models.Model):
    """A result of a `review_context` with `compare` that a reviewer was shown. It is deleted when its call ends."""

    call = models.ForeignKey(Call, models.CASCADE, related_name="+")
    member = models.ForeignKey(Member, models.CASCADE, related_name="+", db_index=False)
    digest = models.CharField(max_length=64)
    text = EncryptedField()
    shown_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"context of {self.call_id} at {self.shown_at}"
