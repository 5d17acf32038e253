"""OAuth client metadata, dynamic client registration, and removal of unused clients."""

import secrets
import time
from datetime import timedelta
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from django.conf import settings
from django.core.cache import cache
from django.db.models import Q
from django.utils import timezone
from oauth2_provider.models import Application
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from core.exceptions import UserFacingError
from core.validation import format_field_error
from gateway.addresses import LOOPBACK_HOSTS

MAX_METADATA_BYTES = 16 * 1024
GRANT_TYPES = ["authorization_code", "refresh_token"]
AUTH_METHODS = ["none", "client_secret_basic", "client_secret_post"]
UNCONNECTED_CLIENT_TTL = timedelta(days=1)
IDLE_CLIENT_TTL = timedelta(days=90)


class InvalidClientError(UserFacingError):
    """A registration error. `code` is the `error` value of the OAuth response."""

    status = 400
    code = "invalid_client_metadata"


class InvalidRedirectError(InvalidClientError):
    code = "invalid_redirect_uri"


class RegistrationRateLimitError(InvalidClientError):
    status = 429
    code = "temporarily_unavailable"


def _validate_redirect_uri(uri: str) -> str:
    parts = urlsplit(uri)
    if not (uri.isascii() and uri.isprintable()) or set(uri) & set(" \\#") or "@" in parts.netloc or parts.port == 0:
        raise ValueError("it must be plain ASCII, with no space, user name or fragment")
    is_web_uri = (parts.scheme == "https" and parts.hostname) or (
        parts.scheme == "http" and parts.hostname in LOOPBACK_HOSTS
    )
    if not is_web_uri and parts.scheme not in settings.CLIENT_SCHEMES:
        raise ValueError(f"it must use https, http on loopback, or one of {', '.join(settings.CLIENT_SCHEMES)}")
    return uri


def _sanitize_client_name(name: str | None) -> str:
    # The name is untrusted and is displayed, so remove characters that hide or reorder text.
    return " ".join("".join(character if character.isprintable() else " " for character in name or "").split())[:100]


def _validate_grant_types(grant_types: list[str]) -> list[str]:
    if "authorization_code" not in grant_types:
        raise ValueError("it must include authorization_code")
    return GRANT_TYPES  # ignore unsupported grant types, which real clients also list


class ClientMetadata(BaseModel):
    client_id: str | None = None
    client_name: Annotated[str | None, AfterValidator(_sanitize_client_name)] = ""
    redirect_uris: list[Annotated[str, AfterValidator(_validate_redirect_uri)]] = Field(min_length=1, max_length=20)
    grant_types: Annotated[list[str], AfterValidator(_validate_grant_types)] = GRANT_TYPES
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: list[str] = []

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        if len(body) > MAX_METADATA_BYTES:
            raise InvalidClientError(f"The metadata is over the limit of {MAX_METADATA_BYTES:,} bytes.")
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first_error = error.errors()[0]
            error_class = InvalidRedirectError if first_error["loc"][:1] == ("redirect_uris",) else InvalidClientError
            raise error_class(f"{format_field_error(first_error)}.") from error


def register_client(body: bytes, *, address: str) -> dict[str, Any]:
    """Register a client from IP `address`, and return the RFC 7591 response. It has no access without consent."""
    metadata = ClientMetadata.from_json(body)
    method = metadata.token_endpoint_auth_method or "client_secret_basic"
    if method not in AUTH_METHODS:
        raise InvalidClientError(f"token_endpoint_auth_method: use one of {', '.join(AUTH_METHODS)}.")
    _check_rate_limit(address)
    secret = secrets.token_urlsafe(32) if method != "none" else ""
    client = Application.objects.create(
        name=metadata.client_name,
        redirect_uris=" ".join(metadata.redirect_uris),
        client_type=Application.CLIENT_CONFIDENTIAL if secret else Application.CLIENT_PUBLIC,
        client_secret=secret,
        hash_client_secret=bool(secret),
        authorization_grant_type=Application.GRANT_AUTHORIZATION_CODE,
        registration_source=Application.RegistrationSource.DCR,
    )
    return {
        "client_id": client.client_id,
        "client_id_issued_at": int(client.created.timestamp()),
        "client_name": client.name,
        "redirect_uris": metadata.redirect_uris,
        "grant_types": GRANT_TYPES,
        "response_types": ["code"],
        "token_endpoint_auth_method": method,
        **({"client_secret": secret, "client_secret_expires_at": 0} if secret else {}),
    }


def remove_unused_clients() -> None:
    now = timezone.now()
    old_clients = Application.objects.filter(created__lt=now - UNCONNECTED_CLIENT_TTL)
    # A connection's token expires a fixed time after its last refresh. A grant is a pending authorization.
    in_use = Q(connections__token__expires_at__gt=now - IDLE_CLIENT_TTL) | Q(grant__expires__gt=now)
    old_clients.exclude(in_use).delete()


def _check_rate_limit(address: str) -> None:
    key = f"registrations:{address}:{int(time.time() // 60)}"
    count = cache.get(key, 0)
    if count >= settings.REGISTRATIONS_A_MINUTE:
        raise RegistrationRateLimitError(
            f"One address can register {settings.REGISTRATIONS_A_MINUTE} clients a minute. Try again soon."
        )
    cache.set(key, count + 1, 60)
