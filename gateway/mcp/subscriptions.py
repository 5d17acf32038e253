"""`notifications/tools/list_changed`. Each subscription polls the revision, so it detects changes from any process."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from django.db import InterfaceError, OperationalError
from mcp import types
from mcp.server.context import CallNext, HandlerResult
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ToolsListChanged, event_to_notification
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from sse_starlette import EventSourceResponse
from starlette.requests import Request

from gateway.mcp.listing import encode_tool_page
from gateway.mcp.long_requests import refresh_request_context
from gateway.mcp.prompts import get_prompt_modes
from gateway.mcp.request_context import SCOPE_KEY, HandlerContext, McpRequestContext

POLL_SECONDS = 2.0


async def listen_for_changes(
    context: HandlerContext, params: types.SubscriptionsListenRequestParams
) -> types.SubscriptionsListenResult:
    assert context.request is not None
    meta = {SUBSCRIPTION_ID_META_KEY: context.request_id}
    accepted_filter = types.SubscriptionFilter(tools_list_changed=params.notifications.tools_list_changed or None)
    acknowledgement = types.SubscriptionsAcknowledgedNotification(
        params=types.SubscriptionsAcknowledgedNotificationParams(notifications=accepted_filter, _meta=meta)
    )
    await context.session.send_notification(acknowledgement, related_request_id=context.request_id)
    async for event in _watch_tool_list(context.request, can_prompt=bool(get_prompt_modes(context))):
        if accepted_filter.tools_list_changed:
            notification = event_to_notification(event, meta)
            await context.session.send_notification(notification, related_request_id=context.request_id)
    return types.SubscriptionsListenResult(_meta=meta)


async def advertise_list_changes(ctx: HandlerContext, call_next: CallNext) -> HandlerResult:
    """Add `tools.listChanged` to an `initialize` result, which the SDK's session manager has no option for."""
    result = await call_next(ctx)
    if ctx.method == "initialize" and isinstance(result, dict):
        result["capabilities"]["tools"]["listChanged"] = True
    return result


def is_handshake_subscription(request: Request) -> bool:
    """Return whether `request` opens the GET stream, on which a handshake-era client receives notifications."""
    return (
        request.method == "GET"
        and "text/event-stream" in request.headers.get("accept", "")
        and request.headers.get("mcp-protocol-version") not in MODERN_PROTOCOL_VERSIONS
    )


def build_handshake_stream(request: Request) -> EventSourceResponse:
    data = json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
    return EventSourceResponse(
        {"event": "message", "data": data} async for _ in _watch_tool_list(request, can_prompt=False)
    )


async def _watch_tool_list(request: Request, *, can_prompt: bool) -> AsyncIterator[ToolsListChanged]:
    """Yield whenever the tool list of `request` changes, until its token is no longer valid."""
    initial_context: McpRequestContext = request.scope[SCOPE_KEY]
    token, digest = initial_context.token, _compute_list_digest(initial_context, can_prompt)
    while True:
        # All subscriptions wake at the same instant, so that their token lookups are batched.
        await asyncio.sleep(POLL_SECONDS - time.monotonic() % POLL_SECONDS)
        with suppress(OperationalError, InterfaceError):
            if (current_context := await refresh_request_context(request)) is None:
                return
            if current_context.token != token:  # it includes the revision and the connection's agents
                token, previous_digest = current_context.token, digest
                if (digest := _compute_list_digest(current_context, can_prompt)) != previous_digest:
                    yield ToolsListChanged()


def _compute_list_digest(request_context: McpRequestContext, can_prompt: bool) -> bytes:
    digest, caller = hashlib.sha256(), request_context.build_caller(can_prompt=can_prompt)
    after: str | None = ""
    while after is not None:
        page, after = encode_tool_page(request_context.snapshot, caller, after, modern=True)
        digest.update(page)
    return digest.digest()
