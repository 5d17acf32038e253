from datetime import datetime, timedelta
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.actions.members import get_active_member
from accounts.permissions import RoleTokenAuth, TokenRequest
from approvals import advance_approvals
from approvals.advance_approvals import MAX_DURATION, create_advance_approval, get_visible_advance_approvals
from approvals.models import AdvanceApproval
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset

router = Router(tags=["approvals"])


class AdvanceApprovalIn(Schema):
    model_config = {"extra": "forbid"}  # ignoring a misspelt `arguments` key would approve any arguments

    member: str = Field(max_length=254, pattern=r"^[^\x00]*$")
    tool: str = Field(max_length=200)
    hours: float = Field(gt=0, le=MAX_DURATION / timedelta(hours=1))
    arguments: dict[str, Any] = Field({}, description="Only calls with exactly these values are covered.")


class AdvanceApprovalOut(Schema):
    id: int
    member: str = Field(validation_alias="member.name")
    tool: str
    arguments: dict[str, Any]
    given_by: str = Field(validation_alias="given_by.name")
    created_at: datetime
    ends_at: datetime
    in_force: bool


@router.get("advance-approvals", auth=RoleTokenAuth("user"), response=PageOut[AdvanceApprovalOut])
def list_advance_approvals(request: TokenRequest, paging: Query[PaginationParams]) -> Page[AdvanceApproval]:
    return paginate_queryset(get_visible_advance_approvals(request.member), "-id", paging.after, paging.limit)


@router.post("advance-approvals", auth=RoleTokenAuth("user"), response={201: AdvanceApprovalOut})
def add_advance_approval(request: TokenRequest, body: AdvanceApprovalIn) -> Status[AdvanceApproval]:
    member = get_active_member(request.org, body.member)
    return Status(
        201, create_advance_approval(member, body.tool, timedelta(hours=body.hours), body.arguments, by=request.member)
    )


@router.post("advance-approvals/{int:advance_id}/end", auth=RoleTokenAuth("user"), response=AdvanceApprovalOut)
def end_advance_approval(request: TokenRequest, advance_id: int) -> AdvanceApproval:
    advance = get_object_or_404(get_visible_advance_approvals(request.member), pk=advance_id)
    advance_approvals.end_advance_approval(advance, by=request.member)
    return advance
