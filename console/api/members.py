from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.actions import members
from accounts.actions.members import search_members
from accounts.api.invitations import InvitationOut
from accounts.api.tokens import TokenOut
from accounts.models import Member
from accounts.permissions import RoleTokenAuth, TokenRequest
from approvals.api.advance_approvals import AdvanceApprovalOut
from calls.api.calls import CallSummaryOut
from console.roles import grant_scoped_role
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import normalize_name
from provisioning import offboarding
from provisioning.access_impact import Impact, preview_impact
from provisioning.offboarding import restore_member, revoke_role_and_work

router = Router(tags=["members"])


class RoleOut(Schema):
    name: str
    server: str = Field(description="A server's code, or empty for the whole organization.")
    from_groups: bool


class MemberOut(Schema):
    name: str = Field(description="A person's email address, or a service account's name.")
    is_service_account: bool
    state: Literal["active", "suspended"]
    can_sign_in: bool
    roles: list[RoleOut] = Field(alias="active_roles")
    last_signed_in_at: datetime | None

    @staticmethod
    def resolve_last_signed_in_at(member: Member) -> datetime | None:
        return member.user.last_login if member.user else None


class MemberFilters(PaginationParams):
    q: str = Field("", description="Part of a name.")
    role: str = ""


class ServiceAccountIn(Schema):
    name: str
    roles: Annotated[list[str], Field(max_length=50)] = []


class SuspensionIn(Schema):
    hand_to: str = Field("", description="The service account that takes over their standing agents.")


class StandingAgentSummaryOut(Schema):
    code: str


class RunSummaryOut(Schema):
    id: UUID
    agent: str


class VoidedDecisionOut(Schema):
    call: CallSummaryOut
    verdict: str


class ImpactOut(Schema):
    tokens: list[TokenOut]
    calls: list[CallSummaryOut]
    runs: list[RunSummaryOut]
    standing_agents: list[StandingAgentSummaryOut]
    decisions: list[VoidedDecisionOut]
    advance_approvals: list[AdvanceApprovalOut]
    invitations: list[InvitationOut]


@router.get("me", auth=RoleTokenAuth("user"), response=MemberOut)
def get_current_member(request: TokenRequest) -> Member:
    return request.member


@router.get("members", auth=RoleTokenAuth("admin"), response=PageOut[MemberOut])
def list_members(request: TokenRequest, query: Query[MemberFilters]) -> Page[Member]:
    return paginate_queryset(search_members(request.org, query.q, query.role), "name", query.after, query.limit)


@router.post("service-accounts", auth=RoleTokenAuth("admin"), response={201: MemberOut})
def add_service_account(request: TokenRequest, body: ServiceAccountIn) -> Status[Member]:
    return Status(201, members.add_service_account(request.org, body.name, body.roles, by=request.member))


@router.get("members/{name}", auth=RoleTokenAuth("admin"), response=MemberOut)
def get_member(request: TokenRequest, name: str) -> Member:
    return get_object_or_404(search_members(request.org), name=normalize_name(name))


@router.delete("members/{name}", auth=RoleTokenAuth("admin"), response={204: None})
def remove_member(request: TokenRequest, name: str, hand_to: str = "") -> Status[None]:
    offboarding.remove_member(get_member(request, name), by=request.member, hand_to=hand_to)
    return Status(204, None)


@router.get("members/{name}/impact", auth=RoleTokenAuth("admin"), response=ImpactOut)
def get_suspension_impact(request: TokenRequest, name: str, role: str = "", server: str = "") -> Impact:
    """List the work that suspending or removing this member would end or, with `role`, that revoking it would."""
    return preview_impact(get_member(request, name), normalize_name(role), normalize_name(server))


@router.post("members/{name}/suspend", auth=RoleTokenAuth("admin"), response=MemberOut)
def suspend_member(request: TokenRequest, name: str, body: SuspensionIn | None = None) -> Member:
    offboarding.suspend_member(get_member(request, name), by=request.member, hand_to=body.hand_to if body else "")
    return get_member(request, name)


@router.post("members/{name}/reinstate", auth=RoleTokenAuth("admin"), response=MemberOut)
def reinstate_member(request: TokenRequest, name: str) -> Member:
    restore_member(get_member(request, name), by=request.member)
    return get_member(request, name)


@router.put("members/{name}/roles/{role}", auth=RoleTokenAuth("admin"), response=MemberOut)
def grant_member_role(request: TokenRequest, name: str, role: str, server: str = "") -> Member:
    grant_scoped_role(get_member(request, name), role, server, by=request.member)
    return get_member(request, name)


@router.delete("members/{name}/roles/{role}", auth=RoleTokenAuth("admin"), response=MemberOut)
def revoke_member_role(request: TokenRequest, name: str, role: str, server: str = "") -> Member:
    revoke_role_and_work(get_member(request, name), role, server, by=request.member)
    return get_member(request, name)
