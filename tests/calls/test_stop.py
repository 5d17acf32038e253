from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from calls.models import Call
from catalog.models import Agent
from harness.clients import get_text
from tests.support.dispatch import dispatch_approved_calls


@pytest.mark.parametrize("switch", ["stop", "agents/helpdesk.assistant/stop"])
def test_while_a_switch_is_on_new_writes_are_refused_approved_ones_wait_and_reads_run(acme, helpdesk, switch):
    client, admin = acme.mcp("support"), acme.api("admin")
    call_id = client.ask("helpdesk_reply_to_ticket", ticket_id=1, body="First")
    admin.put(switch, json={"stopped": True}).raise_for_status()
    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

    dispatch_approved_calls(Call.objects.get(pk=call_id))
    assert admin.get("stop").json()["approved_writes"] == 1
    assert "are stopped" in get_text(client.call("helpdesk_reply_to_ticket", ticket_id=1, body="Second"))
    assert not client.call("helpdesk_list_tickets").is_error
    assert helpdesk.tickets[0].replies == []

    admin.put(switch, json={"stopped": False}).raise_for_status()
    with time_machine.travel(timezone.now() + timedelta(minutes=1)):
        dispatch_approved_calls(Call.objects.get(pk=call_id))
    assert Call.objects.get(pk=call_id).state == "succeeded"


def test_the_buttons_stop_and_resume_and_applying_the_file_does_neither(acme):
    admin = acme.pages("admin")
    admin.post("/stop/")
    admin.post("/stop/", {"agent": "helpdesk.assistant"})

    assert acme.apply().changes == []
    assert "admin@example.com stopped them" in admin.get("/stop/").text
    assert Agent.objects.values_list("writes_stopped", "overridden").get(code="helpdesk.assistant") == (True, False)

    admin.post("/stop/", {"resume": ""})
    switches = acme.api("admin").get("stop").json()
    assert (switches["stopped"], switches["stopped_agents"]) == (False, ["helpdesk.assistant"])
