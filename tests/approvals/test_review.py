"""Quorum, cancellation, resubmission, resolution, advance approvals, and what each member can see."""

from dataclasses import replace
from uuid import uuid4

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.models import AuditEvent
from calls.models import Call
from core.event_loop import run_coroutine
from gateway.invoke import collect_outcome
from harness.bank import request_payment
from tests.approvals.conftest import get_call_state, travel_forward
from tests.support.dispatch import dispatch_approved_calls
from tests.support.errors import get_error_reason
from tests.support.periodic_jobs import run_call_jobs


def get_error_message(response):
    return response.json()["error"]["message"]


def create_unknown_call(firm, bank, ref="a", **options):
    bank.plan[ref] = ["drop"]
    call = firm.create_approved_call(ref, "unsafe", **options)
    dispatch_approved_calls(call)
    assert get_call_state(call) == "unknown"
    return call


def resolve_call(firm, call, verdict, who="reviewer", **options):
    return firm.api(who).post(f"calls/{call.pk}/settle", json={"verdict": verdict, **options})


def create_advance_approval(firm, who="reviewer", **options):
    body = {"member": "support@example.com", "tool": "bank.keyed", "hours": 1, **options}
    return firm.api(who).post("advance-approvals", json=body)


@pytest.mark.usefixtures("decision_route")
def test_a_quorum_shows_how_far_it_is_and_who_is_awaited(firm):
    firm.add_hold_rule(quorum=2)
    call = firm.create_held_call()

    assert firm.approve(call).json()["state"] == "held"

    page = firm.pages("support").get(call.get_absolute_url()).text
    assert "1 of 2 approvals" in page
    assert "Waiting for second@example.com." in page
    assert "1 of 2 approvals" in firm.pages("second").get("/approvals/").text
    [hold] = firm.api("support").get(f"approvals/{call.pk}").json()["holds"]
    assert (hold["approved"], hold["awaited"]) == (["reviewer@example.com"], ["second@example.com"])
    assert firm.approve(call, "second").json()["state"] == "approved"


@pytest.mark.usefixtures("decision_route")
def test_a_second_person_is_needed_on_every_route(firm):
    firm.apply(approval_policy={"second_person": True})
    call, api, pages = firm.create_held_call(who="reviewer"), firm.api("reviewer"), firm.pages("reviewer")

    assert get_error_reason(firm.approve(call)) == "not_decider"
    assert "second person" in get_error_message(firm.approve(call))
    assert "second person" in api.post("approvals", json={"verdict": "approve", "ids": [str(call.pk)]}).text
    assert "second person" in pages.post("/approvals/decide/", {"verdict": "approve", "ids": [call.pk]}).text
    assert "second person" in pages.post(f"/calls/{call.pk}/approve/", follow=True).text
    assert "second person" in pages.post(f"/calls/{call.pk}/approve-ahead/", {"hours": 1}, follow=True).text
    assert get_error_reason(create_advance_approval(firm, member="reviewer@example.com")) == "second_person_required"
    assert (get_call_state(call), call.decisions.count()) == ("held", 0)


@pytest.mark.usefixtures("decision_route")
def test_members_confirm_their_own_calls_only_where_the_policy_says_so(firm):
    assert firm.approve(firm.create_held_call("a"), "support").status_code == 403

    firm.apply(approval_policy={"members_confirm_own": True})

    assert firm.approve(firm.create_held_call("b"), "support").json()["decisions"][0]["role"] == "requester"


def test_deciding_together_touches_only_the_named_calls_and_says_which_had_gone(firm):
    named, cancelled, unnamed = (firm.create_held_call(ref) for ref in "abc")
    firm.api("support").post(f"calls/{cancelled.pk}/cancel").raise_for_status()
    ids = [str(named.pk), str(cancelled.pk), str(uuid4())]

    items = firm.api("reviewer").post("approvals", json={"verdict": "approve", "ids": ids}).json()["items"]

    assert [item["state"] for item in items] == ["approved", "cancelled", None]
    assert "is cancelled now" in items[1]["problem"]
    assert get_call_state(unnamed) == "held"


def test_only_the_requester_cancels_and_only_before_it_is_sent(firm):
    waiting, sent = firm.create_held_call("a"), firm.create_approved_call("b")
    dispatch_approved_calls(sent)

    assert firm.api("reviewer").post(f"calls/{waiting.pk}/cancel").status_code == 403
    assert firm.api("support").post(f"calls/{sent.pk}/cancel").status_code == 409
    assert (
        "support@example.com cancelled it"
        in firm.pages("support").post(f"/calls/{waiting.pk}/cancel/", follow=True).text
    )
    assert get_call_state(waiting) == "cancelled"


def test_asking_again_after_expiry_makes_one_new_call_with_the_same_arguments(firm, bank):
    expired, api = firm.create_held_call(pin="4711"), firm.api("support")
    assert api.post(f"calls/{expired.pk}/ask-again").status_code == 409
    with travel_forward(hours=73):
        run_call_jobs()
    assert firm.api("reviewer").post(f"calls/{expired.pk}/ask-again").status_code == 403

    api.post(f"calls/{expired.pk}/ask-again").raise_for_status()
    firm.pages("support").post(f"/calls/{expired.pk}/ask-again/")

    replacement = Call.objects.get(state="held")
    firm.approve(replacement).raise_for_status()
    dispatch_approved_calls(replacement)
    assert bank.bodies == {"a": {"ref": "a", "pin": "4711"}}


@pytest.mark.parametrize(
    ("verdict", "state", "requests"),
    [("happened", "succeeded", 1), ("did_not_happen", "failed", 1), ("send_again", "succeeded", 2)],
)
def test_a_person_resolves_an_unknown_call(firm, bank, verdict, state, requests):
    call = create_unknown_call(firm, bank)
    assert request_payment(firm.api("support"), "a", "unsafe").json()["id"] == str(call.pk)
    assert "It did not" in firm.pages("second").get("/approvals/unknown/").text
    assert resolve_call(firm, call, verdict, "support").status_code == 403

    firm.pages("second").post(f"/calls/{call.pk}/settle/", {"verdict": verdict, "attempt": 1})
    dispatch_approved_calls(call)

    assert (get_call_state(call), len(bank.arrivals)) == (state, requests)
    assert "by second@example.com" in get_error_message(resolve_call(firm, call, "send_again"))
    assert firm.api("reviewer").get("unknown-calls").json()["items"] == []


def test_a_second_click_on_send_again_does_not_send_a_third_time(firm, bank):
    call = create_unknown_call(firm, bank)
    bank.plan["a"] = ["drop"]
    resolve_call(firm, call, "send_again", attempt=1).raise_for_status()
    dispatch_approved_calls(call)

    assert (get_call_state(call), resolve_call(firm, call, "send_again", attempt=1).status_code) == ("unknown", 409)


def test_a_rejection_voids_earlier_approvals_even_if_the_call_is_sent_again(firm, bank):
    bank.plan["a"] = ["drop"]
    call = firm.create_approved_call()
    dispatch_approved_calls(call)
    firm.add_hold_rule(quorum=2)
    with travel_forward(seconds=5):
        dispatch_approved_calls(call)
    assert get_call_state(call) == "unknown"  # a call that was sent does not return to the queue by itself
    resolve_call(firm, call, "send_again").raise_for_status()
    dispatch_approved_calls(call)
    assert firm.api("second").post(f"approvals/{call.pk}/reject").json()["state"] == "unknown"
    firm.apply(rules=[])

    resolve_call(firm, call, "send_again").raise_for_status()
    dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == ("held", ["a"])


def test_an_unknown_call_that_was_never_held_goes_to_the_reviewers(firm, bank):
    bank.plan["a"] = ["drop"]
    call_id = request_payment(firm.api("robot"), "a", "unsafe", "bank.machine").json()["id"]

    assert [call["id"] for call in firm.api("reviewer").get("unknown-calls").json()["items"]] == [call_id]
    assert resolve_call(firm, Call.objects.get(), "happened").json()["state"] == "succeeded"


def test_approving_ahead_covers_only_that_member_tool_and_arguments_and_is_recorded(firm, bank):
    create_advance_approval(firm, arguments={"amount": 5}).raise_for_status()

    covered = request_payment(firm.api("support"), "a", amount=5).json()

    assert (covered["state"], bank.arrivals) == ("succeeded", ["a"])
    [decision] = firm.api("support").get(f"calls/{covered['id']}").json()["decisions"]
    assert (decision["member"], decision["route"]) == ("reviewer@example.com", "ahead")
    assert not AuditEvent.objects.filter(action="call.held").exists()
    assert "1 call covered" in firm.pages("support").get("/approvals/ahead/").text
    firm.create_held_call("b", amount=6)
    firm.create_held_call("c")
    firm.create_held_call("d", "unsafe", amount=5)
    firm.create_held_call("e", who="reviewer", amount=5)
    with travel_forward(minutes=61):
        firm.create_held_call("f", amount=5)


@pytest.mark.parametrize(
    "change",
    [
        lambda firm, advance: firm.api("support").post(f"advance-approvals/{advance['id']}/end").raise_for_status(),
        lambda firm, advance: firm.add_hold_rule(),
        lambda firm, advance: firm.change_member("reviewer", roles=[]),
        lambda firm, advance: firm.apply(tools=[{"code": "bank.keyed", "side_effects": "destructive"}]),
    ],
    ids=["ended", "rule", "role", "definition"],
)
def test_an_approval_given_ahead_stops_covering(firm, change):
    change(firm, create_advance_approval(firm).json())

    assert request_payment(firm.api("support"), "a").json()["state"] == "held"


def test_approving_ahead_from_a_call_runs_it_and_the_next_like_it(firm):
    call = firm.create_held_call("a", amount=5)

    firm.pages("reviewer").post(f"/calls/{call.pk}/approve-ahead/", {"hours": 2, "fixed": ["amount"]})

    assert get_call_state(call) == "approved"
    assert [request_payment(firm.api("support"), "b", amount=item).json()["state"] for item in (5, 6)] == [
        "succeeded",
        "held",
    ]


def test_what_cannot_be_approved_ahead_is_refused_with_the_cause(firm):
    firm.apply(tools=[{"code": "bank.unsafe", "side_effects": "destructive"}])
    for overrides, cause in [({"hours": 9}, "hours"), ({"member": "nobody"}, "no active member")]:
        assert cause in get_error_message(create_advance_approval(firm, **overrides))
    for overrides, code, value in [
        ({"who": "admin"}, "reviewer_role_required", "reviewer"),
        ({"tool": "bank.unsafe"}, "tool_not_write", "destructive"),
        ({"tool": "bank.nothing"}, "tool_not_found", "bank.nothing"),
        ({"arguments": {"amuont": 1}}, "unknown_argument", "'amuont'"),
        ({"arguments": {"pin": "1"}}, "secret_argument", "secret"),
    ]:
        response = create_advance_approval(firm, **overrides)
        assert get_error_reason(response) == code
        assert value in get_error_message(response)
    form = {"member": "support@example.com", "tool": "bank.unsafe", "hours": 1, "arguments": '{"ref": "kept"}'}
    page = firm.pages("reviewer").post("/approvals/ahead/", form).text
    assert "is destructive" in page
    assert "kept" in page


def test_a_secret_is_shown_only_to_a_decider_and_only_while_the_call_is_held(firm, bank):
    call = firm.create_held_call(pin="open-sesame")

    def get_secret_visibility(who):
        views = [firm.pages(who).get(path) for path in (call.get_absolute_url(), "/approvals/")]
        return ["open-sesame" in view.text for view in (*views, firm.api(who).get(f"approvals/{call.pk}"))]

    assert (get_secret_visibility("reviewer"), get_secret_visibility("support"), get_secret_visibility("admin")) == (
        [True, False, True],
        [False] * 3,
        [False] * 3,
    )
    firm.approve(call).raise_for_status()
    assert get_secret_visibility("reviewer") == [False] * 3
    dispatch_approved_calls(call)
    assert (get_call_state(call), call.encrypted_arguments, bank.bodies["a"]["pin"]) == (
        "succeeded",
        None,
        "open-sesame",
    )


def test_a_calls_page_shows_hidden_characters_the_request_and_what_ran_before(firm, bank):
    ref = "<b>rent\u202e"
    dispatch_approved_calls(firm.create_approved_call(ref))
    request_payment(firm.api("support"), ref)  # collects the outcome

    page = firm.pages("reviewer").get(firm.create_held_call(ref).get_absolute_url()).text

    assert "\u202e" not in page
    for part in ("Reference", "&lt;b&gt;rent", "U+202E", f"POST {bank.url}/keyed", "already ran", "The same arguments"):
        assert part in page


def test_the_context_is_read_afresh_and_its_failure_does_not_block_the_decision(acme, helpdesk):
    ask, pages = acme.mcp("support").ask, acme.pages("reviewer")
    known, missing = (ask("helpdesk_refund_order", ticket_id=ticket, amount=5) for ticket in (1, 404))
    assert "Late parcel" in pages.get(f"/calls/{known}/context/").text

    helpdesk.tickets[0].subject = "Found after all"

    assert "Found after all" in pages.get(f"/calls/{known}/context/").text
    assert "Found after all" in acme.api("reviewer").get(f"approvals/{known}/context").text
    assert acme.api("auditor").get(f"approvals/{known}/context").status_code == 403
    assert "could not be read" in pages.get(f"/calls/{missing}/context/").text
    assert acme.api("reviewer").post(f"approvals/{missing}/approve").json()["state"] == "approved"


def test_reads_and_refusals_have_a_page_too_and_other_organizations_have_none(acme, globex):
    acme.mcp("member").call("helpdesk_list_tickets")
    acme.mcp("member").call("no_such_tool")
    read, refused = (call.get_absolute_url() for call in Call.objects.order_by("id"))

    assert "GET http" in acme.pages("member").get(read).text
    assert "There is no tool" in acme.pages("member").get(refused).text
    assert globex.pages("admin").get(read).status_code == 404


def test_rest_reaches_a_tool_through_the_same_gates(firm, bank):
    api = firm.api("support")

    assert request_payment(api, "a", agent="bank.machine").status_code == 403
    invalid, held = request_payment(api, "a", amount="many"), request_payment(api, "a")
    assert get_error_reason(invalid) == "invalid_arguments"
    assert "amount" in get_error_message(invalid)
    assert (invalid.status_code, held.status_code) == (422, 202)
    call = Call.objects.get(pk=held.json()["id"])
    firm.approve(call)
    dispatch_approved_calls(call)
    assert api.get(f"calls/{call.pk}/outcome?wait=1").json()["result"]["structuredContent"] == {"paid": "a"}
    assert firm.api("reviewer").get(f"calls/{call.pk}/outcome").status_code == 404


def test_a_rest_call_repeated_with_its_key_has_one_effect(firm, bank):
    for key in ("first", "first", "second"):
        request_payment(firm.api("robot"), "a", "unsafe", "bank.machine", {"Idempotency-Key": key}).raise_for_status()

    assert bank.effects["a"] == 2


def test_a_run_cannot_collect_its_members_other_calls(firm):
    call = firm.create_held_call()
    run = replace(call.caller, run_id=uuid4(), connection="run:another")

    assert [run_coroutine(collect_outcome(item, call.pk, wait=0)).call_id for item in (call.caller, run)] == [
        call.pk,
        None,
    ]


def test_the_queue_filters_and_takes_the_same_queries_at_any_length(firm):
    pages = firm.pages("reviewer")

    def count_queries():
        with CaptureQueriesContext(connection) as captured:
            pages.get("/approvals/")
            pages.post("/approvals/changes/")
        return len(captured)

    firm.create_held_call("only-unsafe", "unsafe")
    count_queries()
    baseline_count = count_queries()
    for ref in range(12):
        firm.create_held_call(f"keyed-{ref}")

    assert count_queries() == baseline_count
    assert pages.get("/approvals/?tool=bank.unsafe").text.count('class="queued"') == 1
    assert len(firm.api("reviewer").get("approvals?tool=bank.keyed").json()["items"]) == 12
