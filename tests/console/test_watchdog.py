import json
import subprocess
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone
from starlette.requests import Request
from starlette.responses import Response

from console.models import WorkerPulse
from console.operations.watchdog import Watchdog, ping_heartbeat_url
from console.tasks import run_tick
from harness.concurrency import wait_until
from harness.servers import serve_asgi
from schedules.models import Finding
from schedules.scheduler import record_heartbeat
from tests.support.mcp_servers import make_host_operator

# Shortens the wait for a stale heartbeat in a separate process, and then runs a management command.
SHORT_THRESHOLD_PROGRAM = """
import datetime, sys, django
django.setup()
import schedules.scheduler
schedules.scheduler.SILENCE_THRESHOLD = datetime.timedelta(seconds=15)
from django.core.management import execute_from_command_line
execute_from_command_line(["manage.py", *sys.argv[1:]])
"""


class WebhookReceiver:
    def __init__(self):
        self.bodies = []

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self.bodies.append(await Request(scope, receive).body())
            await Response()(scope, receive, send)

    def get_alerts(self):
        return [json.loads(body)["data"] for body in self.bodies]


@pytest.fixture
def receiver():
    app = WebhookReceiver()
    with serve_asgi(app) as app.url:
        yield app


@pytest.fixture
def clock(acme, receiver):
    """A frozen clock at the last heartbeat of the scheduler and a worker."""
    make_host_operator(acme)
    channel = {"name": "alerts", "kind": "webhook", "url": receiver.url, "events": ["finding.opened"]}
    acme.api("admin").post("channels", json=channel).raise_for_status()
    with time_machine.travel(timezone.now(), tick=False) as traveller:
        record_heartbeat()
        WorkerPulse.objects.create(name="worker", at=timezone.now())
        yield traveller


def get_open_kinds():
    return sorted(Finding.objects.filter_open().values_list("kind", flat=True))


def test_alerts_reach_a_webhook_once_within_four_minutes_with_a_working_link(acme, receiver, clock, settings):
    watchdogs, alert_counts = [Watchdog(), Watchdog()], []
    for _ in range(int(240 / settings.WATCHDOG_SECONDS)):
        clock.shift(settings.WATCHDOG_SECONDS)
        for watchdog in watchdogs:
            watchdog.check_installation()
        alert_counts.append(len(receiver.bodies))

    assert (alert_counts[11], alert_counts[-1]) == (0, 2)
    assert get_open_kinds() == ["missing_workers", "silent_scheduler"]
    for alert in receiver.get_alerts():
        assert acme.pages("operator").get(alert["url"].removeprefix(settings.URL)).status_code == 200

    WorkerPulse.objects.update(at=timezone.now())
    run_tick()
    watchdogs[0].check_installation()
    assert get_open_kinds() == []


def test_alert_that_a_tick_queued_for_a_missing_worker_is_delivered(receiver, clock, monkeypatch):
    watchdog = Watchdog()
    clock.shift(timedelta(minutes=4))
    record_heartbeat()
    with monkeypatch.context() as patch:
        patch.setattr("console.operations.watchdog._deliver_in_process", run_tick)
        watchdog.check_installation()
        watchdog.check_installation()
    assert (get_open_kinds(), receiver.bodies) == (["missing_workers"], [])

    watchdog.check_installation()

    assert len(receiver.bodies) == 1


def test_restart_after_a_long_stop_raises_no_alert(clock):
    clock.shift(timedelta(hours=1))
    watchdog = Watchdog()

    watchdog.check_installation()
    record_heartbeat()
    WorkerPulse.objects.update(at=timezone.now())
    watchdog.check_installation()

    assert not Finding.objects.exists()


def test_scheduler_pings_the_heartbeat_url_once_in_each_interval(receiver, settings):
    settings.HEARTBEAT_URL = receiver.url

    assert run_tick()
    assert len(receiver.bodies) == 1
    ping_heartbeat_url()
    assert len(receiver.bodies) == 1


@pytest.mark.timeout(240)
def test_web_process_delivers_the_alerts_after_the_worker_and_the_scheduler_are_killed(install, receiver):
    install.env |= {"COUNTERSIGN_WATCHDOG_SECONDS": "1", "COUNTERSIGN_OPEN_ADDRESSES": receiver.url}
    install.apply({"org": "acme", "members": [{"email": "admin@example.com", "roles": ["admin"]}]})
    full_process, api = install.start_web(), install.api("admin")
    channel = {"name": "alerts", "kind": "webhook", "url": receiver.url, "events": ["finding.opened"]}
    api.post("channels", json=channel).raise_for_status()
    wait_until(lambda: api.get("scheduler").json()["last_tick_at"], 30)
    install.kill(full_process)

    (program := install.folder / "short_threshold.py").write_text(SHORT_THRESHOLD_PROGRAM)
    install.launch, install.program[1] = subprocess.Popen, program
    install.env["PYTHONPATH"] = str(install.cwd)
    install.start_web("serve", "--no-worker")

    wait_until(lambda: len(receiver.bodies) >= 2, 90)
    assert sorted(alert["subject"]["name"] for alert in receiver.get_alerts()) == [
        "No worker: workers",
        "Silent scheduler: scheduler",
    ]
    assert all(alert["url"].startswith(f"{install.url}/o/acme/findings/") for alert in receiver.get_alerts())
