"""Time to refuse input that exceeds each limit, with the web process limited to 512 MiB."""

import json
import resource
import time
from pathlib import Path

import httpx2
import psutil

from benchmarks.gateway_setup import build_org_file, create_gateway_install
from harness.clients import create_rest_client

ACCEPT = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
MEMORY_LIMIT_BYTES = 512 * 2**20
EVERY_SECOND = {
    "code": "eager",
    "agent": "reader",
    "schedule": "* * * * * *",
    "required_tools": ["up.tool_7"],
    "steps": [{"tool": "up.tool_7", "arguments": {"key": "x"}}],
}


def build_alias_bomb():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["l0: &l0 [text]", *levels, "spec: {ai: {tools: *l11}}"])


def build_ref_bomb():
    fields = "abcdefgh"
    schemas = {
        f"S{n}": {"properties": {f: {"$ref": f"#/components/schemas/S{n + 1}"} for f in fields}} for n in range(12)
    }
    body = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/S0"}}}}
    return build_openapi(
        {"/a": {"post": {"requestBody": body}}}, components={"schemas": schemas | {"S12": {"type": "string"}}}
    )


def build_openapi(paths, **sections):
    return json.dumps({"openapi": "3.1.0", "info": {"title": "big", "version": "1"}, "paths": paths, **sections})


def main():
    with create_gateway_install() as install:
        app = {"code": "app", "openapi": str(install.folder / "app.json"), "address": install.upstream}
        (install.folder / "app.json").write_text(build_openapi({"/large": {"get": {"operationId": "large"}}}))
        file = build_org_file(install, "acme", tools=["up.*", "app.*"])
        file["servers"].append(app)
        install.apply(file | {"tools": [{"code": "up.tool_8", "side_effects": "write"}]})
        web = psutil.Process(install.start_web().pid)
        api = create_rest_client(install.url, install.token("dev", "api"))
        mcp = httpx2.Client(
            headers={"Authorization": f"Bearer {install.token('dev', 'mcp')}", **ACCEPT}, trust_env=False
        )

        def call_tool(name, **arguments):
            message = {
                "jsonrpc": "2.0",
                "id": 1,
                "method": "tools/call",
                "params": {"name": name, "arguments": arguments},
            }
            return mcp.post(f"{install.url}/mcp", json=message)

        def publish_content(content):
            form = {"server": "big", "address": "https://app.example.com", "dry_run": "true"}
            return api.post("publish", data=form, files={"file": ("file.yaml", content)})

        for number in range(500):
            call_tool("up_tool_8", key=str(number))
        oversized_document = build_openapi({f"/{number}": {"get": {}} for number in range(20_001)})
        cases = {
            "2 MiB of arguments": lambda: call_tool("up_tool_7", key="x" * 2**21),
            "8 MiB of arguments": lambda: call_tool("up_tool_7", key="x" * 2**23),
            "Arguments nested 100 deep": lambda: call_tool(
                "up_tool_7", key="x", deep=json.loads("[" * 100 + "]" * 100)
            ),
            "A result of 100 MiB": lambda: call_tool("app_large"),
            "The 501st held call": lambda: call_tool("up_tool_8", key="one more"),
            "A file of 21 MiB": lambda: publish_content("#" * 21 * 2**20),
            "A file of 60 MiB": lambda: publish_content("#" * 60 * 2**20),
            "YAML aliases that expand": lambda: publish_content(build_alias_bomb()),
            "$refs that expand": lambda: publish_content(build_ref_bomb()),
            "20,001 tools": lambda: publish_content(oversized_document),
            "A fire every second": lambda: api.post("standing-agents", json=EVERY_SECOND),
        }
        # Unused thread stacks count towards RLIMIT_DATA, so reserved memory is added to the limit.
        reserved = web.memory_info().data - web.memory_info().rss
        web.rlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES + reserved, MEMORY_LIMIT_BYTES + reserved))
        for name, case in cases.items():
            started = time.perf_counter()
            response = case()
            print(f"{name:<28} {time.perf_counter() - started:5.2f} s  {response.status_code}  {response.text[:170]}")
        peak = Path(f"/proc/{web.pid}/status").read_text().partition("VmHWM:")[2]
        print(f"Peak memory: {int(peak.split()[0]) // 1024} MiB")
