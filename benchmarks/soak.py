"""Ten minutes of reads and writes, to a remote server and a local command. No column should keep growing."""

import sys
from pathlib import Path

from benchmarks.gateway_setup import build_org_file, create_gateway_install, create_target
from benchmarks.load import create_call_workload, measure_target

MINUTES = 10


async def call_local_tool(session):
    result = await session.send_rpc("tools/call", name="time_get_current_time", arguments={"timezone": "UTC"})
    assert not result["isError"], result


def main():
    with create_gateway_install() as install:
        web = install.start_web()
        file = build_org_file(install, "acme", tools=["up.*", "time.*"])
        file["servers"].append({"code": "time", "command": [str(Path(sys.executable).with_name("mcp-server-time"))]})
        file["agents"][0]["commit_mode"] = "auto"
        file["tools"] = [{"code": "up.tool_8", "side_effects": "write"}]
        reader, writer = (create_target(install, web, "Countersign", file, tool) for tool in ("up_tool_7", "up_tool_8"))
        print("minute  reads/s  memory MB  sockets  threads  processes")
        for minute in range(1, MINUTES + 1):
            reads = measure_target(reader, create_call_workload(), clients=8, seconds=40)
            measure_target(writer, create_call_workload(), clients=4, seconds=15)
            measure_target(reader, call_local_tool, clients=2, seconds=5)
            processes = reader.get_processes()
            sockets, threads = len(processes[0].net_connections()), processes[0].num_threads()
            row = f"{minute:6}  {reads.per_second:7.0f}  {reader.get_memory_megabytes():9.0f}  {sockets:7}  {threads:7}"
            print(f"{row}  {len(processes):9}", flush=True)
