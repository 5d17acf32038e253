"""The CPU that masking arguments and digesting a result's identifiers add to a plain read through /mcp.

The added work is timed in this process and divided by the rest of the web process's CPU for the same read. Comparing
two servers instead would hide a difference of a few percent in the noise.
"""

import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import django

from benchmarks.attention import SCENARIOS, RecordedServer, build_org_file
from benchmarks.load import Target, measure_target
from harness.bank import issue_tokens
from harness.install import Install
from harness.servers import serve_asgi

ARGUMENTS = {"query": "invoices from the last quarter"}
SENTENCE = "The Quarterly figures are attached, and we will discuss them on Thursday. "
RESULTS = {
    "A short record": '{"id": 4711, "status": "open", "subject": "Late parcel"}',
    "A 2 kB mail with 3 addresses and a link": (
        f"From: ann@example.com\nTo: bob@example.com, cy@example.org\n\n{SENTENCE * 26} https://example.com/q?id=1"
    ),
    "16 kB of prose": SENTENCE * 222,
    "200 addresses and 200 links": " ".join(f"u{n}@example.com https://example.com/a/{n}" for n in range(200)),
}


async def call_read_tool(session):
    result = await session.send_rpc("tools/call", name="mail.search", arguments=ARGUMENTS)
    assert not result["isError"], result


def measure_added_ms(text):
    from calls.provenance import digest_result
    from policies.sensitive_data import mask_sensitive_data

    def inspect_read():
        mask_sensitive_data(ARGUMENTS)
        digest_result(1, {"content": [{"type": "text", "text": text}]})

    return statistics.median(timeit.repeat(inspect_read, timer=time.process_time, number=100, repeat=5)) * 10


def main():
    upstream = RecordedServer({"mail": {"tools": [{"name": "search", "schema": {"type": "object"}}]}})
    with tempfile.TemporaryDirectory() as directory, serve_asgi(upstream) as upstream_url:
        install = Install(Path(directory))
        os.environ.update(install.env)
        django.setup()
        try:
            install.apply(build_org_file("acme", SCENARIOS["hitl"], upstream.suites, upstream_url))
            web = install.start_web("serve", "--no-worker")
            target = Target("Countersign", install.port, web.pid, "", *issue_tokens(install, ("acme", "user", "mcp")))
            measure_target(target, call_read_tool)  # warms the process up
            for title, text in RESULTS.items():
                upstream.next_result = text
                total_ms, added_ms = measure_target(target, call_read_tool, seconds=3).cpu_ms, measure_added_ms(text)
                print(
                    f"{title}: {added_ms:.3f} ms of {total_ms:.2f} ms, or {added_ms / (total_ms - added_ms):.1%} more"
                )
        finally:
            install.kill()
