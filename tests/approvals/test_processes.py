"""Faults against an install of real processes: a web server, a worker, beat, and a Redis of their own."""

import signal
from types import SimpleNamespace

import httpx2
import pytest
import redis

from harness.bank import Bank, issue_tokens, request_payment
from harness.clients import McpClient, create_rest_client, get_state
from harness.concurrency import run_concurrently, wait_until
from harness.install import Install
from harness.services import Redis

TIMEOUT = 4  # the bank server's request timeout, in seconds
WINDOW = {
    "name": "Over 100 an hour",
    "tool_codes": ["bank.inherent"],
    "when": "has(args.amount)",
    "effect": "hold",
    "window": {"within": "1h", "sum": "args.amount", "over": 100},
}


@pytest.fixture(scope="module")
def live(tmp_path_factory, template):
    directory = tmp_path_factory.mktemp("live")
    with Redis() as broker, Bank().serve() as bank, Install.create(directory, template) as install:
        install.env |= {"REDIS_URL": broker.url, "COUNTERSIGN_LEASE_SECONDS": "3"}
        file = bank.build_org_file(directory, timeout=f"{TIMEOUT}s")
        install.apply(file | {"rules": [WINDOW], "approval_policy": {"second_person": True}})
        worker = install.start_worker()
        install.start_beat()
        install.start_web("serve", "--no-worker")
        members = ("support", "reviewer", "second", "admin")
        *keys, key = issue_tokens(install, *(("acme", who, "api") for who in members), ("acme", "robot", "mcp"))
        clients = {who: create_rest_client(install.url, token) for who, token in zip(members, keys, strict=True)}
        robot = McpClient(install.url, key)
        yield SimpleNamespace(install=install, broker=broker, bank=bank, worker=worker, robot=robot, **clients)


def create_held_call(live, ref, mode="keyed", **options):
    response = request_payment(live.support, ref, mode, **options).json()
    assert response["state"] == "held"
    return response["id"]


def create_approved_call(live, *args, **options):
    call_id = create_held_call(live, *args, **options)
    live.reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
    return call_id


def wait_for_final_state(live, call_id):
    def get_final_state():
        response = live.support.get(f"calls/{call_id}/outcome?wait=5")
        return response.status_code == 200 and response.json()["state"]

    return wait_until(get_final_state, 90)


def test_other_arguments_after_an_approval_wait_for_their_own(live):
    first = create_approved_call(live, "changed", amount=1)

    assert create_held_call(live, "changed", amount=1000) != first
    assert wait_for_final_state(live, first) == "succeeded"
    assert (live.bank.arrivals.count("changed"), live.bank.bodies["changed"]["amount"]) == (1, 1)


def test_neither_waiting_nor_a_timeout_nor_a_redirect_changes_how_often_a_write_is_sent(live):
    waiting_id = create_held_call(live, "waiting", "unsafe")
    live.bank.plan["slow"], live.bank.plan["moved"] = ["hang"], [307]
    slow, moved = create_approved_call(live, "slow", "unsafe"), create_approved_call(live, "moved", "unsafe")

    assert (wait_for_final_state(live, slow), wait_for_final_state(live, moved)) == ("unknown", "unknown")
    live.reviewer.post(f"approvals/{waiting_id}/approve").raise_for_status()  # it has waited longer than the timeout

    assert wait_for_final_state(live, waiting_id) == "succeeded"
    assert [live.bank.arrivals.count(ref) for ref in ("waiting", "slow", "moved")] == [1, 1, 1]


def test_a_worker_killed_after_the_tool_acted_leaves_one_effect(live):
    refs = {mode: f"killed-{mode}" for mode in ("keyed", "inherent", "unsafe")}
    for ref in refs.values():
        live.bank.plan[ref] = ["hang"]
    calls = [create_approved_call(live, ref, mode) for mode, ref in refs.items()]
    wait_until(lambda: all(live.bank.effects[ref] for ref in refs.values()))

    live.install.kill(live.worker)
    unsent = create_approved_call(live, "without-a-worker")
    live.worker = live.install.start_worker()

    assert [wait_for_final_state(live, call_id) for call_id in (*calls, unsent)] == [
        "succeeded",
        "succeeded",
        "unknown",
        "succeeded",
    ]
    assert [live.bank.effects[ref] for ref in refs.values()] == [1, 1, 1]
    assert len(live.bank.keys[refs["keyed"]]) == 1


def test_a_server_that_is_deactivated_after_the_approval_gets_nothing(live):
    call_id = create_held_call(live, "deactivated")
    live.admin.patch("servers/bank", json={"active": False}).raise_for_status()
    try:
        live.reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
        assert wait_for_final_state(live, call_id) == "refused"
    finally:
        live.admin.patch("servers/bank", json={"active": True}).raise_for_status()

    assert "deactivated" in live.support.get(f"calls/{call_id}").json()["reason"]
    assert "deactivated" not in live.bank.arrivals


def test_racing_decisions_and_the_requesters_own_leave_at_most_one_effect(live):
    call_id = request_payment(live.reviewer, "own", "unsafe").json()["id"]
    assert live.reviewer.post(f"approvals/{call_id}/approve").status_code == 403
    call_id = create_held_call(live, "raced", "unsafe")
    decisions = [(live.reviewer, "approve"), (live.reviewer, "approve"), (live.second, "reject")]

    responses = run_concurrently(
        *(lambda api=api, verb=verb: api.post(f"approvals/{call_id}/{verb}") for api, verb in decisions)
    )

    assert sorted(response.status_code for response in responses) == [200, 409, 409]
    assert (wait_for_final_state(live, call_id), live.bank.effects["raced"]) in [("succeeded", 1), ("rejected", 0)]
    assert "own" not in live.bank.arrivals


def test_messages_that_the_broker_delivers_again_have_one_effect(live):
    broker = redis.from_url(live.broker.url)
    live.worker.send_signal(signal.SIGSTOP)
    try:
        create_approved_call(live, "taken")  # the worker was already waiting for one message, and gets this one
        call_id = create_approved_call(live, "redelivered", "unsafe")
        messages = wait_until(lambda: broker.lrange("calls", 0, -1))
        broker.lpush("calls", *messages * 10)
    finally:
        live.worker.send_signal(signal.SIGCONT)

    assert wait_for_final_state(live, call_id) == "succeeded"
    broker.lpush("calls", *messages)
    assert wait_for_final_state(live, create_approved_call(live, "after-redelivery")) == "succeeded"
    assert live.bank.arrivals.count("redelivered") == 1


def test_a_call_approved_while_redis_is_down_runs_once_it_is_back_and_after_a_flush(live):
    call_id = create_held_call(live, "no-redis", "unsafe")
    live.broker.kill()
    try:
        assert live.reviewer.post(f"approvals/{call_id}/approve").json()["state"] == "approved"
    finally:
        live.broker.start()
    assert wait_for_final_state(live, call_id) == "succeeded"

    live.broker.flush()

    assert wait_for_final_state(live, create_approved_call(live, "flushed", "unsafe")) == "succeeded"
    assert (live.bank.effects["no-redis"], live.bank.effects["flushed"]) == (1, 1)


def test_five_payments_of_99_against_a_limit_of_100_let_one_through(live):
    responses = run_concurrently(
        *(lambda n=n: live.robot.call("bank_inherent", ref=f"99-{n}", amount=99) for n in range(5))
    )

    assert sorted(map(get_state, responses)) == ["held"] * 4 + ["succeeded"]


def test_a_write_under_auto_that_is_repeated_after_the_client_timed_out_has_one_effect(live):
    live.bank.plan["timed-out"] = ["hang"]
    headers = {"Authorization": f"Bearer {live.robot.token}", "Accept": "application/json, text/event-stream"}
    params = {"name": "bank_unsafe", "arguments": {"ref": "timed-out"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    with pytest.raises(httpx2.ReadTimeout):
        httpx2.post(live.robot.url, json=body, headers=headers, timeout=1, trust_env=False)
    wait_until(lambda: live.bank.effects["timed-out"])
    live.bank.release.set()
    wait_until(lambda: not live.admin.get("calls?state=running").json()["items"])
    live.bank.release.clear()

    live.robot.call("bank_unsafe", ref="timed-out")

    assert live.bank.arrivals.count("timed-out") == 1
