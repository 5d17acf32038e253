"""An MCP server on loopback, built on the SDK, whose tools a test sets and whose calls it reads.

with Upstream([build_tool("search", "read"), build_tool("send")]) as crm:
    acme.apply(**crm.sections("crm"))
    acme.mcp("member").call("crm_search", q="x")
    assert crm.calls[0].arguments == {"q": "x"}
"""

import inspect
import json
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

from mcp.server.lowlevel import Server
from mcp.server.sse import SseServerTransport
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from harness.servers import serve_asgi

HINTS = {"read": {"readOnlyHint": True}, "write": {"destructiveHint": False}, "destructive": {}}


def build_tool(name, side_effects="write", **fields):
    """Return a tool definition in wire format. It accepts any arguments, unless `inputSchema` says otherwise."""
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": HINTS[side_effects], **fields}


def build_text_response(text, **fields):
    return {"content": [{"type": "text", "text": text}], **fields}


def make_host_operator(org):
    """Make an organization's admin the host's operator, which is required to add a loopback server in the console."""
    user = org.member("admin").user
    user.is_superuser = True
    user.save()


def build_sections(code, commit_mode="hitl", **server):
    """Return sections for `Org.apply`: one server, and an agent with all its tools for admin and member."""
    agent, tools = f"{code}.assistant", [f"{code}.*"]
    return {
        "servers": [{"code": code, **server}],
        "agents": [{"code": agent, "tool_codes": tools, "commit_mode": commit_mode, "expose_to_mcp": True}],
        "grants": [{"agent": agent, "allowed_tool_codes": tools}],
        "members": [
            {"email": "admin@example.com", "roles": ["admin"], "agents": [agent]},
            {"email": "reviewer@example.com", "roles": ["reviewer"]},
            {"email": "member@example.com", "agents": [agent]},
        ],
        "service_accounts": [],
    }


@dataclass
class ReceivedCall:
    name: str
    arguments: dict
    headers: dict


class Upstream:
    """`speaks` is "modern" (2026-07-28), "handshake" (with sessions) or "sse"."""

    def __init__(self, tools=(), *, speaks="modern", page_size=10_000):
        self.tools, self.speaks, self.page_size = list(tools), speaks, page_size
        self.calls = []
        # By tool name: a result, or a function (it may be async) of the arguments. Other tools echo their arguments.
        self.answers = {}
        # An async function of (scope, receive, send) that intercepts each request, and returns True if it responded.
        self.in_front = None
        self.origin, self._exit_stack = "", ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        """Start the server. A restart reuses the port and discards all sessions."""
        self.origin = self._exit_stack.enter_context(serve_asgi(self._create_app(), urlsplit(self.origin).port or 0))
        self.url = f"{self.origin}/mcp"

    def stop(self):
        self._exit_stack.close()

    def sections(self, code, commit_mode="hitl", **server):
        return build_sections(code, commit_mode, url=self.url, **server)

    def page(self, cursor):
        start = int(cursor or 0)
        end = start + self.page_size
        return {"tools": self.tools[start:end]} | ({"nextCursor": str(end)} if end < len(self.tools) else {})

    async def _list_tools(self, context, params):
        return self.page(params and params.cursor) | {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

    async def _call_tool(self, context, params):
        arguments = params.arguments or {}
        self.calls.append(ReceivedCall(params.name, arguments, dict(context.request.headers)))
        answer = self.answers.get(params.name) or build_text_response(json.dumps(arguments))
        answer = answer(arguments) if callable(answer) else answer
        return (await answer if inspect.isawaitable(answer) else answer) | {"resultType": "complete"}

    def _create_app(self):
        server = Server("upstream", on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        streamable, events = server.streamable_http_app(json_response=True), SseServerTransport("/messages")

        async def app(scope, receive, send):
            if scope["type"] != "http":
                return await streamable(scope, receive, send)
            if self.in_front and await self.in_front(scope, receive, send):
                return None
            if self.speaks == "sse" and scope["path"] == "/messages":
                return await events.handle_post_message(scope, receive, send)
            if self.speaks == "sse" and scope["method"] == "GET":
                async with events.connect_sse(scope, receive, send) as streams:
                    return await server.run(*streams, server.create_initialization_options())
            if self.speaks == "sse" or (self.speaks == "handshake" and b"mcp-method" in dict(scope["headers"])):
                return await Response(status_code=405 if self.speaks == "sse" else 400)(scope, receive, send)
            return await streamable(scope, receive, send)

        return app


def create_raw_server(answer):
    """For `Upstream.in_front`: `answer(request)` returns an unvalidated result or a Response to a list or call."""

    async def in_front(scope, receive, send):
        request = Request(scope, receive)
        if request.headers.get("mcp-method") not in ("tools/list", "tools/call"):
            return False
        body = await request.json()
        response = answer(body)
        if isinstance(response, dict):
            result = response | {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            response = JSONResponse({"jsonrpc": "2.0", "id": body["id"], "result": result})
        await response(scope, receive, send)
        return True

    return in_front
