"""The task that sends approved calls, and the periodic jobs for calls."""

from contextvars import Context

from celery import shared_task
from django.db.models import QuerySet
from django.utils import timezone

from approvals.actions import expire_call, send_reminder
from approvals.dispatcher import get_due_calls, wake_dispatcher
from calls.attempts import abandon_attempt
from calls.ledger import enqueue_dispatch
from calls.models import Call
from core.event_loop import get_event_loop
from core.leases import match_expired_lease

BATCH_SIZE = 500


@shared_task(name="approvals.carry_out")
def dispatch_calls(org_id: str, server: str) -> None:
    get_event_loop().call_soon_threadsafe(wake_dispatcher, int(org_id), server, context=Context())


def enqueue_due_calls() -> None:
    """Queue one message for each server with due calls, however long its backlog is."""
    for org_id, server in set(get_due_calls().values_list("org_id", "server")):
        enqueue_dispatch(org_id, server)


def abandon_expired_attempts() -> None:
    for call_id in Call.objects.filter(match_expired_lease()).values_list("pk", flat=True)[:BATCH_SIZE]:
        abandon_attempt(call_id)


def expire_undecided_calls() -> None:
    for call in _get_calls_without_arguments().filter(expires_at__lte=timezone.now())[:BATCH_SIZE]:
        expire_call(call)


def send_call_reminders() -> None:
    now = timezone.now()
    for call in _get_calls_without_arguments().filter(remind_at__lte=now).exclude(expires_at__lte=now)[:BATCH_SIZE]:
        send_reminder(call)


def _get_calls_without_arguments() -> QuerySet[Call]:
    return Call.objects.defer("arguments_text", "encrypted_arguments")
