from datetime import datetime
from typing import Any, Literal

from django.shortcuts import get_object_or_404
from ninja import Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.actions import credentials
from catalog.actions.credentials import get_servers_requiring_credentials, pair_with_credentials, save_pasted_token
from catalog.models import Credential, Server
from core.pagination import PageOut, PaginationParams, paginate_queryset

router = Router(tags=["catalog"])


class CredentialOut(Schema):
    server: str
    kind: str
    state: Literal["connected", "expired", "missing"]
    connected_at: datetime | None


class PastedTokenIn(Schema):
    token: str


def _serialize_credential(server: Server, credential: Credential | None) -> dict[str, Any]:
    return {
        "server": server.code,
        "kind": server.member_auth,
        "state": "missing" if credential is None else "expired" if credential.failure else "connected",
        "connected_at": credential and credential.connected_at,
    }


@router.get("credentials", auth=RoleTokenAuth("user"), response=PageOut[CredentialOut])
def list_credentials(request: TokenRequest, paging: Query[PaginationParams]) -> dict[str, Any]:
    """List the servers that require your own credential. Connecting by OAuth requires a browser."""
    page = paginate_queryset(get_servers_requiring_credentials(request.member), "code", paging.after, paging.limit)
    return {
        "items": [_serialize_credential(*row) for row in pair_with_credentials(page.items, request.member)],
        "next": page.next,
    }


@router.get("credentials/{code}", auth=RoleTokenAuth("user"), response=CredentialOut)
def get_credential(request: TokenRequest, code: str) -> dict[str, Any]:
    server = get_object_or_404(get_servers_requiring_credentials(request.member), code=code)
    (row,) = pair_with_credentials([server], request.member)
    return _serialize_credential(*row)


@router.put("credentials/{code}", auth=RoleTokenAuth("user"), response=CredentialOut)
def paste_token(request: TokenRequest, code: str, body: PastedTokenIn) -> dict[str, Any]:
    server = get_object_or_404(get_servers_requiring_credentials(request.member), code=code)
    save_pasted_token(server, body.token, by=request.member)
    return _serialize_credential(server, credentials.get_credential(server, request.member.pk))


@router.delete("credentials/{code}", auth=RoleTokenAuth("user"), response={204: None})
def disconnect_credential(request: TokenRequest, code: str) -> Status[None]:
    credentials.disconnect_credential(get_object_or_404(Server, org=request.org, code=code), by=request.member)
    return Status(204, None)
