"""Waits for open calls to finish, with one polling query for all waiters in the process."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from uuid import UUID

from django.db import InterfaceError, OperationalError

from calls.models import OPEN_CALL_STATES, Call, CallState
from core import event_loop

POLL_SECONDS = 0.05
# The query's cost grows with the number of calls, so the interval does too. This keeps its CPU share constant.
POLL_SECONDS_PER_CALL = 0.001

_waiters: defaultdict[UUID, dict[asyncio.Event, Collection[str]]] = defaultdict(dict)
_poller: asyncio.Task[None] | None = None


async def wait_for_decision(call_id: UUID, timeout: float) -> None:
    """Return when the call is no longer held, or after `timeout` seconds."""
    await wait_for_call(call_id, timeout, (CallState.HELD,))


async def wait_for_call(call_id: UUID, timeout: float, waiting_states: Collection[str] = OPEN_CALL_STATES) -> None:
    """Return when the call has left `waiting_states`, or after `timeout` seconds."""
    global _poller
    ended = asyncio.Event()
    _waiters[call_id][ended] = waiting_states
    if _poller is None or _poller.done():
        _poller = asyncio.create_task(_poll_calls())
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), timeout)
    finally:
        del _waiters[call_id][ended]
        if not _waiters[call_id]:
            del _waiters[call_id]


async def _poll_calls() -> None:
    while _waiters:
        await asyncio.sleep(POLL_SECONDS + POLL_SECONDS_PER_CALL * len(_waiters))
        with suppress(OperationalError, InterfaceError):
            for call_id, state in await event_loop.run_in_thread(_get_decided_call_states, list(_waiters)):
                for waiter, waiting_states in _waiters.get(call_id, {}).items():
                    if state not in waiting_states:
                        waiter.set()


def _get_decided_call_states(call_ids: list[UUID]) -> list[tuple[UUID, str]]:
    return list(Call.objects.filter(pk__in=call_ids).exclude(state=CallState.HELD).values_list("pk", "state"))
