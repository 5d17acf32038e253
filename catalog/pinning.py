"""Tool pinning: models see only accepted definitions, and upstream changes are stored as `ToolChange` rows."""

from collections.abc import Collection, Mapping
from typing import Any

from django.conf import settings
from django.db import transaction

from accounts.audit import build_event, diff_fields, record_event
from accounts.models import AuditEvent, Member
from catalog.codes import build_mcp_name
from catalog.models import Server, SideEffects, Tool, ToolChange
from core.exceptions import ConflictError, TooLargeError, UserFacingError

Definition = Mapping[str, Any]

# A hint that equals the specification's default is not a change. The other two hints determine `side_effects`.
DEFAULT_HINTS = {"idempotentHint": False, "openWorldHint": True}


def diff_definition(tool: Tool | None, definition: Definition) -> dict[str, tuple[Any, Any]]:
    """Return (before, after) for each field of `tool` that accepting `definition` would change."""
    pairs = {name: (getattr(tool, name, None), after) for name, after in definition.items()}
    pairs["annotations"] = (
        _get_non_default_hints(pairs["annotations"][0] or {}),
        _get_non_default_hints(definition["annotations"]),
    )
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def record_tool_changes(
    server: Server,
    definitions: Mapping[str, Definition],
    invalid_tools: Mapping[str, str],
    *,
    by: Member | None,
    is_complete: bool = True,
) -> None:
    """Update the pending changes of `server` from a listing. Restrictive changes apply immediately.

    `invalid_tools` maps the code of each invalid tool to its side effects. Its accepted definition stays in use.
    If `is_complete` is false, the tools and pending changes that `definitions` omits are kept.
    """
    with transaction.atomic():
        # Serializes with accepting and publishing. Calls only reference the organization's row, and are not blocked.
        server.org.lock_row()
        stored_server = Server.objects.get(pk=server.pk)
        if stored_server.connection_key != server.connection_key:
            raise ConflictError(
                f"{server.code} was changed while its tools were being listed. Sync it again.", code="server_changed"
            )
        tools = {tool.code: tool for tool in server.tools.all()}
        pending_changes = {change.code: change for change in server.changes.all()}
        if not is_complete:
            if len(pending_changes.keys() | definitions.keys()) > settings.MAX_TOOLS:
                raise TooLargeError(
                    f"{server.code} would have more than {settings.MAX_TOOLS:,} pending changes.", code="too_many_tools"
                )
            tools = {code: tool for code, tool in tools.items() if code in definitions}
            pending_changes = {code: change for code, change in pending_changes.items() if code in definitions}
        new_changes, immediate_updates = [], []
        for code, definition in definitions.items():
            tool, pending_change = tools.get(code), pending_changes.get(code)
            if (
                pending_change
                and pending_change.definition == definition
                and pending_change.tool_id == (tool and tool.pk)
            ):
                del pending_changes[code]
            elif tool and not tool.previous_side_effects and not diff_definition(tool, definition):
                if not tool.active:
                    immediate_updates.append(("tool.offered_again", tool, {"active": True}))
            else:
                new_changes.append(_build_tool_change(server, code, tool, definition, pending_change))
                if tool and SideEffects.is_stricter(definition["declared_side_effects"], tool.declared_side_effects):
                    immediate_updates.append(
                        ("tool.made_stricter", tool, _build_stricter_values(tool, definition["declared_side_effects"]))
                    )
        for code, side_effects in invalid_tools.items():
            tool = tools.get(code)
            if tool and code not in definitions and SideEffects.is_stricter(side_effects, tool.declared_side_effects):
                immediate_updates.append(("tool.made_stricter", tool, _build_stricter_values(tool, side_effects)))
        withdrawn_tools = [
            tool
            for code, tool in tools.items()
            if tool.active and code not in definitions and code not in invalid_tools
        ]
        immediate_updates += [("tool.withdrawn", tool, {"active": False}) for tool in withdrawn_tools]

        ToolChange.objects.filter(pk__in=[change.pk for change in pending_changes.values()]).delete()
        ToolChange.objects.bulk_create(new_changes, batch_size=500)
        if new_changes:
            new_count = sum(change.tool is None for change in new_changes)
            record_event(
                "server.changes_found", subject=server, by=by, new=new_count, changed=len(new_changes) - new_count
            )
        if immediate_updates:  # a sync without updates must not invalidate the cached snapshots
            with server.org.change_atomically(check_loosening=False):  # a sync has nobody to confirm it
                AuditEvent.objects.bulk_create(
                    [_update_tool(*update, by=None) for update in immediate_updates], batch_size=500
                )


def accept_tool_changes(
    server: Server, *, by: Member | None, ids: Collection[int] | None = None, up_to: int | None = None
) -> list[Tool]:
    """Accept the changes in `ids`, or those with an id of at most `up_to`, or all if both are None."""
    with server.org.change_atomically():
        rows = server.changes.all() if ids is None else server.changes.filter(pk__in=ids)
        changes = list((rows if up_to is None else rows.filter(pk__lte=up_to)).order_by("code"))
        if not changes or (ids is not None and len(changes) < len(set(ids))):
            raise ConflictError(
                f"The change was already accepted, or {server.code} has replaced it. Review the pending changes again.",
                code="tool_changes_outdated",
            )
        mcp_name_by_code = dict(Tool.objects.filter(org=server.org).values_list("code", "mcp_name"))
        used_names, server_tools = set(mcp_name_by_code.values()), {tool.code: tool for tool in server.tools.all()}
        added, events = [], []
        for change in changes:
            if tool := server_tools.get(change.code):
                values = {**change.definition, "active": True, "previous_side_effects": []}
                events.append(_update_tool("tool.accepted", tool, values, by=by))
            elif change.code in mcp_name_by_code:
                raise UserFacingError(
                    f"The code {change.code} belongs to another server, which published it first.",
                    code="tool_code_taken",
                )
            else:
                used_names.add(name := build_mcp_name(change.code, used_names))
                owner_fields = {"org_id": server.org_id, "server_id": server.pk, "source": f"server:{server.code}"}
                added.append(Tool(code=change.code, mcp_name=name, **owner_fields, **change.definition))
        Tool.objects.bulk_create(added, batch_size=500)
        if Tool.objects.filter(org=server.org, active=True).count() > settings.MAX_TOOLS:
            raise TooLargeError(
                f"An organization can have {settings.MAX_TOOLS:,} tools, and these changes exceed that limit.",
                code="too_many_tools",
            )
        events += [build_event("tool.accepted", subject=tool, by=by, side_effects=tool.side_effects) for tool in added]
        AuditEvent.objects.bulk_create(events, batch_size=500)
        ToolChange.objects.filter(pk__in=[change.pk for change in changes]).delete()
    return [server_tools[change.code] for change in changes if change.code in server_tools] + added


def _build_tool_change(
    server: Server, code: str, tool: Tool | None, definition: Definition, previous_change: ToolChange | None
) -> ToolChange:
    before, after = "", definition["declared_side_effects"]
    if tool and tool.declared_side_effects != after:
        before = tool.declared_side_effects
    elif previous_change and previous_change.side_effects_before != after:
        before = previous_change.side_effects_before  # applied immediately, and not yet reviewed
    elif tool and tool.previous_side_effects:  # made stricter while its definition was unusable
        before = tool.previous_side_effects[0]
    return ToolChange(
        org_id=server.org_id,
        server_id=server.pk,
        code=code,
        tool=tool,
        definition=definition,
        side_effects_before=before,
        position=f"{0 if before else 1 if tool else 2}{code}",
    )


def _build_stricter_values(tool: Tool, side_effects: str) -> dict[str, Any]:
    values: dict[str, Any] = {"declared_side_effects": side_effects}
    if SideEffects.is_stricter(side_effects, tool.side_effects):
        values["previous_side_effects"] = [*tool.previous_side_effects, tool.side_effects]
    if tool.override_side_effects and SideEffects.is_stricter(side_effects, tool.override_side_effects):
        values["override_side_effects"] = ""  # the override was set for a less strict tool
    return values


def _update_tool(action: str, tool: Tool, values: Mapping[str, Any], *, by: Member | None) -> AuditEvent:
    """Save `values` and return an unsaved event. Unlike `update_and_record`, this never sets `overridden`."""
    changed = diff_fields(tool, values)
    for name in changed:
        setattr(tool, name, values[name])
    tool.save(update_fields=list(changed))
    return build_event(action, subject=tool, by=by, changes=changed)


def _get_non_default_hints(annotations: Mapping[str, Any]) -> dict[str, Any]:
    return {name: not default for name, default in DEFAULT_HINTS.items() if annotations.get(name, default) != default}
