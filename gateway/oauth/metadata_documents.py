"""Client ID metadata documents: the client ID is the HTTPS URL of the client's metadata."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

import httpx2
from django.conf import settings
from oauth2_provider.cimd import CIMDError

from core.event_loop import run_coroutine
from core.exceptions import UserFacingError
from core.http_client import create_http_client, parse_origin
from gateway.oauth.clients import MAX_METADATA_BYTES, ClientMetadata

FETCH_TIMEOUT_SECONDS = 5
CACHE_SECONDS = 300


class ConsentOnlyPermission:
    """Allows a fetch only for the consent page, so that an anonymous request cannot cause an outbound request."""

    def has_permission(self, request: Any, client_id: str) -> bool:
        return bool(request.http_method == "GET")


class MetadataFetcher:
    def fetch(self, client_id: str) -> tuple[dict[str, Any], int]:
        """Return the metadata fields that django-oauth-toolkit accepts, and the cache lifetime in seconds."""
        try:
            metadata = ClientMetadata.from_json(run_coroutine(_download_document(client_id)))
        except (UserFacingError, httpx2.HTTPError, TimeoutError) as error:
            raise CIMDError(str(error)) from error
        if "none" not in (
            metadata.token_endpoint_auth_method or "none",
            *metadata.token_endpoint_auth_methods_supported,
        ):
            raise CIMDError("The client cannot sign in with PKCE alone.")
        return metadata.model_dump(include={"client_id", "client_name", "redirect_uris"}), CACHE_SECONDS


async def _download_document(url: str) -> bytes:
    parse_origin(url)
    path = urlsplit(url).path
    if len(url) > 255 or "#" in url or not path.strip("/") or {".", ".."} & set(path.split("/")):
        raise UserFacingError(
            "A client ID needs a plain path and no fragment, and has at most 255 characters.", code="invalid_client_id"
        )
    body = b""
    async with (
        asyncio.timeout(FETCH_TIMEOUT_SECONDS),
        create_http_client(opened=url if url in settings.PRIVATE_CLIENTS else None) as http,
        http.stream("GET", url, headers={"Accept": "application/json", "Accept-Encoding": "identity"}) as response,
    ):
        response.raise_for_status()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > MAX_METADATA_BYTES:
                break
    return body
