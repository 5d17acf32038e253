"""Which channel receives an event, what it may contain, and how a receiver's limits are honoured."""

import asyncio
import json
from datetime import timedelta

import pytest
from ruamel.yaml import YAML
from standardwebhooks import Webhook
from starlette.responses import Response

from accounts.audit import build_event
from accounts.models import AuditEvent
from harness.servers import serve_asgi
from notifications.backends.chat import format_chat_message
from notifications.backends.webhook import MAX_CONCURRENT_REQUESTS
from notifications.models import Channel, Delivery, Escalation
from notifications.outbox import create_deliveries
from provisioning.export import export_organization
from tests.notifications.test_delivery import add_channel, receiver  # noqa: F401
from tests.support.errors import get_error_reason, raises_error
from tests.support.slack_fixtures import send_due_deliveries

WEBHOOK_SECRET = "whsec_" + "a" * 32


@pytest.mark.parametrize(
    ("filters", "expected_refs"),
    [
        ({}, ["keyed", "unsafe"]),
        ({"tool_codes": ["bank/key*"]}, ["keyed"]),
        ({"agents": ["bank.clerk"]}, ["keyed", "unsafe"]),
        ({"agents": ["bank.machine"]}, []),
        ({"rules": ["Payments"]}, ["unsafe"]),
        ({"rules": ["Payments"], "tool_codes": ["bank.keyed"]}, []),
    ],
)
def test_a_channel_receives_only_the_calls_that_match_its_filters(firm, receiver, filters, expected_refs):  # noqa: F811
    firm.add_hold_rule(tool_codes=["bank.unsafe"])
    add_channel(firm, receiver, "webhook", "call.held", show_arguments=True, **filters)
    for mode in ("keyed", "unsafe"):
        firm.create_held_call(mode, mode)

    send_due_deliveries()

    assert sorted(json.loads(body)["data"]["arguments"]["ref"] for body, _ in receiver.requests) == expected_refs


@pytest.mark.parametrize("kind", ["chat", "teams", "webhook"])
@pytest.mark.parametrize("show_arguments", [False, True])
def test_values_appear_only_where_allowed_and_secrets_nowhere(firm, receiver, inbox, kind, show_arguments):  # noqa: F811
    add_channel(firm, receiver, kind, "call.held", show_arguments=show_arguments)
    call = firm.create_held_call("order-7 4111111111111111", pin="9731x")

    send_due_deliveries()

    [(body, _)] = receiver.requests
    found = [text.encode() in body for text in (call.link, "order-7", "9731x", "411111111111")]
    assert found == [True, show_arguments, False, False]
    assert ["order-7" in mail.get_content() for mail in inbox] == [False, False]


def test_teams_gets_an_adaptive_card_with_a_link(firm, receiver):  # noqa: F811
    add_channel(firm, receiver, "teams")
    call = firm.create_held_call()

    send_due_deliveries()

    [attachment] = json.loads(receiver.requests[0][0])["attachments"]
    text, actions = attachment["content"]["body"]
    assert (attachment["contentType"], text["inlines"][0]["type"]) == (
        "application/vnd.microsoft.card.adaptive",
        "TextRun",
    )
    assert [(action["type"], action["url"]) for action in actions["actions"]] == [("Action.OpenUrl", call.link)]


@pytest.mark.unit
def test_cut_output_is_marked_and_fits_one_message():
    deliveries = [Delivery(action="run.output", body="Ran.\n" + "&" * 10_000)] * 20

    assert "[cut: 7,000 more characters" in format_chat_message(deliveries[:1])["text"]
    assert len(format_chat_message(deliveries)["text"]) < 40_000


def test_429_pauses_the_whole_channel_and_uses_no_attempt(firm, receiver):  # noqa: F811
    add_channel(firm, receiver, "webhook", "call.held")
    receiver.status, receiver.headers = 429, {"Retry-After": "120"}
    firm.create_held_call("a")
    send_due_deliveries()
    receiver.status = 200
    firm.create_held_call("b")

    send_due_deliveries(timedelta(seconds=100))
    assert len(receiver.requests) == 1
    send_due_deliveries(timedelta(seconds=140))

    assert list(Delivery.objects.values_list("state", "attempts")) == [("delivered", 1)] * 2


def test_410_switches_the_channel_off_and_tells_the_admin(firm, receiver, inbox):  # noqa: F811
    add_channel(firm, receiver, "webhook", "call.held")
    receiver.status = 410
    for ref in ("a", "b"):
        firm.create_held_call(ref)

    for _ in range(2):
        send_due_deliveries()

    assert (len(receiver.requests), Channel.objects.get().active) == (1, False)
    assert ["HTTP 410" in mail.get_content() for mail in inbox if mail["To"] == "admin@example.com"] == [True]
    assert firm.api("admin").patch("channels/webhook", json={"active": True}).json()["disabled_reason"] == ""


def test_a_backlog_is_sent_concurrently_over_reused_connections(acme, django_assert_max_num_queries):
    class SlowReceiver:
        active_count = peak_count = 0
        client_ports = set()

        async def __call__(self, scope, receive, send):
            if scope["type"] == "http":
                self.client_ports.add(scope["client"][1])
                self.active_count += 1
                self.peak_count = max(self.peak_count, self.active_count)
                await asyncio.sleep(0.05)
                self.active_count -= 1
                await Response("ok")(scope, receive, send)

    app, org = SlowReceiver(), acme.row
    with serve_asgi(app) as app.url:
        add_channel(acme, app, "webhook", "organization.changed")
        AuditEvent.objects.bulk_create(build_event("organization.changed", subject=org, by=None) for _ in range(129))
        create_deliveries()
        with django_assert_max_num_queries(30):
            send_due_deliveries()

    assert Delivery.objects.filter(state="delivered").count() == 129
    assert 1 < app.peak_count <= MAX_CONCURRENT_REQUESTS
    assert len(app.client_ports) <= 1 + 2 * MAX_CONCURRENT_REQUESTS


def test_the_file_declares_channels_and_its_export_applies_unchanged(firm, receiver, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SIEM_URL", f"{receiver.url}/private-path")
    monkeypatch.setenv("SIEM_SECRET", WEBHOOK_SECRET)
    siem = {"name": "siem", "kind": "webhook", "url": "${SIEM_URL}", "secret": "${SIEM_SECRET}", "rules": ["Payments"]}
    finance = {"name": "finance", "kind": "slack", "slack_channel": "C0123", "events": ["call.escalated"]}
    firm.add_hold_rule()
    changes = firm.apply(channels=[siem, finance], escalation={"after": "4h", "channel": "finance"})
    call = firm.create_held_call()
    send_due_deliveries()

    [(body, headers)] = receiver.requests
    assert Webhook(WEBHOOK_SECRET).verify(body, headers)["data"]["subject"]["id"] == str(call.pk)
    exported = export_organization(firm.row)
    visible_text = repr([exported, changes.changes, list(AuditEvent.objects.values())])
    assert ("private-path" in visible_text, WEBHOOK_SECRET in visible_text) == (False, False)
    sections = YAML(typ="safe").load(exported)
    assert firm.apply(channels=sections["channels"], escalation=sections["escalation"]).changes == []

    admin = firm.api("admin")
    assert get_error_reason(admin.delete("channels/siem")) == "managed_by_file"
    admin.patch("channels/siem", json={"show_arguments": True}).raise_for_status()
    assert len(admin.get("file-mismatches").json()["items"]) == 1
    firm.apply(channels=[], escalation=None)
    assert not Channel.objects.filter(active=True).exists() and not Escalation.objects.get().active
    admin.delete("channels/finance").raise_for_status()


@pytest.mark.parametrize(
    ("sections", "code"),
    [
        ({"channels": [{"name": "a", "kind": "chat"}]}, "invalid_url"),
        ({"channels": [{"name": "a", "kind": "chat", "url": "${UNSET_CHANNEL_URL}"}]}, "variable_not_set"),
        ({"channels": [{"name": "a", "kind": "webhook", "url": "http://127.0.0.1:9"}]}, "invalid_channel_secret"),
        ({"channels": [{"name": "a", "kind": "slack", "slack_channel": "fin ance"}]}, "invalid_slack_channel"),
        ({"escalation": {"after": "1h", "channel": "missing"}}, "channel_not_found"),
        ({"escalation": {"after": "1h", "role": "admim"}}, "role_not_found"),
    ],
)
def test_an_invalid_entry_is_refused_with_its_location(acme, sections, code):
    with raises_error(code, match=r"acme\.yaml"):
        acme.apply(**sections)
