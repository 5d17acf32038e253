"""Mail batching, personal preferences, absence and escalation."""

import json
import re
from collections import Counter
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from accounts.models import AuditEvent
from harness.concurrency import run_concurrently, wait_until
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi
from notifications.escalation import escalate_undecided_calls
from tests.approvals.conftest import travel_forward
from tests.notifications.test_delivery import receiver  # noqa: F401
from tests.support.errors import get_error_reason
from tests.support.slack_fixtures import send_due_deliveries

pytestmark = pytest.mark.both_databases


def set_away(api, **duration):
    away_until = (timezone.now() + timedelta(**duration)).isoformat()
    return api.patch("me/notifications", json={"away_until": away_until})


def count_mails(inbox):
    return Counter(mail["To"].partition("@")[0] for mail in inbox)


def test_29_calls_in_six_minutes_are_three_mails_and_the_first_is_prompt(firm, inbox):
    calls = []
    with time_machine.travel(timezone.now(), tick=False) as clock:
        for index in range(29):
            calls.append(firm.create_held_call(f"ref-{index}"))
            send_due_deliveries(timedelta(0))
            assert count_mails(inbox)["reviewer"] >= min(index, 1)
            clock.shift(timedelta(minutes=6) / 28)
        for _ in range(20):
            clock.shift(timedelta(minutes=1))
            send_due_deliveries(timedelta(0))

    bodies = [mail.get_content() for mail in inbox if mail["To"] == "reviewer@example.com"]
    assert len(bodies) == 3
    assert all(sum(str(call.pk) in body for body in bodies) == 1 for call in calls)


def test_a_digest_arrives_after_an_hour(firm, inbox):
    firm.api("reviewer").patch("me/notifications", json={"frequency": "digest"}).raise_for_status()
    firm.create_held_call("a")
    send_due_deliveries()
    with travel_forward(minutes=50):
        firm.create_held_call("b")
        send_due_deliveries()
    assert count_mails(inbox) == {"second": 2}

    send_due_deliveries(timedelta(minutes=61))

    assert (count_mails(inbox)["reviewer"], "2 notifications" in inbox[-1]["Subject"]) == (1, True)


def test_an_absence_shows_on_the_page_of_a_waiting_call_until_it_ends(firm):
    call = firm.create_held_call()
    set_away(firm.api("reviewer"), hours=1).raise_for_status()

    page = firm.pages("support").get(call.get_absolute_url()).text

    assert re.search(r"reviewer@example\.com \(away until \d+ \w+, \d\d:\d\d \w+\), second@example\.com\.", page)
    [hold] = firm.api("support").get(f"approvals/{call.pk}").json()["holds"]
    assert hold["awaited"] == ["reviewer@example.com", "second@example.com"]
    with travel_forward(minutes=61):
        page = firm.pages("support").get(call.get_absolute_url()).text
    assert "reviewer@example.com, second@example.com." in page


def test_an_absence_stops_notices_and_ends_by_itself(firm, inbox):
    set_away(firm.api("reviewer"), days=1).raise_for_status()
    firm.create_held_call("a")
    send_due_deliveries()

    assert count_mails(inbox) == {"second": 1}
    assert firm.apply().changes == [] and not firm.member("reviewer").overridden
    with travel_forward(days=2):
        firm.create_held_call("b")
        send_due_deliveries()
    assert count_mails(inbox) == {"second": 2, "reviewer": 1}


@pytest.mark.parametrize("call_comes_first", [False, True])
def test_the_admin_is_told_once_when_a_call_waits_only_for_people_who_are_away(firm, inbox, call_comes_first):
    set_away(firm.api("reviewer"), days=1)
    if call_comes_first:
        firm.create_held_call()
        send_due_deliveries()
    set_away(firm.api("second"), days=1)
    if not call_comes_first:
        firm.create_held_call()
    send_due_deliveries()
    set_away(firm.api("second"), days=2)
    send_due_deliveries(timedelta(minutes=10))

    assert ["who are away" in mail.get_content() for mail in inbox if mail["To"] == "admin@example.com"] == [True]


def test_invalid_preferences_are_refused(firm):
    api = firm.api("reviewer")

    responses = [
        set_away(api, days=-1),
        set_away(api, days=400),
        api.patch("me/notifications", json={"medium": "slack"}),
    ]

    assert list(map(get_error_reason, responses)) == ["invalid_away_until"] * 2 + ["slack_account_not_linked"]


def test_an_escalation_tells_a_role_once_and_grants_nothing(firm, inbox):
    firm.api("admin").put("escalation", json={"after": "1h", "role": "admin"}).raise_for_status()
    call = firm.create_held_call("a")
    firm.create_approved_call("b")
    with travel_forward(minutes=59):
        escalate_undecided_calls()
    assert not AuditEvent.objects.filter(action="call.escalated").exists()

    with travel_forward(minutes=61):
        run_concurrently(escalate_undecided_calls, escalate_undecided_calls)
        send_due_deliveries()

    assert list(AuditEvent.objects.filter(action="call.escalated").values_list("subject_id", flat=True)) == [
        str(call.pk)
    ]
    assert (count_mails(inbox)["admin"], firm.approve(call, "admin").status_code) == (1, 403)


@pytest.mark.timeout(300)
def test_with_both_reviewers_away_the_escalation_survives_a_restart(install, receiver):  # noqa: F811
    channel = {"name": "managers", "kind": "webhook", "url": receiver.url, "secret": "whsec_" + "a" * 32, "events": []}
    with serve_asgi(create_helpdesk(install.url).app) as address:
        sections = {"channels": [channel], "escalation": {"after": "8s", "channel": "managers"}}
        install.apply(Org.standard("acme", address) | sections)
        install.start()
        for who in ("reviewer", "second"):
            set_away(install.api(who), days=1).raise_for_status()
        call_id = install.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Still here.")

        install.kill()
        assert receiver.requests == []
        install.start()
        wait_until(lambda: receiver.requests, 60)

    [event] = (json.loads(body) for body, _ in receiver.requests)
    assert (event["type"], event["data"]["subject"]["id"]) == ("call.escalated", call_id)
