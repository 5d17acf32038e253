"""Closed-loop MCP clients on bare sockets, to minimize their CPU use. Every response is checked."""

import asyncio
import json
import statistics
import time
from dataclasses import dataclass

import httptools
import psutil
import uvloop

PROTOCOL = "2025-11-25"
ROUNDS = 3  # repetitions of a start or a sync
COMPARISON_ROUNDS, SECONDS = 11, 1  # many short rounds, because a shared machine's speed drifts within seconds


@dataclass(frozen=True)
class Target:
    name: str
    port: int
    pid: int
    tool: str
    token: str = ""
    path: str = "/mcp"

    def get_processes(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def get_cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.get_processes())

    def get_memory_megabytes(self):
        return sum(process.memory_full_info().pss for process in self.get_processes()) / 1e6


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    per_second: float
    cpu_ms: float

    def __str__(self):
        return f"median {self.median_ms:7.2f} ms  {self.per_second:5.0f} a second  CPU {self.cpu_ms:6.2f} ms each"


class Session:
    """One connection, with one handshake."""

    def __init__(self, target):
        self.target, self.headers = target, f"Authorization: Bearer {target.token}\r\n"

    async def __aenter__(self):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.target.port)
        client = {"name": "benchmark", "version": "1"}
        await self.send_rpc("initialize", protocolVersion=PROTOCOL, capabilities={}, clientInfo=client)
        self.headers += f"MCP-Protocol-Version: {PROTOCOL}\r\n"
        await self._post_message({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self

    async def __aexit__(self, *exc_info):
        self.writer.close()

    async def send_rpc(self, method, **params):
        response = await self._post_message(
            {"jsonrpc": "2.0", "id": time.perf_counter_ns(), "method": method, "params": params}
        )
        message = json.loads(response if response.startswith(b"{") else response.rpartition(b"\ndata: ")[2])
        assert "result" in message, response[:500]
        return message["result"]

    async def _post_message(self, message):
        body = json.dumps(message)
        self.writer.write(
            f"POST {self.target.path} HTTP/1.1\r\nHost: 127.0.0.1:{self.target.port}\r\n{self.headers}"
            "Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        self.chunks, self.complete, parser = [], False, httptools.HttpResponseParser(self)
        while not self.complete:
            received = await self.reader.read(2**20)
            assert received, f"{self.target.name} closed the connection"
            parser.feed_data(received)
        return b"".join(self.chunks)

    def on_header(self, name, value):
        if name.lower() == b"mcp-session-id" and "Mcp-Session-Id" not in self.headers:
            self.headers += f"Mcp-Session-Id: {value.decode()}\r\n"

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        self.complete = True


def create_call_workload(padding=0):
    async def send_request(session):
        key = f"key-{time.perf_counter_ns()}"
        arguments = {"key": key, "note": "x" * padding} if padding else {"key": key}
        result = await session.send_rpc("tools/call", name=session.target.tool, arguments=arguments)
        assert key in result["content"][0]["text"], result

    return send_request


def create_list_workload(count):
    async def send_request(session):
        page, tool_count = {}, 0
        while not tool_count or page.get("nextCursor"):
            page = await session.send_rpc("tools/list", **({"cursor": page["nextCursor"]} if page else {}))
            assert page["tools"]
            tool_count += len(page["tools"])
        assert tool_count == count, tool_count

    return send_request


def measure_target(target, send_request, clients=1, seconds=SECONDS):
    durations, initial_cpu = [], []

    async def run_client(connected):
        async with Session(target) as session:
            await send_request(session)
            if await connected.wait() == 0:
                initial_cpu.append(target.get_cpu_seconds())
            deadline = time.perf_counter() + seconds
            while (started := time.perf_counter()) < deadline:
                await send_request(session)
                durations.append(time.perf_counter() - started)

    async def run_clients():
        connected = asyncio.Barrier(clients)
        await asyncio.gather(*(run_client(connected) for _ in range(clients)))

    uvloop.run(run_clients())
    cpu_used = target.get_cpu_seconds() - initial_cpu[0]
    return Measurement(
        statistics.median(durations) * 1000, len(durations) * clients / sum(durations), cpu_used * 1000 / len(durations)
    )


def compare_targets(title, targets, send_request, clients=1, rounds=COMPARISON_ROUNDS):
    """Measure `targets` in rotation for `rounds` rounds, then print and return the median round of each."""
    results_by_round = [[measure_target(target, send_request, clients) for target in targets] for _ in range(rounds)]
    medians = [
        sorted(target_results, key=lambda measurement: measurement.median_ms)[rounds // 2]
        for target_results in zip(*results_by_round, strict=True)
    ]
    print(f"\n{title}")
    for target, measurement in zip(targets, medians, strict=True):
        ratios = (getattr(measurement, name) / getattr(medians[0], name) for name in vars(measurement))
        print(
            f"  {target.name:<28} {measurement}   against the first: " + "  ".join(f"{ratio:.2f}×" for ratio in ratios)
        )
    return medians
