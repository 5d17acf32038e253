from datetime import datetime

from django.db import transaction
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.actions.tokens import revoke_token
from accounts.models import Token
from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from gateway.actions import get_connections, set_agents, set_client_approval, set_decision_waiting
from gateway.mcp.listing import get_mcp_addresses
from policies.snapshot import get_snapshot

router = Router(tags=["connections"])


class AddressOut(Schema):
    agent: str | None
    name: str
    url: str
    tools: int


class ConnectionOut(Schema):
    id: int
    label: str
    oauth: bool
    returns_to: str = Field("", alias="connection.returns_to")
    approves_in_client: bool = Field(False, alias="connection.approves_in_client")
    waits_for_decision: bool = Field(False, alias="connection.waits_for_decision")
    agents: list[str] | None = Field(None, alias="connection.agents", description="Null follows your opt-ins.")
    excluded_agents: list[str] | None = Field(
        None, alias="connection.excluded_agents", description="Opt-ins that were made for another connection."
    )
    created_at: datetime
    last_used_at: datetime | None


class ConnectionIn(Schema):
    approves_in_client: bool = False
    waits_for_decision: bool = Field(False, description="A held MCP request stays open until its call has finished.")
    agents: list[str] | None = Field(None, max_length=1000, description="Agent codes. Null follows your opt-ins.")


@router.get("addresses", auth=RoleTokenAuth("user"), response=PageOut[AddressOut])
def list_addresses(request: TokenRequest) -> dict[str, object]:
    return {"items": get_mcp_addresses(get_snapshot(request.org.pk), request.member.pk), "next": None}


@router.get("connections", auth=RoleTokenAuth("user"), response=PageOut[ConnectionOut])
def list_connections(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Token]:
    return paginate_queryset(get_connections(request.member), "-id", paging.after, paging.limit)


@router.get("connections/{int:token_id}", auth=RoleTokenAuth("user"), response=ConnectionOut)
def get_connection(request: TokenRequest, token_id: int) -> Token:
    return get_object_or_404(get_connections(request.member), pk=token_id)


@router.patch("connections/{int:token_id}", auth=RoleTokenAuth("user"), response=ConnectionOut)
def update_connection(request: TokenRequest, token_id: int, body: ConnectionIn) -> Token:
    token = get_object_or_404(get_connections(request.member), pk=token_id)
    with transaction.atomic():
        if "approves_in_client" in body.model_fields_set:
            set_client_approval(token, body.approves_in_client, by=request.member)
        if "waits_for_decision" in body.model_fields_set:
            set_decision_waiting(token, body.waits_for_decision, by=request.member)
        if "agents" in body.model_fields_set:
            set_agents(token, body.agents, by=request.member)
    return token


@router.delete("connections/{int:token_id}", auth=RoleTokenAuth("user"), response={204: None})
def revoke_connection(request: TokenRequest, token_id: int) -> Status[None]:
    revoke_token(get_object_or_404(get_connections(request.member), pk=token_id), by=request.member)
    return Status(204, None)
