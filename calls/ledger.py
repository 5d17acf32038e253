"""Ledger writes: batched inserts of finished calls, and all call state transitions."""

import logging
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connection, transaction
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from calls.models import OPEN_CALL_STATES, Call, CallState, Tally
from calls.signals import call_due, call_ended
from core.batching import QueryBatcher

log = logging.getLogger(__name__)


class LedgerEntry(NamedTuple):
    """The columns that every call has. A read or a refusal has no others."""

    id: UUID
    org_id: int
    member_id: int
    tool: str
    server: str
    agent: str
    side_effects: str
    route: str
    connection: str
    client: str
    run_id: UUID | None
    verdict: str
    state: str
    gate: str
    reason: str
    arguments_text: str
    created_at: datetime
    finished_at: datetime | None
    result_digests: bytes | None = None


def _insert_entries(entries: list[LedgerEntry]) -> Sequence[None]:
    # Raw SQL, because the ORM would cost more than all other bookkeeping of a read.
    values: list[Any] = [value for entry in entries for value in entry]
    if connection.vendor == "sqlite":
        values = [_adapt_for_sqlite(value) for value in values]
    rows = ", ".join([f"({', '.join(['%s'] * len(LedgerEntry._fields))})"] * len(entries))
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO calls_call ({', '.join(LedgerEntry._fields)}) VALUES {rows} ON CONFLICT (id) DO NOTHING",
            values,
        )
    return [None] * len(entries)


def _adapt_for_sqlite(value: Any) -> Any:
    if isinstance(value, datetime):
        return connection.ops.adapt_datetimefield_value(value)
    return value.hex if isinstance(value, UUID) else value


# Awaiting it returns once the row is committed.
record_entry = QueryBatcher(_insert_entries)


def transition_call(call: Call, to_state: CallState, *, by: Member | None = None, **values: Any) -> bool:
    """Set `call.state` to `to_state`. Return False if the row's `state` or `attempt` changed since it was read.

    A running call with a `cancel_reason` ends instead of returning to `held` or `approved`.
    """
    if call.state == CallState.RUNNING and to_state in (CallState.HELD, CallState.APPROVED):
        with transaction.atomic(savepoint=False):
            locked_call = Call.objects.select_for_update().filter(pk=call.pk)
            if reason := locked_call.values_list("cancel_reason", flat=True).first():
                may_have_acted = values.get("has_unanswered_attempt", call.has_unanswered_attempt)
                state = CallState.UNKNOWN if may_have_acted else CallState.CANCELLED
                return _save_transition(call, state, by, {"reason": reason, "has_unanswered_attempt": may_have_acted})
            return _save_transition(call, to_state, by, values)
    return _save_transition(call, to_state, by, values)


def _save_transition(call: Call, to_state: CallState, by: Member | None, values: dict[str, Any]) -> bool:
    now = timezone.now()
    values = _get_state_values(call, to_state, now) | values
    from_state, sequence = call.state, call.sequence if call.due_at or call.lease_expires_at else None
    with transaction.atomic(savepoint=False):
        if not Call.objects.filter(pk=call.pk, state=from_state, attempt=call.attempt).update(**values):
            return False
        was_counted = call.counts_in_windows
        for name, value in values.items():
            setattr(call, name, value)
        if call.counts_in_windows != was_counted:
            # Updating buckets needs the member lock, which must not follow a call lock. The next reader recomputes
            # them.
            Tally.objects.filter(call=call).update(counted=call.counts_in_windows, stale=True)
        record_call_event(call, by=by, before=from_state)
        if to_state == CallState.APPROVED and call.due_at:
            enqueue_dispatch(call.org_id, call.server, delay=(call.due_at - now).total_seconds() or None)
        elif to_state not in OPEN_CALL_STATES:
            call_ended.send(Call, call=call)
        if sequence and not call.sequence:
            _release_next_in_sequence(sequence)
    return True


def record_call_event(call: Call, *, by: Member | None, **data: Any) -> None:
    """Record `call.state` in the audit log and, after the commit, in the process log."""
    record_event(f"call.{call.state}", subject=call, by=by, **data)
    fields = {"call": call.pk, "org": call.org_id, "tool": call.tool, "state": call.state}
    transaction.on_commit(lambda: log.info("call %s is %s", fields["call"], fields["state"], extra=fields))


def end_unsent_call(call: Call, to_state: CallState, *, by: Member | None = None, **values: Any) -> bool:
    """End `call` in `to_state` without sending it, or as `unknown` if an earlier attempt may have acted."""
    return transition_call(call, CallState.UNKNOWN if call.has_unanswered_attempt else to_state, by=by, **values)


def enqueue_dispatch(org_id: int, server: str, *, delay: float | None = None) -> None:
    call_due.send(Call, org_id=org_id, server=server, delay=delay)


def _get_state_values(call: Call, state: CallState, now: datetime) -> dict[str, Any]:
    """Return the column values that a transition to `state` implies."""
    values: dict[str, Any] = {
        "state": state,
        "gate": "",
        "may_have_acted": None,
        "expires_at": None,
        "remind_at": None,
        "collected_at": None,
        "due_at": now if state == CallState.APPROVED else None,
        "lease_expires_at": None,
        "finished_at": None if state in OPEN_CALL_STATES else now,
    }
    if call.client_executed and state in OPEN_CALL_STATES:  # its client keeps the lease, and no worker finds it due
        values |= {"due_at": None, "lease_expires_at": call.lease_expires_at}
    if state not in OPEN_CALL_STATES:  # a reviewer can still send an unknown call again
        values["cancel_reason"] = None
    if state not in (CallState.APPROVED, CallState.RUNNING):
        values["sequence"] = None
    # An unknown call can be resent and an expired call requested again, so both keep their secret arguments.
    if state not in (*OPEN_CALL_STATES, CallState.UNKNOWN, CallState.EXPIRED):
        values["encrypted_arguments"] = None
    if state == CallState.UNKNOWN and not call.deciding_roles:  # never held, but now needs a reviewer
        values["deciding_roles"] = "|reviewer|"
    return values


def _release_next_in_sequence(sequence: UUID) -> None:
    waiting_calls = Call.objects.select_for_update().filter(sequence=sequence).only("org_id", "server")
    if next_call := waiting_calls.order_by("id").first():
        Call.objects.filter(pk=next_call.pk).update(due_at=timezone.now())
        enqueue_dispatch(next_call.org_id, next_call.server)
