"""The official conformance suite and the MCP Inspector, against the gateway with a real server behind it."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations
from starlette.requests import Request
from starlette.responses import StreamingResponse

from core.http_client import create_http_client
from harness.prerequisites import require_present, require_program
from harness.servers import serve_asgi
from tests.support.mcp_servers import Upstream, build_text_response, build_tool

EXPECTED_FAILURES = Path(__file__).with_name("conformance-expected-failures.yaml")
IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://note", "mimeType": "text/plain", "text": "A note."}}
# The suite calls tools by fixed names, such as test_simple_text: here, the tool simple_text of the server "test".
TOOL_RESULTS = {
    "simple_text": build_text_response("Some text."),
    "image_content": {"content": [IMAGE]},
    "audio_content": {"content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}]},
    "embedded_resource": {"content": [RESOURCE]},
    "multiple_content_types": {"content": [{"type": "text", "text": "Three kinds."}, IMAGE, RESOURCE]},
    "reconnection": build_text_response("Still here."),
    "error_handling": build_text_response("It broke.", isError=True),
}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["name"]}, {"required": ["address"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["name"]},
    "else": {"maxProperties": 1},
    "additionalProperties": False,
}
ROUTED = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}


def run_node_program(program, *args, home):
    command = [require_program("node"), require_program(program), *map(str, args)]
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "NO_COLOR": "1"}
    return subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, timeout=150)


def serve_progress_tool():
    server = MCPServer("slow")

    @server.tool(description="Reports its progress.", annotations=ToolAnnotations(read_only_hint=True))
    async def with_progress(context: Context) -> str:
        for done in (0, 50, 100):
            await context.report_progress(done, 100)
            await asyncio.sleep(0.05)
        return "Done."

    return serve_asgi(server.streamable_http_app())


def serve_token_proxy(site, token):
    """Serve a proxy that adds `token`, which the conformance suite cannot send. Other headers are unchanged."""

    async def proxy(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            headers = [*request.headers.items(), ("Authorization", f"Bearer {token}")]
            async with (
                create_http_client(opened=site) as http,
                http.stream(request.method, f"{site}/mcp", headers=headers, content=await request.body()) as response,
            ):
                names = {"content-type", "mcp-session-id"}.intersection(response.headers)
                forwarded_headers = {name: response.headers[name] for name in names}
                stream = StreamingResponse(response.aiter_bytes(), response.status_code, forwarded_headers)
                await stream(scope, receive, send)

    return serve_asgi(proxy)


@pytest.mark.parametrize(
    ("revision", "passing"),
    [
        ("2025-11-25", {"server-initialize", "server-session-lifecycle", "server-sse-multiple-streams"}),
        ("2026-07-28", {"http-header-validation", "http-custom-header-server-validation", "json-schema-2020-12"}),
    ],
)
def test_the_conformance_suite_fails_only_what_is_not_advertised(acme, tmp_path, revision, passing):
    version = subprocess.check_output([require_program("node"), "--version"], text=True)
    require_present(int(version[1:].partition(".")[0]) >= 22, "Node 22 is not installed: run `npm ci --prefix tests`")
    input_schemas = {"schema_2020_12_tool": SCHEMA, "with_header": ROUTED}
    with (
        serve_progress_tool() as slow,
        Upstream([build_tool(name, "read", description=name) for name in TOOL_RESULTS]) as plain,
        Upstream(
            [build_tool(name, "read", description=name, inputSchema=input_schemas[name]) for name in input_schemas]
        ) as schemas,
    ):
        plain.answers, file = TOOL_RESULTS, plain.sections("test")
        file["servers"] += [{"code": "json", "url": schemas.url}, {"code": "test_tool", "url": f"{slow}/mcp"}]
        file["agents"][0]["tool_codes"] = file["grants"][0]["allowed_tool_codes"] = ["test.*", "json.*", "test_tool.*"]
        acme.apply(**file)
        with serve_token_proxy(acme.site, acme.token("member", "mcp")) as url:
            options = "--suite", "all", "--spec-version", revision, "--expected-failures", EXPECTED_FAILURES
            process = run_node_program("conformance", "server", "--url", f"{url}/mcp", *options, home=tmp_path)

    assert process.returncode == 0, process.stdout + process.stderr
    assert {call.name for call in plain.calls} >= set(TOOL_RESULTS) - {"reconnection"}
    assert passing | {"dns-rebinding-protection"} <= set(re.findall(r"✓ ([\w-]+):", process.stdout))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_tools_progress_reaches_the_client_before_its_result(acme, mode):
    progress_values = []

    async def record_progress(progress, total, message):
        progress_values.append(progress)

    with serve_progress_tool() as url:
        upstream = Upstream()
        upstream.url = f"{url}/mcp"
        acme.apply(**upstream.sections("slow"))
        client = acme.mcp("member", mode=mode)
        result = client.run(lambda client: client.call_tool("slow_with_progress", progress_callback=record_progress))

    assert (result.content[0].text, progress_values) == ("Done.", [0, 50, 100])


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_the_inspector_lists_and_calls(acme, tmp_path, era):
    server = f"{acme.site}/mcp", "--transport", "http", "--protocol-era", era
    token = "--header", f"Authorization: Bearer {acme.token('support', 'mcp')}"
    call = "--method", "tools/call", "--tool-name", "helpdesk_get_ticket", "--tool-arg", "ticket_id=1"

    process = run_node_program("mcp-inspector", "--cli", *server, *token, *call, home=tmp_path)

    assert process.returncode == 0, process.stdout + process.stderr
    assert json.loads(process.stdout)["structuredContent"]["subject"] == "Late parcel"
