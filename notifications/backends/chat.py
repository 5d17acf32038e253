"""Messages to a Slack-style incoming webhook. Text from users, models and tools is escaped."""

from collections.abc import Sequence
from html import escape
from typing import Any

from core.event_loop import run_coroutine
from notifications.backends.base import ChannelBackend, post_to_channel
from notifications.formatting import build_list_entries, format_overflow
from notifications.models import Delivery

CHAT_DEFAULT_EVENTS = (
    "call.held",
    "call.reminder",
    "call.unknown",
    "call.reviewers_away",
    "finding.opened",
    "channel.disabled",
)


class ChatBackend(ChannelBackend):
    label = "Chat (a Slack-style incoming webhook)"
    default_events = CHAT_DEFAULT_EVENTS

    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        assert deliveries[0].channel is not None
        run_coroutine(post_to_channel(deliveries[0].channel, json=format_chat_message(deliveries)))


def format_chat_message(deliveries: Sequence[Delivery]) -> dict[str, Any]:
    parts = []
    for line, output, link in build_list_entries(deliveries):
        parts.append(f"`{escape_chat_text(line)}` {link}")
        if output:
            parts.append(f"```\n{escape_chat_text(output)}\n```")
    return {"text": "\n".join([*parts, *format_overflow(deliveries)]), "unfurl_links": False, "unfurl_media": False}


def escape_chat_text(text: str) -> str:
    # Slack parses mentions and links between < and >. Compatible services parse a bare @name and Markdown outside code.
    return escape(text, quote=False).replace("`", "'").replace("@", "@\u200b")
