"""Latency from an approval to the upstream request, with its own PostgreSQL, Redis, web process and worker."""

import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.load import Target, measure_target
from harness.bank import Bank, issue_tokens, request_payment
from harness.clients import create_rest_client
from harness.concurrency import wait_until
from harness.install import Install
from harness.services import Postgres, Redis

SAMPLE_COUNT, BACKLOG_SIZE = 30, 1000
refs = map(str, itertools.count())


class TimedBank(Bank):
    def __init__(self):
        super().__init__()
        self.arrived_at = {}

    def receive(self, mode, key, body):
        self.arrived_at[body["ref"]] = time.perf_counter()
        return super().receive(mode, key, body)


async def call_read_tool(session):
    result = await session.send_rpc("tools/call", name="bank_inherent", arguments={"ref": next(refs)})
    assert not result["isError"], result


def measure_approval_latency(bank, support, reviewer):
    """Return the median milliseconds from sending an approval until `bank` receives the call."""
    durations = []
    for ref in itertools.islice(refs, SAMPLE_COUNT):
        call_id = request_payment(support, ref).json()["id"]
        started = time.perf_counter()
        reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
        durations.append(wait_until(lambda ref=ref: bank.arrived_at.get(ref)) - started)
    return statistics.median(durations) * 1000


def create_backlog(bank, support, reviewer, count):
    """Approve `count` calls to a server that hangs, so that they queue."""

    def approve_payment(ref):
        bank.plan[ref] = ["hang"]
        reviewer.post(f"approvals/{request_payment(support, ref).json()['id']}/approve").raise_for_status()

    with ThreadPoolExecutor(4) as clients:
        list(clients.map(approve_payment, list(itertools.islice(refs, count))))


def print_report(install, bank, other_bank):
    read_override = {"tools": [{"code": "bank.inherent", "side_effects": "read"}]}
    install.apply(bank.build_org_file(install.folder) | read_override)
    install.apply(other_bank.build_org_file(install.folder, "globex", timeout="110s"))
    install.start_worker()
    web = install.start_web("serve", "--no-worker")
    token_owners = [(org, who, "api") for org in ("acme", "globex") for who in ("support", "reviewer")]
    *tokens, mcp_token = issue_tokens(install, *token_owners, ("acme", "support", "mcp"))
    support, reviewer, *globex_clients = (create_rest_client(install.url, token) for token in tokens)

    reader = Target("Countersign", install.port, web.pid, "", mcp_token)

    def compare_with_read():
        approval_ms, read_ms = (
            measure_approval_latency(bank, support, reviewer),
            measure_target(reader, call_read_tool, seconds=1).median_ms,
        )
        return f"{approval_ms:.1f} ms, or {approval_ms / read_ms:.1f} reads through /mcp"

    compare_with_read()  # warms up both processes
    print(f"Approval to the tool: {compare_with_read()}")
    create_backlog(other_bank, *globex_clients, BACKLOG_SIZE)
    print(f"  with {BACKLOG_SIZE:,} calls behind a server that hangs: {compare_with_read()}")
    other_bank.release.set()
    print(f"  while those are being sent: {compare_with_read()} ({BACKLOG_SIZE - len(other_bank.bodies)} still queued)")
    wait_until(lambda: len(other_bank.bodies) == BACKLOG_SIZE, 120)


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        Postgres.running() as database,
        Redis() as broker,
        TimedBank().serve() as bank,
        Bank().serve() as other_bank,
    ):
        install = Install(Path(directory), database.url, broker.url)
        try:
            print_report(install, bank, other_bank)
        finally:
            install.kill()
