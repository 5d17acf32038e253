"""Calls that meet a concurrent change, a disconnect or an error inside `invoke`."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx2
import pytest

from accounts.models import Token
from calls.models import Call
from core.event_loop import run_coroutine
from gateway.invoke import invoke
from harness.bank import request_payment
from harness.clients import get_state, get_text
from harness.concurrency import wait_until
from harness.servers import serve_asgi
from policies.callers import Caller, Route
from policies.snapshot import get_snapshot
from tests.approvals.conftest import get_call_state
from tests.support.files import build_manifest, grant_to_member

pytestmark = pytest.mark.both_databases


@pytest.mark.parametrize("change", ["suspend", "rule"])
def test_a_change_that_is_committed_while_a_write_waits_for_the_lock_applies_to_it(firm, bank, change):
    stale_snapshot = get_snapshot(firm.row.pk)
    caller = Caller(firm.row.pk, firm.member("robot").pk, Route.MCP)
    if change == "suspend":
        firm.api("admin").post("members/robot@example.com/suspend").raise_for_status()
    else:
        firm.add_hold_rule()

    response = run_coroutine(invoke(stale_snapshot, caller, "bank.keyed", {"ref": "a"}))

    assert (response.state, bank.arrivals) == ("refused" if change == "suspend" else "held", [])


@pytest.mark.parametrize("sent_before", [0, 10])
def test_a_request_whose_body_ends_after_its_token_was_revoked_is_refused(firm, bank, sent_before):
    params = {"name": "bank_keyed", "arguments": {"ref": "a"}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    headers = {"Authorization": f"Bearer {firm.token('robot', 'mcp')}", "Content-Length": str(len(body))}
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    token = Token.objects.get()
    with closing(HTTPConnection(urlsplit(firm.site).netloc, timeout=60)) as connection:
        connection.request("POST", "/mcp", body[:sent_before], headers)
        assert firm.mcp("support").tools()  # by now the server has read the headers
        firm.api("admin").delete(f"tokens/{token.pk}").raise_for_status()

        connection.send(body[sent_before:])

        assert (connection.getresponse().status, bank.arrivals) == (401, [])


def test_a_script_that_timed_out_and_repeats_its_write_gets_the_first_outcome(firm, bank):
    api, body = firm.api("robot"), {"agent": "bank.machine", "tool": "bank.unsafe", "arguments": {"ref": "a"}}
    bank.plan["a"] = ["hang"]
    with pytest.raises(httpx2.ReadTimeout):
        api.post("calls", json=body, timeout=httpx2.Timeout(60, read=1))
    wait_until(lambda: bank.arrivals)
    assert api.get("me").is_success  # by now the server has seen the disconnect
    bank.release.set()
    wait_until(lambda: get_call_state(Call.objects.get()) == "succeeded")
    assert api.get("me").is_success

    assert api.post("calls", json=body).json()["state"] == "succeeded"
    assert bank.effects["a"] == 1


def test_a_second_agent_does_not_take_a_call_out_of_a_rule_about_the_first(firm, bank):
    firm.add_hold_rule(when='agent.code == "bank.machine"')
    narrow = {"code": "narrow", "tool_codes": ["bank.keyed"], "commit_mode": "auto", "expose_to_mcp": True}
    grants = [*firm.file["grants"], {"agent": "narrow", "allowed_tool_codes": ["bank.*"]}]
    firm.apply(agents=[narrow], grants=grants)
    firm.change_member("robot", agents=["bank.machine", "narrow"])
    firm.change_member("second", agents=["narrow"])

    assert get_state(firm.mcp("robot").call("bank_keyed", ref="a")) == "held"
    assert get_state(firm.mcp("second").call("bank_keyed", ref="b")) == "succeeded"


def test_a_dry_run_leaves_no_read_waiting_for_a_reviewer(acme):
    window = {"within": "1h", "over": 1}
    acme.apply(rules=[{"name": "Few", "tool_codes": ["helpdesk.list_tickets"], "window": window, "effect": "hold"}])
    acme.mcp("support").call("helpdesk_list_tickets")
    caller = Caller(acme.row.pk, acme.member("support").pk, Route.RUN, agent="helpdesk.assistant", dry_run=True)

    run_coroutine(invoke(get_snapshot(acme.row.pk), caller, "helpdesk.list_tickets", {}))

    assert acme.api("reviewer").get("approvals").json()["items"] == []


def test_a_secret_sent_to_a_misspelt_tool_is_not_recorded(firm):
    assert request_payment(firm.api("support"), "a", "keyd", pin="hunter2").status_code == 403

    assert "hunter2" not in firm.api("admin").get("exports/calls").text


def test_a_secret_that_an_error_quotes_is_neither_passed_on_nor_kept(acme):
    async def echo_error_app(scope, receive, send):
        if scope["type"] == "http":
            body = (await receive())["body"]
            await send({"type": "http.response.start", "status": 422})
            await send({"type": "http.response.body", "body": b"Not valid: " + body})

    schema = {"type": "object", "properties": {"login": {"properties": {"pin": {"writeOnly": True}}}}}
    tool = {"code": "shop.open", "side_effects": "write", "input_schema_ref": "app://shop/schemas/In"}
    with serve_asgi(echo_error_app) as url:
        mcp = grant_to_member(
            acme, {"code": "shop", "manifest": build_manifest(tool, schemas={"In": schema}), "address": url}
        )
        response = get_text(mcp.call("shop_open", login={"name": "ann", "pin": 'hunter"2'}))

    assert "ann" in response and "hunter" not in response + str(list(Call.objects.values("result", "reason")))


def test_arguments_that_pass_the_limit_only_once_their_secrets_are_hidden_are_taken(firm, settings):
    settings.MAX_ARGUMENT_BYTES = len('{"ref":"a","pin":"1"}')

    assert get_state(firm.mcp("robot").call("bank_keyed", ref="a", pin="1")) == "succeeded"


def test_disabling_an_agent_closes_its_address_and_does_not_hand_it_to_one_that_needs_no_approval(firm, bank):
    firm.change_member("robot", agents=["bank.machine", "bank.clerk"])
    client = firm.mcp("robot", path="/mcp/agents/bank.clerk")
    client.ask("bank_keyed", ref="a")

    firm.api("admin").delete("agents/bank.clerk/grant").raise_for_status()

    assert "bank.clerk is not enabled" in get_text(client.call("bank_keyed", ref="b"))
    assert (client.tools(), bank.arrivals) == ({}, [])


def test_a_standing_agents_step_cannot_hold_even_a_short_secret(firm):
    step = {"tool": "bank.keyed", "arguments": {"ref": "a", "pin": "123"}}
    definition = {"code": "rent", "agent": "bank.clerk", "schedule": "@monthly", "required_tools": ["bank.keyed"]}

    refused = firm.api("support").post("standing-agents", json=definition | {"steps": [step]})

    assert (refused.status_code, "value of a secret field" in refused.text) == (422, True)
