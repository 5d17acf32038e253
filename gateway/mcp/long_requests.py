"""Requests that stay open: they authenticate again at intervals, and end when the process shuts down."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from django.db import InterfaceError, OperationalError
from sse_starlette.sse import AppStatus
from starlette.requests import Request

from core.event_loop import run_in_thread
from gateway.invoke import collect_outcome
from gateway.mcp.authentication import authenticate_bearer
from gateway.mcp.listing import has_mcp_address
from gateway.mcp.request_context import SCOPE_KEY, HandlerContext, McpRequestContext
from gateway.polling import wait_for_call
from gateway.responses import CallResponse, format_open_status
from policies.snapshot import get_cached_snapshot, get_snapshot

PROGRESS_INTERVAL_SECONDS = 3


async def refresh_request_context(request: Request) -> McpRequestContext | None:
    """Return the context with the current token and snapshot, or None if `request` must end."""
    if AppStatus.should_exit:  # set by uvicorn's signal handler; an open request would delay the shutdown
        return None
    previous: McpRequestContext = request.scope[SCOPE_KEY]
    agent_code = previous.agent.code if previous.agent else None
    if (token := await authenticate_bearer(request.headers["authorization"], agent_code)) is None:
        return None
    snapshot = get_cached_snapshot(token.org_id, token.revision) or await run_in_thread(get_snapshot, token.org_id)
    agent = snapshot.agents.get(agent_code) if agent_code else None
    if agent_code and not (agent and has_mcp_address(snapshot, token.member_id, agent)):
        return None
    return replace(previous, snapshot=snapshot, token=token, agent=agent)


async def wait_with_progress(context: HandlerContext, response: CallResponse, timeout: float) -> CallResponse:
    """Wait up to `timeout` seconds for the call of `response` to finish, and return its latest response."""
    assert context.request is not None
    writer, loop = McpRequestContext.from_handler_context(context).writer, asyncio.get_running_loop()
    deadline, progress_token = loop.time() + timeout, (context.meta or {}).get("progress_token")
    accepts_stream = "text/event-stream" in context.request.headers.get("accept", "")
    while response.call and response.is_open and (remaining_seconds := deadline - loop.time()) > 0:
        if accepts_stream and remaining_seconds > PROGRESS_INTERVAL_SECONDS:
            await writer.send_heartbeat(progress_token, format_open_status(response.call))
        await wait_for_call(response.call.pk, min(remaining_seconds, PROGRESS_INTERVAL_SECONDS))
        with suppress(OperationalError, InterfaceError):
            if (request_context := await refresh_request_context(context.request)) is None:
                break
            response = await collect_outcome(
                request_context.build_caller(), response.call.pk, wait=0, joined=response.joined
            )
    return response
