"""Upstream sessions in the database: which process owns each, which calls are bound to it, and what its loss means.

Locks are taken in this order: member, session, calls.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID, uuid4

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from calls.ledger import end_unsent_call, transition_call
from calls.models import OPEN_CALL_STATES, Call, CallState
from calls.outcomes import DeliveryStatus, build_text_result
from catalog.clients.connections import UnreachableError, may_keep_state
from catalog.models import ForwardedCall, Server, UpstreamSession
from core.batching import QueryBatcher
from core.leases import get_lease_expiry, is_lease_active, match_active_lease, renew_lease
from policies.callers import Caller, Route

NEXT_CLIENT = "*"  # in `uninformed_clients`: whichever client calls next, since it may continue another's work
LOST_GENERATION = 0  # matches no session, so a call that is bound to it is never sent
# A write that arrives this soon after a loss notice was issued in the same batch, before its agent read the notice.
NOTICE_DELIVERY_PERIOD = timedelta(seconds=2)
LOSS_NOTICE = (
    "The session with {server} was lost, and with it any state that earlier calls had set, "
    "such as a sign-in, an open page or a selected database."
)
HELD_WARNING = f"{LOSS_NOTICE} If approved, this call runs in a new session, so that state has to be set again first."
NOT_SENT_REASON = f"{LOSS_NOTICE} This call was not sent. Set that state again before repeating it."
READ_NOTICE = f"{LOSS_NOTICE} This result comes from a new session. Set that state again before any write."


@dataclass(frozen=True, slots=True)
class SessionRequest:
    """The session that a call must be sent in."""

    scope: str = ""
    client: str = ""  # `Caller.connection`
    generation: int | None = None  # None accepts the current generation
    is_review: bool = False  # a reviewer's context read, which does not inform the agent of a loss

    @classmethod
    def from_caller(cls, caller: Caller) -> "SessionRequest":
        return cls(get_scope(caller), caller.connection, is_review=caller.route == Route.CONSOLE)

    @classmethod
    def from_call(cls, call: Call) -> "SessionRequest":
        return cls(get_scope(call.caller), call.connection, call.session_generation, call.route == Route.CONSOLE)


@dataclass(frozen=True, slots=True)
class SessionLease:
    connection_id: UUID
    owner_id: UUID
    generation: int
    reports_loss: bool  # the result has to tell the client that the previous session was lost


def get_scope(caller: Caller) -> str:
    if caller.route == Route.CONSOLE:
        return caller.connection.partition(":")[2]
    return caller.connection if caller.route in (Route.RUN, Route.CHAT) else ""


def build_review_connection(call: Call) -> str:
    """The `Caller.connection` of a reviewer's context read, from which `get_scope` derives the scope of `call`."""
    return ":".join(filter(None, ("review", get_scope(call.caller))))


def bind_call(call: Call, server: Server, caller: Caller) -> None:
    """Bind an unsaved call to its caller's current session. Call it in the transaction that saves `call`."""
    if not may_keep_state(server):
        return
    call.session_scope = get_scope(caller)
    if call.side_effects == "read" and call.state != CallState.HELD:
        return
    session = _lock_session(server, call.member_id, call.session_scope)
    call.session_generation = session.generation
    is_notice_unread = session.informed_at and timezone.now() < session.informed_at + NOTICE_DELIVERY_PERIOD
    if _inform_client(session, caller.connection) or is_notice_unread:
        call.session_lost_at = timezone.now()
        if call.state == CallState.HELD:
            call.reason = HELD_WARNING.format(server=server.code)
        else:
            call.session_generation = LOST_GENERATION


def acquire_session(
    server: Server, member_id: int, request: SessionRequest, *, is_read: bool, process_id: UUID
) -> SessionLease | None:
    """Return the session's lease, assigning an unowned session to `process_id`. None if a loss forbids the call."""
    with transaction.atomic():
        session = _lock_session(server, member_id, request.scope)
        if request.generation not in (None, session.generation):
            if request.generation != LOST_GENERATION and not _has_waiting_calls(session):
                _inform_client(session, request.client)
            return None
        is_uninformed = not {request.client, NEXT_CLIENT}.isdisjoint(session.uninformed_clients)
        reports_loss = is_uninformed and request.generation is None and not request.is_review
        # Fixed steps cannot act on a notice in a result, so a run's read fails too.
        if reports_loss and (not is_read or request.scope.startswith("run:")):
            _inform_client(session, request.client)
            return None
        session.used_at = timezone.now()
        if session.connection_id is None or session.owner_id is None:
            _enforce_limit(server)
            session.connection_id, session.owner_id = uuid4(), process_id
            session.lease_expires_at = get_lease_expiry()
        session.save()
        return SessionLease(session.connection_id, session.owner_id, session.generation, reports_loss)


def record_notice(server: Server, member_id: int, request: SessionRequest, generation: int) -> None:
    """Record that a read's result tells its client of the loss that preceded `generation`."""
    with transaction.atomic():
        session = _lock_session(server, member_id, request.scope)
        if session.generation == generation:
            _inform_client(session, request.client)


def record_client(connection_id: UUID, request: SessionRequest) -> bool:
    """Record, before sending, that the connection carries a call of this client. False if the session has ended."""
    with transaction.atomic():
        session = UpstreamSession.objects.select_for_update().filter(connection_id=connection_id).first()
        if session and not request.is_review and request.client not in session.clients:
            session.clients.append(request.client)
            session.save(update_fields=["clients"])
        return session is not None


def end_sessions(sessions: QuerySet[UpstreamSession]) -> None:
    """End each session that still matches `sessions` once it is locked."""
    for pk in list(sessions.values_list("pk", flat=True)):
        with transaction.atomic():
            if session := sessions.select_for_update(of=["self"]).filter(pk=pk).first():
                _end_session(session)


def end_connection(connection_id: UUID) -> None:
    end_sessions(UpstreamSession.objects.filter(connection_id=connection_id))


def _check_connections(connection_ids: list[UUID]) -> list[bool]:
    live = UpstreamSession.objects.filter(match_active_lease(), connection_id__in=connection_ids)
    live_ids = set(live.values_list("connection_id", flat=True))
    return [connection_id in live_ids for connection_id in connection_ids]


# Awaiting it returns whether a connection ID belongs to a session with an unexpired lease.
is_current_connection = QueryBatcher(_check_connections)


def renew_leases(used_at_by_connection: Mapping[UUID, datetime]) -> dict[UUID, bool]:
    """End those of a process's sessions that are no longer needed, and renew the others.

    Returns, for each connection that stays open, whether a call waits for it.
    """
    now = timezone.now()
    owned = UpstreamSession.objects.filter(connection_id__in=used_at_by_connection)
    has_calls_by_connection = {}
    for session in list(owned.annotate(has_calls=_open_calls_exist())):
        assert session.connection_id is not None
        used_at = max(session.used_at, used_at_by_connection[session.connection_id])
        # One statement for each row: a statement that locked several could deadlock with an eviction.
        renew_lease(owned.filter(pk=session.pk), used_at=used_at)
        has_calls_by_connection[session.connection_id] = session.has_calls
    is_idle = Q(released=True) | Q(used_at__lt=now - timedelta(seconds=settings.SESSION_IDLE_SECONDS))
    is_revoked = Q(server__active=False) | Q(server__sessions=Server.Sessions.SHARED) | Q(member__active=False)
    end_sessions(owned.filter((is_idle & ~_open_calls_exist()) | is_revoked))
    remaining = set(owned.values_list("connection_id", flat=True))
    return {key: has_calls for key, has_calls in has_calls_by_connection.items() if key in remaining}


def release_scope(member_id: int, scope: str) -> None:
    """Let the sessions of a finished run close as soon as no call waits for them."""
    UpstreamSession.objects.filter(member_id=member_id, scope=scope).update(released=True)


def delete_released_sessions() -> None:
    unused = UpstreamSession.objects.filter(~_open_calls_exist(), released=True, connection_id=None)
    if pks := list(unused.values_list("pk", flat=True)[:500]):
        unused.filter(pk__in=pks).delete()


def handle_lost_session(call: Call) -> None:
    """Hold a locked call again with a warning, or end it. Only a person's new decision can send it after this."""
    scope = get_scope(call.caller)
    sessions = UpstreamSession.objects.filter(member_id=call.member_id, server__code=call.server, scope=scope)
    binding: dict[str, Any] = {
        "session_scope": scope,
        "session_generation": sessions.values_list("generation", flat=True).first(),
        "session_lost_at": timezone.now(),
    }
    if call.has_unanswered_attempt or call.attempts.exclude(delivery=DeliveryStatus.NOT_SENT).exists():
        reason = f"{LOSS_NOTICE.format(server=call.server)} Sending this call again would use a new session."
        end_unsent_call(call, CallState.FAILED, reason=reason, result=None, **binding)
    elif call.holds:
        reason = HELD_WARNING.format(server=call.server)
        transition_call(
            call, CallState.HELD, reason=reason, first_attempt_at=None, **binding, **Call.build_hold_values(call.holds)
        )
    else:
        reason = NOT_SENT_REASON.format(server=call.server)
        transition_call(
            call, CallState.FAILED, reason=reason, result=build_text_result(reason, is_error=True), **binding
        )


def _lock_session(server: Server, member_id: int, scope: str) -> UpstreamSession:
    session, _ = UpstreamSession.objects.select_for_update().get_or_create(
        server=server, member_id=member_id, scope=scope
    )
    if session.lease_expires_at and not is_lease_active(session.lease_expires_at):
        _end_session(session)
    return session


def _end_session(session: UpstreamSession) -> None:
    now, carried_calls = timezone.now(), bool(session.clients)
    assert session.connection_id is not None
    ForwardedCall.objects.filter(connection_id=session.connection_id, claimed=False).update(lease_expires_at=now)
    session.connection_id = session.owner_id = session.lease_expires_at = None
    if carried_calls:
        session.generation += 1
        session.uninformed_clients = sorted({*session.uninformed_clients, *session.clients, NEXT_CLIENT})
        session.clients = []
    session.save()
    if carried_calls:
        # A running call is handled when its attempt is recorded.
        unsent = _get_open_calls(session).exclude(state=CallState.RUNNING).exclude(expires_at__lte=now)
        # Latest first, so that no call of a sequence becomes due in between.
        for call in reversed(list(unsent.select_for_update().order_by("id"))):
            handle_lost_session(call)


def _inform_client(session: UpstreamSession, client: str) -> bool:
    """Remove `client` from `session.uninformed_clients`. Return whether it had a pending loss notice."""
    remaining = [client_id for client_id in session.uninformed_clients if client_id not in (client, NEXT_CLIENT)]
    if remaining == session.uninformed_clients:
        return False
    session.uninformed_clients, session.informed_at = remaining, timezone.now()
    session.save(update_fields=["uninformed_clients", "informed_at"])
    return True


def _enforce_limit(server: Server) -> None:
    """At the session limit, evict the least recently used idle session, or raise `UnreachableError` if none is idle."""
    setting = "MAX_LOCAL_SESSIONS" if server.kind == Server.Kind.LOCAL else "MAX_REMOTE_SESSIONS"
    limit = getattr(settings, setting)
    Server.objects.select_for_update(no_key=True).values("pk").get(pk=server.pk)  # serializes the count
    live = UpstreamSession.objects.filter(match_active_lease(), server=server)
    if live.count() < limit:
        return
    candidates = live.filter(~_open_calls_exist()).select_for_update(skip_locked=True, of=["self"])
    if (evicted := candidates.order_by("-released", "used_at").first()) is None:
        raise UnreachableError(
            f"{server.code} has reached its limit of {limit} sessions (COUNTERSIGN_{setting}), "
            "and each has a call waiting."
        )
    _end_session(evicted)


def _get_open_calls(session: UpstreamSession) -> QuerySet[Call]:
    server = session.server
    return _filter_open_calls(server.org_id, server.code, session.member_id, session.scope)


def _has_waiting_calls(session: UpstreamSession) -> bool:
    """Whether a call of the session needs a reviewer. Its agent may not read the warning before its next write."""
    return _get_open_calls(session).filter(verdict="hold").exists()


def _open_calls_exist() -> Exists:
    return Exists(_filter_open_calls(*map(OuterRef, ("server__org_id", "server__code", "member_id", "scope"))))


def _filter_open_calls(org_id: Any, server_code: Any, member_id: Any, scope: Any) -> QuerySet[Call]:
    calls = Call.objects.filter(org_id=org_id, state__in=OPEN_CALL_STATES, session_generation__isnull=False)
    return calls.filter(server=server_code, member_id=member_id, session_scope=scope)
