"""Read latency while 500 clients wait on held calls, and while an upstream hangs."""

import asyncio
import threading
from contextlib import contextmanager, suppress

import uvloop

from benchmarks.gateway_setup import build_org_file, create_gateway_install, create_target, start_upstream
from benchmarks.load import Session, compare_targets, create_call_workload

WAITER_COUNT, HUNG_CALL_COUNT, MAX_SECONDS = 500, 100, 60


@contextmanager
def run_background_clients(load_target, size, prepare, repeat):
    """Run `size` clients that each call `prepare` once, and then `repeat` in a loop until the block ends."""
    ready, done = threading.Event(), threading.Event()

    async def run_client(number, prepared):
        async with Session(load_target) as session:
            state = await prepare(session, number)
            await prepared.wait()
            while True:
                await repeat(session, state)

    async def run_clients():
        prepared = asyncio.Barrier(size + 1)
        clients = [asyncio.create_task(run_client(number, prepared)) for number in range(size)]
        await asyncio.wait_for(prepared.wait(), 120)
        await asyncio.sleep(3)
        ready.set()
        await asyncio.to_thread(done.wait, MAX_SECONDS)
        for task in clients:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    thread = threading.Thread(target=uvloop.run, args=(run_clients(),))
    thread.start()
    assert ready.wait(150)
    try:
        yield
    finally:
        done.set()
        thread.join()


async def request_write(session, number):
    result = await session.send_rpc("tools/call", name=session.target.tool, arguments={"key": str(number)})
    return result["_meta"]["countersign/call"]["id"]


async def wait_for_call(session, call_id):
    await session.send_rpc("tools/call", name="countersign_get_call", arguments={"id": call_id})


async def call_hanging_tool(session, _):
    await session.send_rpc("tools/call", name=session.target.tool, arguments={"key": "hang"})


def main():
    with create_gateway_install() as install:
        web = install.start_web()
        reader = create_target(install, web, "A read", build_org_file(install, "acme"))
        writes = build_org_file(install, "writes") | {"tools": [{"code": "up.tool_7", "side_effects": "write"}]}
        slow = build_org_file(install, "slow", servers=[{"code": "up", "url": f"{start_upstream(install)}/mcp"}])
        waiters, hung = create_target(install, web, "Waiters", writes), create_target(install, web, "Hung", slow)

        [baseline] = compare_targets("Alone", [reader], create_call_workload())
        with run_background_clients(hung, HUNG_CALL_COUNT, lambda session, number: asyncio.sleep(0), call_hanging_tool):
            [with_hung_calls] = compare_targets(
                f"While {HUNG_CALL_COUNT} calls hang on another server", [reader], create_call_workload()
            )
        with run_background_clients(waiters, WAITER_COUNT, request_write, wait_for_call):
            [with_waiters] = compare_targets(
                f"While {WAITER_COUNT} clients wait on held calls", [reader], create_call_workload()
            )
        ratios = (result.median_ms / baseline.median_ms for result in (with_hung_calls, with_waiters))
        print("\nMedian against alone: hanging {:.2f}×, waiting {:.2f}×".format(*ratios))
