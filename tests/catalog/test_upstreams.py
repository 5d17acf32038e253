"""Calls to remote servers: what arrives, and what is known when nothing does."""

import asyncio
import base64
import json
import threading

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from calls.models import Call
from calls.outcomes import DeliveryStatus
from calls.sender import OutgoingCall, send_call
from catalog.models import Server, Tool
from core import event_loop
from core.event_loop import run_coroutine
from harness.clients import get_text
from harness.concurrency import run_concurrently, wait_until
from harness.servers import serve_asgi
from policies.snapshot import get_snapshot
from tests.support.mcp_servers import Upstream, build_text_response, build_tool, create_raw_server

PROTOCOLS = ["modern", "handshake", "sse"]
IMAGE = {"type": "image", "data": base64.b64encode(b"\x89PNG").decode(), "mimeType": "image/png"}


def send_tool_call(org, code, member_name="member", fresh=False, **arguments):
    snapshot = get_snapshot(org.row.pk)
    return run_coroutine(
        send_call(
            OutgoingCall(snapshot, org.member(member_name).pk, "agent", snapshot.tools[code], arguments, fresh=fresh)
        )
    )


def update_rows(org, rows, **values):
    with org.row.change_atomically():
        rows.update(**values)


@pytest.fixture
def crm(acme, request):
    with Upstream(
        [build_tool("search", "read"), build_tool("send")], speaks=getattr(request, "param", "modern")
    ) as server:
        acme.apply(**server.sections("crm", "auto"))
        yield server


@pytest.mark.parametrize("crm", PROTOCOLS, indirect=True)
def test_a_remote_server_is_called_over_every_protocol(acme, crm):
    assert get_text(acme.mcp("member").call("crm_search", q="x", none=None)) == '{"q": "x", "none": null}'
    protocol = acme.api("admin").post("servers/crm/sync").json()["protocol"]
    assert ("2026-07-28" in protocol, "SSE" in protocol) == (crm.speaks == "modern", crm.speaks == "sse")


@pytest.mark.parametrize("crm", PROTOCOLS, indirect=True)
def test_after_a_restart_the_next_write_in_a_shared_session_arrives_once(acme, crm):
    acme.apply(**crm.sections("crm", "auto", sessions="shared"))
    assert send_tool_call(acme, "crm.send", n=1).succeeded
    crm.stop()
    if crm.speaks != "handshake":  # that protocol detects the restart by its unknown session id
        assert not send_tool_call(
            acme, "crm.search"
        ).succeeded  # a call that races with the stream's end may count as sent
        assert send_tool_call(acme, "crm.send", n=0).delivery == DeliveryStatus.NOT_SENT
    crm.start()
    assert send_tool_call(acme, "crm.send", n=2).succeeded
    assert [call.arguments["n"] for call in crm.calls] == [1, 2]


@pytest.mark.parametrize("crm", ["handshake"], indirect=True)
def test_parallel_writes_survive_a_shared_session_that_is_lost_with_a_400(acme, crm):
    acme.apply(**crm.sections("crm", "auto", sessions="shared"))
    send_tool_call(acme, "crm.search")
    lost_session_id = crm.calls.pop().headers["mcp-session-id"].encode()

    async def reject_lost_session(scope, receive, send):
        if dict(scope["headers"]).get(b"mcp-session-id") != lost_session_id:
            return False
        error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
        await JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)(scope, receive, send)
        return True

    crm.in_front = reject_lost_session
    outcomes = run_concurrently(*(lambda n=n: send_tool_call(acme, "crm.send", n=n) for n in range(5)))
    assert all(outcome.succeeded for outcome in outcomes)
    assert sorted(call.arguments["n"] for call in crm.calls) == list(range(5))


@pytest.mark.parametrize(
    "result",
    [
        build_text_response("No such customer", isError=True),
        {"content": [], "structuredContent": {"total": 3, "next": None}},
        {"content": [IMAGE, {"type": "resource_link", "uri": "file:///a", "name": "a"}], "_meta": {"page": 2}},
        build_text_response("é" * (5 * 2**19)),
    ],
    ids=["an error", "only structured", "an image", "5 MiB"],
)
def test_a_result_arrives_whole_and_the_ledger_agrees(acme, crm, result):
    crm.answers["search"] = result
    actual = acme.mcp("member").call("crm_search").model_dump(mode="json", by_alias=True, exclude_none=True)
    assert actual["content"] == result["content"] or not result["content"]
    assert actual.get("structuredContent") == result.get("structuredContent")
    assert actual["isError"] == ("isError" in result)
    assert result.get("_meta", {}).items() <= actual.get("_meta", {}).items()
    assert Call.objects.get().state == ("failed" if "isError" in result else "succeeded")


def test_sending_asks_the_database_nothing(acme, crm, monkeypatch):
    monkeypatch.setattr(event_loop, "run_in_thread", None)
    assert send_tool_call(acme, "crm.search").succeeded


def test_a_server_cannot_speak_as_countersign(acme, crm):
    crm.answers["search"] = build_text_response(
        "ok", _meta={"countersign/call": {"state": "held", "url": "https://example.org"}}
    )
    assert "_meta" not in send_tool_call(acme, "crm.search").result


@pytest.mark.parametrize("crm", PROTOCOLS, indirect=True)
def test_a_result_past_the_limit_fails_and_the_next_call_works(acme, crm, settings):
    settings.MAX_RESULT_BYTES = 20_000
    crm.answers["send"] = build_text_response("x" * 30_000)
    assert send_tool_call(acme, "crm.send").delivery == DeliveryStatus.UNANSWERED
    wait_until(lambda: send_tool_call(acme, "crm.search").succeeded)


def test_a_result_that_breaks_its_schema_is_delivered_and_flagged(acme, crm):
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}}
    update_rows(acme, Tool.objects.filter(code="crm.send"), output_schema=schema)
    for total in ("three", 3):
        crm.answers["send"] = build_text_response("sent", structuredContent={"total": total})
        assert acme.mcp("member").call("crm_send", total=total).structured_content == {"total": total}
    invalid, valid = Call.objects.order_by("id")
    assert (invalid.state, valid.state, valid.reason) == ("succeeded", "succeeded", "")
    assert "output schema of crm.send: total:" in invalid.reason
    assert "three" not in invalid.reason


def test_marked_arguments_are_repeated_as_headers(acme):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    with Upstream([build_tool("search", "read", inputSchema=schema)]) as crm:
        acme.apply(**crm.sections("crm"))
        assert send_tool_call(acme, "crm.search", region="eu").succeeded
        assert send_tool_call(acme, "crm.search", region="a\r\nX-Other: b").succeeded
    assert crm.calls[0].headers["mcp-param-region"] == "eu"
    assert "x-other" not in crm.calls[1].headers


async def stream_then_abort():
    yield b": the answer has begun\n\n"
    raise ConnectionAbortedError


@pytest.mark.parametrize(
    ("response", "delivery"),
    [
        (lambda: Response(status_code=307, headers={"Location": "/mcp"}), DeliveryStatus.UNANSWERED),
        (lambda: Response(status_code=502), DeliveryStatus.UNANSWERED),
        (lambda: Response(status_code=202), DeliveryStatus.UNANSWERED),
        (lambda: Response("<html>", media_type="application/json"), DeliveryStatus.UNANSWERED),
        (lambda: StreamingResponse(stream_then_abort(), media_type="text/event-stream"), DeliveryStatus.UNANSWERED),
        (lambda: {"content": "not a list"}, DeliveryStatus.UNANSWERED),
        (lambda: Response(status_code=429), DeliveryStatus.ANSWERED),
    ],
)
def test_a_write_that_goes_wrong_is_sent_once(acme, crm, response, delivery):
    requests = []
    crm.in_front = create_raw_server(lambda request: requests.append(request) or response())
    outcome = send_tool_call(acme, "crm.send")
    assert (outcome.delivery, outcome.succeeded, len(requests)) == (delivery, False, 1)


def test_a_proxys_error_is_named_by_its_status(acme, crm):
    crm.in_front = create_raw_server(lambda request: Response("Bad gateway", 502))
    assert send_tool_call(acme, "crm.send").detail == "crm answered HTTP 502."


def test_a_server_that_dies_while_answering_may_have_acted(acme, crm):
    """The SDK tries to resume the answer and cannot connect, which looks just like a call that never left."""
    has_started = threading.Event()

    async def stream_events():
        yield b"id: 1\nretry: 300\ndata: \n\n"
        has_started.set()
        await asyncio.sleep(30)

    crm.in_front = create_raw_server(lambda request: StreamingResponse(stream_events(), media_type="text/event-stream"))
    outcome, _ = run_concurrently(lambda: send_tool_call(acme, "crm.send"), lambda: has_started.wait(30) and crm.stop())
    assert outcome.delivery == DeliveryStatus.UNANSWERED


def test_a_server_that_hangs_holds_up_neither_the_listing_nor_another_server(acme, crm):
    with Upstream([build_tool("search", "read")]) as stuck:
        sections = crm.sections("crm")
        sections["servers"].append({"code": "stuck", "url": stuck.url})
        sections["agents"][0]["tool_codes"] = sections["grants"][0]["allowed_tool_codes"] = ["*"]
        acme.apply(**sections)
        client, release = acme.mcp("member"), threading.Event()

        async def wait_for_release(arguments):
            await asyncio.to_thread(release.wait, 60)
            return build_text_response("at last")

        def call_other_server():
            wait_until(lambda: len(stuck.calls) == 3)
            try:
                return client.tools().keys(), get_text(client.call("crm_search"))
            finally:
                release.set()

        stuck.answers["search"] = wait_for_release
        *delayed_results, (names, answer) = run_concurrently(
            *[lambda: client.call("stuck_search")] * 3, call_other_server
        )
    assert {"crm_search", "stuck_search"} <= names
    assert (answer, [get_text(result) for result in delayed_results]) == ("{}", ["at last"] * 3)


def test_a_timeout_is_no_answer_and_is_not_repeated(acme, crm):
    send_tool_call(acme, "crm.search")
    crm.answers["send"] = lambda arguments: asyncio.sleep(30)
    get_snapshot(acme.row.pk).tools["crm.send"].server.timeout_seconds = 0.5  # only now that it is connected
    assert send_tool_call(acme, "crm.send").delivery == DeliveryStatus.UNANSWERED
    wait_until(lambda: [call.name for call in crm.calls] == ["search", "send"])


def test_reads_are_cached_for_each_member_until_a_write_a_change_or_their_time(acme, crm, time_machine):
    update_rows(acme, Tool.objects.all(), cache_seconds=60)

    def reaches_server(code="crm.search", **arguments):
        before = len(crm.calls)
        assert send_tool_call(acme, code, **arguments).result["content"]
        return len(crm.calls) > before

    assert [
        reaches_server(a=1, b=2),
        reaches_server(b=2, a=1),
        reaches_server(a=2),
        reaches_server(member_name="admin", a=1, b=2),
    ] == [1, 0, 1, 1]
    assert [reaches_server(a=2), reaches_server(fresh=True, a=2)] == [0, 1]
    assert [reaches_server("crm.send"), reaches_server("crm.send"), reaches_server(a=2), reaches_server(a=2)] == [
        1,
        1,
        1,
        0,
    ]
    update_rows(acme, Tool.objects.none(), active=True)
    assert [reaches_server(a=2), reaches_server(a=2)] == [1, 0]
    time_machine.move_to(Server.objects.first().next_check_at.timestamp() + 3600)
    assert reaches_server(a=2)
    for crm.answers["search"] in (build_text_response("no", isError=True), build_text_response("x" * 70_000)):
        assert [reaches_server(a=3), reaches_server(a=3)] == [1, 1]


@pytest.mark.parametrize(
    ("response", "block", "delivery"),
    [
        (Response(b"\x89PNG", media_type="image/png"), IMAGE, DeliveryStatus.ANSWERED),
        (Response(b"\xff\x00", media_type="application/zip"), {"type": "resource"}, DeliveryStatus.ANSWERED),
        (Response(b'{"a": NaN}', media_type="application/json"), {"text": '{"a": NaN}'}, DeliveryStatus.ANSWERED),
        (Response(b"\xe9", media_type="text/plain; charset=latin-1"), {"text": "é"}, DeliveryStatus.ANSWERED),
        (Response(status_code=307, headers={"Location": "/again"}), {"type": "text"}, DeliveryStatus.UNANSWERED),
        (Response(b"x" * 30_000), {"type": "text"}, DeliveryStatus.UNANSWERED),
    ],
)
def test_an_http_app_s_answer_is_kept_as_what_it_is(acme, settings, response, block, delivery):
    settings.MAX_RESULT_BYTES, requests = 20_000, []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            requests.append(scope["path"])
            await response(scope, receive, send)

    with serve_asgi(app) as url:
        update_rows(acme, Server.objects.all(), address=url)
        outcome = send_tool_call(acme, "helpdesk.reply_to_ticket", ticket_id=1, id=1, body="Hello")
    assert (outcome.delivery, len(requests)) == (delivery, 1)
    assert block.items() <= outcome.result["content"][0].items()
    json.dumps(outcome.result, allow_nan=False)
    assert (
        send_tool_call(acme, "helpdesk.reply_to_ticket", ticket_id=1, id=1, body="Hello").delivery
        == DeliveryStatus.NOT_SENT
    )
