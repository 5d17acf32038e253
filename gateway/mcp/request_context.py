"""The state of one authenticated `/mcp` request, and the writer through which handlers modify its HTTP response."""

import json
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mcp.server.context import ServerRequestContext
from starlette.types import Message, Receive, Send

from catalog.models import Agent
from gateway.mcp.authentication import AuthenticatedToken
from policies.callers import Caller, Route
from policies.snapshot import PolicySnapshot

RETRY_AFTER_SECONDS = "5"
MAX_PROGRESS_NOTIFICATIONS = 1000  # per call; bounds the memory that a slow client can occupy
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
SCOPE_KEY = "countersign.request_context"

HandlerContext = ServerRequestContext[Any, Any]

# For `get_header_routing_schema`, which the SDK calls without the request.
current_request_context: ContextVar["McpRequestContext"] = ContextVar("request_context")


@dataclass(slots=True)
class ResponseWriter:
    """An ASGI `send` for the SDK's JSON response. It switches to an event stream if progress is sent first."""

    send: Send
    is_unavailable: bool = False  # respond with status 503
    encoded_tools: bytes = b""  # inserted into the result's empty `tools` array
    session_id: str = ""  # the `Mcp-Session-Id` header of an `initialize` response
    _progress_count: int = 0
    _last_progress: float = 0
    _is_streaming: bool = False
    _has_responded: bool = False

    async def send_progress(self, token: str | int, progress: float, total: float | None, message: str | None) -> None:
        if self._has_responded or self._progress_count == MAX_PROGRESS_NOTIFICATIONS:
            return
        self._progress_count += 1
        self._last_progress = progress
        await self._send_chunk(_format_progress_event(token, progress, total, message and message[:500]))

    async def send_heartbeat(self, token: str | int | None, message: str) -> None:
        """Reset the idle timeouts of the client and of proxies: with progress or, without `token`, an SSE comment."""
        self._last_progress += 1
        await self._send_chunk(
            b": ping\n\n" if token is None else _format_progress_event(token, self._last_progress, None, message)
        )

    async def _send_chunk(self, body: bytes) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self.send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await self.send({"type": "http.response.body", "body": body, "more_body": True})

    async def __call__(self, message: Message) -> None:
        self._has_responded = True
        if message["type"] == "http.response.body":
            if self._is_streaming:
                message["body"] = _format_sse_event(message["body"])
            elif self.encoded_tools:
                message["body"] = message["body"].replace(b'"tools":[]', b'"tools":[%b]' % self.encoded_tools, 1)
        elif self._is_streaming:
            return
        elif self.is_unavailable:
            message.update(status=503, headers=[*message["headers"], (b"retry-after", RETRY_AFTER_SECONDS.encode())])
        elif self.encoded_tools:
            message["headers"] = [header for header in message["headers"] if header[0] != b"content-length"]
        elif self.session_id:
            message["headers"] = [*message["headers"], (b"mcp-session-id", self.session_id.encode())]
        await self.send(message)


@dataclass(frozen=True, slots=True)
class McpRequestContext:
    snapshot: PolicySnapshot
    token: AuthenticatedToken
    agent: Agent | None  # the agent in the URL; None for `/mcp`
    receive: Receive
    writer: ResponseWriter

    @staticmethod
    def from_handler_context(context: HandlerContext) -> "McpRequestContext":
        assert context.request is not None
        request_context: McpRequestContext = context.request.scope[SCOPE_KEY]
        return request_context

    def build_caller(self, *, can_prompt: bool = False) -> Caller:
        token = self.token
        return Caller(
            token.org_id,
            token.member_id,
            Route.MCP,
            connection=f"token:{token.token_id}",
            client=token.label,
            declared=self.snapshot.get_claimed_codes(self.agent) if self.agent else None,
            through=self.agent.code if self.agent else None,
            allowed_agents=self._get_allowed_agents(),
            can_prompt=can_prompt,
            on_behalf_of=token.issuer_id,
        )

    def _get_allowed_agents(self) -> frozenset[str] | None:
        if self.token.agents_json:
            return frozenset(json.loads(self.token.agents_json))
        if self.token.excluded_agents_json:
            return frozenset(self.snapshot.agents).difference(json.loads(self.token.excluded_agents_json))
        return None


def _format_progress_event(token: str | int, progress: float, total: float | None, message: str | None) -> bytes:
    values = {"progressToken": token, "progress": progress, "total": total, "message": message}
    params = {name: value for name, value in values.items() if value is not None}
    notification = {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}
    return _format_sse_event(json.dumps(notification).encode())


def _format_sse_event(body: bytes) -> bytes:
    return b"event: message\ndata: %b\n\n" % body
