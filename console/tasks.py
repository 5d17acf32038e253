"""The scheduler's tick, the table of periodic jobs, and the console's own maintenance tasks."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from celery import shared_task
from django.contrib.sessions.models import Session
from django.core.cache import cache
from django.db import close_old_connections
from django.utils import timezone

from accounts.models import Organization
from approvals.tasks import abandon_expired_attempts, enqueue_due_calls, expire_undecided_calls, send_call_reminders
from calls.sessions.forwarded_calls import delete_abandoned_calls
from calls.sessions.registry import delete_released_sessions
from calls.tasks import end_expired_sessions
from catalog.tasks import enqueue_server_checks
from console.models import Submission
from console.operations.retention import prune_old_records
from console.operations.watchdog import ping_heartbeat_url
from console.operations.worker_pool import TICK_TASK_NAME
from core.task_queue import QueueName, enqueue_task
from gateway.tasks import remove_expired_oauth_records
from notifications.delivery import dispatch_deliveries
from notifications.escalation import escalate_undecided_calls
from notifications.slack.socket_mode import enqueue_slack_connections
from notifications.tasks import process_audit_events
from policies.destinations import delete_expired_destinations
from provisioning.drift import refresh_all_drift_findings
from runs.tasks import recover_runs
from schedules.findings import flag_sign_in_changes, send_finding_reminders
from schedules.scheduler import fire_due_schedules
from schedules.tasks import enqueue_arming_retries, refresh_stale_findings

log = logging.getLogger(__name__)

PRUNE_INTERVAL_SECONDS = 3600


@dataclass(frozen=True)
class PeriodicJob:
    function: Callable[[], object]
    queue: QueueName = QueueName.MAINTENANCE
    lock: threading.Lock = field(default_factory=threading.Lock)  # a slow job occupies at most one thread


def delete_expired_browser_sessions() -> None:
    if _claim_prune_interval("sessions"):
        Session.objects.filter(expire_date__lt=timezone.now()).delete()


def prune_known_destinations() -> None:
    if _claim_prune_interval("destinations"):
        delete_expired_destinations()


def enqueue_pruning() -> None:
    for org_id in Organization.objects.filter(retention_days__isnull=False).values_list("pk", flat=True):
        if _claim_prune_interval(org_id):
            enqueue_task("console.prune", org_id)


# Every tick queues each job as a separate task. A job must be safe to run in several processes at once.
PERIODIC_JOBS = {
    job.function.__name__: job
    for job in (
        PeriodicJob(enqueue_server_checks),
        PeriodicJob(end_expired_sessions),
        PeriodicJob(delete_released_sessions),
        PeriodicJob(delete_abandoned_calls),
        PeriodicJob(enqueue_due_calls, QueueName.CALLS),
        PeriodicJob(abandon_expired_attempts, QueueName.CALLS),
        PeriodicJob(expire_undecided_calls),
        PeriodicJob(send_call_reminders),
        PeriodicJob(remove_expired_oauth_records),
        PeriodicJob(recover_runs),
        PeriodicJob(enqueue_arming_retries),
        PeriodicJob(flag_sign_in_changes),
        PeriodicJob(refresh_stale_findings),
        PeriodicJob(send_finding_reminders),
        PeriodicJob(Submission.delete_expired),
        PeriodicJob(refresh_all_drift_findings),
        PeriodicJob(escalate_undecided_calls),
        PeriodicJob(process_audit_events),
        PeriodicJob(dispatch_deliveries),
        PeriodicJob(enqueue_slack_connections),
        PeriodicJob(delete_expired_browser_sessions),
        PeriodicJob(prune_known_destinations),
        PeriodicJob(enqueue_pruning),
        PeriodicJob(ping_heartbeat_url),
    )
}


@shared_task(name=TICK_TASK_NAME)
def tick_scheduler() -> None:
    """Fire the due schedules and queue the periodic jobs, without waiting for them."""
    _call_and_log_failure(fire_due_schedules)
    for name, job in PERIODIC_JOBS.items():
        enqueue_task("console.run_periodic_job", name, queue=job.queue.value)


@shared_task(name="console.run_periodic_job")
def run_periodic_job(name: str) -> None:
    """Run a job, unless it is running in this process or `name` was queued by another release."""
    job = PERIODIC_JOBS.get(name)
    if job and job.lock.acquire(blocking=False):
        try:
            _call_and_log_failure(job.function)
        finally:
            job.lock.release()


@shared_task(name="console.prune")
def prune_organization(org_id: str) -> None:
    for org in Organization.objects.filter(pk=org_id):
        if prune_old_records(org):
            enqueue_task("console.prune", org_id, delay=1)  # the delay lets other transactions take the write lock


def run_tick() -> bool:
    """Fire the due schedules and run every job in this thread, for the `tick` command. Return whether all succeeded."""
    functions = [fire_due_schedules, *(job.function for job in PERIODIC_JOBS.values())]
    results = [_call_and_log_failure(function) for function in functions]
    return all(results)


def _call_and_log_failure(function: Callable[[], object]) -> bool:
    try:
        function()
    except Exception:
        log.exception("Periodic job %s failed; the next tick retries it", function.__name__)
        close_old_connections()
        return False
    return True


def _claim_prune_interval(key: object) -> bool:
    """Return True once in each `PRUNE_INTERVAL_SECONDS` for `key`, across all processes."""
    return not cache.has_key(f"pruned:{key}") and cache.add(f"pruned:{key}", True, PRUNE_INTERVAL_SECONDS)
