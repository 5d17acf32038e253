"""Text helpers for the backends that combine several deliveries into one message."""

from collections.abc import Sequence
from typing import NamedTuple

from notifications.models import Delivery

MAX_LISTED_DELIVERIES = 20
MAX_LINE_CHARS = 500
MAX_OUTPUT_CHARS = 3000  # shared by all run outputs in one message


class ListEntry(NamedTuple):
    line: str
    output: str
    link: str


def build_list_entries(deliveries: Sequence[Delivery]) -> list[ListEntry]:
    listed, entries = deliveries[:MAX_LISTED_DELIVERIES], []
    output_limit = MAX_OUTPUT_CHARS // max(sum(delivery.action == "run.output" for delivery in listed), 1)
    for delivery in listed:
        line, _, output = delivery.body.partition("\n") if delivery.action == "run.output" else (delivery.body, "", "")
        line = truncate_text(collapse_whitespace(line), MAX_LINE_CHARS)
        entries.append(ListEntry(line, truncate_text(output, output_limit), delivery.link))
    return entries


def truncate_text(text: str, limit: int) -> str:
    """Return the first `limit` characters of `text`, followed by a marker if any were omitted."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]}… [cut: {len(text) - limit:,} more characters in the console]"


def format_overflow(deliveries: Sequence[Delivery], limit: int = MAX_LISTED_DELIVERIES) -> list[str]:
    """Return a line that counts the deliveries beyond `limit`, or no line."""
    omitted_count = len(deliveries) - limit
    return [f"And {omitted_count} more, in the console."] if omitted_count > 0 else []


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
