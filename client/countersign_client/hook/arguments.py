"""Builds a call's arguments from a tool's input: resolved paths, and the facts that only this computer has."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from countersign_client.hook.clients import Client
    from countersign_client.hook.events import Event

# Policies rely on these arguments, so a model's values for them are discarded.
ADDED_ARGUMENTS = ("cwd", "workspace", "paths", "previous_content", "changes_client_settings")
PATCH_HEADERS = ("*** Add File:", "*** Update File:", "*** Delete File:", "*** Move to:")
MAX_PREVIOUS_CONTENT_BYTES = 200_000
MAX_RESOLVED_WORDS = 200


def build_arguments(client: Client, event: Event) -> dict[str, Any]:
    arguments = {name: value for name, value in event.tool_input.items() if name not in ADDED_ARGUMENTS}
    command = str(arguments.get("command", ""))
    if event.tool_name in client.shell_tools:
        arguments["cwd"] = cwd = resolve_path(str(arguments.get("dir_path") or "."), event.cwd)
        words = [word.strip("'\"<>;&|()") for word in command.split()[:MAX_RESOLVED_WORDS]]
        changed_paths = [cwd, *(resolve_path(word, cwd) for word in words if "\0" not in word)]
    elif event.tool_name == "apply_patch":
        headers = (line.strip() for line in command.split("\n") if line.strip().startswith(PATCH_HEADERS))
        changed_paths = [resolve_path(header.partition(":")[2].strip(), event.cwd) for header in headers]
        arguments |= {"paths": changed_paths, "workspace": _get_workspace(event)}
    elif event.tool_name in client.file_tools:
        name, is_change = client.file_tools[event.tool_name]
        arguments[name] = path = resolve_path(str(arguments.get(name) or ".").strip(), event.cwd)
        arguments["workspace"] = workspace = _get_workspace(event)
        changed_paths = [path] if is_change else []
        if "content" in arguments and (previous_content := _read_previous_content(path, workspace)) is not None:
            arguments["previous_content"] = previous_content
    else:
        return event.tool_input
    if changed_paths and _includes_client_settings(client, event, changed_paths):
        arguments["changes_client_settings"] = True
    return arguments


def resolve_path(path: str, cwd: str) -> str:
    """Remove `..` lexically before resolving symbolic links, as the clients do before they open a file."""
    return os.path.realpath(os.path.normpath(os.path.join(cwd, os.path.expanduser(path))))


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip(os.sep) + os.sep)


def _get_workspace(event: Event) -> str:
    """Return "" for a directory that contains the home directory, so that reads of `~/.ssh` are held."""
    return "" if is_within(os.path.realpath(os.path.expanduser("~")), event.workspace) else event.workspace


def _read_previous_content(path: str, workspace: str) -> str | None:
    """Return the text that a write replaces. A file outside the workspace is never sent."""
    if not os.path.lexists(path):
        return ""
    if not (workspace and is_within(path, workspace) and os.path.isfile(path)):
        return None
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_PREVIOUS_CONTENT_BYTES + 1)
        return content.decode() if len(content) <= MAX_PREVIOUS_CONTENT_BYTES else None
    except (OSError, UnicodeError):
        return None


def _includes_client_settings(client: Client, event: Event, paths: list[str]) -> bool:
    """The server recognizes the usual names. This finds the files that a link or a variable has moved elsewhere."""
    directories = [client.get_config_directory()]
    directories += [os.path.join(event.workspace, name) for name in (".claude", ".codex", ".gemini")]
    protected = [os.path.join(event.workspace, ".mcp.json"), os.path.expanduser("~/.claude.json")]
    protected += [sys.argv[0], os.path.dirname(os.path.dirname(__file__))]
    for directory in directories:
        names = ("settings.json", "settings.local.json", "config.toml", "hooks.json", "hooks")
        protected += [os.path.join(directory, name) for name in names] if os.path.isdir(directory) else []
    resolved = [os.path.realpath(path) for path in protected]
    return any(is_within(path, protected_path) for path in paths for protected_path in resolved)
