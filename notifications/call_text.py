"""What a notification may say about a call. Argument values leave the console only through this module."""

import json
from typing import Any

from calls.models import Call
from catalog.clients.encoding import MASK
from catalog.metadata import fill_summary
from core.argument_paths import replace_values
from notifications.formatting import collapse_whitespace, truncate_text
from policies.sensitive_data import mask_sensitive_data
from policies.snapshot import PolicySnapshot

MAX_DEFAULT_SUMMARY_CHARS = 200


def get_masked_arguments(snapshot: PolicySnapshot, call: Call) -> dict[str, Any]:
    """Return the arguments without sensitive data or secrets, including those declared secret after the call."""
    tool, arguments = snapshot.tools.get(call.tool), call.arguments
    for path in tool.metadata.secret if tool else ():
        arguments = replace_values(arguments, path, lambda _: MASK)
    return dict(mask_sensitive_data(arguments))


def format_summary(snapshot: PolicySnapshot, call: Call, *, show_arguments: bool) -> str:
    """Return one line that describes `call`, or "" if its tool has no summary and `show_arguments` is false."""
    tool = snapshot.tools.get(call.tool)
    arguments = get_masked_arguments(snapshot, call) if show_arguments else None
    if tool and tool.metadata.summary:
        return fill_summary(tool.metadata.summary, arguments)
    pairs = (f"{name}: {format_value(value)}" for name, value in (arguments or {}).items())
    return replace_unprintable(truncate_text(collapse_whitespace(", ".join(pairs)), MAX_DEFAULT_SUMMARY_CHARS))


def format_value(value: Any) -> str:
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def replace_unprintable(text: str) -> str:
    """Replace the characters that are invisible or that reorder text."""
    return "".join(character if character.isprintable() or character in "\n\t" else "\ufffd" for character in text)
