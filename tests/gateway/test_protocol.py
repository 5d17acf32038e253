"""The wire format of `/mcp`, in the handshake-era and modern protocol versions."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from calls.models import Call
from harness.clients import get_state, get_text
from harness.concurrency import wait_until
from tests.support.mcp_servers import Upstream, build_text_response, build_tool
from tests.support.oauth import ACCEPT, send_rpc

ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])
MODERN = {"MCP-Protocol-Version": "2026-07-28"}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
QUERY = {
    "type": "object",
    "$defs": {"word": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}},
    "properties": {"q": {"$ref": "#/$defs/word"}},
    "additionalProperties": False,
}


@pytest.fixture
def crm(acme):
    tools = [
        build_tool("count", "read", inputSchema=QUERY, outputSchema=COUNT, title="Count", description='"tools":[]'),
        build_tool("look", "read"),
        build_tool("send", outputSchema=COUNT),
        build_tool("wipe", "destructive"),
    ]
    with Upstream(tools) as upstream:
        acme.apply(**upstream.sections("crm"))
        yield upstream


@ERAS
def test_schemas_and_annotations_arrive_as_declared(acme, crm, mode):
    tools = acme.mcp("member", mode=mode).tools()
    count = tools["crm_count"]
    assert (count.input_schema, count.output_schema, count.description) == (QUERY, COUNT, '"tools":[]')
    hints = {name: (tool.annotations.read_only_hint, tool.annotations.destructive_hint) for name, tool in tools.items()}
    assert [hints[f"crm_{name}"] for name in ("count", "send", "wipe")] == [
        (True, False),
        (False, False),
        (False, True),
    ]


@ERAS
def test_results_arrive_whole(acme, crm, mode):
    client, image = acme.mcp("member", mode=mode), {"type": "image", "data": "AAAA" * 2**18, "mimeType": "image/png"}
    for sent in (
        {"content": [image, {"type": "text", "text": "é\0"}], "isError": False},
        build_text_response("It broke.", isError=True),
        build_text_response("{}", structuredContent={"none": None, "large": 2**63}, isError=False),
    ):
        crm.answers["look"] = sent
        got = client.call("crm_look").model_dump(by_alias=True, exclude_none=True, exclude={"meta", "result_type"})
        assert got == sent


@ERAS
@pytest.mark.parametrize("value", [{"n": 1}, [1, 2]])
def test_structured_content_alone_also_comes_as_one_text_block(acme, crm, mode, value):
    crm.answers["look"] = {"content": [], "structuredContent": value}
    result = acme.mcp("member", mode=mode).call("crm_look")
    assert [json.loads(block.text) for block in result.content] == [value]
    assert result.structured_content == (None if mode == "legacy" and value == [1, 2] else value)


def test_a_schema_that_only_the_newer_protocol_allows_does_not_cost_older_clients_the_list(acme):
    loose = build_tool(
        "any", "read", inputSchema={"type": "object", "properties": {"x": True}}, outputSchema={"type": "array"}
    )
    with Upstream([loose]) as upstream:
        acme.apply(**upstream.sections("crm"))
        new, old = (acme.mcp("member", mode=mode).tools()["crm_any"] for mode in ("auto", "legacy"))
    assert (new.input_schema["properties"], new.output_schema) == ({"x": True}, {"type": "array"})
    assert (old.input_schema["properties"], old.output_schema) == ({"x": {}}, None)


@ERAS
def test_a_waiting_answer_never_meets_an_output_schema(acme, crm, mode):
    acme.apply(rules=[{"name": "Secrets", "tool_codes": ["crm.count"], "when": 'args.q == "pay"', "effect": "hold"}])

    async def list_then_call(client):
        await client.list_tools()
        return [get_state(await client.call_tool(name, {"q": "pay"})) for name in ("crm_count", "crm_send")]

    assert acme.mcp("member", mode=mode).run(list_then_call) == ["held", "held"]


@pytest.mark.parametrize(
    ("rule", "listed"),
    [
        ({"effect": "deny", "when": 'args.q == "x"'}, False),
        ({"effect": "hold", "when": 'member.name == "admin@example.com"'}, False),
        ({"effect": "hold", "when": 'args.q == "x"'}, True),
        ({"effect": "hold"}, True),
    ],
)
def test_get_call_is_listed_with_reads_only_if_one_could_be_held(acme, crm, rule, listed):
    grants = [{"agent": "crm.assistant", "allowed_tool_codes": ["crm.count"]}]
    acme.apply(grants=grants, rules=[{"name": "R", "tool_codes": ["crm.count"], **rule}])
    tools = acme.mcp("member").tools()
    assert ("countersign_get_call" in tools, tools["crm_count"].output_schema is None) == (listed, listed)


@ERAS
def test_a_paged_listing_gives_each_tool_once(acme, crm, mode, monkeypatch):
    monkeypatch.setattr("gateway.mcp.listing.PAGE_SIZE", 2)

    async def two_pages(client):
        first = await client.list_tools()
        return first, await client.list_tools(cursor=first.next_cursor)

    first, second = acme.mcp("member", mode=mode).run(two_pages)
    assert [tool.name for tool in first.tools] == ["crm_count", "crm_look", "countersign_get_call"]
    assert ([tool.name for tool in second.tools], second.next_cursor) == (["crm_send", "crm_wipe"], None)
    refusal = send_rpc(f"{acme.site}/mcp", acme.token("member", "mcp"), params={"cursor": "7"})
    assert refusal.json()["error"]["code"] == -32602


def test_an_agents_address_narrows_the_list_and_keeps_the_owner_and_the_approval(acme, crm):
    for section, entry in (
        ("agents", {"code": "quick", "tool_codes": ["crm.send"], "commit_mode": "auto", "expose_to_mcp": True}),
        ("agents", {"code": "idle", "tool_codes": [], "expose_to_mcp": True}),
        ("grants", {"agent": "quick", "allowed_tool_codes": ["crm.*"]}),
    ):
        acme.file[section].append(entry)
    acme.file["members"][-1]["agents"].append("quick")
    acme.apply()
    narrow = acme.mcp("member", path="/mcp/agents/quick")

    assert list(narrow.tools()) == ["crm_send", "countersign_get_call"]
    assert narrow.call("crm_look").is_error and not crm.calls
    assert Call.objects.get(pk=narrow.ask("crm_send")).agent == "crm.assistant"
    assert acme.mcp("member", path="/mcp/agents/idle").tools() == {}
    for address in acme.api("member").get("addresses").json()["items"]:
        assert address["tools"] == len(acme.mcp("member", path=address["url"].removeprefix(acme.site)).tools())
    for path in ("/mcp/agents/nobody", "/mcp/other"):
        assert send_rpc(acme.site + path, acme.token("member", "mcp")).status_code == 404


def test_bad_requests_get_their_status_and_leave_the_server_as_it_was(acme):
    url, token = f"{acme.site}/mcp", acme.token("member", "mcp")
    future = {"io.modelcontextprotocol/protocolVersion": "2099-01-01", "io.modelcontextprotocol/clientCapabilities": {}}
    unknown = {"MCP-Protocol-Version": "2099-01-01", "Mcp-Method": "tools/list"}
    assert send_rpc(url, token, params={"_meta": future}, headers=unknown).json()["error"]["data"]["supported"]
    for status, change in [
        *(
            (400, {"content": body, "headers": era})
            for body in (b"{", b"[]", b"\xff", b'{"id": 1}')
            for era in ({}, MODERN)
        ),
        *((400, {"content": b"[" * 100_000, "headers": era}) for era in ({}, MODERN)),
        *((413, {"content": b" " * (4 * 2**20 + 1), "headers": era}) for era in ({}, MODERN)),
        (400, {"params": {"_meta": future}, "headers": unknown}),
        (400, {"headers": {"MCP-Protocol-Version": "1999-01-01"}}),
        (403, {"headers": {"Origin": "https://other.example"}}),
        (403, {"headers": {"Origin": "https://other.example", "Authorization": "None"}}),
        (421, {"headers": {"Host": "other.example"}}),
        (401, {"headers": {"Authorization": f"Basic {token}"}}),
        (406, {"headers": {"Accept": "text/html"}}),
    ]:
        assert send_rpc(url, token, **change).status_code == status, str(change)[:200]
    assert "may be 1,048,576 bytes" in send_rpc(url, token, content=b" " * (4 * 2**20 + 1)).text
    assert not Call.objects.exists()
    assert not acme.mcp("member").call("helpdesk_get_ticket", ticket_id=1).is_error


@pytest.mark.parametrize("how", ["hangs up", "cancels"])
def test_a_write_whose_client_stopped_waiting_is_collected_by_the_repeat(acme, crm, how):
    acme.apply(**crm.sections("crm", "auto"))
    url, token, release = f"{acme.site}/mcp", acme.token("member", "mcp"), threading.Event()

    async def respond_slowly(arguments):
        await asyncio.to_thread(release.wait, 30)
        return build_text_response("Done.")

    crm.answers["wipe"] = respond_slowly
    call = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "crm_wipe"}}
    if how == "hangs up":
        with socket.create_connection(("127.0.0.1", httpx2.URL(url).port)) as wire:
            body = json.dumps(call)
            headers = ACCEPT | {"Host": "localhost:1", "Authorization": f"Bearer {token}", "Content-Length": len(body)}
            wire.sendall(
                "\r\n".join(["POST /mcp HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", body]).encode()
            )
            wait_until(lambda: crm.calls)
    else:
        with ThreadPoolExecutor() as threads:
            threads.submit(send_rpc, url, token, json=call)
            wait_until(lambda: crm.calls)
            send_rpc(
                url, token, json={"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
            )
    send_rpc(url, token, "ping")
    release.set()
    wait_until(lambda: Call.objects.get().state == "succeeded")

    assert get_text(acme.mcp("member").call("crm_wipe")) == "Done."
    assert len(crm.calls) == 1


def test_a_client_cancels_only_its_own_request_when_two_share_a_token(acme, crm):
    acme.apply(**crm.sections("crm", "auto"))
    url, token, release = f"{acme.site}/mcp", acme.token("member", "mcp"), threading.Event()
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "Desk", "version": "1"}}
    sessions = [{"Mcp-Session-Id": send_rpc(url, token, "initialize", hello).headers["mcp-session-id"]} for _ in "ab"]

    async def respond_slowly(arguments):
        await asyncio.to_thread(release.wait, 30)
        return build_text_response("Done.")

    crm.answers = {"wipe": respond_slowly, "send": respond_slowly}
    with ThreadPoolExecutor() as threads:
        left, stayed = (
            threads.submit(send_rpc, url, token, "tools/call", {"name": name}, session)
            for name, session in zip(("crm_send", "crm_wipe"), sessions, strict=True)
        )
        wait_until(lambda: len(crm.calls) == 2)
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        send_rpc(url, token, headers=sessions[0], json=cancel)
        assert "cancelled" in left.result().json()["error"]["message"]
        release.set()

    assert stayed.result().json()["result"]["content"][0]["text"] == "Done."
