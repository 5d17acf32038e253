import json

import httpx2
import pytest

from calls.models import Call
from catalog.actions.grants import disable_agent, enable_agent, opt_in, opt_out
from catalog.models import Agent
from harness.clients import McpClient, get_state, get_text

pytestmark = pytest.mark.both_databases

REPLY = {"ticket_id": 1, "body": "On its way."}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_read_runs_and_is_recorded_without_its_result(acme, mode):
    result = acme.mcp("member", mode=mode).call("helpdesk_list_tickets", status="open")

    assert [ticket["subject"] for ticket in json.loads(get_text(result))["tickets"]] == ["Late parcel"]
    call = Call.objects.get()
    assert (call.state, call.agent, call.arguments) == ("succeeded", "helpdesk.assistant", {"status": "open"})
    assert call.result is None


def test_each_organization_gets_only_its_own_rows(acme, globex):
    results = [org.mcp("member").call("helpdesk_list_tickets").structured_content for org in (acme, globex)]

    assert [[ticket["id"] for ticket in result["tickets"]] for result in results] == [[1], [2]]


def test_the_listing_holds_only_what_the_member_could_complete(acme):
    reads = {"helpdesk_list_tickets", "helpdesk_get_ticket"}

    assert acme.mcp("reviewer").tools().keys() == set()
    assert acme.mcp("member").tools().keys() == reads
    assert acme.mcp("support").tools().keys() == reads | {
        "helpdesk_reply_to_ticket",
        "helpdesk_refund_order",
        "countersign_get_call",
    }


def test_a_member_without_the_permission_is_refused_by_its_name(acme):
    result = acme.mcp("member").call("helpdesk_reply_to_ticket", **REPLY)

    assert result.is_error
    assert "helpdesk.ticket.reply" in get_text(result)
    assert Call.objects.values_list("state", "gate").get() == ("refused", "permission")


def test_a_revocation_holds_on_the_very_next_call(acme):
    client = acme.mcp("member")
    assert not client.call("helpdesk_list_tickets").is_error

    disable_agent(Agent.objects.get(code="helpdesk.assistant"), by=acme.member("admin"))

    assert "is not enabled" in get_text(client.call("helpdesk_list_tickets"))


def test_arguments_that_break_the_schema_are_refused_by_field_and_not_held(acme):
    result = acme.mcp("support").call("helpdesk_reply_to_ticket", ticket_id="one")

    assert 'ticket_id: the value is not of type "integer"' in get_text(result)
    assert '"body" is a required property' in get_text(result)
    assert Call.objects.get().state == "refused"


def test_a_write_is_held_and_repeating_it_joins_the_same_call(acme, helpdesk):
    client = acme.mcp("support")
    first = client.call("helpdesk_reply_to_ticket", **REPLY)
    again = client.call("helpdesk_reply_to_ticket", **dict(reversed(REPLY.items())))

    assert (first.is_error, get_state(first)) == (False, "held")
    assert again.meta["countersign/call"] == first.meta["countersign/call"]
    assert helpdesk.tickets[0].replies == []


def test_repeating_a_call_collects_its_outcome_once(acme, helpdesk, worker):
    client = acme.mcp("support")
    call_id = client.ask("helpdesk_reply_to_ticket", **REPLY)
    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

    collected = client.call("helpdesk_reply_to_ticket", **REPLY)

    assert collected.structured_content == {"ticket_id": 1, "replies": 1}
    assert client.ask("helpdesk_reply_to_ticket", **REPLY) != call_id
    assert helpdesk.tickets[0].replies == [{"author": "support@example.com", "body": "On its way."}]


def test_get_call_answers_only_the_member_who_asked(acme):
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", **REPLY)

    assert get_text(acme.mcp("admin").call("countersign_get_call", id=call_id)) == f"You have no call {call_id}."


def test_a_write_under_auto_runs_at_once(acme, helpdesk):
    agent = Agent.objects.get(code="helpdesk.autoresponder")
    enable_agent(agent, ["helpdesk.reply_to_ticket"], by=acme.member("admin"))
    opt_in(acme.member("support"), agent, by=acme.member("support"))
    assert get_state(acme.mcp("support").call("helpdesk_reply_to_ticket", **REPLY)) == "held"

    opt_out(acme.member("support"), Agent.objects.get(code="helpdesk.assistant"), by=acme.member("support"))
    result = acme.mcp("support").call("helpdesk_reply_to_ticket", ticket_id=1, body="Received.")

    assert get_state(result) == "succeeded"
    assert [reply["body"] for reply in helpdesk.tickets[0].replies] == ["Received."]


def test_each_scope_opens_only_its_own_door(acme, site):
    def get_status(path, scope):
        headers = {"Authorization": f"Bearer {acme.token('admin', scope)}"}
        return httpx2.get(site + path, headers=headers, trust_env=False).status_code

    assert (get_status("/mcp", "api"), get_status("/api/v1/calls", "mcp"), get_status("/api/v1/calls", "api")) == (
        401,
        401,
        200,
    )
    assert McpClient(site, acme.token("admin", "mcp")).tools()
