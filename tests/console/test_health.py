import json
import logging
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from calls.models import Call
from catalog.models import Server
from console.operations.metrics import render_metrics
from console.operations.retention import prune_old_records
from console.tasks import run_tick
from core.logging import JSONFormatter
from harness.concurrency import wait_until
from notifications.outbox import create_deliveries

pytestmark = pytest.mark.both_databases


def test_status_names_what_is_down_and_then_sees_it_come_up(acme, request):
    def get_failed_checks():
        return {check["name"] for check in acme.api("operator").get("status").json()["items"] if not check["ok"]}

    Server.objects.update(next_check_at=timezone.now() + timedelta(hours=1))  # the fixture's rows may be minutes old
    assert get_failed_checks() == {"Workers", "Scheduler"}

    request.getfixturevalue("worker")
    assert run_tick()

    wait_until(lambda: not get_failed_checks())


def test_metrics_count_calls_by_verdict_and_age_the_oldest_held_one(acme):
    acme.mcp("support").call("helpdesk_list_tickets")
    acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    for _ in range(2):
        acme.mcp("member").call("no_such_tool")

    with time_machine.travel(timezone.now() + timedelta(minutes=2)):
        families = text_string_to_metric_families(render_metrics().decode())

    found = {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}
    assert [found["countersign_recent_calls", "acme", verdict] for verdict in ("run", "hold", "refuse")] == [1, 1, 2]
    assert found["countersign_oldest_held_call_seconds", "acme"] >= 120
    assert found["countersign_recent_call_seconds", "0.5", "acme"] > 0


def test_logs_carry_the_calls_id_and_no_values(acme, caplog):
    caplog.set_level(logging.INFO, "calls")
    value = "-".join(["card", "4111"])
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body=value)
    try:
        int(value)
    except ValueError:
        logging.getLogger("any.library").exception("It broke")

    held, broke = (json.loads(JSONFormatter().format(record)) for record in caplog.records)

    assert (held["call"], held["state"]) == (call_id, "held")
    assert broke["exception"].endswith("ValueError")
    assert value not in json.dumps([held, broke])


def test_retention_is_off_until_set_and_never_removes_an_open_call(acme):
    client, org = acme.mcp("support"), acme.row
    client.call("helpdesk_list_tickets")
    _, unknown, rejected = (client.ask("helpdesk_reply_to_ticket", ticket_id=1, body=body) for body in "ABC")
    acme.api("reviewer").post(f"approvals/{rejected}/reject").raise_for_status()
    Call.objects.filter(pk=unknown).update(state="unknown", finished_at=timezone.now())
    create_deliveries()

    def get_states_after_pruning(days):
        with time_machine.travel(timezone.now() + timedelta(days=days)):
            prune_old_records(org)
        return sorted(Call.objects.values_list("state", flat=True))

    assert len(get_states_after_pruning(1000)) == 4
    org.retention_days = 30
    assert len(get_states_after_pruning(29)) == 4
    assert get_states_after_pruning(31) == ["held", "unknown"]
