from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from approvals.actions import expire_call
from approvals.dispatcher import claim_next_call
from calls.ledger import enqueue_dispatch
from calls.models import Call
from harness.clients import McpClient, create_rest_client, get_state, get_text
from harness.concurrency import run_concurrently
from runs.engine import advance_run
from tests.schedules.test_scheduler import REPLIES
from tests.support.errors import get_error_reason
from tests.support.provider import script_tool_calls

pytestmark = pytest.mark.both_databases

REPLY = {"ticket_id": 1, "body": "On its way."}


def create_held_call(acme, **arguments):
    return acme.mcp("support").ask("helpdesk_reply_to_ticket", **REPLY | arguments)


def test_a_rejection_reaches_the_agent_with_its_reason(acme, helpdesk):
    call_id = create_held_call(acme)
    acme.api("reviewer").post(f"approvals/{call_id}/reject", json={"reason": "Too curt."}).raise_for_status()

    result = acme.mcp("support").call("countersign_get_call", id=call_id)

    assert (result.is_error, get_state(result)) == (True, "rejected")
    assert "Too curt." in get_text(result)
    assert helpdesk.tickets[0].replies == []


def test_only_a_reviewer_of_that_organization_decides(acme, globex, decision_route):
    path = f"approvals/{create_held_call(acme)}/approve"
    unauthorized_clients = [acme.api("admin"), acme.api("support"), acme.api("member"), globex.api("reviewer")]

    # REST hides a call from those who cannot see it. In Slack they have already seen its message.
    expected_statuses = [403, 403, 404, 404] if decision_route == "rest" else [403] * 4
    assert [api.post(path).status_code for api in unauthorized_clients] == expected_statuses
    assert Call.objects.get().state == "held"


def test_other_arguments_after_an_approval_need_a_new_approval(acme, helpdesk, worker):
    approved = create_held_call(acme)
    acme.api("reviewer").post(f"approvals/{approved}/approve").raise_for_status()

    assert create_held_call(acme, body="On its way!") != approved
    assert get_state(acme.mcp("support").call("countersign_get_call", id=approved)) == "succeeded"
    assert [reply["body"] for reply in helpdesk.tickets[0].replies] == ["On its way."]


def test_racing_decisions_have_one_outcome_and_the_others_are_told_which(acme):
    reviewer, second = acme.api("reviewer"), acme.api("second")
    for round_number in range(5):
        call_id = create_held_call(acme, body=f"Round {round_number}")
        call = Call.objects.get(pk=call_id)

        *responses, _ = run_concurrently(
            lambda: reviewer.post(f"approvals/{call_id}/approve"),
            lambda: reviewer.post(f"approvals/{call_id}/approve"),
            lambda: second.post(f"approvals/{call_id}/reject"),
            lambda: expire_call(call),
        )

        outcome = Call.objects.get(pk=call_id).state
        conflicts = [response for response in responses if response.status_code != 200]
        assert len(conflicts) == (3 if outcome == "expired" else 2)
        assert all(
            conflict.status_code == 409 and outcome in conflict.json()["error"]["message"] for conflict in conflicts
        )
        assert {get_error_reason(conflict) for conflict in conflicts} == {"call_already_decided"}
        assert call.decisions.count() == 3 - len(conflicts)


@pytest.mark.usefixtures("decision_route")
def test_a_call_past_its_time_cannot_be_approved_even_before_the_sweep(acme):
    call_id, reviewer = create_held_call(acme), acme.api("reviewer")

    with time_machine.travel(timezone.now() + timedelta(hours=73)):
        response = reviewer.post(f"approvals/{call_id}/approve")

    assert (response.status_code, Call.objects.get().state) == (409, "expired")


def test_a_task_delivered_again_has_one_effect(acme, helpdesk, worker):
    # The idempotency key would mask a second request, so count the requests that reach the app.
    arrivals, authenticate = [], helpdesk.authenticate_caller
    helpdesk.authenticate_caller = lambda request: arrivals.append(request.url.path) or authenticate(request)
    call_id = create_held_call(acme)
    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

    for _ in range(5):
        enqueue_dispatch(acme.row.pk, "helpdesk")
    assert get_state(acme.mcp("support").call("countersign_get_call", id=call_id)) == "succeeded"
    assert claim_next_call(acme.row.pk, "helpdesk") is None

    assert arrivals == ["/tickets/1/replies"]


@pytest.mark.usefixtures("decision_route")
def test_whoever_issued_a_service_accounts_token_is_no_second_person_for_it(acme, provider):
    provider.bind(acme)
    admin = acme.api("admin")
    admin.patch("organization", json={"second_person": True}).raise_for_status()
    admin.patch("agents/helpdesk.assistant", json={"expose_to_workflow": True}).raise_for_status()
    admin.put("members/admin@example.com/roles/reviewer").raise_for_status()
    admin.put("members/briefings/roles/admin").raise_for_status()

    def issue_secret(api, scope):
        return api.post("tokens", json={"label": "Script", "scope": scope, "member": "briefings"}).json()["secret"]

    script = create_rest_client(acme.site, issue_secret(admin, "api"))
    body = {"agent": "helpdesk.assistant", "tool": "helpdesk.reply_to_ticket", "arguments": REPLY}
    script.post("calls", json=body).raise_for_status()
    for secret in (issue_secret(admin, "mcp"), issue_secret(script, "mcp")):
        McpClient(acme.site, secret).ask("helpdesk_reply_to_ticket", **REPLY)
    provider.script(script_tool_calls("helpdesk_reply_to_ticket", **REPLY))
    advance_run(script.post("agents/helpdesk.assistant/runs", json={"prompt": "Reply."}).json()["id"])
    script.post("standing-agents", json=REPLIES).raise_for_status()
    advance_run(acme.api("operator").post("standing-agents/briefing/runs").json()["id"])

    paths = [f"approvals/{call.pk}/approve" for call in Call.objects.filter(state="held")]
    assert [admin.post(path).status_code for path in paths] == [403] * 5
    assert [acme.api("reviewer").post(path).status_code for path in paths] == [200] * 5
    host_token_call_id = acme.mcp("briefings").ask("helpdesk_reply_to_ticket", **REPLY)
    assert admin.post(f"approvals/{host_token_call_id}/approve").status_code == 200


def test_a_service_account_is_not_listed_a_write_that_only_its_tokens_issuer_could_approve(acme):
    admin = acme.api("admin")
    admin.patch("organization", json={"second_person": True}).raise_for_status()
    admin.put("members/admin@example.com/roles/reviewer").raise_for_status()
    for other in ("reviewer", "second"):
        admin.delete(f"members/{other}@example.com/roles/reviewer").raise_for_status()
    secret = admin.post("tokens", json={"label": "Script", "scope": "mcp", "member": "briefings"}).json()["secret"]

    assert "helpdesk_reply_to_ticket" not in McpClient(acme.site, secret).tools()
    assert "helpdesk_reply_to_ticket" in acme.mcp("briefings").tools()  # the host's token has no issuer


def test_the_queue_is_narrowed_by_any_spelling_of_a_tool_or_a_member(acme):
    call_id, filters = create_held_call(acme), {"tool": "helpdesk/reply_to_ticket", "member": "Support@example.com"}

    assert [call["id"] for call in acme.api("reviewer").get("approvals", params=filters).json()["items"]] == [call_id]
