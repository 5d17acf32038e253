"""A write that is in flight when its run is stopped gets no further attempt."""

import pytest

from approvals.dispatcher import claim_next_call
from calls.attempts import perform_attempt
from calls.models import Call
from core.event_loop import run_coroutine
from tests.runs.support import build_step, execute_run
from tests.support.dispatch import dispatch_approved_calls

pytestmark = pytest.mark.both_databases


def stop_during_attempt(firm):
    steps = [build_step("bank.keyed", ref="a")]
    run = execute_run(firm, ["bank.keyed"], who="support", agent="bank.clerk", steps=steps)
    call = Call.objects.get(run_id=run.pk)
    firm.approve(call).raise_for_status()
    claimed = claim_next_call(call.org_id, call.server)
    firm.api("admin").post(f"runs/{run.pk}/stop").raise_for_status()
    run_coroutine(perform_attempt(*claimed))
    return Call.objects.get(pk=call.pk)


@pytest.mark.parametrize(("fault", "state"), [(429, "cancelled"), ("lose", "unknown"), ("answer", "succeeded")])
def test_the_attempt_in_flight_is_the_last(firm, bank, fault, state):
    bank.plan["a"] = [fault]
    call = stop_during_attempt(firm)
    assert (call.state, call.due_at, bank.arrivals) == (state, None, ["a"])


def test_a_reviewer_can_send_the_unknown_call_again_with_retries(firm, bank):
    bank.plan["a"] = ["lose", 429]
    call = stop_during_attempt(firm)
    firm.api("reviewer").post(f"calls/{call.pk}/settle", json={"verdict": "send_again"}).raise_for_status()
    dispatch_approved_calls(call)
    call.refresh_from_db()
    assert (call.state, call.attempt) == ("approved", 2)
