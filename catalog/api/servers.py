from datetime import datetime
from typing import Annotated, Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.actions import servers
from catalog.actions.profiles import ProfileStatus, get_profile_status, set_server_profile
from catalog.actions.servers import ServerCreate, ServerUpdate, get_servers_with_counts, set_server_active
from catalog.actions.tools import set_permission_roles
from catalog.diffs import build_tool_diffs
from catalog.models import Agent, Permission, Server
from catalog.pinning import accept_tool_changes
from catalog.sync import ServerCheckResult, check_server
from core.exceptions import UserFacingError
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import StrictModel

router = Router(tags=["catalog"])

Id = Annotated[int, Field(ge=0, lt=2**63)]


class ServerOut(Schema):
    code: str
    kind: str
    client: str = Field(description="The client that executes its tools, if `kind` is `client`.")
    address: str = Field(validation_alias="displayed_address")
    command: list[str]
    public_location: bool
    cwd: str
    header_names: list[str]
    env_names: list[str]
    timeout_seconds: float
    member_auth: str
    sessions: str = Field(description="`per_member` or `shared`. It applies to MCP servers only.")
    oauth_scopes: str
    active: bool
    host_approved: bool
    fingerprint: str = Field(description="A digest of the address or command. Pass it to `allow`.")
    health: str = Field(description="`up`, `down`, or empty before the first check.")
    health_detail: str
    checked_at: datetime | None
    protocol: str
    tool_count: int
    waiting: int = Field(validation_alias="pending_change_count", description="The number of pending tool changes.")
    set_aside: list[str]

    @staticmethod
    def resolve_command(server: Server, context: dict[str, Any]) -> list[str]:
        is_under_review = server.awaits_operator and context["request"].member.is_host_operator
        return server.command if is_under_review else server.displayed_command

    @staticmethod
    def resolve_header_names(server: Server) -> list[str]:
        return list(server.headers)

    @staticmethod
    def resolve_env_names(server: Server) -> list[str]:
        return list(server.env)


class ServerIn(ServerUpdate):
    active: bool = True


class ServerCheckOut(Schema):
    milliseconds: int
    listed: int | None = Field(validation_alias="tool_count")


class AllowIn(StrictModel):
    fingerprint: str


class DifferenceOut(Schema):
    place: str
    before: str | None
    after: str | None


class ChangeOut(Schema):
    id: int
    tool: str
    new: bool
    side_effects: str
    side_effects_before: str = Field(description="Empty unless they changed.")
    definition: dict[str, Any]
    differences: list[DifferenceOut]
    agents: list[str]


class AcceptIn(StrictModel):
    """Select changes by `ids`, or by `up_to`, the highest id that you have reviewed."""

    ids: Annotated[list[Id], Field(max_length=1000)] | None = None
    up_to: Id | None = None


class AcceptedOut(Schema):
    accepted: list[str]


class ServerAgentOut(Schema):
    code: str
    tool_codes: list[str]


class ProfileOut(Schema):
    accepted: str = Field(description="The name of the accepted profile, or empty.")
    offered: str = Field(description="The name of a profile that fits the tools and would change one, or empty.")

    @staticmethod
    def resolve_offered(status: ProfileStatus) -> str:
        return status.profile.name if status.profile and status.is_offered else ""


class ProfileIn(StrictModel):
    accepted: str = Field(max_length=50, description="The name of the profile to accept, or empty to remove it.")


class PermissionOut(Schema):
    code: str
    roles: list[str]
    added_roles: list[str]


class PermissionIn(StrictModel):
    added_roles: list[str]


def _get_server(request: TokenRequest, code: str) -> Server:
    return get_object_or_404(get_servers_with_counts(request.org), code=code)


@router.get("servers", auth=RoleTokenAuth("admin"), response=PageOut[ServerOut])
def list_servers(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Server]:
    return paginate_queryset(get_servers_with_counts(request.org), "code", paging.after, paging.limit)


@router.post("servers", auth=RoleTokenAuth("admin"), response={201: ServerOut})
def add_server(request: TokenRequest, body: ServerCreate) -> Status[Server]:
    return Status(201, _get_server(request, servers.add_server(request.org, body, by=request.member).code))


@router.get("servers/{code}", auth=RoleTokenAuth("admin"), response=ServerOut)
def get_server(request: TokenRequest, code: str) -> Server:
    return _get_server(request, code)


@router.patch("servers/{code}", auth=RoleTokenAuth("admin"), response=ServerOut)
def update_server(request: TokenRequest, code: str, body: ServerIn) -> Server:
    server = _get_server(request, code)
    if body.model_fields_set - {"active"}:
        servers.update_server(server, body, by=request.member)
    if "active" in body.model_fields_set:
        set_server_active(server, body.active, by=request.member)
    return server


@router.post("servers/{code}/test", auth=RoleTokenAuth("admin"), response=ServerCheckOut)
def test_server(request: TokenRequest, code: str) -> ServerCheckResult:
    return check_server(_get_server(request, code), by=request.member, sync_tools=False)


@router.post("servers/{code}/sync", auth=RoleTokenAuth("admin"), response=ServerOut)
def sync_server(request: TokenRequest, code: str) -> Server:
    check_server(_get_server(request, code), by=request.member)
    return _get_server(request, code)


@router.post("servers/{code}/allow", auth=RoleTokenAuth("admin"), response=ServerOut)
def allow_server(request: TokenRequest, code: str, body: AllowIn) -> Server:
    """Allow the server's command or private address. Only the host's operator can do this."""
    servers.allow_server(_get_server(request, code), by=request.member, seen=body.fingerprint)
    return _get_server(request, code)


@router.get("servers/{code}/changes", auth=RoleTokenAuth("admin"), response=PageOut[ChangeOut])
def list_changes(request: TokenRequest, code: str, paging: Query[PaginationParams]) -> dict[str, Any]:
    page = paginate_queryset(
        _get_server(request, code).changes.select_related("tool"), "position", paging.after, paging.limit
    )
    items = [
        {
            "id": diff.change.pk,
            "tool": diff.change.code,
            "new": diff.change.tool is None,
            "side_effects": diff.proposed.side_effects,
            "side_effects_before": diff.change.side_effects_before,
            "definition": diff.change.definition,
            "differences": [
                {"place": field.path, "before": field.before, "after": field.after} for field in diff.differences
            ],
            "agents": [agent.code for agent in diff.agents],
        }
        for diff in build_tool_diffs(page.items, request.org.pk)
    ]
    return {"items": items, "next": page.next}


@router.post("servers/{code}/changes/accept", auth=RoleTokenAuth("admin"), response=AcceptedOut)
def accept_changes(request: TokenRequest, code: str, body: AcceptIn) -> dict[str, Any]:
    server = _get_server(request, code)
    if body.ids is None and body.up_to is None:
        raise UserFacingError(
            "Give the `ids` of the changes to accept, or `up_to`, the highest id that you have read.",
            code="change_selection_required",
        )
    accepted = accept_tool_changes(server, by=request.member, ids=body.ids, up_to=body.up_to)
    return {"accepted": [tool.code for tool in accepted]}


@router.post("servers/{code}/agent", auth=RoleTokenAuth("admin"), response={201: ServerAgentOut})
def create_server_agent(request: TokenRequest, code: str) -> Status[Agent]:
    """Create and enable an agent with all the server's tools, whose writes wait for approval, and opt into it."""
    return Status(201, servers.create_server_agent(_get_server(request, code), by=request.member))


@router.get("servers/{code}/profile", auth=RoleTokenAuth("admin"), response=ProfileOut)
def get_server_profile(request: TokenRequest, code: str) -> ProfileStatus:
    return get_profile_status(_get_server(request, code))


@router.patch("servers/{code}/profile", auth=RoleTokenAuth("admin"), response=ProfileOut)
def update_server_profile(request: TokenRequest, code: str, body: ProfileIn) -> ProfileStatus:
    server = _get_server(request, code)
    set_server_profile(server, body.accepted, by=request.member)
    return get_profile_status(server)


@router.get("permissions", auth=RoleTokenAuth("admin"), response=PageOut[PermissionOut])
def list_permissions(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Permission]:
    return paginate_queryset(
        Permission.objects.filter(org=request.org, active=True), "code", paging.after, paging.limit
    )


@router.get("permissions/{code}", auth=RoleTokenAuth("admin"), response=PermissionOut)
def get_permission(request: TokenRequest, code: str) -> Permission:
    return get_object_or_404(Permission, org=request.org, code=code, active=True)


@router.patch("permissions/{code}", auth=RoleTokenAuth("admin"), response=PermissionOut)
def update_permission(request: TokenRequest, code: str, body: PermissionIn) -> Permission:
    permission = get_permission(request, code)
    set_permission_roles(permission, body.added_roles, by=request.member)
    return permission
