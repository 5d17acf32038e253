"""Validation of an OAuth authorization request, and the redirects that grant or deny it."""

import re
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from django.conf import settings
from django.http import QueryDict
from oauth2_provider.models import Application
from oauth2_provider.oauth2_backends import get_oauthlib_core
from oauthlib.common import add_params_to_uri
from oauthlib.oauth2 import FatalClientError, InvalidClientIdError, OAuth2Error

from accounts.models import Member, TokenScope
from core.exceptions import UserFacingError
from gateway.addresses import LOOPBACK_HOSTS, get_mcp_url, parse_audience

# `scope` is ignored: only one scope exists, and some clients request undefined ones.
AUTHORIZATION_PARAMETERS = (
    "client_id",
    "redirect_uri",
    "response_type",
    "state",
    "code_challenge",
    "code_challenge_method",
)
UNKNOWN_CLIENT_MESSAGE = (
    "The client is not known here: it never registered, was removed as unused, or its metadata document could not "
    "be fetched or accepted. Remove Countersign from the client, and add it again."
)


class AuthorizationRequestError(UserFacingError):
    """An invalid authorization request.

    `error_redirect_url` reports the error to the client. It is rendered as a link and never followed automatically,
    because anyone can register any redirect URI.
    """

    def __init__(self, message: str, error_redirect_url: str = "", *, code: str) -> None:
        super().__init__(message, code=code)
        self.error_redirect_url = error_redirect_url


@dataclass(frozen=True)
class AuthorizationRequest:
    client: Application
    redirect_uri: str
    state: str | None
    audience: str
    uri: str  # the request URI with only AUTHORIZATION_PARAMETERS

    @classmethod
    def from_query(cls, query: QueryDict) -> Self:
        pairs = [(name, value) for name in AUTHORIZATION_PARAMETERS for value in query.getlist(name)]
        if not all(value.isprintable() for _, value in pairs):
            raise AuthorizationRequestError("The request contains control characters.", code="invalid_request")
        uri = add_params_to_uri("/", pairs)
        try:
            _, credentials = get_oauthlib_core().server.validate_authorization_request(uri)
        except InvalidClientIdError as error:
            raise AuthorizationRequestError(UNKNOWN_CLIENT_MESSAGE, code="unknown_client") from error
        except FatalClientError as error:
            raise AuthorizationRequestError(error.description, code="invalid_client_request") from error
        except OAuth2Error as error:
            error_redirect_url = (
                _build_error_redirect(error.redirect_uri, error.error, error.state) if error.redirect_uri else ""
            )
            raise AuthorizationRequestError(
                error.description or f"The request is not valid: {error.error}.",
                error_redirect_url,
                code="invalid_request",
            ) from error
        except ValueError as error:
            raise AuthorizationRequestError(
                "The client_id or the redirect_uri is not a valid URL.", code="invalid_url"
            ) from error
        redirect_uri, state = credentials["redirect_uri"], credentials["state"]
        if credentials["code_challenge_method"] != "S256" or not re.fullmatch(
            r"[\w-]{43}", credentials["code_challenge"], re.A
        ):
            raise AuthorizationRequestError(
                "The client has to use PKCE with S256.",
                _build_error_redirect(redirect_uri, "invalid_request", state),
                code="pkce_required",
            )
        audiences = {parse_audience(resource) for resource in query.getlist("resource") or [get_mcp_url()]}
        if (audience := audiences.pop()) is None or audiences:
            message = f"The client asked for access to another address than {get_mcp_url()}."
            raise AuthorizationRequestError(
                message, _build_error_redirect(redirect_uri, "invalid_target", state), code="invalid_target"
            )
        return cls(credentials["request"].client, redirect_uri, state, audience, uri)

    @property
    def name(self) -> str:
        return self.client.name or self.redirect_host[:100]

    @property
    def publisher(self) -> str | None:
        """The host of the client's metadata document, or None for a dynamically registered client."""
        return urlsplit(str(self.client.client_id)).hostname

    @property
    def is_local(self) -> bool:
        parts = urlsplit(self.redirect_uri)
        return parts.scheme != "https" or parts.hostname in LOOPBACK_HOSTS

    @property
    def redirect_host(self) -> str:
        parts = urlsplit(self.redirect_uri)
        host = parts.hostname or ""
        return (host if parts.scheme in ("http", "https") else f"{parts.scheme}://{host}")[-255:]

    def grant_authorization(self, member: Member, *, agent_codes: list[str], approves_in_client: bool) -> str:
        """Create an authorization code, and return the redirect URL that delivers it to the client."""
        claims = {
            "member": member.pk,
            "name": self.name,
            "returns_to": self.redirect_host,
            "agents": agent_codes,
            "approves_in_client": approves_in_client,
        }
        credentials: dict[str, Any] = {"user": member.user, "resource": [self.audience], "claims": claims}
        headers, _, _ = get_oauthlib_core().server.create_authorization_response(
            self.uri, scopes=[TokenScope.MCP.value], credentials=credentials
        )
        return str(add_params_to_uri(headers["Location"], [("iss", settings.URL)]))

    def deny_authorization(self) -> str:
        return _build_error_redirect(self.redirect_uri, "access_denied", self.state)


def _build_error_redirect(redirect_uri: str, error: str, state: str | None) -> str:
    pairs = [("error", error), ("state", state), ("iss", settings.URL)]
    return str(add_params_to_uri(redirect_uri, [pair for pair in pairs if pair[1]]))
