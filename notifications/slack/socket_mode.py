"""Socket Mode connections. One worker holds the lease on each app's row and keeps its socket open."""

import logging
import threading
from uuid import uuid4

from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection
from django.db.models import QuerySet
from slack_sdk.socket_mode import SocketModeClient
from slack_sdk.socket_mode.client import BaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest
from slack_sdk.socket_mode.response import SocketModeResponse

from core.exceptions import UserFacingError
from core.fields import sanitize_text
from core.leases import acquire_lease, match_active_lease, release_lease, renew_lease
from core.task_queue import enqueue_task
from notifications.models import SlackApp
from notifications.slack.client import call_api, create_web_client
from notifications.slack.interactions import handle_interaction

log = logging.getLogger(__name__)

MAX_RENEWAL_INTERVAL_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 3


class SocketConnection(threading.Thread):
    """Keeps a socket open while `leased_row` matches. Connecting the app again changes its `connection_id`."""

    def __init__(self, leased_row: QuerySet[SlackApp]) -> None:
        super().__init__(name="slack-socket", daemon=True)
        self.leased_row, self.stop_event = leased_row, threading.Event()

    def run(self) -> None:
        try:
            if app := self.leased_row.first():
                self._serve_socket(app)
        except UserFacingError as error:  # the lease is left to expire, which delays the next attempt
            self.leased_row.update(connection_error=sanitize_text(str(error)))
        except (DatabaseError, InterfaceError) as error:
            log.warning("The Slack socket was closed, because its lease was not renewed: %s", error)
        finally:
            connection.close()

    def _serve_socket(self, app: SlackApp) -> None:
        url = call_api(app.app_token, "apps.connections.open")["url"]
        client = SocketModeClient(app.app_token, web_client=create_web_client(app.bot_token), concurrency=4)
        client.wss_uri = url
        client.socket_mode_request_listeners.append(self._handle_request)
        try:
            client.connect()  # after a failure or a disconnect, the client reconnects by itself
            interval = min(settings.LEASE.total_seconds() / 3, MAX_RENEWAL_INTERVAL_SECONDS)
            while renew_lease(self.leased_row, connection_error="" if client.is_connected() else "It is reconnecting."):
                connection.close()
                if self.stop_event.wait(interval):
                    release_lease(self.leased_row, connection_id=None)
        finally:
            client.close()

    def _handle_request(self, client: BaseSocketModeClient, request: SocketModeRequest) -> None:
        try:
            # A socket whose lease has ended leaves the envelope unacknowledged, and Slack shows the click as failed.
            if (app := self.leased_row.first()) is None:
                return
            if request.type == "interactive":
                try:
                    handle_interaction(app, request.payload)
                except UserFacingError as error:
                    log.warning("A Slack interaction was refused: %s", error)
            client.send_socket_mode_response(SocketModeResponse(request.envelope_id))
        finally:
            connection.close()


def enqueue_slack_connections() -> None:
    """Periodic job. A task opens the socket, because this job also runs in the short-lived `tick` command."""
    apps = SlackApp.objects.filter(app_token__isnull=False).exclude(match_active_lease())
    for app_id in apps.values_list("pk", flat=True):
        enqueue_task("notifications.connect_slack", app_id)


def open_connection(app_id: int) -> None:
    connection_id, rows = uuid4(), SlackApp.objects.filter(pk=app_id, app_token__isnull=False)
    if acquire_lease(rows, connection_id=connection_id):
        SocketConnection(rows.filter(connection_id=connection_id)).start()


def close_connections() -> None:
    """Close this process's sockets and release their leases, so that another worker takes over at once."""
    threads = [thread for thread in threading.enumerate() if isinstance(thread, SocketConnection)]
    for thread in threads:
        thread.stop_event.set()
    for thread in threads:
        thread.join(SHUTDOWN_TIMEOUT_SECONDS)
