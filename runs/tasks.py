"""The tasks that advance runs, and the periodic job that recovers runs after a lost message or a dead worker."""

from celery import shared_task
from django.db.models import Q, QuerySet
from django.utils import timezone

from core.leases import match_expired_lease
from core.task_queue import enqueue_task
from runs.engine import advance_run, get_entries_with_ended_calls
from runs.models import Run

BATCH_SIZE = 500


@shared_task(name="runs.advance")
def advance_queued_run(run_id: str) -> None:
    advance_run(run_id)


@shared_task(name="runs.take_up_due")
def enqueue_due_runs() -> None:
    """Queue each due run. This task waits behind the queue's backlog, so a full queue receives no duplicates."""
    for run_id in get_due_runs().order_by("id").values_list("pk", flat=True)[:BATCH_SIZE]:
        enqueue_task("runs.advance", run_id)


def get_due_runs() -> QuerySet[Run]:
    return Run.objects.filter(Q(due_at__lte=timezone.now()) | match_expired_lease())


def recover_runs() -> None:
    """Mark idle runs whose calls have ended as due, and queue one message if any run is due."""
    entries = get_entries_with_ended_calls().filter(run__due_at=None, run__lease_expires_at=None)
    if run_ids := list(entries.values_list("run_id", flat=True)[:BATCH_SIZE]):
        Run.objects.filter(pk__in=run_ids, due_at=None, lease_expires_at=None).update(due_at=timezone.now())
    if get_due_runs().exists():
        enqueue_task("runs.take_up_due")
