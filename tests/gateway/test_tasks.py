"""Held calls as MCP tasks, followed by FastMCP's client."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastmcp import Client
from fastmcp_tasks import call_tool_task
from fastmcp_tasks.client_models import CancelTaskRequest, ClientGetTaskResult, GetTaskRequest, GetTaskRequestParams
from mcp import types
from mcp.shared.exceptions import MCPError

from calls.models import Call
from harness.clients import get_text
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi
from tests.support.dispatch import dispatch_approved_calls

TOOL, REPLY = "helpdesk_reply_to_ticket", {"ticket_id": 1, "body": "On its way."}


def run_with_client(url, token, operation):
    async def run_session():
        async with Client(f"{url}/mcp", auth=token) as client:
            return await operation(client)

    with ThreadPoolExecutor(1) as executor:  # the main thread may have Playwright's event loop
        return executor.submit(asyncio.run, run_session()).result()


def test_a_task_ends_with_the_tools_result_or_the_rejection(acme):
    def decide_call(call_id, action):
        acme.api("reviewer").post(f"approvals/{call_id}/{action}", json={"reason": "Too early."}).raise_for_status()
        dispatch_approved_calls(Call.objects.get(pk=call_id))

    async def follow_tasks(client):
        results = []
        for action in ("reject", "approve"):
            task = await call_tool_task(client, TOOL, REPLY, raise_on_error=False)
            status = await task.status()
            assert status.status == "working" and f"/calls/{task.task_id}/" in status.status_message
            await asyncio.to_thread(decide_call, task.task_id, action)
            results.append(await task.result())
        assert not (await client.call_tool("helpdesk_get_ticket", {"ticket_id": 1})).is_error
        return results

    rejected, approved = run_with_client(acme.site, acme.token("support", "mcp"), follow_tasks)

    assert rejected.is_error and "Too early." in get_text(rejected)
    stored_result = Call.objects.get(side_effects="write", state="succeeded").result
    assert not approved.is_error and get_text(approved) == stored_result["content"][0]["text"]


def test_cancelling_a_task_cancels_its_call_and_a_repeat_is_a_new_task(acme):
    async def cancel_and_repeat(client):
        task = await call_tool_task(client, TOOL, REPLY)
        await task.cancel()
        await task.cancel()
        repeated_task = await call_tool_task(client, TOOL, REPLY)
        assert (await task.status()).status == "cancelled"
        return task.task_id, repeated_task.task_id

    call_ids = run_with_client(acme.site, acme.token("support", "mcp"), cancel_and_repeat)

    assert [Call.objects.get(pk=call_id).state for call_id in call_ids] == ["cancelled", "held"]


def test_a_task_needs_its_own_member_and_the_declared_extension(acme):
    call_id = acme.mcp("support").ask(TOOL, **REPLY)

    async def get_error_codes(client):
        codes = set()
        for request_type in (GetTaskRequest, CancelTaskRequest):
            for task_id in (call_id, "not-an-id"):
                with pytest.raises(MCPError) as raised:
                    request = request_type(params=GetTaskRequestParams(task_id=task_id))
                    await client.session.send_request(request, ClientGetTaskResult)
                codes.add(raised.value.code)
        return codes

    assert run_with_client(acme.site, acme.token("member", "mcp"), get_error_codes) == {types.INVALID_PARAMS}
    assert acme.mcp("support").run(get_error_codes) == {types.MISSING_REQUIRED_CLIENT_CAPABILITY}
    assert Call.objects.get().state == "held"


@pytest.mark.both_databases
def test_a_task_is_followed_to_its_result_across_a_restart(install):
    with serve_asgi(create_helpdesk(install.url).app) as helpdesk_url:
        install.apply(Org.standard("acme", helpdesk_url))
        token, reviewer, web_process = install.token("support", "mcp"), install.api("reviewer"), install.start()

        def restart_and_approve(call_id):
            install.kill(web_process)
            install.start_web("serve", *(["--no-worker"] if install.env["REDIS_URL"] else []))
            reviewer.post(f"approvals/{call_id}/approve", json={}).raise_for_status()

        async def follow_task(client):
            task = await call_tool_task(client, TOOL, REPLY)
            assert (await task.status()).status == "working"
            await asyncio.to_thread(restart_and_approve, task.task_id)
            return await task.result()

        assert run_with_client(install.url, token, follow_task).meta["countersign/call"]["state"] == "succeeded"
