from datetime import datetime
from typing import Annotated

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.actions import invitations
from accounts.actions.invitations import InvitationResult, create_invitation, get_pending_invitations
from accounts.models import Invitation
from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset

router = Router(tags=["members"])


class InvitationOut(Schema):
    id: int
    email: str
    roles: list[str]
    expires_at: datetime
    is_open: bool


class InvitationResultOut(Schema):
    invitation: InvitationOut
    link: str | None = Field(description="The link, returned only in this response. Null if it was mailed.")


class InvitationIn(Schema):
    email: str
    roles: Annotated[list[str], Field(max_length=50)] = []


@router.get("invitations", auth=RoleTokenAuth("admin"), response=PageOut[InvitationOut])
def list_invitations(request: TokenRequest, query: Query[PaginationParams]) -> Page[Invitation]:
    return paginate_queryset(get_pending_invitations(request.org), "email", query.after, query.limit)


@router.post("invitations", auth=RoleTokenAuth("admin"), response={201: InvitationResultOut})
def invite_member(request: TokenRequest, body: InvitationIn) -> Status[InvitationResult]:
    """Replaces any earlier invitation for the same email address."""
    return Status(201, create_invitation(request.org, body.email, body.roles, by=request.member))


@router.delete("invitations/{id}", auth=RoleTokenAuth("admin"), response={204: None})
def withdraw_invitation(request: TokenRequest, id: int) -> Status[None]:
    invitations.withdraw_invitation(get_object_or_404(get_pending_invitations(request.org), pk=id), by=request.member)
    return Status(204, None)
