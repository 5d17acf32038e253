"""A scripted model on loopback, which speaks OpenAI's two HTTP APIs and Anthropic's, and records every request.

provider.bind(acme)
provider.script(script_tool_calls("helpdesk_list_tickets", status="open"), script_text("Two are open."))
"""

import asyncio
import json
import threading
from dataclasses import dataclass, field
from itertools import count

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from harness.servers import serve_asgi
from runs.models import Binding

PROVIDERS = ["anthropic", "openai", "openai_compatible"]
KEY = "sk-scripted-0123456789"
_id_sequence = count(1)


@dataclass
class Turn:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments); a name of None is the first tool offered
    usage: tuple | None = (100, 20)
    cut_off: bool = False
    stop_reason: str = ""  # in the provider's own terms, such as "refusal" or "content_filter"
    error: tuple | None = None  # (status, type, message)
    gate: threading.Event | None = None  # the response is delayed until this is set


def script_text(text, **options):
    return Turn(text, **options)


def script_tool_calls(name, /, **arguments):
    return Turn(calls=[(name, arguments)])


def script_structured_output(value):
    """Return a turn that answers `runs.model_queries.request_structured_output`."""
    return Turn(calls=[(None, value)])


def script_error(status, kind="server_error", message="Something broke."):
    return Turn(error=(status, kind, message))


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]

    @property
    def text(self):
        """The request body as JSON, without the tool definitions."""
        return json.dumps({name: value for name, value in self.body.items() if name != "tools"}, ensure_ascii=False)

    @property
    def output_limit(self):
        return self.body.get("max_tokens") or self.body.get("max_output_tokens")


class Provider:
    def __init__(self):
        self.turns, self.requests, self.url, self.closed = [], [], "", False
        self.app = Starlette(routes=[Route(path, self.handle_request, methods=["POST"]) for path in RESPONSE_BUILDERS])

    def script(self, *turns):
        """Set the next turns, each a `Turn` or a function from the request to one. The last one is repeated."""
        self.turns = list(turns)

    def address(self, kind="openai_compatible"):
        return self.url if kind == "anthropic" else f"{self.url}/v1"

    def bind(self, org, kind="openai_compatible", **values):
        """Make this the organization's default binding, as the host's operator would."""
        row = org.row
        defaults = {"code": "scripted", "model": "scripted-1", "key": KEY, "is_default": True, "host_approved": True}
        with row.change_atomically():
            return Binding.objects.create(org=row, provider=kind, **defaults | {"address": self.address(kind)} | values)

    async def handle_request(self, http_request):
        request = Request(http_request.url.path, dict(http_request.headers), await http_request.json())
        turn = (
            self.turns.pop(0)
            if len(self.turns) > 1
            else self.turns[0]
            if self.turns
            else script_error(400, "no_script")
        )
        turn = turn(request) if callable(turn) else turn
        self.requests.append(request)
        while turn.gate and not turn.gate.is_set() and not self.closed:
            await asyncio.sleep(0.02)
        if turn.error:
            status, kind, message = turn.error
            error = {"type": "error", "error": {"type": kind, "code": kind, "message": message}}
            return JSONResponse(error, status, {"retry-after-ms": "1"})
        tool_calls = [
            (f"call_{next(_id_sequence)}", name or request.tools[0], arguments) for name, arguments in turn.calls
        ]
        return JSONResponse(
            {"id": f"r{next(_id_sequence)}", "model": request.body["model"]}
            | RESPONSE_BUILDERS[request.path](turn, tool_calls)
        )


def _encode_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _build_usage(turn, input_key, output_key):
    return (
        {"usage": {input_key: turn.usage[0], output_key: turn.usage[1], "total_tokens": sum(turn.usage)}}
        if turn.usage
        else {}
    )


def _build_chat_completion(turn, tool_calls):
    call_parts = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": _encode_arguments(arguments)}}
        for id, name, arguments in tool_calls
    ]
    message = {"role": "assistant", "content": turn.text or None} | ({"tool_calls": call_parts} if tool_calls else {})
    reason = "length" if turn.cut_off else "tool_calls" if tool_calls else "stop"
    choice = {"index": 0, "message": message, "finish_reason": turn.stop_reason or reason}
    return {"object": "chat.completion", "created": 1, "choices": [choice]} | _build_usage(
        turn, "prompt_tokens", "completion_tokens"
    )


def _build_openai_response(turn, tool_calls):
    content = [{"type": "output_text", "text": turn.text, "annotations": []}]
    text_part = {
        "type": "message",
        "id": f"msg_{next(_id_sequence)}",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }
    call_parts = [
        {
            "type": "function_call",
            "id": f"fc_{id}",
            "call_id": id,
            "name": name,
            "arguments": _encode_arguments(arguments),
        }
        for id, name, arguments in tool_calls
    ]
    incomplete_reason = "max_output_tokens" if turn.cut_off else turn.stop_reason
    return {
        "object": "response",
        "created_at": 1,
        "status": "incomplete" if incomplete_reason else "completed",
        "incomplete_details": {"reason": incomplete_reason} if incomplete_reason else None,
        "output": ([text_part] if turn.text else []) + call_parts,
    } | _build_usage(turn, "input_tokens", "output_tokens")


def _build_anthropic_message(turn, tool_calls):
    call_parts = [
        {"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in tool_calls
    ]
    return {
        "type": "message",
        "role": "assistant",
        "content": ([{"type": "text", "text": turn.text}] if turn.text else []) + call_parts,
        "stop_reason": turn.stop_reason or ("max_tokens" if turn.cut_off else "tool_use" if tool_calls else "end_turn"),
    } | _build_usage(turn, "input_tokens", "output_tokens")


RESPONSE_BUILDERS = {
    "/v1/chat/completions": _build_chat_completion,
    "/v1/responses": _build_openai_response,
    "/v1/messages": _build_anthropic_message,
}


@pytest.fixture
def provider():
    scripted = Provider()
    with serve_asgi(scripted.app) as scripted.url:
        yield scripted
        scripted.closed = True
