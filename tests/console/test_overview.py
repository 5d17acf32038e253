import pytest

from accounts.actions.organizations import create_first_account
from tests.schedules.test_scheduler import BRIEFING

pytestmark = pytest.mark.both_databases


def get_attention_kinds(pages):
    return {item.kind for item in pages.get("/").context["attention_items"]}


def get_result_urls(pages, text):
    response = pages.get("/search/", {"q": text})
    return [response.url] if response.status_code == 302 else [result.url for result in response.context["results"]]


def test_each_role_is_shown_what_needs_it(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("operator").patch("standing-agents/briefing/schedule", json={"cron": "5 13 * * *"}).raise_for_status()
    acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")

    assert get_attention_kinds(acme.pages("reviewer")) == {"Waiting"}
    assert get_attention_kinds(acme.pages("operator")) == {"Down", "Finding"}
    assert get_attention_kinds(acme.pages("admin")) == {"Down", "Finding", "Not enabled"}
    assert get_attention_kinds(acme.pages("member")) == set()


def test_a_new_organization_is_led_to_its_first_server(client):
    client.force_login(create_first_account("owner@example.com", "a long passphrase", "Acme"))

    assert client.get("/", follow=True).context["next_step"].url == "/o/acme/servers/-/add/"


def test_the_checklist_goes_and_the_charts_come_with_the_first_approval(acme):
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    acme.mcp("support").call("helpdesk_list_tickets")
    assert acme.pages("admin").get("/").context["next_step"].title == "Approve a first write"

    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

    context = acme.pages("admin").get("/").context
    outcomes, waits, _ = context["charts"]
    assert context["steps"] == []
    assert {bar.label: bar.figure for bar in outcomes.bars} == {"Approved": "1", "Succeeded": "1"}
    assert sum(int(bar.figure) for bar in waits.bars) == 1


def test_search_finds_only_what_the_member_could_open(acme, globex):
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    admin, member, call = acme.pages("admin"), acme.pages("member"), f"/o/acme/calls/{call_id}/"

    assert get_result_urls(admin, " SEND reply ") == ["/o/acme/tools/helpdesk.reply_to_ticket/", call]
    assert get_result_urls(member, "helpdesk/reply") == ["/o/acme/tools/helpdesk.reply_to_ticket/"]
    assert get_result_urls(member, "autorespond") == ["/o/acme/agents/helpdesk.autoresponder/"]
    assert get_result_urls(admin, "auditor@") == [f"/o/acme/members/{acme.member('auditor').pk}/"]
    assert get_result_urls(admin, call_id) == [call]
    assert (
        get_result_urls(member, "auditor@")
        == get_result_urls(member, call_id)
        == get_result_urls(globex.pages("admin"), call_id)
        == []
    )
