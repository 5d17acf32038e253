"""Non-blocking warnings about the tools that a file adds or changes."""

from collections.abc import Callable, Sequence

from catalog.models import RetryMode, SideEffects, Tool
from policies.snapshot import PolicySnapshot
from provisioning.plan import Change

MAX_LISTED_NAMES = 8


def build_advice(changes: Sequence[Change], snapshot: PolicySnapshot) -> list[str]:
    codes = {change.name for change in changes if change.kind == "tool" and change.verb != "removed"}
    tools = [snapshot.tools[code] for code in sorted(codes)]
    lines = []
    for check, message in CHECKS:
        if names := list(dict.fromkeys(name for tool in tools for name in check(tool, snapshot))):
            suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
            lines.append(f"{message}: {', '.join(names[:MAX_LISTED_NAMES])}{suffix}.")
    return lines


def _build_tool_check(
    predicate: Callable[[Tool, PolicySnapshot], object],
) -> Callable[[Tool, PolicySnapshot], list[str]]:
    return lambda tool, snapshot: [tool.code] if predicate(tool, snapshot) else []


def _find_undescribed_fields(tool: Tool, snapshot: PolicySnapshot) -> list[str]:
    fields = tool.schema.public_schema.get("properties", {}).items()
    return [
        f"{name} of {tool.code}"
        for name, schema in fields
        if isinstance(schema, dict) and not schema.get("description")
    ]


CHECKS: list[tuple[Callable[[Tool, PolicySnapshot], list[str]], str]] = [
    (
        _build_tool_check(
            lambda tool, _: (tool.endpoint or {}).get("method") == "DELETE" and tool.side_effects != "destructive"
        ),
        "A DELETE should be marked destructive",
    ),
    (
        _build_tool_check(lambda tool, _: SideEffects.is_stricter(tool.declared_side_effects, tool.side_effects)),
        "An admin's override makes a tool milder than it says it is",
    ),
    (
        _build_tool_check(lambda tool, _: not tool.is_read and tool.approval_retry["mode"] == RetryMode.UNSAFE),
        "Without approval_retry a write is unsafe to repeat, and needs a person whenever its answer is lost",
    ),
    (
        lambda tool, snapshot: [code for code in tool.requires_permissions if not snapshot.permissions.get(code)],
        "No role holds a permission, so nobody can call its tools",
    ),
    (
        _build_tool_check(lambda tool, snapshot: not snapshot.get_claiming_agents(tool)),
        "No agent claims a tool, so nothing can call it",
    ),
    (
        _build_tool_check(lambda tool, _: tool.auth == "internal_api_key"),
        "With internal_api_key the app sees the server's key, and not the member",
    ),
    (
        _build_tool_check(
            lambda tool, _: (
                (tool.endpoint or {}).get("credential") and not (tool.server.credential or tool.server.headers)
            )
        ),
        "A tool wants a credential that its server does not have yet. Give it on the server's page",
    ),
    (
        _build_tool_check(lambda tool, _: not tool.description),
        "A model cannot tell what a tool without a description does",
    ),
    (_find_undescribed_fields, "A model guesses at a field without a description"),
]
