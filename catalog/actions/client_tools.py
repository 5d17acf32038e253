"""Lookup of the servers whose tools the client executes."""

from accounts.models import Organization
from catalog.models import Server
from core.exceptions import UserFacingError


class ServerNotFoundError(UserFacingError):
    status = 404
    code = "server_not_found"


def get_client_server(org: Organization, code: str) -> Server:
    if server := Server.objects.filter(org=org, code=code, kind=Server.Kind.CLIENT, active=True).first():
        return server
    raise ServerNotFoundError(
        f"{org.slug} has no active server {code} for client-executed tools. An admin can add one on the Servers page."
    )
