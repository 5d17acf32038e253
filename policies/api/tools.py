from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema

from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.actions import tools
from catalog.actions.tools import ToolOverride
from catalog.codes import normalize_code
from catalog.models import Tool
from catalog.tool_search import ToolFilter, search_tools
from core.pagination import Page, PageOut, PaginationParams
from policies.snapshot import get_snapshot
from policies.tool_access import list_members_with_access

router = Router(tags=["catalog"])


class ToolOut(Schema):
    code: str
    mcp_name: str
    server: str = Field(validation_alias="server.code")
    title: str
    description: str
    side_effects: str
    declared_side_effects: str
    approval_retry: dict[str, str]
    active: bool


class ToolDetailOut(ToolOut):
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None
    requires_permissions: list[str]
    cache_seconds: int
    metadata: dict[str, Any] = Field(
        description="The metadata in force: the manifest's, the profile's and the override."
    )
    metadata_override: dict[str, Any] = Field(validation_alias="override_metadata")
    profile: str = Field(description="The accepted profile that has metadata for this tool, or empty.")

    @staticmethod
    def resolve_metadata(tool: Tool) -> dict[str, Any]:
        return tool.metadata.to_layer()


class OverridesIn(ToolOverride):
    codes: list[str]


class OverriddenOut(Schema):
    changed: int


class AccessPathOut(Schema):
    agent: str
    held: bool


class MemberAccessOut(Schema):
    member: str = Field(validation_alias="member.name")
    ways: list[AccessPathOut]


def _get_tool(request: TokenRequest, code: str) -> Tool:
    return get_object_or_404(Tool.objects.select_related("server"), org=request.org, code=normalize_code(code))


@router.get("tools", auth=RoleTokenAuth("user"), response=PageOut[ToolOut])
def list_tools(request: TokenRequest, filters: Query[ToolFilter], paging: Query[PaginationParams]) -> Page[Tool]:
    return search_tools(get_snapshot(request.org.pk).sorted_tools, filters, paging.after, paging.limit)


@router.patch("tools", auth=RoleTokenAuth("admin"), response=OverriddenOut)
def override_tools(request: TokenRequest, body: OverridesIn) -> dict[str, int]:
    return {"changed": tools.override_tools(request.org, body.codes, body, by=request.member)}


@router.get("tools/{code}", auth=RoleTokenAuth("user"), response=ToolDetailOut)
def get_tool(request: TokenRequest, code: str) -> Tool:
    return _get_tool(request, code)


@router.patch("tools/{code}", auth=RoleTokenAuth("admin"), response=ToolDetailOut)
def override_tool(request: TokenRequest, code: str, body: ToolOverride) -> Tool:
    tools.override_tools(request.org, [_get_tool(request, code).code], body, by=request.member)
    return _get_tool(request, code)


@router.get("tools/{code}/reach", auth=RoleTokenAuth("admin", "auditor"), response=PageOut[MemberAccessOut])
def list_tool_access(request: TokenRequest, code: str, paging: Query[PaginationParams]) -> dict[str, Any]:
    items, next_cursor = list_members_with_access(
        get_snapshot(request.org.pk), _get_tool(request, code), paging.after, paging.limit
    )
    return {"items": items, "next": next_cursor}
