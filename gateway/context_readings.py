"""`review_context` with `compare`: what each reviewer was shown, and whether a later read still equals it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db import transaction

from accounts.models import Member
from approvals.models import Decision
from approvals.renderers import Rendering, RenderOptions, render_value
from calls.models import Call, CallState
from calls.outcomes import ToolResult, get_result_text
from catalog.metadata import ReviewContext
from core.argument_paths import find_values, format_location
from core.crypto import compute_keyed_digests
from gateway.models import ContextReading
from gateway.responses import CallResponse

MAX_COPY_LENGTH = 1_000_000
MAX_READINGS_PER_MEMBER = 10


@dataclass(frozen=True)
class ComparedContent:
    digests: list[str]  # one for each secret key, newest first
    text: str


def is_comparable(response: CallResponse) -> bool:
    """Whether the tool answered. Its own error is an answer: "no such file" is the context of creating that file."""
    return response.state in (CallState.SUCCEEDED, CallState.FAILED) and not response.unreachable


def extract_content(context: ReviewContext, arguments: Mapping[str, Any], result: ToolResult) -> ComparedContent:
    """Return the part of `result` that `context.compare` selects. `arguments` are those of the read."""
    compared: Any = [result.get(key) or None for key in ("isError", "content", "structuredContent")]
    text = get_result_text(result)
    # If no path selects anything, the whole result is compared, so that a misspelled path hides no change.
    if isinstance(context.compare, tuple) and (selected := _select_values(result, text, context.compare)):
        compared, text = selected, json.dumps(selected, indent=2, ensure_ascii=False)
    serialized = json.dumps([context.tool, arguments, compared], sort_keys=True)
    return ComparedContent(compute_keyed_digests("review context", serialized), text[:MAX_COPY_LENGTH])


def record_reading(call: Call, member: Member, content: ComparedContent) -> None:
    """Record that `member` is being shown `content`, unless that is what they saw last."""
    with transaction.atomic():
        if not Call.objects.select_for_update().filter(pk=call.pk, state=CallState.HELD).values("pk"):
            return
        readings = ContextReading.objects.filter(call=call, member=member).order_by("-id")
        if readings.values_list("digest", flat=True).first() not in content.digests:
            ContextReading.objects.create(call=call, member=member, digest=content.digests[0], text=content.text)
            readings.filter(pk__in=list(readings.values_list("pk", flat=True)[MAX_READINGS_PER_MEMBER:])).delete()


def get_approved_digests(call: Call, approvals: list[Decision]) -> dict[int, str | None]:
    """Return, by approval ID, the digest that its member saw last before approving, or None if they saw nothing."""
    readings = list(ContextReading.objects.filter(call=call).defer("text").order_by("-id"))
    return {
        approval.pk: next(
            (row.digest for row in readings if row.member_id == approval.member_id and row.shown_at <= approval.at),
            None,
        )
        for approval in approvals
    }


def render_context_change(call: Call) -> tuple[ContextReading, Rendering] | None:
    """Return the last reading of `call` that differs from its newest one, and the diff between the two."""
    readings = ContextReading.objects.filter(call=call).select_related("member").order_by("-id")
    newest = readings.first()
    previous = newest and readings.exclude(digest=newest.digest).first()
    if newest is None or previous is None:
        return None
    return previous, render_value("diff", newest.text, RenderOptions(old_text=previous.text, max_bytes=20_000))


def delete_readings(call: Call) -> None:
    """Runs when `call` ends. A call that ends as `unknown` was sent, so it is never compared again."""
    if call.hold_data:
        ContextReading.objects.filter(call=call).delete()


def _select_values(result: ToolResult, text: str, paths: tuple[str, ...]) -> dict[str, Any]:
    data = result.get("structuredContent")
    if data is None:
        with suppress(ValueError, RecursionError):
            data = json.loads(text)
    return {format_location(location): value for path in paths for location, value in find_values(data, path)}
