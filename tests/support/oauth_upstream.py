"""An MCP server behind the SDK's own authorization server. Each refresh token works once."""

import asyncio
import secrets
import time

from mcp.server.auth.provider import AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.routes import create_auth_routes, create_protected_resource_routes
from mcp.server.auth.settings import ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from pydantic import AnyHttpUrl
from starlette.responses import Response
from starlette.routing import Router

from tests.support.mcp_servers import Upstream


class ProtectedUpstream(Upstream):
    def __init__(self, *args, registers=True, **options):
        super().__init__(*args, **options)
        self.registers, self.in_front = registers, self._handle_authorization
        self.signing_in = "ann"  # the user who signs in at the consent page
        self.lifetime, self.refreshes, self.token_endpoint_down = 3600, 0, False
        self.clients, self.codes, self.access, self.refresh, self.owners = {}, {}, {}, {}, {}

    def callers(self):
        return [self.owners[call.headers["authorization"].removeprefix("Bearer ")] for call in self.calls]

    async def _handle_authorization(self, scope, receive, send):
        token = dict(scope["headers"]).get(b"authorization", b"").decode().removeprefix("Bearer ")
        if scope["path"] == "/mcp" and token in self.access:
            return False
        issuer = AnyHttpUrl(self.origin)
        options = ClientRegistrationOptions(enabled=self.registers), RevocationOptions(enabled=True)
        routes = create_auth_routes(self, issuer, None, *options)
        handler = Router(routes + create_protected_resource_routes(AnyHttpUrl(self.url), [issuer]))
        if scope["path"] == "/mcp":
            handler = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        elif scope["path"] == "/token" and self.token_endpoint_down:
            handler = Response(status_code=503)
        await handler(scope, receive, send)
        return True

    def _issue_tokens(self, owner):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access[access] = self.refresh[refresh] = self.owners[access] = owner
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime)

    # The remaining methods implement the SDK's provider protocol.

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex()
        request_fields = params.model_dump(
            include={"code_challenge", "redirect_uri", "redirect_uri_provided_explicitly"}
        )
        self.codes[code] = AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 600, client_id=client.client_id, **request_fields
        )
        self.owners[code] = self.signing_in
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self._issue_tokens(self.owners[code.code])

    async def load_access_token(self, token):
        return None

    async def load_refresh_token(self, client, token):
        return RefreshToken(token=token, client_id=client.client_id, scopes=[]) if token in self.refresh else None

    async def exchange_refresh_token(self, client, token, scopes):
        self.refreshes += 1
        owner = self.refresh.pop(token.token)
        await asyncio.sleep(0.3)  # long enough for the other callers to arrive
        return self._issue_tokens(owner)

    async def revoke_token(self, token):
        self.refresh.pop(token.token)
