"""The manual's examples and the Connect page's snippet, run with the real frameworks against a scripted model."""

import json
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route

from calls.models import Call
from catalog.models import Server
from catalog.pinning import accept_tool_changes
from harness.prerequisites import ROOT
from harness.servers import serve_asgi
from tests.support.client_protocol import add_client_server
from tests.support.dispatch import dispatch_approved_calls

pytestmark = pytest.mark.timeout(400)

EXAMPLES = ROOT / "docs/examples/agents"


@pytest.fixture
def model():
    """OpenAI's Responses API. `script` yields each turn's (tool name, arguments) pairs; afterwards it says "Done."."""
    state = SimpleNamespace(script=iter(()), requests=[])

    async def create_response(request):
        state.requests.append(await request.json())
        turn = len(state.requests)
        output = [
            {"type": "function_call", "call_id": f"call_{turn}_{index}", "name": name, "arguments": json.dumps(values)}
            for index, (name, values) in enumerate(await run_in_threadpool(next, state.script, ()))
        ]
        text = {"type": "output_text", "text": "Done.", "annotations": []}
        output = output or [{"type": "message", "role": "assistant", "content": [text]}]
        output = [item | {"id": f"item_{turn}_{index}", "status": "completed"} for index, item in enumerate(output)]
        envelope = {"id": f"resp_{turn}", "object": "response", "created_at": 1, "model": "gpt-5.5"}
        return JSONResponse(envelope | {"status": "completed", "output": output})

    with serve_asgi(Starlette(routes=[Route("/v1/responses", create_response, methods=["POST"])])) as state.url:
        yield state


@pytest.fixture
def run_agent(acme, model, tmp_path):
    def run_script(path, who="member"):
        environment = {
            "HOME": str(tmp_path),
            "PYTHONPATH": str(ROOT / "client"),
            "COUNTERSIGN_URL": acme.site,
            "COUNTERSIGN_TOKEN": acme.token(who, "mcp"),
            "OPENAI_BASE_URL": f"{model.url}/v1",
            "OPENAI_API_KEY": "dummy",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
        }
        result = subprocess.run([sys.executable, path], env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run_script


def get_tool_outputs(model):
    return [str(item["output"]) for item in model.requests[-1]["input"] if item.get("type") == "function_call_output"]


@pytest.mark.parametrize("framework", ["openai_agents", "langgraph", "pydantic_ai"])
def test_an_agent_pauses_and_resumes_in_a_new_process(acme, model, run_agent, monkeypatch, framework):
    add_client_server(acme, "python", "shop")
    monkeypatch.setenv("COUNTERSIGN_URL", acme.site)
    monkeypatch.setenv("COUNTERSIGN_TOKEN", acme.token("member", "mcp"))
    runpy.run_path(EXAMPLES / "shop.py")["countersign"].register_tools()
    accept_tool_changes(Server.objects.get(code="shop"), by=None)
    model.script = iter([[("refund_order", {"order_id": number, "amount": f"{number}.50"}) for number in (7, 8)]])

    assert run_agent(EXAMPLES / f"with_{framework}.py") == ["Paused."]
    approved, rejected = sorted(Call.objects.filter(state="held"), key=lambda call: call.arguments["order_id"])
    reviewer = acme.api("reviewer")
    reviewer.post(f"approvals/{approved.pk}/approve", json={"reason": "Only once."}).raise_for_status()
    reviewer.post(f"approvals/{rejected.pk}/reject", json={"reason": "Already refunded."}).raise_for_status()
    assert run_agent(EXAMPLES / f"with_{framework}.py") == ["Refunding 7.50", "Done."]

    assert len(model.requests) == 2
    assert "Refunded 7.50 on order 7.\n\nNote from reviewer@example.com: Only once." in get_tool_outputs(model)
    assert any("Already refunded." in output for output in get_tool_outputs(model))
    assert sorted(Call.objects.values_list("state", flat=True)) == ["rejected", "succeeded"]


def test_the_openai_agents_sdk_collects_a_held_write_with_default_settings(acme, model, run_agent, tmp_path):
    def generate_turns():
        yield [("helpdesk_reply_to_ticket", {"ticket_id": 1, "body": "On its way."})]
        call = Call.objects.get()
        yield [("countersign_get_call", {"id": str(call.pk)})]
        acme.api("reviewer").post(f"approvals/{call.pk}/approve", json={}).raise_for_status()
        dispatch_approved_calls(call)
        yield [("countersign_get_call", {"id": str(call.pk)})]

    model.script, script_path = generate_turns(), tmp_path / "agent.py"
    script_path.write_text(acme.pages("support").get("/connect/", {"client": "openai-agents"}).context["snippet"].text)

    assert run_agent(script_path, "support") == ["Done."]
    outputs = get_tool_outputs(model)
    assert ["Waiting for approval" in output for output in outputs] == [True, True, False]
    assert Call.objects.get().result["content"][0]["text"] in outputs[2]
