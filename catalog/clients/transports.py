"""The three MCP transports: Streamable HTTP, legacy SSE, and stdio."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import anyio
import httpx2
from django.conf import settings
from mcp import StdioServerParameters
from mcp.client import stdio
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from catalog.clients.stdio_limits import SizeLimitedLineStream
from catalog.models import Server
from core.compat import patch_stdio_client
from core.http_client import create_http_client

MINIMAL_PATH = "/usr/local/bin:/usr/bin:/bin"

patch_stdio_client(SizeLimitedLineStream)


@dataclass
class HttpExchange:
    """One call on a shared session: its extra headers, its HTTP request and the response status."""

    headers: Mapping[str, str] = field(default_factory=dict)
    request: httpx2.Request | None = None
    status: int | None = None


current_exchange: ContextVar[HttpExchange | None] = ContextVar("exchange", default=None)


class ResultTooLargeError(httpx2.RequestError):
    def __init__(self) -> None:
        super().__init__(f"its result is over the limit of {settings.MAX_RESULT_BYTES:,} bytes")


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self.stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self.stream:
            size += len(chunk)
            if size > settings.MAX_RESULT_BYTES:
                raise ResultTooLargeError
            yield chunk

    async def aclose(self) -> None:
        await self.stream.aclose()


async def limit_response_size(response: httpx2.Response) -> None:
    """Limit the body to `MAX_RESULT_BYTES`. Decompression is disabled, since its output could exceed any limit."""
    response.headers.pop("Content-Encoding", None)
    response.stream = _SizeLimitedStream(cast(httpx2.AsyncByteStream, response.stream))


class TransportFactory:
    """Opens the transport of one session. `on_stream_closed` is called when a stream that it needs has closed."""

    def __init__(self, server: Server, on_stream_closed: Callable[[], None]) -> None:
        self.server, self.on_stream_closed = server, on_stream_closed
        self.token: str | None = None  # the member's access token, which a refresh replaces
        self.status: int | None = None  # of the latest POST, or of the GET that opens an SSE session
        self.name = ""
        self.has_session_id = False

    @property
    def keeps_state(self) -> bool:
        """Only Streamable HTTP without a session id gives a server no means to relate one call to another."""
        return self.name != "Streamable HTTP" or self.has_session_id

    @asynccontextmanager
    async def open_streamable_http(self) -> AsyncIterator[Any]:
        self.name = "Streamable HTTP"
        async with (
            self._create_client() as http,
            streamable_http_client(
                self.server.address,
                http_client=http,
                max_sse_event_size=settings.MAX_RESULT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def open_sse(self) -> Any:
        self.name = "SSE"

        def create_sse_client(*args: Any, **options: Any) -> httpx2.AsyncClient:
            http = self._create_client()
            http.timeout.read = None  # one stream carries all responses, and is idle between calls
            return http

        limit = settings.MAX_RESULT_BYTES
        return self._watch_transport(
            sse_client(self.server.address, httpx_client_factory=create_sse_client, max_sse_event_size=limit)
        )

    def open_stdio(self) -> Any:
        self.name = "stdio"
        program, *args = self.server.command
        # The program's directory is on the PATH because scripts such as npx look for their runtime there.
        env = {"PATH": f"{Path(program).parent}{os.pathsep}{MINIMAL_PATH}"} | self.server.env
        parameters = StdioServerParameters(command=program, args=args, env=env, cwd=self.server.cwd or "/")
        return self._watch_transport(stdio.stdio_client(parameters, sys.__stderr__ or sys.stderr))

    @asynccontextmanager
    async def _watch_transport(self, transport: Any) -> AsyncIterator[Any]:
        """Report the end of the read stream at once, so that the next call opens a new session instead of failing."""
        send_stream, read_stream = anyio.create_memory_object_stream[Any]()

        async def relay_messages(source: Any) -> None:
            with send_stream, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in source:
                    await send_stream.send(message)
            self.on_stream_closed()

        async with transport as (source, write_stream):
            relay_task = asyncio.create_task(relay_messages(source))
            try:
                yield read_stream, write_stream
            finally:
                relay_task.cancel()

    def _create_client(self) -> httpx2.AsyncClient:
        return create_http_client(
            opened=self.server.allowed_private_address,
            timeout=self.server.timeout_seconds,
            headers={**self.server.headers, "Accept-Encoding": "identity"},
            event_hooks={"request": [self._prepare_request], "response": [self._inspect_response]},
        )

    async def _prepare_request(self, request: httpx2.Request) -> None:
        if self.token:
            request.headers["Authorization"] = f"Bearer {self.token}"
        # Later requests in a call's context resume its stream or cancel it.
        if (exchange := current_exchange.get()) and exchange.request is None:
            exchange.request = request
            request.headers.update(exchange.headers)

    async def _inspect_response(self, response: httpx2.Response) -> None:
        if (exchange := current_exchange.get()) and exchange.request is response.request:
            exchange.status = response.status_code
        if response.is_success and "mcp-session-id" in response.headers:
            self.has_session_id = True
        if response.request.method == "POST" or self.name == "SSE":
            self.status = response.status_code
        if self.name == "SSE" and response.is_error and response.request.method == "POST":
            self.on_stream_closed()  # the SDK stops sending after this, and would leave every call to time out
        if response.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
            response.headers.pop("Content-Encoding", None)  # the SDK limits the size of each event
        else:
            await limit_response_size(response)
