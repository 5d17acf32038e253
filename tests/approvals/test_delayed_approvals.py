"""Approved calls that cannot be sent at once keep their order, and their approvals expire."""

import pytest

from harness.servers import find_free_port
from tests.approvals.conftest import get_call_state, travel_forward
from tests.support.dispatch import dispatch_approved_calls

pytestmark = pytest.mark.both_databases


def set_stopped(firm, stopped, switch="stop"):
    firm.api("admin").put(switch, json={"stopped": stopped}).raise_for_status()


@pytest.mark.parametrize("switch", ["stop", "agents/bank.clerk/stop"])
def test_calls_approved_while_stopped_are_sent_before_later_ones(firm, bank, switch):
    calls = [firm.create_held_call(ref) for ref in "012345"]
    set_stopped(firm, True, switch)
    for index in (2, 0, 1):
        firm.approve(calls[index]).raise_for_status()
        dispatch_approved_calls(calls[index])
    assert bank.arrivals == []

    set_stopped(firm, False, switch)
    for call in calls[3:]:
        firm.approve(call).raise_for_status()
    with travel_forward(minutes=1):
        dispatch_approved_calls(calls[0])

    assert bank.arrivals == list("201345")


def test_a_stopped_agents_calls_do_not_delay_another_agents(firm, bank):
    firm.add_hold_rule()
    stopped_call, other_call = (
        firm.create_approved_call("a"),
        firm.create_approved_call("b", who="robot", agent="bank.machine"),
    )
    set_stopped(firm, True, "agents/bank.clerk/stop")

    dispatch_approved_calls(stopped_call)

    assert (get_call_state(stopped_call), get_call_state(other_call)) == ("approved", "succeeded")


@pytest.mark.parametrize("source", ["organization", "rule"])
def test_an_expired_approval_returns_the_call_to_held_until_it_is_approved_again(firm, bank, source):
    firm.add_hold_rule(expires_after="1h") if source == "rule" else firm.apply(approval_policy={"expires_after": "1h"})
    call = firm.create_approved_call()
    set_stopped(firm, True)
    dispatch_approved_calls(call)

    with travel_forward(days=30):
        set_stopped(firm, False)
        dispatch_approved_calls(call)
        assert (get_call_state(call), call.gate, bank.arrivals) == ("held", "", [])
        assert firm.api("reviewer").get(f"approvals/{call.pk}").json()["holds"][0]["approved"] == []
        firm.approve(call).raise_for_status()
        dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == ("succeeded", ["a"])


def test_an_approval_expires_while_the_server_is_unreachable(firm):
    server = firm.file["servers"][0] | {"address": f"http://127.0.0.1:{find_free_port()}"}
    firm.apply(servers=[server], approval_policy={"expires_after": "1h"})
    call = firm.create_approved_call()
    dispatch_approved_calls(call)

    with travel_forward(hours=2):
        dispatch_approved_calls(call)

    assert (get_call_state(call), call.attempt, call.first_attempt_at) == ("held", 1, None)


def test_a_call_that_was_sent_is_retried_after_the_expiry(firm, bank):
    firm.apply(approval_policy={"expires_after": "1h"})
    bank.plan["a"] = ["drop"]
    call = firm.create_approved_call()
    dispatch_approved_calls(call)

    with travel_forward(hours=2):
        dispatch_approved_calls(call)

    assert (get_call_state(call), bank.effects["a"]) == ("succeeded", 1)


def test_an_expired_send_again_returns_the_call_to_unknown(firm, bank):
    bank.plan["a"] = ["drop"]
    call = firm.create_approved_call("a", "unsafe")
    dispatch_approved_calls(call)
    firm.api("reviewer").post(f"calls/{call.pk}/settle", json={"verdict": "send_again"}).raise_for_status()

    with travel_forward(days=30):
        dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == ("unknown", ["a"])
