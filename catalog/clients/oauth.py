"""The OAuth client for remote MCP servers. The SDK performs each step, and this module stores nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from django.conf import settings
from mcp.client.oauth import (
    OAuthError,
    OAuthSteps,
    PendingAuthorization,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    Tokens,
)

from catalog.models import Server
from core.exceptions import UserFacingError
from core.http_client import create_http_client

# Each authorization server has its own redirect URI, which prevents mix-up attacks.
CALLBACK_PATH = "credentials/callback/"
TOKEN_TIMEOUT_SECONDS = 20

_oauth_steps = OAuthSteps()


async def discover_issuer(server: Server) -> str:
    with _convert_oauth_errors(server):
        return (await _oauth_steps.discover(_build_context(server))).authorization_server.issuer


async def start_authorization(server: Server) -> PendingAuthorization:
    """Discover the authorization server, register a client unless one is configured, and build the sign-in URL."""
    with _convert_oauth_errors(server):
        context = _build_context(server)
        discovery = await _oauth_steps.discover(context)
        scopes = await _oauth_steps.select_scopes(context, discovery)
        client = await _oauth_steps.get_client(context, discovery, scopes)
        return await _oauth_steps.start_authorization(context, discovery, client, scopes)


async def finish_authorization(server: Server, pending: PendingAuthorization, callback_url: str) -> Tokens:
    with _convert_oauth_errors(server):
        return await _oauth_steps.finish_authorization(_build_context(server), pending, callback_url)


async def refresh_tokens(server: Server, tokens: Tokens) -> Tokens:
    return await _oauth_steps.refresh(_build_context(server), tokens)


async def revoke_tokens(server: Server, tokens: Tokens) -> None:
    with suppress(OAuthError):  # best effort: the stored tokens are already deleted
        await _oauth_steps.revoke(_build_context(server), tokens)


def _build_context(server: Server) -> StepContext:
    client_fields = dict(server.oauth_client or {})
    return StepContext(
        server_url=server.address,
        client_name="Countersign",
        http_client_factory=partial(create_http_client, opened=server.allowed_private_address),
        settings=ServerSettings(
            client=RegisteredClient(**client_fields) if client_fields.pop("address", None) == server.address else None,
            scopes=server.oauth_scopes.split() or None,
            redirect_uri=f"{settings.URL}/{CALLBACK_PATH}{{issuer_hash}}",
            token_timeout=TOKEN_TIMEOUT_SECONDS,
        ),
    )


@contextmanager
def _convert_oauth_errors(server: Server) -> Iterator[None]:
    try:
        yield
    except PreRegistrationRequiredError as error:
        raise UserFacingError(
            f"{server.code} does not let clients register themselves. An admin can register one at {error.issuer} "
            f"with the redirect address {error.redirect_uri}, and enter its ID in the server's settings.",
            code="oauth_registration_required",
        ) from error
    except OAuthError as error:
        cause = f" ({error.__cause__})" if error.reason == "network_error" else ""
        raise UserFacingError(f"Signing in to {server.code} failed: {error}{cause}.", code="oauth_failed") from error
