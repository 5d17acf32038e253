"""A call that repeats an expired one, or one whose outcome is unknown."""

import pytest

from accounts.actions.tokens import issue_token
from accounts.models import TokenScope
from calls.models import Call
from harness.bank import request_payment
from harness.clients import create_rest_client, get_state
from tests.approvals.conftest import travel_forward
from tests.support.dispatch import dispatch_approved_calls
from tests.support.periodic_jobs import run_call_jobs

UNKNOWN_WARNING = "An identical call may already have run"


def expire_held_calls():
    with travel_forward(days=4):
        run_call_jobs()


def resubmit_call(firm, call_id):
    return firm.api("support").post(f"calls/{call_id}/ask-again").raise_for_status().json()["id"]


def approve_and_send(firm, call_id):
    call = Call.objects.get(pk=call_id)
    firm.approve(call).raise_for_status()
    dispatch_approved_calls(call)


def test_the_id_of_an_expired_call_leads_to_its_latest_replacement(firm):
    client = firm.mcp("support")
    first_id = client.ask("bank_keyed", ref="a")
    expire_held_calls()
    second_id = resubmit_call(firm, first_id)
    expire_held_calls()
    third_id = resubmit_call(firm, second_id)
    approve_and_send(firm, third_id)

    result = client.call("countersign_get_call", id=first_id)

    assert (get_state(result), result.meta["countersign/call"]["id"]) == ("succeeded", third_id)
    assert result.structured_content == {"paid": "a"}
    assert firm.api("support").get(f"calls/{first_id}/outcome").json()["id"] == third_id
    assert firm.api("support").get(f"approvals/{first_id}").json()["replacement_id"] == third_id
    page = firm.pages("support").get(f"/calls/{first_id}/", follow=True).text
    assert third_id in page
    assert "ask-again" not in page


def test_asking_again_after_the_replacement_ran_makes_no_third_call(firm):
    call = firm.create_held_call()
    expire_held_calls()
    replacement_id = resubmit_call(firm, call.pk)
    approve_and_send(firm, replacement_id)
    firm.api("support").get(f"calls/{replacement_id}/outcome").raise_for_status()

    assert resubmit_call(firm, call.pk) == replacement_id
    assert Call.objects.count() == 2


@pytest.fixture
def unknown_call(firm, bank):
    bank.plan["a"] = ["drop"]
    call = firm.create_approved_call("a", "unsafe", amount=5, pin="1234")
    dispatch_approved_calls(call)
    return call


def repeat_with_another_token(firm, amount=5):
    api = create_rest_client(
        firm.site, issue_token(firm.member("support"), TokenScope.API, label="Another client", by=None)
    )
    return request_payment(api, "a", "unsafe", pin="1234", amount=amount).raise_for_status().json()


def test_the_reviewer_is_warned_of_an_identical_call_whose_outcome_is_unknown(firm, unknown_call):
    repeated_id, different_id = repeat_with_another_token(firm)["id"], repeat_with_another_token(firm, 6)["id"]
    pages, api = firm.pages("reviewer"), firm.api("reviewer")

    assert UNKNOWN_WARNING in pages.get(f"/calls/{repeated_id}/", follow=True).text
    assert UNKNOWN_WARNING not in pages.get(f"/calls/{different_id}/", follow=True).text
    assert pages.get("/approvals/", follow=True).text.count(UNKNOWN_WARNING) == 1
    assert api.get(f"approvals/{repeated_id}").json()["unknown_duplicate_id"] == str(unknown_call.pk)


@pytest.mark.parametrize(("verdict", "has_run"), [("happened", True), ("did_not_happen", False)])
def test_the_warning_follows_the_resolution_of_the_unknown_call(firm, unknown_call, verdict, has_run):
    repeated_id = repeat_with_another_token(firm)["id"]

    firm.api("reviewer").post(f"calls/{unknown_call.pk}/settle", json={"verdict": verdict}).raise_for_status()

    page = firm.pages("reviewer").get(f"/calls/{repeated_id}/", follow=True).text
    assert UNKNOWN_WARNING not in page
    assert ("An identical call already ran" in page) == has_run


def test_an_advance_approval_does_not_cover_a_duplicate_of_an_unknown_call(firm, unknown_call):
    body = {"member": "support@example.com", "tool": "bank.unsafe", "hours": 1}
    firm.api("reviewer").post("advance-approvals", json=body).raise_for_status()

    assert [repeat_with_another_token(firm, amount)["state"] for amount in (5, 6)] == ["held", "succeeded"]
