"""The MCP addresses: `/mcp` for all of a member's tools, and `/mcp/agents/<code>` for one agent's."""

import re
from urllib.parse import unquote, urlsplit

from django.conf import settings

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
MCP_PATH = re.compile(r"/mcp(?:/agents/(?P<agent>[A-Za-z0-9_.-]{1,200}))?/?")
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"


def get_mcp_url(agent_code: str | None = None) -> str:
    return f"{settings.URL}/mcp/agents/{agent_code}" if agent_code else f"{settings.URL}/mcp"


def get_site_url(host: str) -> str:
    """Return `settings.URL`, or the URL of `host` if that is a loopback alias of it."""
    return f"http://{host}" if _is_own_url(f"http://{host}") else settings.URL


def parse_audience(resource: str) -> str | None:
    """Return the canonical MCP URL for an OAuth `resource`, or None if it is not an MCP URL of this site."""
    match = (
        MCP_PATH.fullmatch(unquote(urlsplit(resource).path).rstrip("/") or "/mcp") if _is_own_url(resource) else None
    )
    return get_mcp_url(match["agent"]) if match and "#" not in resource else None


def is_audience_valid(audience: str, agent_code: str | None) -> bool:
    """Return whether a token for `audience` is valid at the URL of `agent_code`. One for `/mcp` is valid at all."""
    return audience in (get_mcp_url(), get_mcp_url(agent_code))


def _is_own_url(url: str) -> bool:
    try:
        return _parse_origin(url) == _parse_origin(settings.URL)
    except ValueError:
        return False


def _parse_origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    host = LOOPBACK_HOSTS[0] if parts.hostname in LOOPBACK_HOSTS else parts.hostname
    return parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80)
