"""The tasks that send deliveries and serve the Slack app, and the periodic job that creates deliveries."""

import logging

from celery import shared_task
from celery.signals import worker_shutdown

from core.exceptions import UserFacingError
from core.task_queue import enqueue_task
from notifications.backends.base import RateLimitedError
from notifications.delivery import deliver_batch, dispatch_deliveries
from notifications.models import SlackApp
from notifications.outbox import create_deliveries
from notifications.slack.client import call_api
from notifications.slack.socket_mode import close_connections, open_connection

log = logging.getLogger(__name__)

MAX_REPLY_ATTEMPTS = 3

worker_shutdown.connect(lambda **_: close_connections(), weak=False)


@shared_task(name="notifications.deliver")
def deliver_notifications(batch: str) -> None:
    deliver_batch(batch)


@shared_task(name="notifications.connect_slack")
def connect_slack(app_id: str) -> None:
    open_connection(int(app_id))


@shared_task(name="notifications.reply_in_slack")
def reply_in_slack(app_id: str, conversation_id: str, slack_user_id: str, text: str, attempt: str = "1") -> None:
    """Tell a Slack user why their click decided nothing. The reply is not stored, as it is useless when late."""
    if (app := SlackApp.objects.filter(pk=app_id).first()) is None:
        return
    try:
        call_api(app.bot_token, "chat.postEphemeral", channel=conversation_id, user=slack_user_id, text=text)
    except UserFacingError as error:
        log.warning("A reply to the Slack user %s was not sent: %s", slack_user_id, error)
        if isinstance(error, RateLimitedError) and int(attempt) < MAX_REPLY_ATTEMPTS:
            arguments = (app_id, conversation_id, slack_user_id, text, int(attempt) + 1)
            enqueue_task("notifications.reply_in_slack", *arguments, delay=error.delay.total_seconds())


def process_audit_events() -> None:
    if create_deliveries():
        dispatch_deliveries()  # otherwise the new deliveries would wait for the next tick
