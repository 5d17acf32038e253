"""The event that a client writes to the hook's standard input."""

from __future__ import annotations

import json
import os

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from countersign_client.hook.clients import Client


class DeniedError(Exception):
    """The tool must not run. The message says why, and what to do."""


class Event:
    def __init__(self, client: Client, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.name: str = fields["hook_event_name"]
        self.tool_name: str = fields["tool_name"]
        self.tool_input: dict[str, Any] = fields["tool_input"]
        self.cwd: str = fields["cwd"]
        # `cwd` follows the model's `cd`, whereas the project directory is fixed for the session.
        self.workspace = os.path.realpath(os.environ.get(client.workspace_variable) or self.cwd)


def parse_event(client: Client, content: bytes) -> Event:
    advice = f"Check that the hook is installed for {client.name}, with `countersign-hook install`."
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DeniedError(f"the hook's input is not JSON ({error}). {advice}") from error
    if not isinstance(fields, dict):
        raise DeniedError(f"the hook's input is not a JSON object. {advice}")
    required = ["hook_event_name", "tool_name", "cwd", *(["tool_use_id"] if client.has_tool_use_id else [])]
    for name in required:
        if not isinstance(fields.get(name), str) or not fields[name]:
            raise DeniedError(f"the hook's input has no string {name}. {advice}")
    if not isinstance(fields.get("tool_input"), dict):
        raise DeniedError(f"the hook's input has no object tool_input. {advice}")
    if fields["hook_event_name"] not in (client.before_event, *client.after_events):
        raise DeniedError(f"hook_event_name {fields['hook_event_name']!r} is not a tool event. {advice}")
    return Event(client, fields)
