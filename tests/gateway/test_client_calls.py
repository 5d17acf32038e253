"""The protocol for client-executed tools."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.utils import timezone

from approvals.dispatcher import get_due_calls
from approvals.tasks import abandon_expired_attempts
from calls.models import Call
from catalog.models import Server
from catalog.pinning import accept_tool_changes
from provisioning.export import export_organization
from tests.support.client_protocol import ProtocolClient, add_client_server

ARGUMENTS = {"order": 1, " note ": " padded "}


def define_tool(name, **annotations):
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": annotations}


@pytest.fixture
def client(acme):
    add_client_server(acme, "python", "shop")
    client = ProtocolClient(acme, server="shop")
    client.post("register", server="shop", tools=[define_tool("refund"), define_tool("find", readOnlyHint=True)])
    accept_tool_changes(Server.objects.get(code="shop"), by=None)
    return client


def decide_call(acme, call, verdict="approve"):
    return acme.api("reviewer").post(f"approvals/{call['id']}/{verdict}", json={})


def expire_leases():
    Call.objects.exclude(lease_expires_at=None).update(lease_expires_at=timezone.now() - timedelta(seconds=1))


@pytest.mark.both_databases
def test_an_approval_is_claimed_once_for_exactly_its_arguments(acme, client):
    call = client.submit("refund", ARGUMENTS)
    assert (call["state"], call["claimed"], call["arguments"]) == ("held", False, None)
    assert client.send("claim", arguments=ARGUMENTS)["claimed"] is False
    assert client.send("report", outcome="succeeded") == "call_not_claimed"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.send, "wait")
        decide_call(acme, call)
        assert (waiting.result()["state"], waiting.result()["arguments"]) == ("approved", ARGUMENTS)
        assert not get_due_calls().exists()
        assert client.send("claim", arguments=ARGUMENTS | {"order": True}) == "arguments_not_approved"
        claims = list(pool.map(lambda _: client.send("claim", arguments=ARGUMENTS), range(4)))
    assert claims.count("call_already_claimed") == 3
    assert client.send("report", outcome="failed", output="declined", exit_code=3)["output"] == "declined"
    assert client.send("report", outcome="failed")["output"] == "declined"
    assert client.send("report", outcome="succeeded") == "outcome_already_recorded"
    assert Call.objects.values_list("state", "may_have_acted", "lease_expires_at").get() == ("failed", True, None)


def test_calls_are_deduplicated_by_tool_use_id_and_not_by_arguments(client):
    first, repeated = (client.submit("find", {}, tool_use_id="a") for _ in range(2))
    assert (first["claimed"], repeated["claimed"], repeated["id"]) == (True, False, first["id"])
    assert client.submit("find", {"other": 1}, tool_use_id="a") == "idempotency_key_reused"
    assert client.submit("refund", {})["id"] != client.submit("refund", {})["id"]
    unclaimed = client.submit("find", {}, claim=False)
    assert (unclaimed["state"], client.send("claim", arguments={})["claimed"]) == ("approved", True)


def test_another_token_cannot_reach_a_call(acme, client):
    client.submit("refund", {}, tool_use_id="a")
    assert ProtocolClient(acme, "admin").send("cancel", tool_use_id="a") == "call_not_found"
    assert ProtocolClient(acme, scope="api").send("cancel", tool_use_id="a") == "invalid_token"
    assert client.send("cancel")["state"] == "cancelled"


@pytest.mark.parametrize("is_approved", [False, True])
def test_a_call_lapses_when_its_client_stops_waiting(acme, client, is_approved):
    call = client.submit("refund", ARGUMENTS)
    if is_approved:
        decide_call(acme, call)
    expire_leases()
    if not is_approved:
        assert decide_call(acme, call).status_code == 409
    claim = client.send("claim", arguments=ARGUMENTS)
    assert (claim["state"], claim["claimed"]) == ("cancelled", False)


@pytest.mark.parametrize(("column", "state"), [("lease_expires_at", "cancelled"), ("expires_at", "expired")])
@pytest.mark.parametrize("operation", ["wait", "submit"])
def test_a_request_that_finds_a_passed_deadline_returns_the_final_state(client, operation, column, state):
    client.submit("refund", ARGUMENTS, tool_use_id="a")
    Call.objects.update(**{column: timezone.now() - timedelta(seconds=1)})
    call = client.send("wait") if operation == "wait" else client.submit("refund", ARGUMENTS, tool_use_id="a")
    assert (call["state"], call["claimed"]) == (state, False)


def test_an_unreported_call_is_unknown_and_is_not_sent_again(acme, client):
    acme.apply(tools=[{"code": "shop.refund", "approval_retry": {"mode": "inherent"}}])
    decide_call(acme, call := client.submit("refund", ARGUMENTS))
    assert client.send("claim", arguments=ARGUMENTS)["claimed"]
    expire_leases()
    abandon_expired_attempts()
    assert Call.objects.get().state == "unknown"
    assert acme.api("reviewer").post(f"calls/{call['id']}/settle", json={"verdict": "send_again"}).status_code == 409
    assert client.send("report", outcome="succeeded")["state"] == "succeeded"


def test_calls_that_are_approved_together_are_claimed_in_any_order(acme, client):
    ids = [client.submit("refund", {"order": order}, tool_use_id=f"use{order}")["id"] for order in (1, 2)]
    response = acme.api("reviewer").post("approvals", json={"ids": ids, "verdict": "approve"})
    assert [(item["state"], item["problem"]) for item in response.json()["items"]] == [("approved", None)] * 2
    for order in (2, 1):
        assert client.send("claim", tool_use_id=f"use{order}", arguments={"order": order})["claimed"] is True
        assert client.send("report", tool_use_id=f"use{order}", outcome="failed")["state"] == "failed"
        assert not get_due_calls().exists()


def test_an_edited_call_cannot_be_claimed_with_its_original_arguments(acme, client):
    acme.apply(tools=[{"code": "shop.refund", "editable": ["order"]}])
    call = client.submit("refund", {"order": 1})
    acme.api("reviewer").post(f"approvals/{call['id']}/approve", json={"arguments": {"order": 2}}).raise_for_status()
    assert client.send("claim", arguments={"order": 1}) == "arguments_not_approved"
    assert client.send("claim", arguments={"order": 2})["claimed"] is True


def test_the_page_describes_client_execution_and_offers_no_repetition(acme, client):
    def get_page(call, who="reviewer"):
        return acme.pages(who).get(f"/calls/{call['id']}/").text

    call = client.submit("refund", ARGUMENTS)
    assert 'id="client-execution"' in get_page(call)
    assert "tools/call" not in get_page(call)
    decide_call(acme, call)
    assert "when the client claims it" in get_page(call)
    client.send("claim", arguments=ARGUMENTS)
    assert "has not reported the outcome" in get_page(call)
    expire_leases()
    assert client.send("wait", wait_seconds=0)["state"] == "unknown"
    assert ('value="happened"' in get_page(call), 'value="send_again"' in get_page(call)) == (True, False)

    call = client.submit("refund", {})
    Call.objects.filter(pk=call["id"]).update(expires_at=timezone.now())
    assert client.send("wait", wait_seconds=0)["state"] == "expired"
    assert ("Expired" in get_page(call, "member"), "Ask again" in get_page(call, "member")) == (True, False)


def test_the_claim_checks_the_call_again(acme, client):
    decide_call(acme, client.submit("refund", ARGUMENTS))
    acme.apply(rules=[{"name": "No refunds", "tool_codes": ["shop.refund"], "effect": "deny"}])
    assert client.send("claim", arguments=ARGUMENTS)["state"] == "refused"
    assert "No refunds" in client.submit("refund", ARGUMENTS)["message"]


def test_other_routes_cannot_call_a_client_tool(acme, client):
    response = acme.api("member").post("calls", json={"agent": "shop.assistant", "tool": "shop.find"})
    assert (response.status_code, Call.objects.get().gate) == (403, "withheld")
    assert ProtocolClient(acme, server="helpdesk").submit("list_tickets", {}) == "server_not_found"


def test_a_registered_tool_waits_for_acceptance_and_leaves_the_others(acme, client):
    for name in ("ship", "cancel"):
        answer = client.post("register", server="shop", tools=[define_tool("refund"), define_tool(name)]).json()
        assert (answer["accepted"], answer["pending"]) == (["refund"], [name])
    assert Server.objects.get(code="shop").changes.count() == 2
    assert client.submit("ship", {})["state"] == "refused"
    assert client.submit("find", {})["claimed"]
    outsider = ProtocolClient(acme, "auditor").post("register", server="shop", tools=[define_tool("find")])
    assert outsider.json()["error"]["code"] == "tool_change_forbidden"
    assert client.post("register", server="shop", tools=[{"name": "x"}]).status_code == 422


@pytest.mark.parametrize("body", [b"", b"[]", b'{"tool_use_id": "a b"}', b"\xff", b"[" * 100_000], ids=range(5))
def test_a_malformed_request_is_refused(acme, client, body):
    response = client.http.post(f"{acme.site}/client/v1/cancel", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (422, "invalid_request")


def test_a_client_server_is_added_over_rest_and_exported(acme):
    api = acme.api("admin")
    assert api.post("servers", json={"code": "laptop", "client": "codex", "address": "https://a.test"}).is_error
    server = api.post("servers", json={"code": "laptop", "client": "codex"}).json()
    assert (server["kind"], server["client"], server["waiting"] > 0) == ("client", "codex", True)
    assert "client: codex" in export_organization(acme.row)
