import hashlib
import json
import shlex
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import cached_property

from accounts.models import ManagedModel, Member, Organization
from catalog.locations import mask_address, mask_arguments
from core.crypto import compute_keyed_digest
from core.fields import EncryptedField, JSONTextField


def get_first_check_time() -> datetime:
    return timezone.now() + timedelta(minutes=1)


class Server(ManagedModel):
    class Kind(models.TextChoices):
        HTTP = "http", "HTTP app"
        REMOTE = "remote", "Remote MCP server"
        LOCAL = "local", "Local MCP command"
        BUILT_IN = "built_in", "Built into Countersign"
        CLIENT = "client", "Executed by the client"

    class Client(models.TextChoices):
        CLAUDE_CODE = "claude-code", "Claude Code"
        CODEX = "codex", "Codex"
        GEMINI = "gemini", "Gemini CLI"
        PYTHON = "python", "Python functions"

    class MemberAuth(models.TextChoices):
        NONE = "", "One credential for everyone, or none"
        OAUTH = "oauth", "Each member signs in to it"
        TOKEN = "token", "Each member pastes their own token"

    class Sessions(models.TextChoices):
        PER_MEMBER = "per_member", "One session for each member and each run"
        SHARED = "shared", "One session for everyone"

    class Health(models.TextChoices):
        UNCHECKED = "", "Not checked yet"
        UP = "up"
        DOWN = "down"

    code = models.CharField(max_length=64)
    kind = models.CharField(max_length=10, choices=Kind)
    client = models.CharField(max_length=20, choices=Client, blank=True)  # set if, and only if, `kind` is CLIENT
    address = EncryptedField(default=str, blank=True)  # encrypted, like `command`: either may contain a key
    command = EncryptedField(default=list, blank=True)
    # The address or the command's arguments before `${NAME}` expansion. Empty if they contained no variable.
    as_written = models.JSONField(default=list, blank=True)
    # An admin stated that the address, or the command's arguments, hold no secret. Otherwise they are shown masked.
    public_location = models.BooleanField(default=False)
    cwd = models.CharField(max_length=1000, blank=True)
    headers = EncryptedField(default=dict, blank=True)
    env = EncryptedField(default=dict, blank=True)
    credential = EncryptedField(default=str, blank=True)  # an OpenAPI app's key, bearer token or user:password
    # `setting_digests` at the upgrade from 0.1.0, whose approvals did not cover them. See `Tool.definition_digest`.
    legacy_setting_digests = EncryptedField(default=dict, blank=True)
    timeout_seconds = models.FloatField(default=30.0)
    # The host's operator allowed this command, or this address even if it is private.
    host_approved = models.BooleanField(default=False)
    member_auth = models.CharField(max_length=5, choices=MemberAuth, blank=True)
    sessions = models.CharField(max_length=10, choices=Sessions, default=Sessions.PER_MEMBER.value)
    # A client that an admin registered by hand: {"address", "issuer", "client_id", "client_secret"}.
    oauth_client = EncryptedField(null=True, blank=True)
    oauth_scopes = models.CharField(max_length=2000, blank=True)  # instead of those that the server suggests

    # Results of the last check. No call reads them, so they bump no revision and are stale in `PolicySnapshot`.
    health = models.CharField(max_length=4, choices=Health, blank=True)
    health_detail = models.TextField(blank=True)
    health_since = models.DateTimeField(null=True, blank=True)
    checked_at = models.DateTimeField(null=True, blank=True)
    next_check_at = models.DateTimeField(default=get_first_check_time, db_index=True)
    lease_expires_at = models.DateTimeField(null=True)  # set during a periodic check
    protocol = models.CharField(max_length=100, blank=True)
    set_aside = JSONTextField(default=list, blank=True)  # a message for each listed tool that is invalid
    # With `member_auth`: the admin who last synced manually, whose credential is used to list the tools.
    listed_by = models.ForeignKey(Member, models.SET_NULL, null=True, blank=True, related_name="+")

    MASKED = ("address", "command")  # encrypted fields that are displayed through `redact_values`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "code"], name="one_server_per_code")]

    def __str__(self) -> str:
        return self.code

    def get_absolute_url(self) -> str:
        return reverse("server", args=[self.code])

    @property
    def is_mcp(self) -> bool:
        return self.kind in (self.Kind.REMOTE, self.Kind.LOCAL)

    @property
    def awaits_operator(self) -> bool:
        return self.kind == self.Kind.LOCAL and not self.host_approved

    @property
    def allowed_private_address(self) -> str | None:
        """The address that the private-address check permits for this server, if any."""
        return self.address if self.host_approved else None

    @property
    def host(self) -> str:
        """The host and port, which any member may see. The path or query of the address can contain a secret."""
        return urlsplit(str(self.address)).netloc

    @property
    def location(self) -> str:
        """The full address or command. It may contain a secret, so only the host's operator may see it."""
        return self.address or shlex.join(self.command) or self.client

    @property
    def displayed_address(self) -> str:
        address: str = self.address and (self.as_written or [self.address])[0]
        return address if self.public_location else mask_address(address)

    @property
    def displayed_command(self) -> list[str]:
        arguments = self.as_written or self.command[1:]
        displayed = arguments if self.public_location else mask_arguments(arguments)
        return self.command and [self.command[0], *displayed]

    @property
    def displayed_location(self) -> str:
        return self.displayed_address or shlex.join(self.displayed_command) or self.client

    def redact_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the field `values` with `address` and `command` masked, for the audit log and diffs."""
        is_location_changed = any(values[name] != getattr(self, name) for name in self.MASKED if name in values)
        inherited_fields = self.MASKED if is_location_changed else (*self.MASKED, "as_written", "public_location")
        new_values = {name: values[name] for name in (*self.MASKED, "as_written", "public_location") if name in values}
        updated_server = Server(**{name: getattr(self, name) for name in inherited_fields} | new_values)
        displayed = {"address": updated_server.displayed_address, "command": updated_server.displayed_command}
        return {name: displayed.get(name, value) for name, value in values.items()}

    @property
    def fingerprint(self) -> str:
        """A digest of the location, `cwd` and `env`, so that the operator allows exactly what was displayed."""
        return compute_keyed_digest("server", json.dumps([self.location, self.cwd, self.env]))

    @property
    def setting_digests(self) -> dict[str, str]:
        """The SHA-256 digest of each configured header (by lowercase name) and environment variable."""
        values = {name.lower(): value for name, value in self.headers.items()} | self.env
        return {name: hashlib.sha256(json.dumps(value).encode()).hexdigest() for name, value in values.items()}

    @cached_property
    def connection_key(self) -> str:
        """A value that changes whenever cached connections must be discarded."""
        options = [self.host_approved, self.timeout_seconds, self.sessions]
        return json.dumps([self.location, self.cwd, self.headers, self.env, *options])


class Permission(ManagedModel):
    server = models.ForeignKey(Server, models.CASCADE, related_name="permissions")
    code = models.CharField(max_length=200)
    roles = models.JSONField(default=list)  # declared by the manifest
    added_roles = models.JSONField(default=list, blank=True)  # added by an admin

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "code"], name="one_permission_per_code")]

    def __str__(self) -> str:
        return self.code


class Credential(models.Model):
    """One member's credential for one server. Reconnecting creates a new row."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    member = models.ForeignKey(Member, models.CASCADE, related_name="+", db_index=False)
    server = models.ForeignKey(Server, models.CASCADE, related_name="+")
    address = EncryptedField()  # the only address that the tokens may be sent to
    kind = models.CharField(max_length=5, choices=Server.MemberAuth)
    tokens = EncryptedField()  # {"access_token"} and, for OAuth, all that a refresh needs
    version = models.PositiveIntegerField(default=0)  # incremented by each refresh
    lease_expires_at = models.DateTimeField(null=True)  # set while a process refreshes `tokens`
    failure = models.TextField(blank=True)  # why the member has to connect again
    connected_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["member", "server"], name="one_credential_per_server")]

    def __str__(self) -> str:
        return f"{self.member} on {self.server}"

    def is_for(self, server: Server) -> bool:
        """Return whether `server` still has the `address` and `member_auth` that this credential was created for."""
        return (self.address, self.kind) == (server.address, server.member_auth)

    @property
    def access_token(self) -> str:
        return str(self.tokens["access_token"])
