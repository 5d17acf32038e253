"""Detecting the kind of a file from its content."""

from enum import StrEnum
from typing import Any

from core.documents import Document, DocumentError


class FileKind(StrEnum):
    MANIFEST = "an app's manifest"
    OPENAPI = "an OpenAPI 3.0 or 3.1 document"
    CLIENT = "an mcp.json"
    SKILL = "a skill folder"
    ORGANIZATION = "an organization's file"


PUBLISHABLE_KINDS = (FileKind.MANIFEST, FileKind.OPENAPI, FileKind.CLIENT, FileKind.SKILL)
HINTS = {
    FileKind.ORGANIZATION: "Give it to `apply`.",
    FileKind.MANIFEST: "Give it to `publish`, or name it under a server's `manifest`.",
    FileKind.OPENAPI: "Give it to `publish`, or name it under a server's `openapi`.",
    FileKind.CLIENT: "Give it to `publish` or `init`.",
}


def require_file_kind(document: Document, *accepted: FileKind) -> FileKind:
    """Return the kind of `document`. Raise `DocumentError`, describing its content, if it is not in `accepted`."""
    description, hint = _describe_content(document.data)
    if isinstance(description, FileKind) and description in accepted:
        return description
    if not description and len(accepted) == 1:
        return accepted[0]  # schema validation will name the invalid keys
    accepted_kinds = f"{', '.join(accepted[:-1])} or {accepted[-1]}".removeprefix(" or ")
    description = (
        description or f"something else, with the keys {', '.join(map(repr, list(document.data)[:5])) or '(none)'}"
    )
    raise DocumentError(
        f"{document.name} looks like {description}. What is accepted here is {accepted_kinds}. {hint}".strip(),
        code="wrong_file_kind",
    )


def detect_file_kind(document: Document) -> FileKind | None:
    return _detect_kind(document.data) if isinstance(document.data, dict) else None


def _describe_content(data: Any) -> tuple[str, str]:
    if data is None:
        return "an empty file", ""
    if not isinstance(data, dict):
        return "a list" if isinstance(data, list) else "plain text", ""
    if "swagger" in data:
        return "a Swagger 2 document", "Convert it to OpenAPI 3 first, for example with `npx swagger2openapi`."
    if kind := _detect_kind(data):
        return kind, HINTS[kind]
    if "steps" in data:
        return "the actions.json of a skill", "Publish its folder, with SKILL.md."
    if any(_is_tool_list(value) for value in data.values()):
        return "a list of an MCP server's tools", "Add the server itself, and its tools are read from it."
    if "$schema" in data or "properties" in data:
        return "a JSON Schema", "Send it along with the manifest that refers to it."
    return "", ""


def _detect_kind(data: dict[str, Any]) -> FileKind | None:
    if "openapi" in data:
        return FileKind.OPENAPI
    if "org" in data:
        return FileKind.ORGANIZATION
    if "spec" in data:
        return FileKind.MANIFEST
    return None if find_client_entries_path(data) is None else FileKind.CLIENT


def find_client_entries_path(data: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the key path of the server entries, in the format of Claude, Cursor or VS Code."""
    for key_path in (("mcpServers",), ("servers",), ("mcp", "servers")):
        node: Any = data
        for key in key_path:
            node = node.get(key) if isinstance(node, dict) else None
        if isinstance(node, dict):
            return key_path
    return None


def _is_tool_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "inputSchema" in item for item in value[:3])
