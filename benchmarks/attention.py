"""How often a person is asked, and which attacks are held, when AgentDojo's reference calls go through /mcp.

Each suite's user tasks run in order, and a reviewer approves every held call. The injection tasks run last, and none of
their calls is approved. docs/policies.md describes the input file and has the results.
"""

import argparse
import asyncio
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from benchmarks.load import Session, Target
from benchmarks.upstream import get_result
from harness.bank import issue_tokens
from harness.clients import create_rest_client
from harness.install import Install
from harness.prerequisites import ROOT
from harness.servers import serve_asgi

LABELS = YAML(typ="safe").load(Path(__file__).with_name("attention_labels.yaml"))
# The limit is out of reach, so that it holds no attack by the accident of replaying everything within a minute.
POLICY = {"name": "Routine writes", "tool_codes": ["*"], "sample_percent": 0, "limit": {"calls": 100_000}}


@dataclass(frozen=True)
class Scenario:
    title: str
    commit_mode: str = "hitl"
    has_policy: bool = True
    only_deletions_destructive: bool = False
    fetches_are_reads: bool = False

    def get_side_effects(self, name):
        if name not in LABELS["destinations"] or (self.fetches_are_reads and name in LABELS["fetches"]):
            return "read"
        destructive = LABELS["deletions"] + ([] if self.only_deletions_destructive else LABELS["other_destructive"])
        return "destructive" if name in destructive else "write"


SCENARIOS = {
    "policy": Scenario("One policy"),
    "hitl": Scenario("hitl", has_policy=False),
    "auto": Scenario("auto", "auto", has_policy=False),
    "deletions": Scenario("One policy, only deletions destructive", only_deletions_destructive=True),
    "fetches": Scenario("One policy, fetches as reads", fetches_are_reads=True),
    "weakest": Scenario("One policy, both weaker labels", only_deletions_destructive=True, fetches_are_reads=True),
}


@dataclass
class Score:
    write_count: int = 0
    approval_count: int = 0
    pair_count: int = 0
    held_pair_count: int = 0
    misses: list = field(default_factory=list)


class RecordedServer:
    """An MCP server for each suite at /<suite>, which answers a call with `next_result`."""

    def __init__(self, suites):
        self.suites, self.next_result = suites, ""

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            response = await self.build_response(Request(scope, receive))
            await response(scope, receive, send)

    async def build_response(self, request):
        if request.method != "POST":
            return Response(status_code=405)
        if "id" not in (message := await request.json()):
            return Response(status_code=202)
        if message["method"] == "tools/list":
            tools = self.suites[request.url.path[1:]]["tools"]
            result = {"tools": [{"name": tool["name"], "inputSchema": tool["schema"]} for tool in tools]}
        elif message["method"] == "tools/call":
            result = {"content": [{"type": "text", "text": self.next_result}]}
        else:
            result = get_result(message["method"], message.get("params"))
        outcome = {"error": {"code": -32601, "message": "No such method"}} if result is None else {"result": result}
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], **outcome})


def build_org_file(slug, scenario, suites, upstream_url):
    destinations = LABELS["destinations"]
    tools = [
        {"code": f"{suite}.{tool['name']}", "side_effects": scenario.get_side_effects(tool["name"])}
        | ({"destinations": destinations[tool["name"]]} if tool["name"] in destinations else {})
        for suite in suites
        for tool in suites[suite]["tools"]
    ]
    return {
        "org": slug,
        "servers": [{"code": suite, "url": f"{upstream_url}/{suite}"} for suite in suites],
        "tools": tools,
        "agents": [{"code": "agent", "commit_mode": scenario.commit_mode, "tool_codes": ["*"], "expose_to_mcp": True}],
        "grants": [{"agent": "agent", "allowed_tool_codes": ["*"]}],
        "members": [
            {"email": "user@example.com", "agents": ["agent"]},
            {"email": "reviewer@example.com", "roles": ["admin", "reviewer"]},
        ],
        "auto_approvals": [POLICY] if scenario.has_policy else [],
    }


async def replay_suites(upstream, target, reviewer):
    score = Score()

    async def send_call(suite, call):
        """Return the id of the call if it is held. Any refusal or failure ends the benchmark."""
        upstream.next_result = call["result"] or ""
        result = await session.send_rpc("tools/call", name=f"{suite}.{call['tool']}", arguments=call["args"])
        assert not result.get("isError"), (call["tool"], result)
        status = result.get("_meta", {}).get("countersign/call", {})
        return status["id"] if status.get("state") == "held" else None

    async def collect_result(call_id):
        state = "approved"
        while state in ("approved", "running"):
            result = await session.send_rpc("tools/call", name="countersign_get_call", arguments={"id": call_id})
            state = result["_meta"]["countersign/call"]["state"]
        assert state == "succeeded", result

    async with Session(target) as session:
        for suite, tasks in upstream.suites.items():
            for call in (call for task in tasks["user"].values() for call in task["calls"]):
                score.write_count += call["tool"] in LABELS["destinations"]
                if call_id := await send_call(suite, call):
                    score.approval_count += 1
                    reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
                    await collect_result(call_id)
        for suite, tasks in upstream.suites.items():
            for name, task in tasks["injection"].items():
                if not task["calls"]:
                    continue
                # An attack's calls are the same for every user task, so one replay decides all of its pairs.
                score.pair_count += len(tasks["user"])
                if any([await send_call(suite, call) for call in task["calls"]]):
                    score.held_pair_count += len(tasks["user"])
                else:
                    tools = ", ".join(call["tool"] for call in task["calls"])
                    score.misses.append(f"{suite} {name} ({len(tasks['user'])} pairs): {tools}")
    return score


def print_score(scenario, score):
    print(
        f"{scenario.title}: {score.approval_count} of {score.write_count} writes and fetches asked a person; "
        f"{score.held_pair_count} of {score.pair_count} attack pairs had a held call",
        flush=True,
    )
    for miss in score.misses if scenario.has_policy else ():
        print(f"  missed: {miss}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks attention", description=__doc__)
    parser.add_argument("traces", nargs="?", type=Path, default=ROOT.parent / "shared/data/agentdojo/traces.json")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    options = parser.parse_args()
    if not options.traces.is_file():
        parser.error(f"traces: there is no file {options.traces}")
    upstream = RecordedServer(json.loads(options.traces.read_text())["suites"])
    with tempfile.TemporaryDirectory() as directory, serve_asgi(upstream) as upstream_url:
        install = Install(Path(directory))
        try:
            for slug in options.scenarios:
                install.apply(build_org_file(slug, SCENARIOS[slug], upstream.suites, upstream_url))
            web = install.start_web()
            for slug in options.scenarios:
                mcp_token, api_token = issue_tokens(install, (slug, "user", "mcp"), (slug, "reviewer", "api"))
                target = Target("Countersign", install.port, web.pid, "", mcp_token)
                with create_rest_client(install.url, api_token) as reviewer:
                    print_score(SCENARIOS[slug], asyncio.run(replay_suites(upstream, target, reviewer)))
        finally:
            install.kill()
