"""Recognizes the MCP tools that Countersign serves, which it checks when the client calls them."""

from __future__ import annotations

import json
import os
import re

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from countersign_client.hook.clients import Client
    from countersign_client.hook.events import Event

DEFAULT_TOOL_PREFIX = "mcp__countersign__"


def is_countersign_tool(client: Client, event: Event) -> bool:
    """Decide by the server's URL, because any project can configure a server that is named `countersign`."""
    if client.name == "gemini":
        return _is_countersign_server(event.fields.get("mcp_context"))
    if not event.tool_name.startswith("mcp__"):
        return False
    servers = [
        server
        for name, server in _iterate_configured_servers(client, event.workspace)
        if _normalize_name(event.tool_name).startswith(f"mcp__{_normalize_name(name)}__")
    ]
    if not servers:  # the user configured it on the command line
        return event.tool_name.startswith(DEFAULT_TOOL_PREFIX)
    return all(map(_is_countersign_server, servers))


def _normalize_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _is_countersign_server(server: object) -> bool:
    site_url = os.environ.get("COUNTERSIGN_URL", "").strip().rstrip("/")
    if not site_url or not isinstance(server, dict) or server.get("command"):
        return False
    return bool(re.fullmatch(re.escape(site_url) + r"/mcp(/agents/[\w.-]+)?/?", str(server.get("url"))))


def _iterate_configured_servers(client: Client, workspace: str) -> Iterator[tuple[str, object]]:
    directories = [workspace]
    while (parent := os.path.dirname(directories[-1])) != directories[-1]:
        directories.append(parent)
    if client.name == "codex":
        for directory in (client.get_config_directory(), *(os.path.join(path, ".codex") for path in directories)):
            yield from _read_config(os.path.join(directory, "config.toml")).get("mcp_servers", {}).items()
        return
    user_directory = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~")
    user_config = _read_config(os.path.join(user_directory, ".claude.json"))
    yield from user_config.get("mcpServers", {}).items()
    for directory in directories:
        yield from user_config.get("projects", {}).get(directory, {}).get("mcpServers", {}).items()
        yield from _read_config(os.path.join(directory, ".mcp.json")).get("mcpServers", {}).items()


def _read_config(path: str) -> dict[str, Any]:
    if not os.path.isfile(path):
        return {}
    with open(path, "rb") as file:
        if path.endswith(".toml"):
            import tomllib

            return tomllib.load(file)
        return dict(json.load(file))
