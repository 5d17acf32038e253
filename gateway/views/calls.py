import json
from contextlib import suppress
from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles
from approvals.rendered_arguments import RenderedArguments, render_arguments
from approvals.review import CallReview
from approvals.views.calls import get_call_review
from calls.models import CallState
from calls.outcomes import ToolResult, get_result_text
from calls.permissions import get_visible_call
from catalog.metadata import NO_METADATA, ToolMetadata
from gateway import invoke
from gateway.context_readings import render_context_change
from gateway.invoke import read_review_context

MAX_EXPANDED_CONTEXT_CHARS = 1500  # a longer result is collapsed, unless it is the preview of the change
MAX_CONTEXT_BYTES = 30_000


@require_roles("user")
@never_cache
def show_review_context(request: MemberRequest, call_id: UUID) -> HttpResponse:
    review = get_call_review(request, call_id)
    if review.tool is None or not review.has_context:  # the call was decided while the page was loading
        return HttpResponse()
    response = read_review_context(review)
    text, failed = get_result_text(response.result), response.state != CallState.SUCCEEDED
    arguments = review.render_arguments(None if failed else text)
    is_diffed = any(
        review.metadata.display[item.path].against_context
        for item in arguments.items
        if item.path in review.metadata.display
    )
    context = {
        "review": review,
        "failed": failed,
        "text": text,
        "is_collapsed": len(text) > MAX_EXPANDED_CONTEXT_CHARS,
        "context_change": render_context_change(review.call),
        "arguments": arguments,
        "context_values": None if failed or is_diffed else _render_context(review, response.result),
    }
    return render(request, "gateway/review_context.html", context)


@require_roles("user")
@require_POST
def resubmit_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    return redirect(invoke.resubmit_call(get_visible_call(request.member, call_id), by=request.member))


def _render_context(review: CallReview, result: ToolResult) -> RenderedArguments:
    """Render `result` as `review_context.display` specifies, or else its structured fields or its text."""
    context, structured = review.metadata.review_context, result.get("structuredContent")
    assert context is not None
    if context.display is None and isinstance(structured, dict) and structured:
        tool = review.snapshot.find_tool(context.tool)
        schema = tool.output_schema if tool else None
        return render_arguments(structured, NO_METADATA, schema, max_bytes=MAX_CONTEXT_BYTES)
    value: object = get_result_text(result)
    if context.display and context.display.kind in ("table", "json"):
        with suppress(ValueError, RecursionError):  # the renderer reports a value that does not fit its kind
            value = json.loads(str(value))
    metadata = ToolMetadata.model_construct(display={"Result": context.display} if context.display else {})
    return render_arguments({"Result": value}, metadata, max_bytes=MAX_CONTEXT_BYTES)
