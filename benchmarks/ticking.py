"""The cost of a tick with 10,000 schedules, and the start delay when 1,000 are due at once.

    python -m benchmarks ticking

It uses PostgreSQL and Redis if DATABASE_URL and REDIS_URL are set. Each run reads one tool that responds immediately.
"""

import tempfile
from pathlib import Path

import psutil

from benchmarks.install_process import start_install_process
from harness.concurrency import wait_until
from harness.install import Install, is_responding
from harness.servers import find_free_port

SCHEDULE_COUNT, DUE_COUNT = 10_000, 1000


def get_cpu_seconds(install):
    return sum(sum(psutil.Process(child.pid).cpu_times()[:2]) for child in install.processes)


def main():
    port = find_free_port()
    with (
        tempfile.TemporaryDirectory() as directory,
        Install.create(Path(directory)) as install,
        start_install_process(install.env["COUNTERSIGN_DATA_DIR"], install.env["DATABASE_URL"]) as call_remote,
    ):
        install.start_process(
            "-m", "uvicorn", "benchmarks.upstream:app", "--port", port, "--lifespan=off", "--log-level=error"
        )
        wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/echo"), 60)
        call_remote("tick_timings.seed_schedules", f"http://127.0.0.1:{port}", SCHEDULE_COUNT)
        print(*call_remote("tick_timings.measure_ticks", DUE_COUNT), sep="\n", flush=True)
        del install.env["COUNTERSIGN_TICK_SECONDS"]
        install.start()
        initial_cpu = get_cpu_seconds(install)
        print(call_remote("tick_timings.measure_start_delays", DUE_COUNT))
        print(f"That took {get_cpu_seconds(install) - initial_cpu:.1f} s of CPU, besides the database server's.")
