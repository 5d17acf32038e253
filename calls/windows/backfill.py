"""Bringing a member's window up to date, in short transactions that never lock the organization.

Saving a rule only gives it a new version (`Rule.counted`). A worker then fills each member's window. A call that needs
a window before that has happened fills it first, so no total is ever read from a partly filled window.
"""

import asyncio
import threading
import time
from collections import defaultdict
from datetime import datetime
from uuid import UUID
from weakref import WeakValueDictionary

from django.db import transaction
from django.db.models import Min, Q
from django.utils import timezone

from accounts.models import Member
from calls.models import OPEN_CALL_STATES, Call, CallState, Tally, WindowBucket, WindowState
from calls.search import ID_CLOCK_TOLERANCE
from calls.windows.replay import EVALUATED_FIELDS, build_call_filter, build_evaluators, select_recorded_calls
from calls.windows.totals import WindowNotReady, add_tallies, build_tally, read_totals, recompute_buckets
from catalog.models import Tool
from core import event_loop
from core.date_ranges import MIN_DATETIME, get_min_uuid7
from core.queries import disable_index
from policies.models import Rule
from policies.snapshot import PolicySnapshot, get_snapshot

BATCH_SIZE = 500
STALE_BATCH_SIZE = 20
PAUSE_SECONDS = 0.01  # between transactions: SQLite has one write lock, and those who wait for it poll

# Both only save work: the member's lock and `fill_cursor` keep concurrent fillers correct.
_thread_locks: defaultdict[tuple[int, int], threading.Lock] = defaultdict(threading.Lock)
_task_locks: WeakValueDictionary[tuple[int, int], asyncio.Lock] = WeakValueDictionary()


def load_totals(
    snapshot: PolicySnapshot, member_id: int, tool: Tool, at: datetime, *, without: UUID | None = None
) -> dict[int, float]:
    """`totals.read_totals` for a caller that is outside a transaction. It fills windows as needed."""
    while any(rule.window for rule in snapshot.get_rules(tool)):
        try:
            with transaction.atomic():
                Member(pk=member_id).lock_row()
                return read_totals(snapshot, member_id, tool, at, without=without)
        except WindowNotReady as not_ready:
            fill_window(not_ready.rule, member_id)
            snapshot = get_snapshot(snapshot.org.pk)
    return {}


def fill_organization(org_id: int) -> None:
    """Fill every window rule for each member who has calls in it."""
    snapshot = get_snapshot(org_id)
    for rule in snapshot.rules:
        if rule.window:
            calls = select_recorded_calls(snapshot, rule, timezone.now() - rule.window)
            for member_id in list(calls.values_list("member_id", flat=True).distinct()):
                fill_window(rule, member_id)


def fill_window(rule: Rule, member_id: int) -> None:
    while _run_step(rule, member_id):
        time.sleep(PAUSE_SECONDS)


async def fill_window_async(rule: Rule, member_id: int) -> None:
    """However many calls wait for this window, they occupy one database thread."""
    async with _task_locks.setdefault((rule.pk, member_id), asyncio.Lock()):
        while await event_loop.run_in_thread(_run_step, rule, member_id):
            await asyncio.sleep(PAUSE_SECONDS)


def _run_step(rule: Rule, member_id: int) -> bool:
    """Do one batch of work. Returns False if the window is ready, or if `rule` is no longer the current version."""
    with _thread_locks[rule.pk, member_id]:
        snapshot = get_snapshot(rule.org_id)
        if not any(active_rule == rule and active_rule.counted == rule.counted for active_rule in snapshot.rules):
            return False
        state = WindowState.objects.filter(rule=rule, member_id=member_id).first()
        if state is None or state.version != rule.counted:
            _reset_window(rule, member_id)
            return True
        if state.fill_cursor:
            _fill_batch(snapshot, rule, state)
            return True
        return _recompute_stale_tallies(rule, member_id)


@transaction.atomic
def _reset_window(rule: Rule, member_id: int) -> None:
    """Delete a batch of what an earlier version counted. When nothing is left, start the fill."""
    # With this lock, each call that was admitted under an earlier version is committed, so the fill will read it.
    Member(pk=member_id).lock_row()
    if not Rule.objects.filter(pk=rule.pk, counted=rule.counted).exists():
        return
    state, _ = WindowState.objects.get_or_create(rule_id=rule.pk, member_id=member_id)
    if state.version == rule.counted:
        return
    state.version = None
    for model in (Tally, WindowBucket):
        rows = model.objects.filter(rule=rule, member_id=member_id)
        if rows.exists():
            # Waiting for a tally that a bulk decision has locked could deadlock.
            row_ids = list(rows.select_for_update(skip_locked=True).values_list("pk", flat=True)[:BATCH_SIZE])
            model.objects.filter(pk__in=row_ids).delete()
            break
    else:
        state.version, state.fill_cursor = rule.counted, _get_first_cursor(rule, member_id)
    state.save()


def _get_first_cursor(rule: Rule, member_id: int) -> UUID:
    """An open call is checked again before it is sent, against the window that ended when it was made."""
    assert rule.window is not None
    open_calls = Call.objects.filter(
        disable_index(Q(member_id=member_id)), org_id=rule.org_id, state__in=OPEN_CALL_STATES
    )
    window_end = open_calls.aggregate(oldest=Min("created_at"))["oldest"] or timezone.now()
    return get_min_uuid7(max(window_end - rule.window - ID_CLOCK_TOLERANCE, MIN_DATETIME))


def _fill_batch(snapshot: PolicySnapshot, rule: Rule, state: WindowState) -> None:
    """Conditions are evaluated before the transaction, because that takes most of the time."""
    member_calls = Call.objects.filter(member_id=state.member_id, id__gt=state.fill_cursor)
    relevant_calls = member_calls.filter(disable_index(build_call_filter(snapshot, rule)))
    calls = list(relevant_calls.only(*EVALUATED_FIELDS).order_by("id")[:BATCH_SIZE])
    tallies = {
        call.pk: build_tally(rule.pk, call, amount)
        for call, evaluator in build_evaluators(snapshot, rule, iter(calls))
        if (amount := evaluator.evaluate_rule(rule, 0).amount)
    }
    next_cursor = calls[-1].pk if len(calls) == BATCH_SIZE else None
    changeable_ids = [call.pk for call in calls if call.pk in tallies and call.state != CallState.SUCCEEDED]
    with transaction.atomic():
        Member(pk=state.member_id).lock_row()
        unchanged = WindowState.objects.filter(pk=state.pk, version=state.version, fill_cursor=state.fill_cursor)
        if not unchanged.update(fill_cursor=next_cursor):
            return
        # A change of state either commits before this read, or waits and then finds the tally to update.
        changeable_calls = Call.objects.filter(pk__in=changeable_ids).only("state", "may_have_acted").order_by("id")
        for call in changeable_calls.select_for_update(no_key=True):
            tallies[call.pk].counted = call.counts_in_windows
        add_tallies(rule.pk, state.member_id, list(tallies.values()))


def _recompute_stale_tallies(rule: Rule, member_id: int) -> bool:
    stale_tallies = Tally.objects.filter(rule=rule, member_id=member_id, stale=True)
    if not stale_tallies.exists():
        return False
    with transaction.atomic():
        Member(pk=member_id).lock_row()
        times = dict(stale_tallies.select_for_update(skip_locked=True).values_list("pk", "at")[:STALE_BATCH_SIZE])
        Tally.objects.filter(pk__in=times).update(stale=False)
        recompute_buckets(rule.pk, member_id, list(times.values()))
    return True
