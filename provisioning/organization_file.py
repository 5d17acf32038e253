"""The schema of an organization file."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from accounts.actions.organizations import MAX_RETENTION_DAYS
from catalog.coding_agents import ClientName
from catalog.definitions import AgentDefinition, Code, CodePattern, RetryDefinition, SideEffectsName
from catalog.metadata import ToolMetadata
from core.durations import Duration
from core.validation import Label, Lowercased, Name, StrictModel, Text, require_unique
from notifications.definitions import EscalationDefinition
from policies.definitions import AutoApprovalDefinition, RuleDefinition, TrustedDestinations
from provisioning.notification_entries import ChannelEntry
from provisioning.policy_tests import MAX_POLICY_TESTS, PolicyTestDefinition
from schedules.definitions import StandingAgentDefinition
from schedules.external.definitions import ExternalScheduleDefinition

COMMON_SERVER_KEYS = ("code", "timeout", "active", "public_location", "host_approved", "profile")
KEYS_BY_SERVER_KIND = {
    "manifest": ("address", "headers", "member_auth"),
    "openapi": ("address", "headers", "credential", "member_auth"),
    "url": ("headers", "member_auth", "sessions"),
    "command": ("cwd", "env", "sessions"),
    "client": (),
}


def _validate_email(address: str) -> str:
    try:
        validate_email(address)
    except ValidationError:
        raise ValueError(f"{address!r} is not an email address") from None
    return address


def _accept_shorthand(key: str) -> BeforeValidator:
    """Return a validator that expands a string to `{key: string}`, such as `admin` to `{role: admin}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class ApprovalPolicySection(StrictModel):
    clients_without_prompt: Annotated[Literal["queue", "withhold"], Lowercased] = "queue"
    second_person: bool = False
    members_confirm_own: bool = False
    expires_after: Duration = timedelta(hours=72)


def _validate_path_or_content(value: Any) -> Any:
    if not isinstance(value, dict) and not (isinstance(value, str) and value.strip() and "\0" not in value):
        raise ValueError("expected a file's path, or its content")
    return value.strip() if isinstance(value, str) else value


PathOrContent = Annotated[Any, AfterValidator(_validate_path_or_content)]
Secret = Text | None  # None keeps the stored secret


class ServerEntry(StrictModel):
    code: Name
    manifest: PathOrContent = None
    openapi: PathOrContent = None
    address: Text | None = None
    url: Text | None = None
    command: Annotated[list[Text], Field(min_length=1)] | None = None
    client: Annotated[ClientName, Lowercased] | None = None
    cwd: Text | None = None
    env: dict[Text, Secret] = {}
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], Secret] = {}
    credential: Secret = None
    member_auth: Annotated[Literal["", "oauth", "token"], Lowercased] = ""
    sessions: Annotated[Literal["per_member", "shared"], Lowercased] = "per_member"
    timeout: Duration = timedelta(seconds=30)
    active: bool = True
    public_location: bool = False
    profile: Name = ""
    host_approved: bool = True  # False: applying the file neither allows the command nor opens the address

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _check_single_kind(self) -> Self:
        kinds = self.model_fields_set & KEYS_BY_SERVER_KIND.keys()
        if len(kinds) != 1 or not getattr(self, kind := min(kinds)):
            raise ValueError("give exactly one of manifest, openapi, url, command and client")
        for key in sorted(self.model_fields_set - {kind, *COMMON_SERVER_KEYS, *KEYS_BY_SERVER_KIND[kind]}):
            raise ValueError(f"{key} does not go with {kind}, so nothing would read it")
        if self.member_auth == "oauth" and not self.url:
            raise ValueError("members can sign in only to a remote MCP server. For an app, use member_auth: token")
        if self.manifest and not self.address:
            raise ValueError("a manifest needs an address")
        return self


class PermissionEntry(StrictModel):
    code: Code
    roles: list[Name]


class ToolEntry(ToolMetadata):
    code: Code
    side_effects: SideEffectsName | None = None
    approval_retry: RetryDefinition | None = None


class GrantEntry(StrictModel):
    agent: Code
    allowed_tool_codes: list[CodePattern]


class OptInEntry(StrictModel):
    agent: Code
    allowed_tool_codes: list[CodePattern] | None = None


class RoleEntry(StrictModel):
    role: Name
    server: Name = ""


class MembershipEntry(StrictModel):
    roles: list[Annotated[RoleEntry, _accept_shorthand("role")]] = []
    agents: Annotated[list[Annotated[OptInEntry, _accept_shorthand("agent")]], require_unique("agent")] = []


class MemberEntry(MembershipEntry):
    name: Annotated[str, Lowercased, Field(max_length=254), AfterValidator(_validate_email)] = Field(alias="email")


class ServiceAccountEntry(MembershipEntry):
    name: Name


class OrganizationFile(StrictModel):
    org: Name
    name: Annotated[Label, Field(min_length=1)] = ""
    features: list[Label] = []
    approval_policy: ApprovalPolicySection = ApprovalPolicySection()
    require_second_factor: bool = False
    retention_days: Annotated[int, Field(ge=1, le=MAX_RETENTION_DAYS)] | None = None
    servers: Annotated[list[ServerEntry], require_unique("code")] = []
    tools: Annotated[list[ToolEntry], require_unique("code")] = []
    permissions: Annotated[list[PermissionEntry], require_unique("code")] = []
    agents: Annotated[list[AgentDefinition], require_unique("code")] = []
    standing_agents: list[StandingAgentDefinition] = []
    external_schedules: Annotated[list[ExternalScheduleDefinition], require_unique("code")] = []
    grants: Annotated[list[GrantEntry], require_unique("agent")] = []
    members: Annotated[list[MemberEntry], require_unique("name")] = []
    service_accounts: Annotated[list[ServiceAccountEntry], require_unique("name")] = []
    rules: Annotated[list[RuleDefinition], require_unique("name")] = []
    trusted_destinations: TrustedDestinations = []
    policy_tests: Annotated[list[PolicyTestDefinition], Field(max_length=MAX_POLICY_TESTS), require_unique("name")] = []
    auto_approvals: Annotated[list[AutoApprovalDefinition], require_unique("name")] = []
    channels: Annotated[list[ChannelEntry], require_unique("name")] = []
    escalation: EscalationDefinition | None = None

    def to_field_values(self) -> dict[str, Any]:
        """Return the `Organization` field values that the file sets explicitly."""
        values = self.model_dump(
            include={"name", "features", "require_second_factor", "retention_days", "trusted_destinations"},
            exclude_unset=True,
        )
        return values | self.approval_policy.model_dump(exclude_unset=True)
