"""Delivery of a standing agent's output to its notification channel."""

import json

from harness.concurrency import wait_until
from notifications.models import Delivery
from notifications.outbox import create_deliveries
from notifications.tasks import process_audit_events
from runs.engine import advance_run
from tests.notifications.test_delivery import (
    add_channel,
    receiver,  # noqa: F401
)
from tests.schedules.test_creation import MINE
from tests.schedules.test_scheduler import BRIEFING


def run_now(org):
    run_id = org.api("operator").post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)
    return run_id


def test_a_runs_output_reaches_its_channel_and_a_dry_runs_does_not(acme, globex, receiver, worker):  # noqa: F811
    add_channel(acme, receiver, "webhook", "call.held")
    add_channel(acme, receiver, "chat", "call.held")
    add_channel(globex, receiver, "webhook", "call.held")
    acme.apply(standing_agents=[BRIEFING | {"channel": "webhook"}])

    run_id = run_now(acme)
    wait_until(lambda: process_audit_events() or receiver.requests)

    sent = json.loads(receiver.requests[0][0])
    output = acme.api("operator").get(f"runs/{run_id}").json()["output"]
    assert (sent["type"], sent["data"]["org"], sent["data"]["status"]) == ("run.output", "acme", "ok")
    assert "tickets" in output
    assert sent["data"]["output"] == output
    assert Delivery.objects.count() == 1


def test_a_chat_gets_the_output_with_a_link(acme, receiver, worker):  # noqa: F811
    add_channel(acme, receiver, "chat", "call.held")
    acme.apply(standing_agents=[BRIEFING | {"channel": "Chat"}])

    run_id = run_now(acme)
    wait_until(lambda: process_audit_events() or receiver.requests)

    text = json.loads(receiver.requests[0][0])["text"]
    assert all(part in text for part in ("A run of briefing ended: OK.", "tickets", f"/runs/{run_id}/"))


def test_output_goes_only_where_the_one_it_ran_as_sent_it(acme, receiver):  # noqa: F811
    add_channel(acme, receiver, "webhook", "call.held")
    acme.api("member").post("standing-agents", json=MINE).raise_for_status()
    run_now(acme)

    acme.api("admin").delete("standing-agents/briefing").raise_for_status()
    acme.api("admin").post("standing-agents", json=MINE | {"channel": "webhook"}).raise_for_status()
    create_deliveries()

    assert not Delivery.objects.exists()


def test_a_channel_that_is_gone_is_a_finding_until_it_is_back(acme, receiver):  # noqa: F811
    add_channel(acme, receiver, "webhook", "call.held")
    acme.apply(standing_agents=[BRIEFING | {"channel": "webhook"}])

    acme.api("admin").delete("channels/webhook").raise_for_status()
    [finding] = acme.api("operator").get("findings").json()["items"]
    assert (finding["kind"], finding["standing_agent"]) == ("lost_channel", "briefing")

    add_channel(acme, receiver, "webhook", "call.held")
    assert acme.api("operator").get("findings").json()["items"] == []
