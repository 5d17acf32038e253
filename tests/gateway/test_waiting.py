"""How long an MCP request waits for a held call, and notifications of a changed tool list."""

import asyncio
import math

import pytest
from mcp import types

from accounts.models import Token
from calls.models import Call
from gateway.polling import wait_for_call
from harness.clients import get_state, get_text
from tests.support.dispatch import dispatch_approved_calls

TOOL, REPLY = "helpdesk_reply_to_ticket", {"ticket_id": 1, "body": "On its way."}
PROTOCOL_MODES = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr("gateway.mcp.long_requests.PROGRESS_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("gateway.mcp.subscriptions.POLL_SECONDS", 0.05)


def get_connection_path(org, who="support"):
    org.token(who, "mcp")
    return f"connections/{Token.objects.get(member=org.member(who), scope='mcp').pk}"


def approve_and_send(org):
    call = Call.objects.get()
    org.api("reviewer").post(f"approvals/{call.pk}/approve", json={}).raise_for_status()
    dispatch_approved_calls(call)


def call_with_progress(mcp, name, arguments, action):
    """Call the tool, and run `action` after two progress notifications. Return the result and the notifications."""

    async def call_tool(client):
        queue = asyncio.Queue()
        request = asyncio.create_task(
            client.call_tool(name, arguments, progress_callback=lambda *values: queue.put(values))
        )
        notifications = [await asyncio.wait_for(queue.get(), 30) for _ in range(2)]
        await asyncio.to_thread(action)
        return await request, notifications

    return mcp.run(call_tool)


def test_default_waits_are_under_four_seconds(acme, monkeypatch):
    timeouts, mcp = [], acme.mcp("support")
    monkeypatch.setattr(
        "gateway.invoke.wait_for_call", lambda call_id, timeout: timeouts.append(timeout) or wait_for_call(call_id, 0)
    )
    call_id = mcp.ask(TOOL, **REPLY)
    assert get_state(mcp.call("countersign_get_call", id=call_id)) == "held"
    acme.api("reviewer").post(f"approvals/{call_id}/approve", json={}).raise_for_status()
    assert get_state(mcp.call(TOOL, **REPLY)) == "approved"

    assert len(timeouts) == 2 and max(timeouts) < 4


def test_get_call_waits_for_wait_seconds(acme):
    mcp = acme.mcp("support")
    call_id = mcp.ask(TOOL, **REPLY)
    for value in (-1, 601, "5", True, math.pow(10, 300)):
        result = mcp.call("countersign_get_call", id=call_id, wait_seconds=value)
        assert result.is_error and get_text(result).startswith("wait_seconds:")
    for value in (0, 0.1):
        assert get_state(mcp.call("countersign_get_call", id=call_id, wait_seconds=value)) == "held"

    arguments = {"id": call_id, "wait_seconds": 600}
    result, _ = call_with_progress(mcp, "countersign_get_call", arguments, lambda: approve_and_send(acme))

    assert get_state(result) == "succeeded"


@PROTOCOL_MODES
def test_a_waiting_connection_gets_progress_and_then_the_result(acme, mode):
    response = acme.api("support").patch(get_connection_path(acme), json={"waits_for_decision": True})
    assert response.json()["waits_for_decision"]

    result, notifications = call_with_progress(
        acme.mcp("support", mode=mode), TOOL, REPLY, lambda: approve_and_send(acme)
    )

    assert get_state(result) == "succeeded" and Call.objects.get().collected_at
    assert [progress for progress, _, _ in notifications] == [1, 2]
    assert Call.objects.get().link in notifications[0][2]


@pytest.mark.parametrize("cause", ["revocation", "shutdown"])
def test_a_waiting_request_ends_with_the_held_state(acme, monkeypatch, cause):
    path = get_connection_path(acme)
    acme.pages("support").post(f"/connect/{path.partition('/')[2]}/waiting/", {"wait": ""})

    def interrupt_wait():
        if cause == "revocation":
            acme.api("support").delete(path).raise_for_status()
        else:
            monkeypatch.setattr("sse_starlette.sse.AppStatus.should_exit", True)

    mcp = acme.mcp("support", validate_tool_results=False)  # validation would list tools with the revoked token
    result, _ = call_with_progress(mcp, TOOL, REPLY, interrupt_wait)

    assert get_state(result) == Call.objects.get().state == "held"


def test_a_subscription_reports_only_changes_to_its_own_list_and_ends_on_revocation(acme):
    path, api = get_connection_path(acme), acme.api("support")

    async def listen_for_changes(client):
        assert client.server_capabilities.tools.list_changed
        async with client.listen(tools_list_changed=True) as subscription:
            first_event = asyncio.ensure_future(anext(subscription))
            await asyncio.to_thread(acme.apply, members=[*acme.file["members"], {"email": "new@example.com"}])
            assert not (await asyncio.wait([first_event], timeout=0.3))[0]
            await asyncio.to_thread(api.patch, path, json={"agents": []})
            await asyncio.wait_for(first_event, 30)
            assert (await client.list_tools()).tools == []
            await asyncio.to_thread(api.delete, path)
            assert [event async for event in subscription] == []

    acme.mcp("support").run(listen_for_changes)


def test_a_handshake_era_client_is_notified_on_its_get_stream(acme):
    messages, grants = asyncio.Queue(), acme.file["grants"]

    async def wait_for_notification(client):
        assert client.server_capabilities.tools.list_changed
        while messages.empty():  # the SDK opens the stream in the background, so an early change can precede it
            grants[0]["allowed_tool_codes"] = ["helpdesk.get_ticket" if "*" in str(grants) else "helpdesk.*"]
            await asyncio.to_thread(acme.apply)
            await asyncio.sleep(0.2)
        return await messages.get()

    message = acme.mcp("support", mode="legacy", message_handler=messages.put).run(wait_for_notification)

    assert isinstance(message, types.ToolListChangedNotification)
