"""From approval to the recorded result: the retry table, the recheck, the sweep, order and fairness."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from accounts.models import AuditEvent
from approvals.dispatcher import MAX_CONCURRENT_CALLS, claim_next_call
from calls.attempts import finish_attempt, get_next_state, perform_attempt
from calls.models import Call
from calls.outcomes import DeliveryStatus, Outcome
from core.event_loop import run_coroutine
from harness.bank import MODES, Bank
from harness.concurrency import run_concurrently, wait_until
from harness.servers import find_free_port
from tests.approvals.conftest import Firm, get_call_state, travel_forward
from tests.support.dispatch import dispatch_approved_calls
from tests.support.periodic_jobs import run_call_jobs

RETRY_TABLE = [  # mode, what the app does, the final state, requests, effects
    ("keyed", ["drop", 500], "succeeded", 3, 1),
    ("keyed", ["drop", 409, 429], "succeeded", 4, 1),
    ("keyed", [429], "succeeded", 2, 1),
    ("keyed", [409], "failed", 1, 0),
    ("keyed", ["drop", 422], "unknown", 2, 1),
    ("inherent", ["drop", "lose"], "succeeded", 3, 1),
    ("inherent", ["drop", 409], "unknown", 2, 1),
    ("unsafe", ["drop"], "unknown", 1, 1),
    ("unsafe", [503], "unknown", 1, 0),
    ("unsafe", [307], "unknown", 1, 0),
    ("unsafe", [429], "failed", 1, 0),
]


def dispatch_until_finished(call):
    while get_call_state(call) == "approved":
        with time_machine.travel(call.due_at):
            dispatch_approved_calls(call)
    return call.state


def set_writes_stopped(firm, stopped):
    org = firm.row
    with org.change_atomically():
        org.writes_stopped = stopped
        org.save(update_fields=["writes_stopped"])


def test_the_retry_table(firm, bank):
    for number, (mode, plan, *expected) in enumerate(RETRY_TABLE):
        ref = str(number)
        bank.plan[ref] = list(plan)

        final_state = dispatch_until_finished(firm.create_approved_call(ref, mode))

        assert [final_state, bank.arrivals.count(ref), bank.effects[ref]] == expected, (mode, plan)


@given(
    mode=st.sampled_from(list(MODES)),
    outcomes=st.lists(st.tuples(st.sampled_from(DeliveryStatus), st.sampled_from([None, 409, 422, 429])), min_size=1),
)
def test_after_an_unanswered_attempt_a_call_never_fails_and_an_unsafe_one_is_not_sent_again(mode, outcomes):
    now = timezone.now()
    call = Call(side_effects="write", retry=MODES[mode], idempotency_key="key", attempt=0, first_attempt_at=now)
    for delivery, status in outcomes:
        call.attempt += 1
        state, now = get_next_state(call, Outcome.from_failure(delivery, "No.", status), now)
        call.has_unanswered_attempt = call.has_unanswered_attempt or delivery == DeliveryStatus.UNANSWERED
        if call.has_unanswered_attempt:
            assert state == "unknown" or (state == "approved" and mode != "unsafe")
        if state != "approved":
            break
        assert now < call.first_attempt_at + timedelta(hours=24)


def test_a_call_that_was_never_sent_is_retried_and_fails_before_a_day_is_over(firm, bank):
    firm.apply(servers=[firm.file["servers"][0] | {"address": f"http://127.0.0.1:{find_free_port()}"}])
    call = firm.create_approved_call("a", "unsafe")
    dispatch_approved_calls(call)
    assert get_call_state(call) == "approved"
    assert call.due_at - call.attempts.get().started_at < timedelta(seconds=30)

    with travel_forward(hours=24):
        dispatch_approved_calls(call)

    assert (get_call_state(call), call.attempt) == ("failed", 1)


def test_workers_that_race_for_a_call_claim_it_once(firm):
    call = firm.create_approved_call()

    claims = run_concurrently(*[lambda: claim_next_call(call.org_id, "bank")] * 4)

    assert claims.count(None) == 3
    assert call.attempts.count() == 1


@pytest.mark.parametrize(("mode", "interim_state"), [("unsafe", "unknown"), ("keyed", "approved")])
def test_an_answer_that_comes_after_the_lease_expired_still_counts(firm, bank, mode, interim_state):
    call = firm.create_approved_call("a", mode)
    claimed = claim_next_call(call.org_id, "bank")
    with travel_forward(minutes=1):
        run_call_jobs()
    assert get_call_state(call) == interim_state

    run_coroutine(perform_attempt(*claimed))

    assert (get_call_state(call), call.result["structuredContent"], bank.arrivals) == (
        "succeeded",
        {"paid": "a"},
        ["a"],
    )


def test_a_late_failure_leaves_the_next_attempt_alone(firm):
    call = firm.create_approved_call()
    claim_next_call(call.org_id, "bank")
    with travel_forward(minutes=1):
        run_call_jobs()
    with travel_forward(minutes=2):
        claim_next_call(call.org_id, "bank")

    finish_attempt(call.pk, 1, Outcome.from_failure(DeliveryStatus.ANSWERED, "No."))

    assert (get_call_state(call), call.attempt) == ("running", 2)


def test_a_worker_that_stalled_past_its_lease_does_not_send(firm, bank):
    call = firm.create_approved_call("a", "unsafe")
    claimed = claim_next_call(call.org_id, "bank")

    with travel_forward(minutes=1):
        run_call_jobs()
        run_coroutine(perform_attempt(*claimed))

    assert bank.arrivals == []


@pytest.mark.parametrize(
    ("change", "state", "expected_reason"),
    [
        (lambda firm: firm.apply(grants=[]), "refused", "not enabled"),
        (lambda firm: firm.change_member("support", agents=[]), "refused", "bank.clerk"),
        (lambda firm: firm.change_member("reviewer", roles=[]), "held", "no longer enough"),
        (lambda firm: firm.add_hold_rule(effect="deny"), "refused", "denies it"),
        (lambda firm: firm.apply(tools=[{"code": "bank.keyed", "side_effects": "destructive"}]), "refused", "changed"),
        (
            lambda firm: firm.apply(
                servers=[firm.file["servers"][0] | {"address": f"http://127.0.0.1:{find_free_port()}"}]
            ),
            "refused",
            "changed",
        ),
    ],
    ids=["grant", "opt-in", "role", "rule", "definition", "address"],
)
def test_a_change_between_approval_and_sending_stops_the_call_and_is_shown(firm, bank, change, state, expected_reason):
    call = firm.create_approved_call()
    change(firm)

    dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == (state, [])
    assert expected_reason in call.reason
    assert expected_reason in firm.pages("support").get(call.get_absolute_url()).text


@pytest.mark.usefixtures("decision_route")
def test_a_call_that_is_held_again_keeps_its_approvals(firm, bank):
    call = firm.create_approved_call()
    firm.add_hold_rule(quorum=2)
    dispatch_approved_calls(call)

    assert (get_call_state(call), firm.approve(call).status_code) == ("held", 409)
    firm.approve(call, "second").raise_for_status()
    assert dispatch_until_finished(call) == "succeeded"


@pytest.mark.usefixtures("decision_route")
def test_an_approver_whose_role_comes_back_can_release_the_call(firm):
    call = firm.create_approved_call()
    firm.change_member("reviewer", roles=[])
    dispatch_approved_calls(call)
    firm.change_member("reviewer", roles=["reviewer"])

    firm.approve(call).raise_for_status()

    assert dispatch_until_finished(call) == "succeeded"


def test_stopped_writes_wait_and_cost_the_sweep_nothing(firm, bank, monkeypatch):
    calls, enqueued = [firm.create_approved_call(ref) for ref in "abc"], []
    monkeypatch.setattr("approvals.apps.enqueue_task", lambda *message, delay=None: enqueued.append(message))
    set_writes_stopped(firm, True)
    with time_machine.travel(timezone.now(), tick=False):
        run_call_jobs()
        dispatch_approved_calls(calls[0])
        run_call_jobs()
    assert (len(enqueued), bank.arrivals) == (1, [])

    set_writes_stopped(firm, False)
    with travel_forward(seconds=10):
        dispatch_approved_calls(calls[0])

    assert bank.arrivals == ["a", "b", "c"]


def test_calls_approved_together_run_in_the_order_asked_through_retries_and_cancellations(firm, bank, worker):
    calls = [firm.create_held_call(ref) for ref in "abcd"]
    bank.plan["a"], bank.plan["c"] = ["hang"], ["lose"]
    body = {"verdict": "approve", "ids": [str(call.pk) for call in reversed(calls)]}

    firm.api("reviewer").post("approvals", json=body).raise_for_status()
    wait_until(lambda: bank.arrivals)
    firm.api("support").post(f"calls/{calls[1].pk}/cancel").raise_for_status()
    assert claim_next_call(firm.row.pk, "bank") is None
    bank.release.set()

    wait_until(lambda: get_call_state(calls[-1]) == "succeeded")
    assert bank.arrivals == ["a", "c", "c", "d"]


def test_a_server_that_hangs_keeps_only_its_own_calls_waiting(firm, bank, site, tmp_path, worker):
    with Bank().serve() as hanging_bank:
        other = Firm(site, tmp_path, hanging_bank.build_org_file(tmp_path, "globex", timeout="120s"))
        other.apply()
        for ref in map(str, range(MAX_CONCURRENT_CALLS + 4)):
            hanging_bank.plan[ref] = ["hang"]
            other.create_approved_call(ref)
        wait_until(lambda: len(hanging_bank.arrivals) >= MAX_CONCURRENT_CALLS)

        call = firm.create_approved_call()

        wait_until(lambda: get_call_state(call) == "succeeded")
        assert len(hanging_bank.arrivals) == MAX_CONCURRENT_CALLS
        hanging_bank.release.set()
        wait_until(lambda: not Call.objects.exclude(state="succeeded").exists())


def test_the_sweep_reminds_daily_and_then_expires(firm):
    call = firm.create_held_call("my-secret-reference")
    for hours in (1, 25, 26, 50, 73):
        with travel_forward(hours=hours):
            run_call_jobs()

    events = AuditEvent.objects.filter(subject_id=str(call.pk)).order_by("id")
    assert [event.action for event in events] == ["call.held", "call.reminder", "call.reminder", "call.expired"]
    assert "my-secret-reference" not in str(list(events.values()))
