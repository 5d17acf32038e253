"""The upstream sessions of this process, and routing of calls to a session's owner. Runs on the event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any
from uuid import UUID, uuid4

from django.conf import settings
from django.utils import timezone

from calls.outcomes import DeliveryStatus, Outcome
from calls.sessions import forwarded_calls
from calls.sessions.forwarded_calls import DATABASE_ERRORS, Handler, forward_call
from calls.sessions.registry import (
    NOT_SENT_REASON,
    READ_NOTICE,
    SessionLease,
    SessionRequest,
    acquire_session,
    end_connection,
    is_current_connection,
    record_client,
    record_notice,
    renew_leases,
)
from catalog.clients.connections import McpConnection, SessionExpired, UnreachableError, open_dedicated_connection
from catalog.models import Credential, Server
from core import event_loop

log = logging.getLogger(__name__)

MAX_ROUTING_ATTEMPTS = 5  # each waits a third of a lease at most, so a dead owner's lease expires before the last


@dataclass(frozen=True)
class SessionCall:
    """The parts of a call that routing needs."""

    server: Server
    member_id: int
    credential: Credential | None
    request: SessionRequest
    is_read: bool
    send: Callable[[McpConnection], Awaitable[Outcome]]
    serialize: Callable[[], dict[str, Any]]  # for the handler of another process's pool

    @property
    def session_key(self) -> tuple[int, int, str]:
        return self.server.pk, self.member_id, self.request.scope


@dataclass
class OwnedSession:
    connection: McpConnection
    key: tuple[int, int, str]
    used_at: datetime = field(default_factory=timezone.now)
    recorded_clients: set[str] = field(default_factory=set)  # already in `UpstreamSession.clients`
    informed_clients: set[str] = field(default_factory=set)  # have no pending loss notice


class SessionPool:
    def __init__(self, handler: Handler) -> None:
        """`handler` sends a call that another process has forwarded, by way of `send_locally`."""
        self._handler = handler
        self._sessions: dict[UUID, OwnedSession] = {}
        self._connection_ids: dict[tuple[int, int, str], UUID] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @cached_property
    def process_id(self) -> UUID:
        return uuid4()  # at first use, since a process may fork after importing this module

    async def route_call(self, call: SessionCall) -> Outcome:
        """Send `call` in its session, forwarding it if another process owns the session."""
        for _ in range(MAX_ROUTING_ATTEMPTS):
            lease = None
            if connection_id := await self._find_cached_connection(call):
                outcome = await self.send_locally(connection_id, call)
            elif lease := await self._acquire_lease(call):
                if not call.is_read:  # a write must not follow its session into a replacement
                    call = replace(call, request=replace(call.request, generation=lease.generation))
                outcome = await self._send_to_owner(lease, call)
            else:
                return build_loss_outcome(call.server)
            if not outcome.session_lost:
                return await _append_loss_notice(outcome, call, lease) if lease and lease.reports_loss else outcome
        raise UnreachableError(
            f"{call.server.code} cannot be reached: {MAX_ROUTING_ATTEMPTS} attempts found no session."
        )

    async def send_locally(self, connection_id: UUID, call: SessionCall) -> Outcome:
        """Send `call` over a connection that the database has assigned to this process."""
        session = self._sessions.get(connection_id) or self._open_session(connection_id, call)
        session.used_at = timezone.now()
        connection = session.connection
        if connection.reuse_for(call.server, call.credential):
            with suppress(SessionExpired):
                async with connection.use_session():
                    if await self._record_client(connection_id, session, call.request) and connection.is_usable:
                        return await call.send(connection)
        connection.retire()
        await self._end_session(connection_id)
        return build_loss_outcome(call.server)

    async def _find_cached_connection(self, call: SessionCall) -> UUID | None:
        """A repeated read in a session that this process owns needs no lock and no write."""
        if not call.is_read or call.request.generation is not None:
            return None
        if (connection_id := self._connection_ids.get(call.session_key)) is None:
            return None
        if call.request.client not in self._sessions[connection_id].informed_clients:
            return None
        return connection_id if await is_current_connection(connection_id) else None

    async def _acquire_lease(self, call: SessionCall) -> SessionLease | None:
        acquire = partial(acquire_session, is_read=call.is_read, process_id=self.process_id)
        try:
            return await event_loop.run_in_thread(acquire, call.server, call.member_id, call.request)
        except DATABASE_ERRORS as error:
            raise UnreachableError(
                f"The session with {call.server.code} was not found: the database is down."
            ) from error

    async def _send_to_owner(self, lease: SessionLease, call: SessionCall) -> Outcome:
        if lease.owner_id != self.process_id:
            outcome = await forward_call(lease.owner_id, lease.connection_id, call.serialize())
            return outcome or build_loss_outcome(call.server)
        session = self._sessions.get(lease.connection_id) or self._open_session(lease.connection_id, call)
        if call.request.generation is None and not call.request.is_review and not lease.reports_loss:
            session.informed_clients.add(call.request.client)
        return await self.send_locally(lease.connection_id, call)

    async def _record_client(self, connection_id: UUID, session: OwnedSession, request: SessionRequest) -> bool:
        if request.client in session.recorded_clients:
            return True
        try:
            is_current = await event_loop.run_in_thread(record_client, connection_id, request)
        except DATABASE_ERRORS as error:
            raise UnreachableError("The session's use could not be recorded: the database is down.") from error
        if is_current and not request.is_review:
            session.recorded_clients.add(request.client)
        return is_current

    def _open_session(self, connection_id: UUID, call: SessionCall) -> OwnedSession:
        on_closed = partial(self._end_session, connection_id)
        connection = open_dedicated_connection(call.server, call.credential, connection_id, on_closed)
        session = self._sessions[connection_id] = OwnedSession(connection, call.session_key)
        self._connection_ids[session.key] = connection_id
        serve_calls = partial(forwarded_calls.serve_calls, self.process_id, self._handler, lambda: bool(self._sessions))
        self._ensure_task("forwarding", serve_calls)
        self._ensure_task("heartbeat", self._run_heartbeat)
        self._ensure_task("eviction", self._close_evicted_connections)
        return session

    def _ensure_task(self, name: str, function: Callable[[], Any]) -> None:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = asyncio.create_task(function(), context=Context())

    async def _end_session(self, connection_id: UUID) -> None:
        # Update the database first. Otherwise a call could open a new connection with the same `connection_id`.
        with suppress(*DATABASE_ERRORS):  # the heartbeat tries again
            await event_loop.run_in_thread(end_connection, connection_id)
            session = self._sessions.pop(connection_id, None)
            if session and self._connection_ids.get(session.key) == connection_id:
                del self._connection_ids[session.key]
            if not self._sessions and (heartbeat := self._tasks.pop("heartbeat", None)):
                heartbeat.cancel()

    async def _close_evicted_connections(self) -> None:
        """Opening a session may have evicted another. Waiting for the heartbeat would let a burst exceed the limit."""
        owned = dict(self._sessions)
        checks = await asyncio.gather(*map(is_current_connection, owned), return_exceptions=True)
        for session, is_current in zip(owned.values(), checks, strict=True):
            if is_current is False:
                session.connection.retire()

    async def _run_heartbeat(self) -> None:
        while self._sessions:
            await asyncio.sleep(settings.LEASE.total_seconds() / 3)
            try:
                await self._renew_leases()
            except Exception as error:
                log.warning("The leases of %d upstream sessions were not renewed: %s", len(self._sessions), error)

    async def _renew_leases(self) -> None:
        now, owned = timezone.now(), dict(self._sessions)
        used_at = {key: now if session.connection.is_busy else session.used_at for key, session in owned.items()}
        has_calls_by_connection = await event_loop.run_in_thread(renew_leases, used_at)
        for connection_id, session in owned.items():
            if connection_id in has_calls_by_connection and session.connection.is_usable:
                session.connection.keep_alive(ping=has_calls_by_connection[connection_id])
            else:
                session.connection.retire()
                await self._end_session(connection_id)


def build_loss_outcome(server: Server) -> Outcome:
    outcome = Outcome.from_failure(DeliveryStatus.NOT_SENT, NOT_SENT_REASON.format(server=server.code))
    return replace(outcome, session_lost=True)


async def _append_loss_notice(outcome: Outcome, call: SessionCall, lease: SessionLease) -> Outcome:
    # Recorded after the send, because a read that raises or is cancelled has no result to carry the notice.
    with suppress(*DATABASE_ERRORS):  # the next call repeats it
        await event_loop.run_in_thread(record_notice, call.server, call.member_id, call.request, lease.generation)
    notice = {"type": "text", "text": READ_NOTICE.format(server=call.server.code)}
    return replace(outcome, result=outcome.result | {"content": [*outcome.result.get("content", ()), notice]})
