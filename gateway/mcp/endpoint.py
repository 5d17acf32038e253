"""The `/mcp` ASGI application: bearer authentication in front of the SDK's Streamable HTTP server."""

from collections import deque
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.db import InterfaceError, OperationalError
from mcp import types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from core import event_loop
from gateway.addresses import MCP_PATH, RESOURCE_METADATA_PATH, get_mcp_url, get_site_url
from gateway.mcp.authentication import authenticate_bearer
from gateway.mcp.cancellation import assign_session_id, handle_cancellation
from gateway.mcp.handlers import call_tool, get_header_routing_schema, list_tools
from gateway.mcp.listing import has_mcp_address
from gateway.mcp.prompts import create_state_boundary
from gateway.mcp.request_context import (
    RETRY_AFTER_SECONDS,
    SCOPE_KEY,
    McpRequestContext,
    ResponseWriter,
    current_request_context,
)
from gateway.mcp.subscriptions import (
    advertise_list_changes,
    build_handshake_stream,
    is_handshake_subscription,
    listen_for_changes,
)
from gateway.mcp.tasks import TASKS_EXTENSION, TaskParams, cancel_task, get_task, update_task
from policies.snapshot import get_cached_snapshot, get_snapshot

LOOPBACK_HOST_PATTERNS = ["127.0.0.1:*", "localhost:*", "[::1]:*"]
MAX_BODY_BYTES = 4 * settings.MAX_ARGUMENT_BYTES  # JSON escapes make the encoded arguments longer


class McpEndpoint:
    def __init__(self) -> None:
        server: Server[Any] = Server(
            "Countersign", version=settings.VERSION, get_tool_input_schema=get_header_routing_schema
        )
        server.add_request_handler("tools/list", types.PaginatedRequestParams, list_tools)
        server.add_request_handler("tools/call", types.CallToolRequestParams, call_tool)
        server.add_request_handler("subscriptions/listen", types.SubscriptionsListenRequestParams, listen_for_changes)
        server.extensions[TASKS_EXTENSION] = {}
        server.add_request_handler("tasks/get", TaskParams, get_task)
        server.add_request_handler("tasks/update", TaskParams, update_task)
        server.add_request_handler("tasks/cancel", TaskParams, cancel_task)
        server.add_notification_handler(
            "notifications/cancelled", types.CancelledNotificationParams, handle_cancellation
        )
        # This replaces the SDK's tracing middleware, which adds latency even when tracing is unused.
        server.middleware[:] = [assign_session_id, advertise_list_changes, create_state_boundary()]
        self._manager = StreamableHTTPSessionManager(
            server, stateless=True, json_response=True, max_request_body_size=MAX_BODY_BYTES
        )
        # Checked here and not by the manager, so that a wrong Host or Origin is refused before any token is read.
        self._security = TransportSecurityMiddleware(
            TransportSecuritySettings(
                allowed_hosts=[urlsplit(settings.URL).netloc, *LOOPBACK_HOST_PATTERNS],
                allowed_origins=[settings.URL, *(f"http://{host}" for host in LOOPBACK_HOST_PATTERNS)],
            )
        )

    def run_session_manager(self) -> AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, body = Request(scope, receive), _BufferedBody(receive)
        try:
            result = await self._security.validate_request(request) or await _authenticate_after_body(
                request, body, send
            )
        except (OperationalError, InterfaceError):
            result = _build_error_response(
                503, "temporarily_unavailable", "The database is not answering, so nothing is allowed."
            )
            result.headers["Retry-After"] = RETRY_AFTER_SECONDS
        if isinstance(result, Response):
            return await result(scope, receive, send)
        scope[SCOPE_KEY] = result
        if is_handshake_subscription(request):
            return await build_handshake_stream(request)(scope, body, send)
        context_token = current_request_context.set(result)
        try:
            return await self._manager.handle_request(scope, body, result.writer)
        finally:
            current_request_context.reset(context_token)


class _BufferedBody:
    """An ASGI `receive` that buffers the request body and replays it to the SDK."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._messages, self.size = receive, deque[Message](), 0

    async def read_more(self) -> bool:
        """Buffer one message. Return whether more body follows and `size` is within `MAX_BODY_BYTES`."""
        self._messages.append(message := await self._receive())
        self.size += len(message.get("body", b""))
        return bool(message.get("more_body")) and self.size <= MAX_BODY_BYTES

    async def __call__(self) -> Message:
        return self._messages.popleft() if self._messages else await self._receive()


async def _authenticate_after_body(request: Request, body: _BufferedBody, send: Send) -> McpRequestContext | Response:
    """Authenticate after reading the body, so that a slow upload cannot outlast the token's revocation."""
    if await body.read_more():
        # Also authenticate first, so that the body of an unauthenticated request is not buffered.
        if isinstance(response := await _authenticate_request(request, send), Response):
            return response
        while await body.read_more():
            pass
    if body.size > MAX_BODY_BYTES:
        limits = f"{MAX_BODY_BYTES:,} bytes. A call's arguments may be {settings.MAX_ARGUMENT_BYTES:,} bytes."
        return _build_error_response(413, "request_too_large", f"The request is over the limit of {limits}")
    return await _authenticate_request(request, send)


async def _authenticate_request(request: Request, send: Send) -> McpRequestContext | Response:
    path_match = MCP_PATH.fullmatch(request.scope["path"])
    if path_match is None:
        return _build_error_response(
            404, "not_found", f"The address is {get_mcp_url()}. The Connect page lists the others."
        )
    agent_code = path_match["agent"]
    token = await authenticate_bearer(request.headers.get("authorization", ""), agent_code)
    if token is None:
        return _build_challenge_response(request, path_match[0])
    snapshot = get_cached_snapshot(token.org_id, token.revision) or await event_loop.run_in_thread(
        get_snapshot, token.org_id
    )
    if agent_code is None:
        return McpRequestContext(snapshot, token, None, request.receive, ResponseWriter(send))
    agent = snapshot.agents.get(agent_code)
    if agent is None or not has_mcp_address(snapshot, token.member_id, agent):
        return _build_error_response(
            404, "not_found", f"No agent {agent_code} is exposed to MCP. The Connect page lists your addresses."
        )
    return McpRequestContext(snapshot, token, agent, request.receive, ResponseWriter(send))


def _build_challenge_response(request: Request, path: str) -> Response:
    metadata_url = get_site_url(request.headers["host"]) + RESOURCE_METADATA_PATH + path
    error_parameter = 'error="invalid_token", ' if "authorization" in request.headers else ""
    response = _build_error_response(
        401, "invalid_token", "Sign in, or send an mcp token that is valid for this address."
    )
    response.headers["WWW-Authenticate"] = f'Bearer {error_parameter}resource_metadata="{metadata_url}", scope="mcp"'
    return response


def _build_error_response(status: int, code: str, description: str) -> Response:
    return JSONResponse({"error": code, "error_description": description}, status)
