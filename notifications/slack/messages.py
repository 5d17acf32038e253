"""The Block Kit message of a call, and the decision whether it has buttons.

Text from users, models and tools goes only into `rich_text` elements, in which Slack parses no markup or mention.
"""

import json
from typing import Any

from approvals.permissions import get_hold_progress
from approvals.warnings import list_warnings
from calls.models import Call, CallState
from core.crypto import compute_keyed_digest
from notifications.backends.chat import escape_chat_text
from notifications.call_text import (
    format_summary,
    format_value,
    get_masked_arguments,
    replace_unprintable,
)
from notifications.formatting import truncate_text
from notifications.models import Channel, SlackApp
from policies.snapshot import PolicySnapshot

MAX_SHOWN_ARGUMENTS = 12
MAX_NAME_CHARS = 100
MAX_VALUE_CHARS = 1000
MAX_LISTED_DECISIONS = 10
STATE_TEXTS = {
    CallState.HELD: "Waiting for approval",
    CallState.APPROVED: "Approved, and being sent",
    CallState.RUNNING: "Approved, and being sent",
    CallState.SUCCEEDED: "Sent, and succeeded",
    CallState.FAILED: "Failed",
    CallState.UNKNOWN: "Outcome unknown: a person has to settle it in the console",
    CallState.REJECTED: "Rejected",
    CallState.EXPIRED: "Expired before anyone decided",
    CallState.CANCELLED: "Cancelled",
    CallState.REFUSED: "Refused just before it was to be sent",
}

Block = dict[str, Any]


def get_link_only_reason(snapshot: PolicySnapshot, app: SlackApp, channel: Channel, call: Call) -> str:
    """Return why `call` cannot be decided in `channel`, or "" if it can. Rendering and every click both use this."""
    tool = snapshot.tools.get(call.tool)
    if not app.allow_decisions:
        return "decisions in Slack are switched off"
    if snapshot.org.require_second_factor:
        return "this organization requires a second factor"
    if not channel.active or not channel.show_arguments:
        return "this channel does not show argument values"
    if tool is None or call.new_destinations or call.repeated_call_id or list_warning_labels(snapshot, call):
        return "it has a warning"
    if tool.metadata.review_context:
        return "its reviewer is shown context that this message lacks"
    arguments = get_masked_arguments(snapshot, call)
    if call.encrypted_arguments is not None or arguments != call.arguments:
        return "it has a secret argument"
    if _format_arguments(arguments) != [(name, format_value(value)) for name, value in arguments.items()]:
        return "its arguments cannot be shown here in full"
    return ""


def list_warning_labels(snapshot: PolicySnapshot, call: Call) -> list[str]:
    tool = snapshot.tools.get(call.tool)
    labels = ["Destructive"] if "destructive" in (call.side_effects, tool and tool.side_effects) else []
    return list(dict.fromkeys([*labels, *(warning.label for warning in list_warnings(snapshot, call))]))


def compute_call_version(call: Call) -> str:
    """Return a digest that changes when `call` is edited or held again."""
    version = [call.revision, call.arguments_text, call.hold_data, str(call.expires_at)]
    return compute_keyed_digest("call version", repr(version))[:32]


def build_call_message(snapshot: PolicySnapshot, app: SlackApp, channel: Channel, call: Call) -> dict[str, Any]:
    """Return the `text` and `blocks` arguments of `chat.postMessage` and `chat.update`."""
    tool, is_held = snapshot.tools.get(call.tool), call.state == CallState.HELD
    title = truncate_text(tool.label if tool else call.tool, MAX_NAME_CHARS)
    if tool and tool.metadata.summary:
        title = truncate_text(format_summary(snapshot, call, show_arguments=channel.show_arguments), MAX_VALUE_CHARS)
    rules = ", ".join(hold.rule for hold in call.holds if hold.rule)
    origin = f"{call.tool}, requested by {call.member}" + (f", held by {truncate_text(rules, 300)}" if rules else "")
    blocks = [_build_rich_text(_build_line(title, bold=True), _build_line(origin))]
    if is_held and (warnings := list_warning_labels(snapshot, call)):
        blocks.append(_build_rich_text(*(_build_line(f"Warning: {warning}", bold=True) for warning in warnings)))
    if channel.show_arguments:
        blocks += _build_argument_blocks(get_masked_arguments(snapshot, call))
    status = _format_status(snapshot, call)
    lines = [_build_line(status, bold=True), *map(_build_line, _list_decisions(call))]
    buttons = [_build_button("open", "Open in Countersign", url=call.link)]
    if is_held and (reason := get_link_only_reason(snapshot, app, channel, call)):
        lines.append(_build_line(f"Decide it in Countersign, because {reason}."))
    elif is_held:
        value = f"{call.pk}:{compute_call_version(call)}"
        buttons[:0] = [
            _build_button("approve", "Approve", value=value, style="primary"),
            _build_button("reject", "Reject", value=value, style="danger"),
        ]
    blocks += [_build_rich_text(*lines), {"type": "actions", "elements": buttons}]
    return {"text": f"{status}: `{escape_chat_text(title)}`", "blocks": blocks}


def _format_arguments(arguments: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (
            replace_unprintable(truncate_text(name if name.isprintable() else json.dumps(name), MAX_NAME_CHARS))
            or '""',
            replace_unprintable(truncate_text(format_value(value), MAX_VALUE_CHARS)),
        )
        for name, value in list(arguments.items())[:MAX_SHOWN_ARGUMENTS]
    ]


def _build_argument_blocks(arguments: dict[str, Any]) -> list[Block]:
    # Each value has its own box, so that a line break in it cannot imitate another argument.
    blocks = [
        _build_rich_text(_build_line(name, bold=True), _build_line(value) | {"type": "rich_text_preformatted"})
        for name, value in _format_arguments(arguments)
    ]
    if omitted_count := len(arguments) - len(blocks):
        blocks.append(_build_rich_text(_build_line(f"[cut: {omitted_count} more arguments in the console]")))
    return blocks


def _format_status(snapshot: PolicySnapshot, call: Call) -> str:
    status = STATE_TEXTS[CallState(call.state)]
    if call.state == CallState.HELD:
        progress = get_hold_progress(snapshot, call, call.holds)
        if (required_count := sum(item.hold.quorum for item in progress)) > 1:
            status += f" ({required_count - sum(item.missing_count for item in progress)} of {required_count})"
    return status


def _list_decisions(call: Call) -> list[str]:
    decisions = call.decisions.filter(voided_at=None).select_related("member").order_by("-id")[:MAX_LISTED_DECISIONS]
    return [f"{decision}{' in Slack' if decision.route == 'slack' else ''}" for decision in reversed(decisions)]


def _build_rich_text(*elements: Block) -> Block:
    return {"type": "rich_text", "elements": list(elements)}


def _build_line(text: str, *, bold: bool = False) -> Block:
    style = {"style": {"bold": True}} if bold else {}
    return {"type": "rich_text_section", "elements": [{"type": "text", "text": text, **style}]}


def _build_button(action_id: str, label: str, **options: str) -> Block:
    return {"type": "button", "action_id": action_id, "text": {"type": "plain_text", "text": label}, **options}
