"""The process's cache of connections to upstream servers. Everything here runs on the shared event loop."""

import asyncio
import contextvars
import re
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx2
from django.conf import settings
from mcp import Client, types
from mcp.client.session import ClientSession
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from pydantic import ValidationError

from catalog.clients.transports import TransportFactory
from catalog.models import Credential, Server
from core.event_loop import register_shutdown_hook
from core.exceptions import UserFacingError
from core.http_client import create_http_client

IDLE_SECONDS = 30 * 60
SSE_FALLBACK_STATUSES = (400, 404, 405)  # the specified responses of an SSE-only server to a POST
# Servers built on the TypeScript SDK return 400 with these messages, although the specification requires 404.
UNKNOWN_SESSION_PATTERN = re.compile(r"no valid session|invalid session|session not found|server not initialized", re.I)


class UnreachableError(UserFacingError):
    """The connection failed, so no request was sent."""

    code = "server_unreachable"


class UnauthorizedError(UnreachableError):
    """The server rejected the credential and did not process the call."""

    code = "server_unauthorized"


class SessionExpired(UnreachableError):
    """The server does not know the session id and did not process the call."""

    code = "session_expired"


class McpConnection:
    """One MCP session. The SDK binds a session to the task that opened it, so each runs in a dedicated task."""

    def __init__(
        self,
        server: Server,
        credential: Credential | None = None,
        middleware: Sequence[Any] = (),
        on_closed: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.server, self.key = server, (server.connection_key, credential and credential.pk)
        self.transports = TransportFactory(server, on_stream_closed=self.close)
        self.transports.token = credential.access_token if credential else None
        self.is_usable = True
        self._middleware, self._on_closed = middleware, on_closed
        self._closing, self._ready = asyncio.Event(), asyncio.Event()
        self._session: ClientSession | None = None
        self._failure_reason = "the server closed the connection"
        self._ping_task: asyncio.Task[None] | None = None
        self._active_call_count, self._was_used = 0, False
        self.task = asyncio.create_task(self._run_connection(), context=contextvars.Context())
        _open_connections.add(self)
        self.task.add_done_callback(lambda _: _open_connections.discard(self))

    @asynccontextmanager
    async def use_session(self) -> AsyncIterator[ClientSession]:
        self._active_call_count, self._was_used = self._active_call_count + 1, True
        try:
            await self._ready.wait()
            if self._session is None or self._closing.is_set():
                error_class = UnauthorizedError if self.transports.status == 401 else UnreachableError
                raise error_class(f"{self.server.code} cannot be reached: {self._failure_reason}")
            yield self._session
        finally:
            self._active_call_count -= 1
            if not self.is_usable:
                self.retire()

    @property
    def is_busy(self) -> bool:
        return self._active_call_count > 0

    def reuse_for(self, server: Server, credential: Credential | None) -> bool:
        """Return whether this connection is valid for `server` and `credential`. If so, adopt the current token."""
        if not self.is_usable or self.key != (server.connection_key, credential and credential.pk):
            return False
        if credential:
            self.transports.token = credential.access_token
        return True

    def keep_alive(self, *, ping: bool) -> None:
        """Restart the idle timer. A ping restarts a remote server's own timer too, and detects an expired session."""
        self._was_used = True
        if ping and self.transports.has_session_id and not self.is_busy:
            self._start_ping(retire_on_timeout=False)

    def retire(self) -> None:
        """Stop accepting calls, and close after the active calls have finished."""
        self.is_usable = False
        if not self._active_call_count:
            self.close()

    def schedule_ping(self) -> None:
        """Ping the server after a call timed out, and retire the connection if the ping times out too."""
        self._start_ping(retire_on_timeout=True)

    def _start_ping(self, *, retire_on_timeout: bool) -> None:
        if self._session and (self._ping_task is None or self._ping_task.done()):
            ping = self._send_ping(self._session, retire_on_timeout)
            self._ping_task = asyncio.create_task(ping, context=contextvars.Context())

    async def _send_ping(self, session: ClientSession, retire_on_timeout: bool) -> None:
        try:
            await session.send_request(types.PingRequest(), types.EmptyResult, self.server.timeout_seconds)
        except RequestTimeoutError:
            if retire_on_timeout:
                self.retire()
        except (MCPError, ValidationError) as error:
            if is_unknown_session(error):  # any other error shows that the session is alive
                self.retire()

    def close(self) -> None:
        self.is_usable = False
        self._closing.set()

    async def _run_connection(self) -> None:
        try:
            if self.server.awaits_operator:
                raise UserFacingError(
                    "the host's operator has not allowed its command to start", code="command_not_allowed"
                )
            async with asyncio.timeout(self.server.timeout_seconds) as deadline:
                if self.server.kind == Server.Kind.LOCAL:
                    await self._run_session(self.transports.open_stdio(), deadline)
                else:
                    await self._run_remote_session(deadline)
        except Exception as error:
            self._failure_reason = self._describe_failure(error)
        finally:
            self._session = None
            self.close()
            self._ready.set()
            if self._on_closed:
                await self._on_closed()

    async def _run_remote_session(self, deadline: asyncio.Timeout) -> None:
        try:
            await self._run_session(self.transports.open_streamable_http(), deadline)
        except Exception:
            if self._ready.is_set() or self.transports.status not in SSE_FALLBACK_STATUSES:
                raise
            await self._run_session(self.transports.open_sse(), deadline, mode="legacy")

    async def _run_session(self, transport: Any, deadline: asyncio.Timeout, mode: str = "auto") -> None:
        async with Client(
            transport,
            mode=mode,
            client_info=types.Implementation(name="Countersign", version=settings.VERSION),
            validate_tool_results=False,
            cache=None,
            middleware=self._middleware,
        ) as client:
            deadline.reschedule(None)
            self._session = client.session
            self._ready.set()
            while not self._closing.is_set():
                self._was_used = False
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), IDLE_SECONDS)
                if not self._was_used:
                    self.retire()

    def _describe_failure(self, error: BaseException) -> str:
        status = self.transports.status or 0
        if status in (401, 403):
            return f"it answered HTTP {status}, so the credential is missing or was rejected"
        if status >= 300:  # the library's message would contain the URL
            return f"it answered HTTP {status}" + (", so check the address" if status in SSE_FALLBACK_STATUSES else "")
        if self.server.kind == Server.Kind.LOCAL and isinstance(_get_root_cause(error), ConnectionClosedError):
            return "the command exited. Its output is in Countersign's log"
        return describe_error(error, timeout_seconds=self.server.timeout_seconds)


# Keyed by (server id, dedicated connection id), or for a shared connection by (server id, credential's member id).
_sessions: dict[tuple[int, UUID | int | None], McpConnection] = {}
_is_stateful_by_server: dict[int, tuple[str, bool]] = {}  # server id -> (`connection_key`, is stateful)
_http_clients: dict[int, tuple[str, httpx2.AsyncClient]] = {}
_open_connections: set[McpConnection] = set()


def get_mcp_connection(server: Server, credential: Credential | None = None) -> McpConnection:
    """Return the shared connection to `server`, reopening it if it has closed or the settings have changed."""
    key = (server.pk, credential.member_id if credential else None)
    connection = _sessions.get(key)
    if connection and connection.reuse_for(server, credential):
        return connection
    if connection:
        connection.retire()
    connection = _sessions[key] = McpConnection(server, credential)
    return connection


def open_dedicated_connection(
    server: Server, credential: Credential | None, connection_id: UUID, on_closed: Callable[[], Awaitable[None]]
) -> McpConnection:
    """Open a connection that is dedicated to one member or run."""
    key = (server.pk, connection_id)
    connection = _sessions[key] = McpConnection(server, credential, on_closed=on_closed)
    connection.task.add_done_callback(lambda _: _sessions.pop(key, None))
    return connection


def may_keep_state(server: Server) -> bool:
    """Return False if `server` is declared stateless, or this process has observed that it is."""
    if not server.is_mcp or server.sessions == Server.Sessions.SHARED:
        return False
    return _is_stateful_by_server.get(server.pk) != (server.connection_key, False)


async def find_shared(server: Server, credential: Credential | None) -> McpConnection | None:
    """Return the connection that all callers may share, or None if each needs a dedicated session."""
    if server.sessions == Server.Sessions.SHARED:
        return get_mcp_connection(server, credential)
    if server.kind == Server.Kind.LOCAL or _is_stateful_by_server.get(server.pk) == (server.connection_key, True):
        return None
    # Checked on every connection, because a server can start to issue session ids after an upgrade.
    connection = get_mcp_connection(server, credential)
    async with connection.use_session():
        keeps_state = connection.transports.keeps_state
        _is_stateful_by_server[server.pk] = (server.connection_key, keeps_state)
        if keeps_state:
            connection.retire()
    return None if keeps_state else connection


def is_unknown_session(error: Exception) -> bool:
    return isinstance(error, SessionNotFoundError) or bool(UNKNOWN_SESSION_PATTERN.search(describe_error(error)))


def get_http_client(server: Server) -> httpx2.AsyncClient:
    """Return the cached client for `server`. Each server has its own pool, so one that hangs blocks no other."""
    key, client = _http_clients.get(server.pk, ("", None))
    if client is None or key != server.connection_key:
        client = create_http_client(opened=server.allowed_private_address, timeout=server.timeout_seconds)
        _http_clients[server.pk] = (server.connection_key, client)
    return client


async def close_server_connections(server_id: int) -> None:
    """Retire this process's connections to the server. Other processes close theirs after `IDLE_SECONDS`."""
    for key in [key for key in _sessions if key[0] == server_id]:
        _sessions.pop(key).retire()


def resolve_program(program: str) -> str:
    """Return the absolute path of `program`, searching PATH and then the directory of the Python executable."""
    path = shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)
    if path is None:
        raise UserFacingError(
            f"The command {program!r} was not found. Install it, or give its full path.", code="command_not_found"
        )
    return str(Path(path).absolute())


def describe_error(error: BaseException, *, timeout_seconds: float | None = None) -> str:
    """Return a description of `error` without credentials. `timeout_seconds` is the limit to name in a timeout."""
    error = _get_root_cause(error)
    if isinstance(error, TimeoutError | httpx2.TimeoutException | RequestTimeoutError):
        return "the request timed out" + (f" after {timeout_seconds:g} s" if timeout_seconds else "")
    if isinstance(error, httpx2.LocalProtocolError):  # its message quotes the header
        return "a header contains a character that HTTP does not allow"
    return str(error)[:500] or type(error).__name__


def _get_root_cause(error: BaseException) -> BaseException:
    if isinstance(error, BaseExceptionGroup):
        return _get_root_cause(error.exceptions[0])
    return _get_root_cause(error.__cause__) if isinstance(error, MCPError) and error.__cause__ else error


@register_shutdown_hook
async def close_all_connections() -> None:
    for connection in _open_connections:
        connection.close()
    if _open_connections:
        _, pending_tasks = await asyncio.wait([connection.task for connection in _open_connections], timeout=5)
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
    for _key, client in _http_clients.values():
        await client.aclose()
    _sessions.clear()
    _is_stateful_by_server.clear()
    _http_clients.clear()
