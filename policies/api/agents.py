from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status
from pydantic import BaseModel

from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.actions import agents, grants
from catalog.actions.agents import serialize_agent
from catalog.actions.grants import get_opt_ins, validate_grant_patterns
from catalog.definitions import AgentDefinition
from catalog.models import Agent, UserGrant
from catalog.permissions import get_target_member, get_visible_agent, get_visible_agents
from core.date_ranges import FilterText
from core.exceptions import UserFacingError
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import StrictModel, convert_validation_errors
from policies import grant_preview
from policies.grant_preview import GrantPreview
from policies.snapshot import get_snapshot

router = Router(tags=["agents"])


class AgentOut(Schema):
    code: str
    name: str
    description: str
    commit_mode: str
    tool_codes: list[str]
    active: bool
    writes_stopped: bool
    enabled: bool
    allowed_tool_codes: list[str] = Field(description="The organization's grant; empty unless it is enabled.")
    opted_in: bool = Field(description="Whether the token's member has.")
    definition: dict[str, Any] | None = Field(description="The agent as a manifest gives it. Only admins get it.")


class AgentPatch(BaseModel):
    """`active`, and any of a manifest's keys for an agent but `code`."""

    model_config = {"extra": "allow"}
    active: bool | None = None


class GrantIn(StrictModel):
    allowed_tool_codes: list[str]


class OptInIn(StrictModel):
    allowed_tool_codes: list[str] | None = Field(None, description="Leave it out for all that the organization allows.")


class OptInOut(Schema):
    member: str = Field(validation_alias="member.name")
    allowed_tool_codes: list[str] | None


class UnlockedToolOut(Schema):
    code: str
    server: str = Field(validation_alias="server.code")
    side_effects: str


class UnlockedOut(Schema):
    tools: list[UnlockedToolOut]
    unapproved: list[UnlockedToolOut] = Field(description="Writes that will run without approval.")
    held: list[UnlockedToolOut] = Field(description="Tools whose every call will wait for approval.")
    denied: list[UnlockedToolOut] = Field(description="Tools that a rule denies, whatever the call.")
    globs: list[str] = Field(description="Each also covers tools that are added later.")
    unmatched: list[str]


def _serialize_agents(request: TokenRequest, agent_rows: list[Agent]) -> list[dict[str, Any]]:
    snapshot = get_snapshot(request.org.pk)
    return [
        vars(agent)
        | {
            "enabled": (grant := snapshot.org_grants.get(agent.pk)) is not None,
            "allowed_tool_codes": grant.allowed_tool_codes if grant else [],
            "opted_in": agent.pk in snapshot.user_grants.get(request.member.pk, {}),
            "definition": serialize_agent(agent) if request.member.has_role("admin") else None,
        }
        for agent in agent_rows
    ]


@router.get("agents", auth=RoleTokenAuth("user"), response=PageOut[AgentOut])
def list_agents(request: TokenRequest, paging: Query[PaginationParams]) -> dict[str, Any]:
    page = paginate_queryset(get_visible_agents(request.member), "code", paging.after, paging.limit)
    return {"items": _serialize_agents(request, page.items), "next": page.next}


@router.post("agents", auth=RoleTokenAuth("admin"), response={201: AgentOut})
def create_agent(request: TokenRequest, body: AgentDefinition) -> Status[dict[str, Any]]:
    return Status(201, get_agent(request, agents.create_agent(request.org, body, by=request.member).code))


@router.get("agents/{code}", auth=RoleTokenAuth("user"), response=AgentOut)
def get_agent(request: TokenRequest, code: str) -> dict[str, Any]:
    return _serialize_agents(request, [get_visible_agent(request.member, code)])[0]


@router.patch("agents/{code}", auth=RoleTokenAuth("admin"), response=AgentOut)
def update_agent(request: TokenRequest, code: str, body: AgentPatch) -> dict[str, Any]:
    agent = get_visible_agent(request.member, code)
    with convert_validation_errors():
        definition = AgentDefinition.model_validate(serialize_agent(agent) | (body.model_extra or {}))
    if definition.code != agent.code:
        raise UserFacingError(
            "An agent's code cannot be changed. Make another agent instead.", code="agent_code_immutable"
        )
    agents.update_agent(
        agent, definition.to_field_values() | body.model_dump(include={"active"}, exclude_none=True), by=request.member
    )
    return get_agent(request, code)


@router.post("agents/{code}/grant/preview", auth=RoleTokenAuth("admin"), response=UnlockedOut)
def preview_grant(request: TokenRequest, code: str, body: GrantIn) -> GrantPreview:
    """What this grant would unlock. Nothing is saved."""
    agent = get_visible_agent(request.member, code)
    return grant_preview.preview_grant(
        get_snapshot(request.org.pk), agent, validate_grant_patterns(agent, body.allowed_tool_codes)
    )


@router.put("agents/{code}/grant", auth=RoleTokenAuth("admin"), response=AgentOut)
def enable_agent(request: TokenRequest, code: str, body: GrantIn) -> dict[str, Any]:
    grants.enable_agent(get_visible_agent(request.member, code), body.allowed_tool_codes, by=request.member)
    return get_agent(request, code)


@router.delete("agents/{code}/grant", auth=RoleTokenAuth("admin"), response=AgentOut)
def disable_agent(request: TokenRequest, code: str) -> dict[str, Any]:
    grants.disable_agent(get_visible_agent(request.member, code), by=request.member)
    return get_agent(request, code)


@router.get("agents/{code}/opt-ins", auth=RoleTokenAuth("user"), response=PageOut[OptInOut])
def list_opt_ins(request: TokenRequest, code: str, paging: Query[PaginationParams]) -> Page[UserGrant]:
    """Everyone's for an admin, and otherwise the token's member's own."""
    rows = get_opt_ins(get_visible_agent(request.member, code))
    return paginate_queryset(
        rows if request.member.has_role("admin") else rows.filter(member=request.member), "id", **dict(paging)
    )


@router.get("agents/{code}/opt-in", auth=RoleTokenAuth("user"), response=OptInOut)
def get_opt_in(request: TokenRequest, code: str, member: FilterText = "") -> UserGrant:
    """An admin may name anyone as `member`."""
    rows = get_opt_ins(get_visible_agent(request.member, code))
    return get_object_or_404(rows, member=get_target_member(request.member, member))


@router.put("agents/{code}/opt-in", auth=RoleTokenAuth("user"), response=OptInOut)
def opt_in(request: TokenRequest, code: str, body: OptInIn, member: FilterText = "") -> UserGrant:
    """An admin may name a service account as `member`."""
    agent, target_member = get_visible_agent(request.member, code), get_target_member(request.member, member)
    return grants.opt_in(target_member, agent, body.allowed_tool_codes, by=request.member)


@router.delete("agents/{code}/opt-in", auth=RoleTokenAuth("user"), response={204: None})
def opt_out(request: TokenRequest, code: str, member: FilterText = "") -> Status[None]:
    """An admin may name anyone as `member`."""
    grants.opt_out(
        get_target_member(request.member, member), get_visible_agent(request.member, code), by=request.member
    )
    return Status(204, None)
