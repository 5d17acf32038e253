from datetime import datetime
from typing import Annotated

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.actions import tokens
from accounts.actions.members import get_active_member
from accounts.actions.tokens import get_manageable_tokens, request_token
from accounts.models import Token, TokenScope
from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import normalize_name

router = Router(tags=["members"])


class TokenOut(Schema):
    id: int
    member: str = Field(alias="member.name")
    label: str
    scope: TokenScope
    oauth: bool
    created_at: datetime
    last_used_at: datetime | None = Field(description="To the minute.")
    expires_at: datetime | None


class IssuedTokenOut(Schema):
    token: TokenOut
    secret: str = Field(description="Returned only in this response.")


class TokenIn(Schema):
    label: Annotated[str, Field(min_length=1, max_length=100)]
    scope: TokenScope
    days: Annotated[int, Field(ge=1, le=3650)] | None = Field(None, description="The token's lifetime in days.")
    member: str = Field("", description="A service account, for an admin. Otherwise the token is your own.")


class TokenFilters(PaginationParams):
    member: str = ""


@router.get("tokens", auth=RoleTokenAuth("user"), response=PageOut[TokenOut])
def list_tokens(request: TokenRequest, query: Query[TokenFilters]) -> Page[Token]:
    """Lists your own tokens or, for an admin, all tokens of the organization."""
    queryset = get_manageable_tokens(request.member)
    if query.member:
        queryset = queryset.filter(member__name=normalize_name(query.member))
    return paginate_queryset(queryset, "-id", query.after, query.limit)


@router.post("tokens", auth=RoleTokenAuth("user"), response={201: IssuedTokenOut})
def issue_token(request: TokenRequest, body: TokenIn) -> Status[dict[str, object]]:
    """The new token expires no later than the token that authenticates this request."""
    member = get_active_member(request.org, body.member) if body.member else request.member
    token, secret = request_token(
        member, body.scope, label=body.label, days=body.days, by=request.member, max_expires_at=request.auth.expires_at
    )
    return Status(201, {"token": token, "secret": secret})


@router.delete("tokens/{id}", auth=RoleTokenAuth("user"), response={204: None})
def revoke_token(request: TokenRequest, id: int) -> Status[None]:
    tokens.revoke_token(get_object_or_404(get_manageable_tokens(request.member), pk=id), by=request.member)
    return Status(204, None)
