"""Rechecks and sends approved calls, with one dispatcher for each server of each organization.

A dispatcher runs on the event loop and occupies no worker thread. It claims one call at a time and limits its
concurrent attempts, so neither a long backlog nor an unresponsive server delays another dispatcher.
"""

import asyncio
import logging
from datetime import timedelta

from celery.worker import state as worker_state
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from accounts.models import Organization
from approvals.permissions import are_holds_satisfied, find_expired_approvals, is_resend_expired, was_sent
from calls.attempts import RETRY_PERIOD, begin_attempt, perform_attempt
from calls.history import load_recheck_history
from calls.ledger import end_unsent_call, transition_call
from calls.models import Call, CallState
from calls.windows.backfill import load_totals
from catalog.models import Agent
from core import event_loop
from core.event_loop import run_shielded
from policies.gates import Gate
from policies.holds import Hold
from policies.preflight import Action, preflight
from policies.snapshot import PolicySnapshot, get_snapshot

log = logging.getLogger(__name__)

MAX_CONCURRENT_CALLS = 16  # for each dispatcher in each process
POSTPONE_DELAY = timedelta(seconds=5)

_dispatchers: dict[tuple[int, str], "ServerDispatcher"] = {}


def wake_dispatcher(org_id: int, server: str) -> None:
    """Make the server's dispatcher look for due calls. Must be called on the event loop."""
    if (org_id, server) not in _dispatchers:
        _dispatchers[org_id, server] = ServerDispatcher(org_id, server)
    _dispatchers[org_id, server].wake_event.set()


class ServerDispatcher:
    def __init__(self, org_id: int, server: str) -> None:
        self.key = (org_id, server)
        self.wake_event = asyncio.Event()
        self.attempt_tasks: set[asyncio.Task[object]] = set()
        self.task = asyncio.create_task(run_shielded(self._dispatch_until_idle()))

    async def _dispatch_until_idle(self) -> None:
        while self.attempt_tasks or self.wake_event.is_set():
            await self.wake_event.wait()
            self.wake_event.clear()
            try:
                await self._claim_calls()
            except Exception:
                log.exception("No call to %s could be claimed; the next tick retries", self.key[1])
        del _dispatchers[self.key]

    async def _claim_calls(self) -> None:
        while len(self.attempt_tasks) < MAX_CONCURRENT_CALLS and worker_state.should_stop is None:
            claimed = await event_loop.run_in_thread(claim_next_call, *self.key)
            if claimed is None:
                return
            task = asyncio.create_task(perform_attempt(*claimed))
            self.attempt_tasks.add(task)
            task.add_done_callback(self._handle_attempt_done)

    def _handle_attempt_done(self, task: asyncio.Task[object]) -> None:
        self.attempt_tasks.discard(task)
        self.wake_event.set()
        if not task.cancelled() and task.exception():
            log.error("An attempt was not recorded; its lease will expire", exc_info=task.exception())


def get_due_calls() -> QuerySet[Call]:
    """Return due approved calls, except those that `recheck_call` paused for a stop switch that is still on."""
    org_stopped = Organization.objects.filter(pk=OuterRef("org_id"), writes_stopped=True)
    agent_stopped = Agent.objects.filter(org_id=OuterRef("org_id"), code=OuterRef("agent"), writes_stopped=True)
    not_paused = ~Q(gate=Gate.STOPPED) | (~Exists(org_stopped) & ~Exists(agent_stopped))
    return Call.objects.filter(not_paused, state=CallState.APPROVED, due_at__lte=timezone.now())


def claim_next_call(org_id: int, server: str) -> tuple[PolicySnapshot, Call] | None:
    """Begin an attempt at the server's call that has been due longest. Any number of workers may try at once."""
    same_server = Q(org_id=org_id, server=server)
    while call := get_due_calls().filter(same_server).defer("encrypted_arguments").order_by("due_at", "id").first():
        snapshot = get_snapshot(org_id)
        try:
            if recheck_call(snapshot, call) and begin_attempt(call, snapshot.tools[call.tool]):
                return snapshot, call
        except Exception:
            # Otherwise this call would block the server's other calls indefinitely.
            _postpone_calls(get_due_calls().filter(pk=call.pk))
            raise
    return None


def recheck_call(snapshot: PolicySnapshot, call: Call) -> bool:
    """Return whether `call` may be sent now. If not, end it, hold it again or pause it."""
    tool = snapshot.find_tool(call.tool)
    totals = load_totals(snapshot, call.member_id, tool, call.created_at, without=call.pk) if tool else {}
    history = load_recheck_history(snapshot, call, tool) if tool else None
    verdict = preflight(snapshot, call.caller, call.tool, call.full_arguments, totals, history)
    if verdict.gate == Gate.STOPPED:
        # The agent's other writes would get the same verdict. `due_at` is kept because it orders them.
        writes = get_due_calls().filter(Q(pk=call.pk) | ~Q(side_effects="read"), org_id=call.org_id, agent=call.agent)
        writes.update(gate=Gate.STOPPED, reason=verdict.reason)
    elif verdict.action == Action.REFUSE:
        end_unsent_call(call, CallState.REFUSED, gate=verdict.gate or Gate.TOOL, reason=verdict.reason)
    elif tool and tool.definition_digest != call.definition_digest:
        reason = f"The definition, address, headers or variables of {call.tool} changed after it was asked for."
        end_unsent_call(call, CallState.REFUSED, gate=Gate.BINDING, reason=reason)
    elif call.first_attempt_at and timezone.now() > call.first_attempt_at + RETRY_PERIOD:
        end_unsent_call(call, CallState.FAILED, reason="Its first attempt was too long ago to try again.")
    elif is_resend_expired(snapshot, call):
        transition_call(
            call, CallState.UNKNOWN, reason="The decision to send it again expired before it could be sent."
        )
    elif are_holds_satisfied(snapshot, call, verdict.holds):
        return True
    elif call.first_attempt_at and was_sent(call):
        # In the queue it would look like a write that has not run. A decision to send it again clears
        # `first_attempt_at`, so that such a resend can be held.
        reason = "It was not retried: rules or roles changed after it was sent, and its approvals are no longer enough."
        end_unsent_call(call, CallState.FAILED, reason=reason)
    else:
        _hold_again(call, verdict.holds)
    return False


def _hold_again(call: Call, holds: tuple[Hold, ...]) -> None:
    if find_expired_approvals(call, holds):
        reason = "It was held again: its approval expired before it could be sent."
    elif call.is_approved_by_policy:
        reason = f"It was held before sending: the policy “{call.policy_name}” no longer covers it."
    else:
        reason = "It was held again before sending: rules or roles changed, and its approvals are no longer enough."
    # The retry period protects an idempotency key, and no server has seen the key since that period started.
    transition_call(call, CallState.HELD, reason=reason, first_attempt_at=None, **Call.build_hold_values(holds))


def _postpone_calls(calls: QuerySet[Call]) -> None:
    reason = "It could not be checked. The server's log says why."
    calls.update(due_at=timezone.now() + POSTPONE_DELAY, reason=reason)
