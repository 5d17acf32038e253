"""Each queue has its own capacity, and each periodic job runs independently of the others."""

import socket
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.models import Organization
from catalog.models import Server
from console import tasks
from console.operations.health import run_health_checks
from core.task_queue import EXECUTORS, QueueExecutor, QueueName, enqueue_task
from harness.clients import McpClient, create_rest_client
from harness.concurrency import wait_until
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi
from notifications.models import Delivery
from schedules.scheduler import get_last_heartbeat

pytestmark = pytest.mark.both_databases

NOTIFICATION_CAPACITY = EXECUTORS[QueueName.NOTIFICATIONS].get_capacity()
REVIEWER_COUNT = 180
REPLY = {"ticket_id": 2, "body": "Hello"}


@contextmanager
def serve_without_responding():
    """Yield the port of a loopback server that never responds, and the list of connections that it accepted."""
    listener, connections = socket.create_server(("127.0.0.1", 0), backlog=256), []

    def accept_connections():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])

    threading.Thread(target=accept_connections, daemon=True).start()
    try:
        yield listener.getsockname()[1], connections
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        for open_socket in (listener, *connections):
            open_socket.close()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("is_embedded", [True, False], ids=["embedded", "separate_worker"])
def test_unresponsive_mail_and_webhook_servers_delay_no_write_and_no_tick(install, is_embedded):
    if not is_embedded and not install.env["REDIS_URL"]:
        pytest.skip("a separate worker needs Redis")
    helpdesk = create_helpdesk(install.url)
    with (
        serve_asgi(helpdesk.app) as url,
        serve_without_responding() as (mail_port, mail_connections),
        serve_without_responding() as (webhook_port, webhook_connections),
    ):
        webhook_url = f"http://127.0.0.1:{webhook_port}"
        install.env |= {"EMAIL_URL": f"smtp://127.0.0.1:{mail_port}", "COUNTERSIGN_OPEN_ADDRESSES": webhook_url}
        if is_embedded:
            install.env["REDIS_URL"] = ""
        install.apply(Org.standard("acme", url))
        install.apply(Org.standard("globex", url))
        install.command("shell", "-c", QUEUE_NOTIFICATIONS.format(webhook_url=webhook_url, count=REVIEWER_COUNT))
        support = McpClient(install.url, install.token("support", "mcp", "globex"))
        reviewer = create_rest_client(install.url, install.token("reviewer", "api", "globex"))
        admin = install.api("admin")
        install.start()
        wait_until(lambda: len(mail_connections) + len(webhook_connections) >= NOTIFICATION_CAPACITY, 90)
        wait_until(lambda: mail_connections, 90)

        call_id = support.ask("helpdesk_reply_to_ticket", **REPLY)
        reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
        wait_until(lambda: helpdesk.tickets[1].replies, 90)
        previous_tick = install.command("shell", "-v0", "-c", PRINT_LAST_TICK).stdout
        wait_until(lambda: install.command("shell", "-v0", "-c", PRINT_LAST_TICK).stdout != previous_tick, 90)

        # The write and the tick overtook notifications that were queued before them and have not started yet.
        assert len(mail_connections) + len(webhook_connections) < REVIEWER_COUNT
        checks = {check["name"]: check["ok"] for check in admin.get("status").json()["items"]}
        assert (checks["Queue notifications"], checks["Scheduler"], "Queue calls" in checks) == (False, True, False)


QUEUE_NOTIFICATIONS = """
from datetime import timedelta
from django.utils import timezone
from accounts.models import Member, Organization
from notifications.models import Channel, Delivery
org = Organization.objects.get(slug="acme")
values = dict(org=org, action="call.held", body="text", due_at=timezone.now() - timedelta(minutes=1))
for index in range({count}):
    Delivery.objects.create(member=Member.objects.create(org=org, name=f"reviewer{{index}}@example.com"), **values)
webhook = dict(org=org, kind="webhook", url="{webhook_url}", secret="whsec_AAAA")
for index in range(16):
    channel = Channel.objects.create(name=f"hook{{index}}", **webhook)
    Delivery.objects.create(channel=channel, **values)
"""
PRINT_LAST_TICK = "from schedules.scheduler import get_last_heartbeat; print(get_last_heartbeat())"


def test_a_failing_job_and_a_slow_job_delay_no_other_job_and_no_tick(worker, monkeypatch):
    release, slow_starts, completions = threading.Event(), [], []
    jobs = {
        "failing": tasks.PeriodicJob(lambda: 1 / 0),
        "slow": tasks.PeriodicJob(lambda: (slow_starts.append(1), release.wait(60))),
        "fast": tasks.PeriodicJob(lambda: completions.append(1)),
    }
    monkeypatch.setattr(tasks, "PERIODIC_JOBS", jobs)
    try:
        for _ in range(EXECUTORS[QueueName.MAINTENANCE].get_capacity() + 2):
            completions.clear()
            enqueue_task("console.tick")
            wait_until(lambda: completions and not jobs["fast"].lock.locked())
        assert slow_starts == [1]
    finally:
        release.set()


def test_the_scheduler_ticks_while_the_maintenance_queue_is_full(worker):
    release, executor = threading.Event(), EXECUTORS[QueueName.MAINTENANCE]
    for _ in range(executor.get_capacity()):
        executor.submit(lambda: release.wait(60))
    try:
        enqueue_task("console.tick")
        wait_until(get_last_heartbeat)
    finally:
        release.set()


def test_a_message_with_a_task_name_of_the_previous_release_does_not_stop_the_worker(worker):
    enqueue_task("console.deliver", "00000000-0000-0000-0000-000000000000")
    enqueue_task("console.tick")

    wait_until(get_last_heartbeat)


def test_an_executor_drops_a_duplicate_of_a_function_that_has_yet_to_start():
    executor, release, results = QueueExecutor("test", lambda: 1), threading.Event(), []
    executor.submit(lambda: release.wait(60))

    accepted = [executor.submit(lambda key=key: results.append(key), key) for key in "aba"]
    release.set()

    wait_until(lambda: len(results) == 2)
    assert (accepted, results) == ([True, True, False], ["a", "b"])


def test_status_names_only_the_queue_that_is_late(acme):
    Server.objects.update(next_check_at=timezone.now() + timedelta(hours=1))
    Delivery.objects.create(org=Organization.objects.get(), body="text", due_at=timezone.now() - timedelta(minutes=5))

    checks = [check for check in run_health_checks(Server.objects.all()) if check.name.startswith("Queue")]

    assert [(check.name, check.ok) for check in checks] == [("Queue notifications", False)]
