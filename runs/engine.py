"""Starts runs, advances them under a lease, and finishes them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from django.conf import settings
from django.db import DatabaseError, InterfaceError, OperationalError, transaction
from django.db.models import Exists, F, OuterRef, QuerySet
from django.utils import timezone

from accounts.actions.tokens import get_members_with_expired_sign_in
from accounts.audit import record_event
from accounts.models import Member
from approvals.actions import cancel_calls
from calls.models import OPEN_CALL_STATES, Call
from calls.sessions.registry import release_scope
from core import event_loop
from core.event_loop import register_shutdown_hook
from core.fields import sanitize_text
from core.leases import acquire_lease, is_lease_active, release_lease, renew_in_background
from core.task_queue import enqueue_task
from policies.snapshot import get_snapshot
from runs import model_turns, steps
from runs.execution import RunEnded, RunExecution, RunSupersededError, get_called_tools
from runs.model_turns import get_earlier_thread_entries
from runs.models import OPEN_RUN_STATUSES, Entry, Run, RunStatus
from runs.redaction import SecretRedactor
from runs.verification import format_expired_sign_in, get_refusal_reason

log = logging.getLogger(__name__)

MAX_LEASE_EXPIRIES = 5
MAX_OUTPUT_CHARS = 100_000

_leased_runs: set[tuple[UUID, int]] = set()  # (id, claim) of each run that this process has leased


def start_run(run: Run) -> Run:
    run.save(force_insert=True)
    enqueue_task("runs.advance", run.pk)
    return run


def execute_dry_run(run: Run) -> Run:
    """Save a dry run and execute it to completion in this thread. Its calls are never held, so it never waits."""
    run.due_at = timezone.now() + settings.LEASE  # `recover_runs` queues it only if this process dies
    run.save(force_insert=True)
    advance_run(run.pk)
    run.refresh_from_db()
    return run


def advance_run(run_id: UUID | str) -> None:
    """Execute the run until it ends or waits. Repeated and concurrent calls are safe: one caller gets the lease."""
    with suppress(RunSupersededError):
        while execution := _claim_run(run_id):
            with _hold_lease(execution.run):
                _execute_run(execution)
            # If a call ended while the run was leased, its task could not claim the run.
            if not get_entries_with_ended_calls().filter(run_id=run_id).exists():
                return


def get_entries_with_ended_calls() -> QuerySet[Entry]:
    """Return the entries that are still marked pending although their call has ended."""
    open_call = Call.objects.filter(pk=OuterRef("call_id"), state__in=OPEN_CALL_STATES)
    return Entry.objects.filter(~Exists(open_call), is_pending=True).order_by()


def abort_run(run: Run, reason: str, *, by: Member | None) -> bool:
    """Fail an open run and cancel its unsent calls and retries. Return False if the run had already ended."""
    with transaction.atomic():
        if not Run.objects.filter(pk=run.pk, status__in=OPEN_RUN_STATUSES).update(claim=F("claim") + 1):
            return False
        run.refresh_from_db()
        open_calls = Call.objects.filter(run_id=run.pk, state__in=OPEN_CALL_STATES)
        # Locked first, so that no call moves between `running` and an unsent state during the next two statements.
        list(open_calls.select_for_update().order_by("id").values_list("pk"))
        cancel_calls(open_calls, by=by, reason=reason)
        open_calls.update(cancel_reason=reason)
        _finish_run(RunExecution(run), RunEnded(RunStatus.FAILED, reason), by=by)
    return True


def _finish_run(execution: RunExecution, end: RunEnded, *, by: Member | None = None) -> None:
    run = execution.run
    redact = SecretRedactor([*get_earlier_thread_entries(run), *execution.entries])
    last_entry = execution.entries[-1] if execution.entries else None
    has_output = last_entry and (last_entry.kind == Entry.Kind.MODEL or (run.steps and end.status == RunStatus.OK))
    with transaction.atomic():
        execution.save(
            status=end.status,
            reason=sanitize_text(redact(end.reason)),
            unreachable=end.unreachable,
            output=sanitize_text(redact(last_entry.body["text"]), MAX_OUTPUT_CHARS)
            if last_entry and has_output
            else "",
            called_tools=get_called_tools(run),
            finished_at=timezone.now(),
            due_at=None,
            lease_expires_at=None,
            claim=run.claim + 1,
        )
        # After the commit, because a session's row has to be locked before its calls, which `abort_run` has locked.
        transaction.on_commit(lambda: release_scope(run.member_id, f"run:{run.pk}"), robust=True)
        record_event("run.ended", subject=run, by=by, status=end.status, dry=run.dry)


def _claim_run(run_id: UUID | str) -> RunExecution | None:
    run, now = Run.objects.filter(pk=run_id).first(), timezone.now()
    if run is None:
        return None
    if not run.is_open:
        _update_called_tools(run)
        return None
    if is_lease_active(run.lease_expires_at):
        return None
    values = {
        "status": RunStatus.RUNNING,
        "claim": run.claim + 1,
        "lease_expiry_count": run.lease_expiry_count + (run.status == RunStatus.RUNNING),
        "started_at": run.started_at or now,
        "due_at": None,
    }
    if not acquire_lease(Run.objects.filter(pk=run.pk, claim=run.claim, status=run.status), None, **values):
        return None
    for name, value in values.items():
        setattr(run, name, value)
    return RunExecution(run)


def _execute_run(execution: RunExecution) -> None:
    run = execution.run
    try:
        if run.lease_expiry_count >= MAX_LEASE_EXPIRIES:
            raise RunEnded(RunStatus.FAILED, f"Its worker stopped {MAX_LEASE_EXPIRIES} times, so it was given up.")
        if expired_member := get_members_with_expired_sign_in().filter(pk=run.member_id).first():
            raise RunEnded(RunStatus.REFUSED, format_expired_sign_in(expired_member))
        if not execution.entries and (reason := get_refusal_reason(get_snapshot(run.org_id), run)):
            raise RunEnded(RunStatus.REFUSED, reason)
        # The run continued without waiting for these calls, so their outcomes do not affect it.
        get_entries_with_ended_calls().filter(
            run=run, pk__in=[entry.pk for entry in execution.calls if entry.has_result]
        ).update(is_pending=False)
        (steps.execute_steps if run.steps else model_turns.execute_model_turn)(execution)
        execution.save(status=RunStatus.WAITING, lease_expires_at=None)
    except RunEnded as end:
        _finish_run(execution, end)
    except (RunSupersededError, OperationalError, InterfaceError):
        raise  # with the database down, the lease expires and another worker resumes the run
    except Exception as error:
        log.exception("Run %s failed", run.pk)
        reason = f"It met an unexpected {type(error).__name__}. The worker's log has the details."
        _finish_run(RunExecution(run), RunEnded(RunStatus.FAILED, reason))


def _update_called_tools(run: Run) -> None:
    """Add the queued writes that succeeded after `run` ended to its `called_tools`."""
    with transaction.atomic():
        Run.objects.select_for_update(no_key=True).values("pk").filter(pk=run.pk).first()
        get_entries_with_ended_calls().filter(run=run).update(is_pending=False)
        Run.objects.filter(pk=run.pk).update(called_tools=get_called_tools(run), due_at=None)


@contextmanager
def _hold_lease(run: Run) -> Iterator[None]:
    lease = (run.pk, run.claim)
    _leased_runs.add(lease)
    try:
        with renew_in_background(_filter_leased_run(*lease), f"run {run.pk}"):
            yield
    finally:
        _leased_runs.discard(lease)


def _filter_leased_run(run_id: UUID, claim: int) -> QuerySet[Run]:
    return Run.objects.filter(pk=run_id, claim=claim, status=RunStatus.RUNNING)


@register_shutdown_hook
async def _release_runs() -> None:
    """Requeue this process's runs at shutdown, so that another worker need not wait for their leases to expire."""
    for lease in list(_leased_runs):
        with suppress(DatabaseError):
            await event_loop.run_in_thread(
                release_lease,
                _filter_leased_run(*lease),
                status=RunStatus.QUEUED,
                claim=F("claim") + 1,
                due_at=timezone.now(),
            )
