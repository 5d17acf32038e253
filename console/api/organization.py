from datetime import timedelta
from typing import Annotated, Any

from ninja import Field, Router, Schema, Status
from pydantic import ConfigDict, StringConstraints

from accounts.actions.organizations import MAX_RETENTION_DAYS, create_organization, update_organization
from accounts.models import Organization
from accounts.permissions import RoleTokenAuth, TokenRequest
from core.exceptions import UserFacingError
from policies.definitions import TrustedDestinations

router = Router(tags=["organization"])

Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=r"^[^\x00]*$")]


class OrganizationOut(Schema):
    slug: str
    name: str
    features: list[str]
    second_person: bool
    members_confirm_own: bool
    expires_after_seconds: int
    clients_without_prompt: Organization.WithoutPrompt
    require_second_factor: bool
    retention_days: int | None
    trusted_destinations: list[str] | None = Field(description="Null unless the member is an admin or an auditor.")

    @staticmethod
    def resolve_trusted_destinations(org: Organization, context: dict[str, Any]) -> list[str] | None:
        # The list tells an agent where it can send data without a review.
        return org.trusted_destinations if context["request"].member.has_role("admin", "auditor") else None

    @staticmethod
    def resolve_expires_after_seconds(org: Organization) -> int:
        return int(org.expires_after.total_seconds())


class SettingsIn(Schema):
    """Omitted fields are unchanged. A null `retention_days` keeps records indefinitely."""

    model_config = ConfigDict(extra="forbid")

    name: Label | None = None
    features: Annotated[list[Label], Field(max_length=1000)] | None = None
    second_person: bool | None = None
    members_confirm_own: bool | None = None
    expires_after_seconds: Annotated[int, Field(ge=1, le=366 * 86400)] | None = None
    clients_without_prompt: Organization.WithoutPrompt | None = None
    require_second_factor: bool | None = None
    retention_days: Annotated[int, Field(ge=1, le=MAX_RETENTION_DAYS)] | None = None
    trusted_destinations: TrustedDestinations | None = None


class OrganizationIn(Schema):
    name: Label
    slug: str


@router.get("organization", auth=RoleTokenAuth("user"), response=OrganizationOut)
def get_organization(request: TokenRequest) -> Organization:
    return request.org


@router.patch("organization", auth=RoleTokenAuth("admin"), response=OrganizationOut)
def update_organization_settings(request: TokenRequest, body: SettingsIn) -> Organization:
    values = body.model_dump(exclude_unset=True)
    if null_fields := [name for name, value in values.items() if value is None and name != "retention_days"]:
        raise UserFacingError(f"{null_fields[0]} cannot be null. Omit it to keep its value.", code="null_not_allowed")
    if "expires_after_seconds" in values:
        values["expires_after"] = timedelta(seconds=values.pop("expires_after_seconds"))
    update_organization(request.org, by=request.member, **values)
    return request.org


@router.post("organizations", auth=RoleTokenAuth("user"), response={201: OrganizationOut})
def add_organization(request: TokenRequest, body: OrganizationIn) -> Status[Organization]:
    """Requires the host's operator, who becomes the organization's first admin."""
    return Status(201, create_organization(body.name, body.slug, by=request.member.user))
