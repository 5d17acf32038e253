"""Detects client disconnects and cancellations, so that an undelivered outcome is not marked as collected."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from asgiref.sync import async_to_sync
from mcp import types
from mcp.server.context import CallNext, HandlerResult
from mcp.shared.exceptions import MCPError

from core.event_loop import get_event_loop, run_coroutine
from gateway.mcp.request_context import HandlerContext, McpRequestContext

T = TypeVar("T")

# Keyed by `_build_request_key`.
_cancellable_tasks: defaultdict[tuple[object, ...], set[asyncio.Task[Any]]] = defaultdict(set)


async def assign_session_id(ctx: HandlerContext, call_next: CallNext) -> HandlerResult:
    """Assign a session ID at `initialize`, because clients that share a token use the same request IDs.

    The ID has no server-side state and grants no access, so any process can handle any request.
    """
    if ctx.method == "initialize":
        McpRequestContext.from_handler_context(ctx).writer.session_id = secrets.token_hex(16)
    return await call_next(ctx)


async def run_until_cancelled(context: HandlerContext, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`, and cancel it if the client disconnects or cancels the request."""
    request_context, key = (
        McpRequestContext.from_handler_context(context),
        _build_request_key(context, context.request_id),
    )
    # The body has been read, so the only remaining ASGI message is `http.disconnect`.
    task, disconnect = asyncio.create_task(coroutine), asyncio.ensure_future(request_context.receive())
    _cancellable_tasks[key].add(task)
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if task.done() and not task.cancelled():
            return task.result()
        raise MCPError(types.INTERNAL_ERROR, "The request was cancelled. Repeat the same call to get its outcome.")
    finally:
        task.cancel()
        disconnect.cancel()
        _cancellable_tasks[key].discard(task)
        if not _cancellable_tasks[key]:
            del _cancellable_tasks[key]


def run_while_connected(coroutine: Coroutine[Any, Any, T]) -> T:
    """`run_coroutine` for views. On a client disconnect, Django cancels the await, which cancels `coroutine`."""

    async def submit_coroutine() -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, get_event_loop())

    async def await_future(future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    return async_to_sync(await_future)(run_coroutine(submit_coroutine()))


async def handle_cancellation(context: HandlerContext, params: types.CancelledNotificationParams) -> None:
    """Handle `notifications/cancelled`, which a handshake-era client may send without closing its request."""
    for task in _cancellable_tasks.get(_build_request_key(context, params.request_id), ()):
        task.cancel()


def _build_request_key(context: HandlerContext, request_id: object) -> tuple[object, ...]:
    assert context.request is not None
    return (
        McpRequestContext.from_handler_context(context).token.token_id,
        context.request.headers.get("mcp-session-id"),
        request_id,
    )
