"""The task that arms a standing agent, and the periodic jobs for arming and findings."""

from celery import shared_task
from django.db.models import F

from accounts.models import Organization
from core.task_queue import enqueue_task
from schedules.activation import get_retryable_agents, retry_arming
from schedules.external.finding_detection import get_external_schedules_to_review
from schedules.findings import get_schedules_to_review, refresh_findings
from schedules.models import Finding

BATCH_SIZE = 100


@shared_task(name="schedules.arm")
def arm_in_background(standing_agent_id: str) -> None:
    retry_arming(int(standing_agent_id))


def enqueue_arming_retries() -> None:
    for standing_agent_id in get_retryable_agents().order_by("retry_at").values_list("pk", flat=True)[:BATCH_SIZE]:
        enqueue_task("schedules.arm", standing_agent_id)


def refresh_stale_findings() -> None:
    org_ids = {
        *Organization.objects.exclude(review__revision=F("revision")).values_list("pk", flat=True),
        *get_schedules_to_review().values_list("standing_agent__org", flat=True).distinct(),
        *get_external_schedules_to_review().values_list("org", flat=True).distinct(),
        *Finding.objects.filter_open().filter(kind=Finding.Kind.SILENT_SCHEDULER).values_list("org", flat=True),
    }
    for org in Organization.objects.filter(pk__in=org_ids):
        refresh_findings(org)
