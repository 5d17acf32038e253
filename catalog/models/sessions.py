from django.db import models
from django.utils import timezone

from accounts.models import Member
from catalog.models.servers import Server
from core.fields import EncryptedField, generate_uuid7


class UpstreamSession(models.Model):
    """The MCP session of one member, run or chat thread with one server. The row outlives each connection."""

    server = models.ForeignKey(Server, models.CASCADE, related_name="+", db_index=False)
    member = models.ForeignKey(Member, models.CASCADE, related_name="+")
    scope = models.CharField(max_length=60, blank=True)  # "run:<id>", "thread:<id>", or "" for the member's own
    generation = models.PositiveIntegerField(default=1)  # incremented when a connection that carried calls ends
    # These three are NULL while no connection is open.
    connection_id = models.UUIDField(null=True, unique=True)
    owner_id = models.UUIDField(null=True)  # the process that holds the connection
    lease_expires_at = models.DateTimeField(null=True, db_index=True)
    used_at = models.DateTimeField(default=timezone.now)
    released = models.BooleanField(default=False, db_index=True)  # its run has ended
    # Values of `Caller.connection`: those that called in this generation, and those not yet told of a loss.
    clients = models.JSONField(default=list)
    uninformed_clients = models.JSONField(default=list)
    informed_at = models.DateTimeField(null=True)  # when a client was last told of a loss

    class Meta:
        constraints = [models.UniqueConstraint(fields=["server", "member", "scope"], name="one_session_per_scope")]

    def __str__(self) -> str:
        return f"session {self.pk}, generation {self.generation}"


class ForwardedCall(models.Model):
    """A call that one process asks a session's owner to send. The requesting process deletes the row."""

    id = models.UUIDField(primary_key=True, default=generate_uuid7)
    owner_id = models.UUIDField(db_index=True)
    connection_id = models.UUIDField()
    request = EncryptedField()
    claimed = models.BooleanField(default=False)  # from then on it may have been sent
    lease_expires_at = models.DateTimeField()  # the deadline for claiming it, then the end of the owner's lease
    outcome = EncryptedField(null=True)

    def __str__(self) -> str:
        return f"forwarded call {self.pk}"
