import hashlib
import json
import re
from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import cached_property

from accounts.models import ManagedModel, Organization
from catalog.metadata import ToolMetadata, merge_layers
from catalog.models.servers import Server
from catalog.schema_validation import BoundedValidator
from catalog.schemas import InputSchema
from core.fields import JSONTextField

MCP_HEADER_PREFIX = "mcp-param-"
# Header and variable names that denote a credential. Any other `-key` suffix may select a target, as in X-Project-Key.
CREDENTIAL_NAME = re.compile(
    r"(authorization|authentication|token|secret|password|credentials?|(^|[-_])(auth|cookie|pat)|^(x-)?key"
    r"|(api|access|auth|secret|private|subscription)[-_]?key|access_key_id)$",
    re.IGNORECASE,
)


class SideEffects(models.TextChoices):
    """Ordered from the least to the most strict."""

    READ = "read"
    WRITE = "write"
    DESTRUCTIVE = "destructive"

    @classmethod
    def is_stricter(cls, side_effects: str, other: str) -> bool:
        return cls.values.index(side_effects) > cls.values.index(other)


class RetryMode(models.TextChoices):
    UNSAFE = "unsafe"
    INHERENT = "inherent"
    IDEMPOTENCY_KEY = "idempotency_key"


class Tool(ManagedModel):
    """A tool's accepted definition, and an admin's overrides."""

    server = models.ForeignKey(Server, models.CASCADE, related_name="tools")
    code = models.CharField(max_length=200)
    mcp_name = models.CharField(max_length=48)
    upstream_name = models.TextField(blank=True)  # the tool's name on its MCP server
    title = models.TextField(blank=True)
    description = models.TextField(blank=True)
    input_schema = JSONTextField(default=dict)
    output_schema = JSONTextField(null=True, blank=True)
    annotations = JSONTextField(default=dict, blank=True)  # an MCP server's own hints
    endpoint = JSONTextField(null=True, blank=True)  # {"method", "path"} of an HTTP tool
    auth = models.CharField(max_length=20, blank=True)
    requires_permissions = JSONTextField(default=list, blank=True)
    requires_thread = models.BooleanField(default=False)
    cache_seconds = models.PositiveIntegerField(default=0)
    review_context = JSONTextField(null=True, blank=True)  # {"tool": code, "arguments": {its name: this call's name}}
    cost_hint = models.CharField(max_length=40, blank=True)
    declared_side_effects = models.CharField(max_length=12, choices=SideEffects, default=SideEffects.DESTRUCTIVE)
    declared_retry = JSONTextField(null=True, blank=True)  # {"mode", "key_location", "key_name"}
    override_side_effects = models.CharField(max_length=12, choices=SideEffects, blank=True)
    override_retry = JSONTextField(null=True, blank=True)
    # The values of `side_effects` before syncs made it stricter. Rules also match these until an admin accepts that.
    previous_side_effects = JSONTextField(default=list, blank=True)
    # The layers of `metadata`, each as `ToolMetadata.to_layer` returns it.
    declared_metadata = JSONTextField(default=dict, blank=True)
    profile_metadata = JSONTextField(default=dict, blank=True)  # a copy, so that an upgrade changes nothing unasked
    override_metadata = JSONTextField(default=dict, blank=True)
    profile = models.CharField(max_length=50, blank=True)  # the name of the accepted profile

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["org", "code"], name="one_tool_per_code"),
            models.UniqueConstraint(fields=["org", "mcp_name"], name="one_tool_per_mcp_name"),
        ]

    def __str__(self) -> str:
        return self.code

    def get_absolute_url(self) -> str:
        return reverse("tool", args=[self.code])

    @property
    def needs_credential(self) -> bool:
        """Whether it is called with the member's own credential."""
        return bool(self.server.member_auth) and self.auth != "portal_bearer"

    @property
    def label(self) -> str:
        return self.title or self.code

    @cached_property
    def searchable_names(self) -> str:
        """The code in both spellings, the MCP name and the title, casefolded for searching."""
        return f"{self.code} {self.code.replace('.', '/', 1)} {self.mcp_name} {self.title}".casefold()

    @cached_property
    def searchable_text(self) -> str:
        return f"{self.searchable_names} {self.description.casefold()}"

    @property
    def side_effects(self) -> str:
        return self.override_side_effects or self.declared_side_effects

    @property
    def is_unstated(self) -> bool:
        """Whether the tool is destructive only because its MCP server omits `destructiveHint`."""
        lacks_hint = bool(self.upstream_name) and "destructiveHint" not in self.annotations
        return lacks_hint and self.side_effects == "destructive" and not self.override_side_effects

    @property
    def is_read(self) -> bool:
        return self.side_effects == "read"

    @property
    def approval_retry(self) -> dict[str, Any]:
        return self.override_retry or self.declared_retry or {"mode": RetryMode.UNSAFE.value}

    def get_key_name(self, location: str) -> str | None:
        """Return the name of the idempotency key if it is sent in `location` ("header" or "argument"), else None."""
        retry = self.approval_retry
        return retry["key_name"] if retry.get("key_location") == location else None

    @property
    def inherited_layers(self) -> tuple[dict[str, Any], ...]:
        context = {"review_context": self.review_context} if self.review_context else {}
        return context | self.declared_metadata, self.profile_metadata

    @cached_property
    def metadata(self) -> ToolMetadata:
        """What the manifest declares, overlaid by the accepted profile and then by the admin's override."""
        return merge_layers(*self.inherited_layers, self.override_metadata)

    @cached_property
    def schema(self) -> InputSchema:
        return InputSchema(self.input_schema, self._find_server_owned_paths(), self.metadata.secret)

    def _find_server_owned_paths(self) -> set[tuple[str, ...]]:
        """Return the arguments whose value would be replaced by a configured header or the idempotency key."""
        paths = set(self.configured_header_parameters)
        if key_argument := self.get_key_name("argument"):
            paths.add((key_argument,))
        for argument, parameter in (self.endpoint or {}).get("arguments", {}).items():
            if parameter["in"] == "header" and parameter["name"].lower() in self._server_header_names:
                paths.add((argument,))
        return paths

    @cached_property
    def _server_header_names(self) -> set[str]:
        return {name.lower() for name in (*self.server.headers, self.get_key_name("header")) if name}

    @cached_property
    def configured_header_parameters(self) -> dict[tuple[str, ...], str]:
        """The `x-mcp-header` arguments whose header Countersign sets, each with that header's lowercase name."""
        if not self.upstream_name or not any(name.startswith(MCP_HEADER_PREFIX) for name in self._server_header_names):
            return {}
        names = {path: MCP_HEADER_PREFIX + token.lower() for path, token in self.header_parameters.items()}
        return {path: name for path, name in names.items() if name in self._server_header_names}

    @property
    def schemas_as_text(self) -> dict[str, str]:
        schemas = {"Input schema": self.schema.public_schema, "Output schema": self.output_schema}
        return {name: json.dumps(schema, indent=2, ensure_ascii=False) for name, schema in schemas.items() if schema}

    @cached_property
    def output_validator(self) -> BoundedValidator:
        return BoundedValidator(self.output_schema)

    @cached_property
    def header_parameters(self) -> dict[tuple[str, ...], str]:
        """The arguments that the schema marks `x-mcp-header`, which are repeated as headers."""
        from mcp.shared.inbound import x_mcp_header_map  # the SDK takes a second to import, and most commands need none

        return x_mcp_header_map(self.input_schema)

    @cached_property
    def definition_digest(self) -> str:
        """The digest that an approval is bound to: the accepted definition, and the server's target and settings."""
        parts = [self.upstream_name, self.description, self.input_schema, self.endpoint, self.auth, self.side_effects]
        if self.server.sessions == Server.Sessions.SHARED:  # the default adds nothing, so stored bindings stay valid
            parts.append(self.server.sessions)
        # Settings that are unchanged since 0.1.0 add nothing either, so the digests that it stored stay valid.
        bound_settings = self._select_bound_settings(self.server.setting_digests)
        if bound_settings != self._select_bound_settings(self.server.legacy_setting_digests):
            parts.append(bound_settings)
        return hashlib.sha256(json.dumps([*parts, self.server.location, self.server.cwd]).encode()).hexdigest()

    def _select_bound_settings(self, digests: dict[str, str]) -> list[tuple[str, str]]:
        """Return the sorted items of `digests` that affect this tool's calls, except for credentials."""
        if self.auth == "portal_bearer":  # its requests carry no configured header
            return []
        credential = (self.endpoint or {}).get("credential")
        credential_header = credential["name"].lower() if credential and credential["in"] == "header" else None
        return sorted(
            (name, digest)
            for name, digest in digests.items()
            if name.startswith(MCP_HEADER_PREFIX) or not (name == credential_header or CREDENTIAL_NAME.search(name))
        )


class ToolChange(models.Model):
    """A new or changed tool definition that awaits acceptance. A further change replaces the row and its id."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    server = models.ForeignKey(Server, models.CASCADE, related_name="changes")
    code = models.CharField(max_length=200)
    tool = models.ForeignKey(Tool, models.CASCADE, null=True, related_name="+")  # None for a new tool
    definition = JSONTextField()  # the `Tool` field values that acceptance applies
    side_effects_before = models.CharField(max_length=12, blank=True)  # empty unless the side effects changed
    position = models.CharField(max_length=201)  # sorts changes of side effects first, then other changes, then new
    found_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["server", "code"], name="one_change_per_tool")]
        indexes = [models.Index(fields=["server", "position"], name="changes_in_order")]

    def __str__(self) -> str:
        return self.code
