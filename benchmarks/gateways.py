"""Countersign compared with the pass-through and, with --peers, with ContextForge and LiteLLM."""

import statistics
import sys
import time

from benchmarks.gateway_setup import build_org_file, create_gateway_install, create_target, start_asgi, start_upstream
from benchmarks.load import ROUNDS, Target, compare_targets, create_call_workload, create_list_workload
from benchmarks.peers import start_context_forge, start_litellm
from harness.clients import create_rest_client
from harness.install import scratch_database

SIX_TOOL_CODES = [f"up.tool_{number}" for number in range(6)]


def main():
    with create_gateway_install() as install, scratch_database() as peer_database:
        install.env["UPSTREAM"] = f"{install.upstream}/mcp"
        baseline = Target("Pass-through", *start_asgi(install, "benchmarks.passthrough:app"), "tool_7")
        install.env["COUNTERSIGN_OPEN_ADDRESSES"] = install.upstream
        for number in range(ROUNDS):
            install.apply({"org": f"empty{number}", "members": [{"email": "dev@example.com", "roles": ["admin"]}]})
        start_seconds = {"Countersign": statistics.median(measure_start(install) for _ in range(ROUNDS))}
        web = install.start_web()
        countersign = create_target(install, web, "Countersign", build_org_file(install, "acme"))
        all_tool_targets, six_tool_targets = (
            [countersign, baseline],
            [create_target(install, web, "Countersign", build_org_file(install, "few", SIX_TOOL_CODES))],
        )
        sync_seconds = {
            "Countersign": statistics.median(measure_sync(install, f"empty{number}") for number in range(ROUNDS))
        }
        if "--peers" in sys.argv:
            assert peer_database, "the peers are compared on PostgreSQL: set DATABASE_URL"
            forge, forge_six, start_seconds["ContextForge"], sync_seconds["ContextForge"] = start_context_forge(
                install, peer_database
            )
            all_tool_targets += [forge, start_litellm(install)]
            six_tool_targets.append(forge_six)

        compare_targets("A read, 1 client", all_tool_targets, create_call_workload())
        compare_targets("A read, 16 clients", all_tool_targets, create_call_workload(), clients=16)
        compare_targets("tools/list, 942 tools", all_tool_targets, create_list_workload(942))
        install.env["TOOLS"] = "6"
        small_catalog_file = build_org_file(
            install, "tiny", servers=[{"code": "up", "url": f"{start_upstream(install)}/mcp"}]
        )
        six_tool_targets.append(create_target(install, web, "Countersign, catalog of 6", small_catalog_file))
        compare_targets("tools/list, 6 tools of 942", six_tool_targets, create_list_workload(6))
        print("\nSync of 942 tools: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in sync_seconds.items()))
        print(
            "Start to first answer: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in start_seconds.items())
        )
        print(
            "Memory (PSS) after load: "
            + ", ".join(f"{item.name} {item.get_memory_megabytes():.0f} MB" for item in all_tool_targets)
        )


def measure_start(install):
    started = time.perf_counter()
    web = install.start_web()
    seconds = time.perf_counter() - started
    install.kill(web)
    return seconds


def measure_sync(install, org):
    """Return the seconds from registering the upstream over REST until its tools are accepted."""
    api, started = create_rest_client(install.url, install.token("dev", "api", org)), time.perf_counter()
    api.post("servers", json={"code": "up", "address": f"{install.upstream}/mcp"}).raise_for_status()
    api.post("servers/up/changes/accept", json={"up_to": 2**31 - 1}).raise_for_status()
    seconds = time.perf_counter() - started
    assert len(api.get("tools", params={"limit": 1000}).json()["items"]) == 942
    return seconds
