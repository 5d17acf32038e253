"""The Slack app, with the real slack-sdk against the loopback server."""

import json
from datetime import timedelta

import pytest
import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts.models import AuditEvent
from approvals.models import Decision
from calls.models import Call
from harness.concurrency import run_concurrently, wait_until
from notifications.models import Channel, Delivery, SlackAccount, SlackApp
from notifications.slack import socket_mode
from notifications.slack.interactions import handle_interaction
from notifications.slack.socket_mode import close_connections, enqueue_slack_connections, open_connection
from notifications.tasks import process_audit_events
from tests.support.errors import get_error_reason
from tests.support.slack import APP_TOKEN, BOT_TOKEN, SIGNING_SECRET, get_user_id, iterate_nodes
from tests.support.slack_fixtures import get_interactions_url, link_account, request_link_path, send_due_deliveries

pytestmark = pytest.mark.both_databases

CREDENTIALS = {"http": {"signing_secret": SIGNING_SECRET}, "socket": {"app_token": APP_TOKEN}}
FINANCE = {"name": "finance", "kind": "slack", "slack_channel": "#finance", "tool_codes": ["bank.keyed"]}
GENERAL = {"name": "general", "kind": "slack", "slack_channel": "CGENERAL", "tool_codes": ["bank.unsafe"]}
CARD_NUMBER = "4111111111111111"


def connect_slack(org, slack, transport="http"):
    admin = org.api("admin")
    app = admin.post("slack", json={"bot_token": BOT_TOKEN, **CREDENTIALS[transport]}).raise_for_status().json()
    assert app == {"workspace": "Acme", "transport": transport, "allow_decisions": False}
    admin.patch("slack", json={"allow_decisions": True}).raise_for_status()
    for channel in (FINANCE | {"show_arguments": True}, GENERAL):
        admin.post("channels", json=channel).raise_for_status()
    for who in ("reviewer", "second", "support"):
        link_account(org, slack, who)


@pytest.fixture
def connected(firm, slack):
    connect_slack(firm, slack)
    return firm


@pytest.fixture
def replies(monkeypatch):
    """The texts of the queued replies to refused clicks, for tests without a worker."""
    texts = []
    monkeypatch.setattr("notifications.slack.interactions.enqueue_task", lambda *arguments: texts.append(arguments[-1]))
    return texts


def post_call(org, slack, ref="refund-1", **arguments):
    call = org.create_held_call(ref, **arguments)
    send_due_deliveries()
    return call, slack.messages[-1]


def click_button(org, slack, message, action_id, who, version=-1):
    return slack.post_interaction(get_interactions_url(org), slack.build_click(message, action_id, who, version))


def wait_for_text(message, text):
    wait_until(lambda: send_due_deliveries(timedelta(0)) or text in message.text)


@pytest.mark.parametrize("transport", CREDENTIALS)
def test_two_linked_people_approve_a_refund_in_the_finance_channel(firm, bank, slack, worker, transport):
    firm.change_member("support", roles=["reviewer"])
    firm.apply(tools=[{"code": "bank.keyed", "summary": "Refund {amount} for {ref}"}])
    firm.add_hold_rule(quorum=2)
    connect_slack(firm, slack, transport)
    enqueue_slack_connections()

    def click_approve(who):
        payload = slack.build_click(message, "approve", who)
        if transport == "socket":
            slack.send_envelope(payload)
        else:
            slack.post_interaction(get_interactions_url(firm), payload).raise_for_status()

    call = firm.create_held_call("order-7", amount=250)
    wait_until(lambda: process_audit_events() or slack.get_messages("CFINANCE"))
    [message] = slack.get_messages("CFINANCE")
    assert "Refund 250 for order-7" in message.text

    click_approve("support")
    wait_until(lambda: slack.replies)
    click_approve("reviewer")
    wait_for_text(message, "1 of 2")
    click_approve("second")
    wait_for_text(message, "Sent, and succeeded")

    [(user_id, reply)] = slack.replies
    assert (user_id, "second person" in reply) == (get_user_id("support"), True)
    assert (bank.arrivals, slack.get_messages("CFINANCE"), slack.get_messages("CGENERAL")) == (
        ["order-7"],
        [message],
        [],
    )
    assert list(call.decisions.values_list("member__name", "route")) == [
        ("reviewer@example.com", "slack"),
        ("second@example.com", "slack"),
    ]
    assert AuditEvent.objects.get(action="call.approved").route == "slack"
    assert list(message.get_buttons()) == ["open"]


def test_a_decision_in_the_console_updates_the_message(connected, slack):
    call, message = post_call(connected, slack)

    connected.api("second").post(f"approvals/{call.pk}/reject", json={"reason": "Private reason"}).raise_for_status()
    send_due_deliveries()

    assert ("Rejected by second@example.com" in message.text, "Private reason" in message.text) == (True, False)
    assert list(message.get_buttons()) == ["open"]


def test_a_call_that_is_decided_before_it_is_posted_is_not_posted(connected, slack):
    connected.create_approved_call()

    send_due_deliveries()

    assert slack.get_messages("CFINANCE") == []


def set_tool(**values):
    return lambda org: org.apply(tools=[{"code": "bank.keyed", **values}])


@pytest.mark.parametrize(
    "change",
    [
        lambda org: org.api("admin").patch("slack", json={"allow_decisions": False}),
        lambda org: org.api("admin").patch("channels/finance", json={"show_arguments": False}),
        lambda org: org.api("admin").patch("channels/finance", json={"active": False}),
        lambda org: org.apply(require_second_factor=True),
        lambda org: Call.objects.update(last_ran_at=timezone.now()),
        set_tool(side_effects="destructive"),
        set_tool(secret=["ref"]),
    ],
    ids=["decisions off", "values hidden", "channel off", "second factor", "warning", "destructive", "secret"],
)
def test_a_button_stops_working_once_its_call_needs_the_console(connected, slack, replies, change):
    _, message = post_call(connected, slack)

    change(connected)
    click_button(connected, slack, message, "approve", "reviewer")
    send_due_deliveries()

    assert (Decision.objects.count(), "Decide this call in Countersign" in replies[0]) == (0, True)
    assert list(message.get_buttons()) == ["open"] or not Channel.objects.get(name="finance").active


@pytest.mark.parametrize(
    ("arguments", "hidden_text"),
    [
        ({"pin": "9731x"}, "9731x"),
        ({"ref": f"card {CARD_NUMBER}"}, CARD_NUMBER),
        ({"ref": "x " * 4000 + "end"}, " end"),
        ({"ref": "a\u202eb"}, "\u202e"),
        ({f"key{index}": f"value{index}" for index in range(70)}, "value69"),
    ],
    ids=["secret", "sensitive data", "long", "invisible", "many"],
)
def test_a_call_whose_arguments_are_not_all_shown_gets_only_a_link(connected, slack, arguments, hidden_text):
    call, message = post_call(connected, slack, **arguments)

    assert (message.channel, hidden_text in message.text) == ("CFINANCE", False)
    assert {name: button["url"] for name, button in message.get_buttons().items()} == {"open": call.link}


def test_a_call_to_a_new_destination_gets_only_a_link(connected, slack):
    _, message = post_call(connected, slack, "stranger@example.org")

    assert ("it has a warning" in message.text, list(message.get_buttons())) == (True, ["open"])


def test_a_call_with_review_context_gets_only_a_link(acme, slack):
    connect_slack(acme, slack)
    acme.api("admin").patch("channels/finance", json={"tool_codes": []}).raise_for_status()
    acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")

    send_due_deliveries()

    assert ("shown context" in slack.messages[-1].text, list(slack.messages[-1].get_buttons())) == (True, ["open"])


def test_a_channel_without_values_shows_the_summary_without_them(connected, slack):
    connected.apply(tools=[{"code": "bank.unsafe", "summary": "Refund {ref}"}])

    _, message = post_call(connected, slack, "order-7", mode="unsafe")

    assert (message.channel, "Refund <ref>" in message.text, "order-7" in message.text) == ("CGENERAL", True, False)


def test_markup_in_an_argument_is_only_in_literal_elements(connected, slack):
    connected.apply(tools=[{"code": "bank.keyed", "summary": "Refund {ref}"}])

    _, message = post_call(connected, slack, "<!channel> *now*")

    nodes = [node for node in iterate_nodes(message.versions[0]) if "<!channel>" in json.dumps(node.get("text"))]
    assert [node.get("type") for node in nodes] == ["text", "text"]


def test_a_bad_or_replayed_request_decides_nothing(connected, slack, replies):
    _, message = post_call(connected, slack)
    url, payload = get_interactions_url(connected), slack.build_click(message, "approve", "admin")
    old_payload = slack.build_click(message, "approve", "reviewer")
    old_payload["actions"][0]["action_ts"] = "1700000000.000001"
    slack.post_interaction(url, payload).raise_for_status()  # refused, because the admin has not linked an account
    connected.change_member("admin", roles=["admin", "reviewer"])
    link_account(connected, slack, "admin")

    responses = [
        slack.post_interaction(url, slack.build_click(message, "approve", "reviewer"), secret="another"),
        slack.post_interaction(url, slack.build_click(message, "approve", "reviewer"), age_seconds=301),
        slack.post_interaction(url, payload),
        slack.post_interaction(url, old_payload),
        slack.post_interaction(url, {"type": "block_actions", "actions": []}),
    ]

    assert [(response.status_code, response.json()["error"]["code"]) for response in responses] == [
        (401, "invalid_slack_signature"),
        (401, "invalid_slack_signature"),
        (409, "slack_click_replayed"),
        (409, "slack_click_expired"),
        (422, "invalid_slack_payload"),
    ]
    assert (Decision.objects.count(), len(replies), "not linked" in replies[0]) == (0, 1, True)


def test_a_suspended_member_and_another_workspace_decide_nothing(connected, slack, replies):
    _, message = post_call(connected, slack)
    connected.api("admin").post("members/second@example.com/suspend").raise_for_status()

    click_button(connected, slack, message, "reject", "second")
    slack.team_id = "T0OTHER"
    click_button(connected, slack, message, "reject", "reviewer")

    assert (Decision.objects.count(), "suspended" in replies[0], "not linked" in replies[1]) == (0, True, True)


def test_a_button_of_an_earlier_revision_decides_nothing(connected, slack, replies):
    call, message = post_call(connected, slack, amount=5)
    Call.objects.update(arguments_text=json.dumps({"ref": "refund-1", "amount": 500}), edit_count=1)

    click_button(connected, slack, message, "approve", "reviewer", version=0)
    send_due_deliveries()

    assert (call.decisions.filter(route="slack").count(), "has changed" in replies[0]) == (0, True)
    assert ("500" in message.text, list(message.get_buttons())) == (True, ["open"])


def test_an_edit_updates_the_message_and_invalidates_its_buttons(connected, slack, replies):
    connected.apply(tools=[{"code": "bank.keyed", "editable": ["amount"]}])
    connected.apply(approval_policy={"second_person": True})
    call, message = post_call(connected, slack, amount=5)
    body = {"arguments": {"ref": "refund-1", "amount": 731}, "revision": 1}

    connected.api("second").post(f"approvals/{call.pk}/approve", json=body).raise_for_status()
    send_due_deliveries()

    assert ("731" in message.text, "Warning: Edited" in message.text) == (True, True)
    assert list(message.get_buttons()) == ["open"]
    for action_id in ("approve", "reject"):
        click_button(connected, slack, message, action_id, "reviewer", version=0)
    assert ["has changed" in reply for reply in replies] == [True, True]
    assert (Call.objects.get().state, call.decisions.count()) == ("held", 0)


def test_a_response_url_in_a_click_is_never_requested(connected, slack, worker):
    _, message = post_call(connected, slack)
    payload = slack.build_click(message, "approve", "support") | {"response_url": f"{slack.api_url}response_url"}

    slack.post_interaction(get_interactions_url(connected), payload).raise_for_status()

    wait_until(lambda: slack.replies)
    assert "response_url" not in slack.calls


def test_rejecting_a_sampled_call_locks_the_organization_before_the_call(connected, slack):
    if not connection.features.has_select_for_update:
        pytest.skip("SQLite has no row locks")
    _, message = post_call(connected, slack)
    Call.objects.update(is_sampled=True)

    with CaptureQueriesContext(connection) as queries:
        handle_interaction(SlackApp.objects.get(), slack.build_click(message, "reject", "reviewer"))

    locking_queries = [query["sql"] for query in queries if query["sql"].endswith(" UPDATE")]
    assert 'FROM "accounts_organization"' in locking_queries[0]
    assert Call.objects.get().state == "rejected"


def test_a_double_click_counts_once(connected, slack, replies):
    connected.add_hold_rule(quorum=2)
    call, message = post_call(connected, slack)

    run_concurrently(*[lambda: click_button(connected, slack, message, "approve", "reviewer")] * 2)

    assert (call.decisions.count(), Call.objects.get().state, len(replies)) == (1, "held", 1)


def test_a_link_button_is_acknowledged_without_a_reply(connected, slack, replies):
    _, message = post_call(connected, slack)

    assert (click_button(connected, slack, message, "open", "admin").status_code, replies) == (200, [])


def test_a_link_works_only_for_its_member_and_for_15_minutes(connected, slack):
    path, admin = request_link_path(connected, slack, "admin"), connected.pages("admin")

    connected.pages("robot").post(path)
    assert admin.get(path).context["slack_user_id"] == get_user_id("admin")
    with time_machine.travel(timezone.now() + timedelta(minutes=16)):
        admin.post(path)

    assert not SlackAccount.objects.filter(slack_user_id=get_user_id("admin")).exists()


def test_removing_a_member_or_changing_the_workspace_deletes_links(connected, slack):
    admin = connected.api("admin")
    admin.delete("members/second@example.com").raise_for_status()
    admin.post("slack", json={"bot_token": BOT_TOKEN, "app_token": APP_TOKEN}).raise_for_status()
    assert SlackAccount.objects.count() == 2

    slack.team_id = "T0OTHER"
    app = admin.post("slack", json={"bot_token": BOT_TOKEN, "app_token": APP_TOKEN}).json()

    assert (SlackAccount.objects.count(), app["allow_decisions"]) == (0, False)


@pytest.mark.parametrize(
    ("credentials", "reason"),
    [
        ({"bot_token": BOT_TOKEN}, "invalid_slack_credentials"),
        ({"bot_token": APP_TOKEN, "app_token": BOT_TOKEN}, "invalid_slack_credentials"),
        ({"bot_token": "xoxb-wrong", "app_token": APP_TOKEN}, "slack_request_failed"),
        ({"bot_token": BOT_TOKEN, "app_token": "xapp-wrong"}, "slack_request_failed"),
    ],
)
def test_wrong_credentials_are_not_stored(acme, slack, credentials, reason):
    assert get_error_reason(acme.api("admin").post("slack", json=credentials)) == reason
    assert not SlackApp.objects.exists()


def test_the_http_manifest_names_the_endpoint(acme):
    settings = acme.api("admin").get("slack/manifest", params={"transport": "http"}).json()["settings"]

    assert (settings["interactivity"]["request_url"], settings["socket_mode_enabled"]) == (
        get_interactions_url(acme),
        False,
    )


def test_a_rate_limit_is_waited_out_and_an_outage_is_retried(connected, slack):
    slack.faults["chat.postMessage"] = [
        (429, {"ok": False, "error": "ratelimited"}, {"Retry-After": "60"}),
        (503, "", {}),
    ]
    for ref in ("a", "b"):
        connected.create_held_call(ref)
    slack.calls.clear()

    for seconds in (0, 50):
        send_due_deliveries(timedelta(seconds=seconds))
    assert slack.calls == ["chat.postMessage"]
    for seconds in (70, 80):
        send_due_deliveries(timedelta(seconds=seconds))

    assert len(slack.get_messages("CFINANCE")) == 2
    assert sorted(Delivery.objects.values_list("attempts", flat=True)) == [1, 2]


def test_a_deleted_slack_channel_is_switched_off(connected, slack):
    slack.channels.remove("CFINANCE")

    post_call(connected, slack)

    channel = connected.api("admin").get("channels/finance").json()
    assert (channel["active"], "channel_not_found" in channel["disabled_reason"]) == (False, True)


def test_a_member_who_chooses_slack_gets_a_direct_message_without_values(connected, slack, inbox):
    connected.api("reviewer").patch("me/notifications", json={"medium": "slack"}).raise_for_status()

    call, _ = post_call(connected, slack, "order-7")

    text = slack.get_messages(get_user_id("reviewer"))[-1].text
    assert (call.link in text, "order-7" in text) == (True, False)
    assert [mail["To"] for mail in inbox] == ["second@example.com"]


def test_one_socket_is_open_and_follows_slack_and_the_settings(firm, slack, monkeypatch):
    monkeypatch.setattr(socket_mode, "MAX_RENEWAL_INTERVAL_SECONDS", 0.1)
    connect_slack(firm, slack, "socket")
    app_id = SlackApp.objects.get().pk
    _, message = post_call(firm, slack)
    slack.calls.clear()

    run_concurrently(lambda: open_connection(app_id), lambda: open_connection(app_id))
    wait_until(lambda: slack.sockets)
    assert slack.calls == ["apps.connections.open"]

    [first_socket] = slack.sockets
    first_socket.send(json.dumps({"type": "disconnect", "reason": "refresh_requested"}))
    wait_until(lambda: slack.sockets and slack.sockets[-1] is not first_socket)
    slack.send_envelope(slack.build_click(message, "reject", "reviewer"))
    assert Call.objects.get().state == "rejected"

    close_connections()
    wait_until(lambda: not slack.sockets)
    open_connection(app_id)
    wait_until(lambda: slack.sockets)
    firm.api("admin").delete("slack").raise_for_status()
    wait_until(lambda: not slack.sockets)
