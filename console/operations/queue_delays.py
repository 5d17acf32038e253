"""How late each task queue is, measured on the rows that wait for it, so that any process can report it."""

from datetime import timedelta

from django.db.models import Min
from django.utils import timezone

from approvals.dispatcher import get_due_calls
from catalog.tasks import get_due_servers
from core.task_queue import QueueName
from notifications.models import Delivery
from runs.models import Run

MAX_QUEUE_DELAY = timedelta(seconds=30)


def get_queue_delays() -> dict[QueueName, timedelta]:
    """Return how long the oldest due row of each queue has waited."""
    now = timezone.now()
    oldest_by_queue = {
        QueueName.CALLS: get_due_calls().aggregate(oldest=Min("due_at")),
        QueueName.RUNS: Run.objects.filter(due_at__lte=now).aggregate(oldest=Min("due_at")),
        QueueName.NOTIFICATIONS: Delivery.objects.filter(due_at__lte=now).aggregate(oldest=Min("due_at")),
        QueueName.MAINTENANCE: get_due_servers().aggregate(oldest=Min("next_check_at")),
    }
    return {queue: now - (row["oldest"] or now) for queue, row in oldest_by_queue.items()}
