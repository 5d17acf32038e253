"""Adaptive Cards to a Microsoft Teams Workflows webhook, which accepts any other body and posts nothing."""

from collections.abc import Sequence
from typing import Any

from core.event_loop import run_coroutine
from notifications.backends.base import ChannelBackend, post_to_channel
from notifications.backends.chat import CHAT_DEFAULT_EVENTS
from notifications.formatting import build_list_entries, format_overflow
from notifications.models import Delivery


class TeamsBackend(ChannelBackend):
    label = "Microsoft Teams (a Workflows webhook)"
    default_events = CHAT_DEFAULT_EVENTS

    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        assert deliveries[0].channel is not None
        run_coroutine(post_to_channel(deliveries[0].channel, json=format_teams_message(deliveries)))


def format_teams_message(deliveries: Sequence[Delivery]) -> dict[str, Any]:
    body: list[dict[str, Any]] = []
    for line, output, link in build_list_entries(deliveries):
        body.append(_build_text_block(line) | {"separator": bool(body)})
        if output:
            body.append(_build_text_block(output, fontType="Monospace"))
        body.append({"type": "ActionSet", "actions": [{"type": "Action.OpenUrl", "title": "Open", "url": link}]})
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.4",
        "body": [*body, *map(_build_text_block, format_overflow(deliveries))],
    }
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }


def _build_text_block(text: str, **style: str) -> dict[str, Any]:
    # A `TextRun`, unlike a `TextBlock`, is not parsed as Markdown.
    return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}
