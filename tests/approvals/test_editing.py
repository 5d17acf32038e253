"""Edit, then approve: revisions, their checks, and who is told."""

import json

import pytest

from accounts.models import AuditEvent
from calls.models import Call
from gateway.responses import build_call_response
from harness.bank import request_payment
from runs.execution import _build_outcome_body
from runs.models import Entry
from tests.approvals.conftest import get_call_state
from tests.approvals.test_repeated_calls import expire_held_calls
from tests.support.dispatch import dispatch_approved_calls
from tests.support.errors import get_error_reason


@pytest.fixture
def firm(firm):
    members = [*firm.file["members"], {"email": "third@example.com", "roles": ["reviewer", "auditor"]}]
    firm.apply(tools=[{"code": "bank.keyed", "editable": ["amount"]}], members=members)
    return firm


def edit_call(firm, call, who="reviewer", body=None, **changes):
    body = {"arguments": call.arguments | changes, **(body or {})}
    return firm.api(who).post(f"approvals/{call.pk}/approve", json=body)


def get_outcome_text(firm, call):
    content = firm.api("support").get(f"calls/{call.pk}/outcome").json()["result"]["content"]
    return "\n".join(item["text"] for item in content)


def test_an_edited_call_runs_once_with_the_edit_and_both_revisions_are_reported(firm, bank):
    call = firm.create_held_call(amount=50, pin="open-sesame")

    response = edit_call(firm, call, amount=5, body={"reason": "One zero too many."}).json()

    assert (response["state"], response["revision"], response["arguments"]["amount"]) == ("approved", 2, 5)
    dispatch_approved_calls(call)
    repeated = request_payment(firm.api("support"), "a", amount=50, pin="open-sesame").json()
    assert (repeated["id"], bank.arrivals) == (str(call.pk), ["a"])
    assert bank.bodies["a"] == {"ref": "a", "amount": 5, "pin": "open-sesame"}
    outcome = get_outcome_text(firm, call)
    assert "reviewer@example.com edited this call (revision 2), and changed amount from 50 to 5." in outcome
    assert outcome.count("One zero too many.") == 1
    page = firm.pages("support").get(call.get_absolute_url()).text
    assert "<del>50</del>" in page and "<ins>5</ins>" in page
    export = firm.api("third").get("exports/writes").text
    [row] = map(json.loads, export.splitlines())
    [edit] = row["edits"]
    assert (edit["member"], edit["previous_arguments"]["amount"]) == ("reviewer@example.com", 50)
    assert (row["arguments"]["amount"], row["decisions"][0]["revision"]) == (5, 2)
    assert "open-sesame" not in export + outcome + page
    assert AuditEvent.objects.filter(action="call.edited").count() == 1


def test_a_refused_edit_changes_nothing(firm):
    firm.apply(rules=[{"name": "Cap", "tool_codes": ["bank.*"], "effect": "deny", "when": "args.amount > 100"}])
    call = firm.create_held_call(amount=1)

    for changes, code in [
        ({"ref": "b"}, "argument_not_editable"),
        ({"pin": "added"}, "argument_not_editable"),
        ({"amount": True}, "edit_refused"),
        ({"amount": 101}, "edit_refused"),
    ]:
        response = edit_call(firm, call, **changes)
        assert (response.status_code, get_error_reason(response)) == (422, code)
    assert edit_call(firm, call, "support", amount=2).status_code == 403

    call = Call.objects.get()
    assert (call.state, call.revision, call.arguments["amount"], call.decisions.count()) == ("held", 1, 1, 0)
    assert edit_call(firm, call, amount=1.0).json()["revision"] == 1


def test_an_edit_into_a_quorum_voids_approvals_and_excludes_the_editor(firm):
    firm.add_hold_rule(when="args.amount > 50", quorum=2)
    small, large = firm.create_held_call("a", amount=5), firm.create_held_call("b", amount=60)
    firm.approve(large, "second").raise_for_status()

    for call in (small, large):
        assert edit_call(firm, call, amount=70).json()["state"] == "held"
        assert get_error_reason(firm.approve(call)) == "not_decider"
        assert firm.approve(call, "third").json()["state"] == "held"
        assert firm.approve(call, "second").json()["state"] == "approved"


def test_an_editor_is_not_the_second_person_and_a_stale_screen_decides_nothing(firm):
    firm.apply(approval_policy={"second_person": True})
    call, pages = firm.create_held_call(amount=5), firm.pages("second")
    assert edit_call(firm, call, amount=6).json()["state"] == "held"

    for action in ("approve", "reject"):
        response = firm.api("second").post(f"approvals/{call.pk}/{action}", json={"revision": 1})
        assert get_error_reason(response) == "stale_revision"
    assert get_error_reason(edit_call(firm, call, "second", {"revision": 1}, amount=7)) == "stale_revision"
    pages.post(f"/calls/{call.pk}/approve/", {"revision": 1, "warnings": "edited"})
    pages.post("/approvals/decide/", {"verdict": "approve", "ids": [call.pk]})
    firm.api("second").post("approvals", json={"verdict": "approve", "ids": [str(call.pk)]})
    assert get_call_state(call) == "held"

    pages.post(f"/calls/{call.pk}/approve/", {"revision": 2, "warnings": "edited"})
    assert get_call_state(call) == "approved"


def test_an_edit_is_checked_against_later_calls_and_replaces_its_amount_in_the_window(firm):
    window = {"sum": "args.amount", "within": "1h", "over": 100}
    firm.apply(rules=[{"name": "Budget", "tool_codes": ["bank.*"], "effect": "deny", "window": window}])
    first = firm.create_held_call("a", amount=10)
    firm.create_held_call("b", amount=60)

    assert get_error_reason(edit_call(firm, first, amount=41)) == "edit_refused"
    assert edit_call(firm, first, amount=30).json()["state"] == "approved"

    assert request_payment(firm.api("support"), "c", amount=11).status_code == 403
    firm.create_held_call("d", amount=10)


def test_the_edit_page_keeps_invalid_input_and_approves_valid_input(firm):
    call, pages = firm.create_held_call(amount=5), firm.pages("reviewer")
    path = f"/calls/{call.pk}/edit/"

    page = pages.post(path, {"argument_0": "five", "revision": 1}).text
    assert "Enter a number." in page and 'value="five"' in page
    assert firm.pages("support").get(path).status_code == 302

    pages.post(path, {"argument_0": "4.5", "revision": 1})
    call = Call.objects.get()
    assert (call.state, call.arguments) == ("approved", {"ref": "a", "amount": 4.5})


def test_the_agent_receives_the_note_of_an_approval(firm):
    call = firm.create_held_call()

    firm.pages("reviewer").post(f"/calls/{call.pk}/approve/", {"reason": "Quote the invoice next time."})
    dispatch_approved_calls(call)

    assert "Note from reviewer@example.com: Quote the invoice next time." in get_outcome_text(firm, call)


def test_a_note_is_not_part_of_the_value_that_a_later_step_references(firm):
    call = firm.create_held_call()
    call.state, call.result = "succeeded", {"content": [{"type": "text", "text": '{"id": 7}'}]}
    call.approval_notes = [{"member": "reviewer@example.com", "text": "Fine."}]

    body = _build_outcome_body(Entry(body={}), None, build_call_response(call), keep_value=True)

    assert body["value"] == {"id": 7}
    assert "Fine." in body["text"]


def test_an_expired_edit_cannot_be_resubmitted_without_its_editor(firm):
    firm.apply(rules=[{"name": "Two", "tool_codes": ["bank.*"], "effect": "hold", "quorum": 2}])
    call = firm.create_held_call(amount=50)
    edit_call(firm, call, amount=5).raise_for_status()
    expire_held_calls()

    response = firm.api("support").post(f"calls/{call.pk}/ask-again")

    assert (response.status_code, get_error_reason(response), Call.objects.count()) == (409, "call_edited", 1)
