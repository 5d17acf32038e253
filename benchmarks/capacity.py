"""Read throughput by number of web processes, and the CPU time per read of PostgreSQL, which must run locally."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil
import psycopg

from benchmarks.gateway_setup import build_org_file, create_gateway_install, create_target
from benchmarks.load import create_call_workload, measure_target
from harness.servers import find_free_port

SECONDS = 10


def get_database_cpu_seconds(url):
    """Return the CPU seconds of the PostgreSQL server at `url` and its child processes, including exited ones."""
    with psycopg.connect(url) as connection:
        server = psutil.Process(connection.info.backend_pid).parent()
        return sum(server.cpu_times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in server.children())


def get_web_cpu_seconds(targets):
    return sum(target.get_cpu_seconds() for target in targets)


def measure_read_rate(target, clients):
    return measure_target(target, create_call_workload(), clients, SECONDS).per_second


def main():
    with create_gateway_install() as install, ProcessPoolExecutor() as pool:
        url = install.env["DATABASE_URL"]
        assert url, "set DATABASE_URL"
        targets = [
            create_target(install, install.start_web("serve", "--no-worker"), "", build_org_file(install, "acme"))
        ]
        while len(targets) < os.cpu_count():
            web = install.start_web("serve", "--no-worker", port=(port := find_free_port()))
            targets.append(replace(targets[0], port=port, pid=web.pid))
        print("processes  clients each  reads/s  web CPU ms a read  PostgreSQL CPU ms a read")
        for count in range(1, len(targets) + 1):
            for clients in (1, 16):
                active_targets = targets[:count]
                web_before, database_before = get_web_cpu_seconds(active_targets), get_database_cpu_seconds(url)
                rate = sum(pool.map(measure_read_rate, active_targets, [clients] * count))
                scale = 1000 / (rate * SECONDS)
                web_ms = (get_web_cpu_seconds(active_targets) - web_before) * scale
                database_ms = (get_database_cpu_seconds(url) - database_before) * scale
                print(f"{count:9}  {clients:12}  {rate:7.0f}  {web_ms:17.2f}  {database_ms:24.2f}", flush=True)
