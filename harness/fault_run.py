"""Sends approved writes while PostgreSQL, Redis, the workers and the web processes fail in rotation.

The report compares the upstream app's count of effects with the ledger.
"""

import itertools
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import psycopg

from harness.bank import MODES, Bank, issue_tokens, request_payment
from harness.clients import create_rest_client
from harness.concurrency import wait_until
from harness.install import Install
from harness.servers import find_free_port
from harness.services import Postgres, Redis

CLIENT_COUNT = 8
TIMEOUT_SECONDS = 120  # seconds that a client retries, and that the last calls have to finish
REJECTED_FRACTION = 0.05  # additional requests that are rejected, as a fraction of `writes`
UPSTREAM_FAULT_PLANS = [["drop"], ["lose"], [500], ["drop", "drop"]]
UPSTREAM_FAULT_RATE = 0.04


class ApprovalCheckingBank(Bank):
    def __init__(self):
        super().__init__()
        self.approved, self.unapproved = set(), set()

    def receive(self, mode, key, body):
        if body["ref"] not in self.approved:
            self.unapproved.add(body["ref"])
        return super().receive(mode, key, body)


class FaultRun:
    def __init__(self, install, database, broker, bank, seed):
        self.install, self.database, self.broker, self.bank = install, database, broker, bank
        self.random, self.faults = random.Random(seed), Counter()
        self.ports, self.request_numbers = [install.port, find_free_port()], itertools.count()

    def start(self):
        self.install.apply(self.bank.build_org_file(self.install.folder))
        self.workers = [self.install.start_worker() for _ in range(2)]
        self.install.start_beat()
        self.web_processes = [self.install.start_web("serve", "--no-worker", port=port) for port in self.ports]
        tokens = issue_tokens(self.install, ("acme", "support", "api"), ("acme", "reviewer", "api"))
        self.support, self.reviewer = (
            [create_rest_client(f"http://127.0.0.1:{port}", token) for port in self.ports] for token in tokens
        )

    def kill_worker(self):
        self.install.kill(self.workers.pop(0))
        self.workers.append(self.install.start_worker())

    def kill_web(self):
        index = self.faults["kill_web"] % 2
        self.install.kill(self.web_processes[index])
        self.web_processes[index] = self.install.start_process(
            "manage.py", "serve", "--no-worker", "--port", self.ports[index]
        )

    def flush_redis(self):
        self.broker.flush()

    def restart_redis(self):
        self.broker.kill()
        self.broker.start()

    def restart_postgres(self):
        self.database.crash()
        self.database.start()

    def inject_faults(self, writes, every, finished):
        """Inject one fault per `every` effects, so that the number of faults does not depend on the machine's speed."""
        injectors = [self.kill_worker, self.flush_redis, self.kill_web, self.restart_postgres, self.restart_redis]
        for effect_threshold, fault in zip(range(every, writes, every), itertools.cycle(injectors)):
            while len(self.bank.bodies) < effect_threshold:
                if finished.wait(0.002):
                    return
            fault()
            self.faults[fault.__name__] += 1

    def retry_request(self, apis, request):
        """Repeat `request`, alternating between `apis`, until it returns a status below 500."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if (response := request(apis[next(self.request_numbers) % 2])).status_code < 500:
                    return response
            time.sleep(0.05)
        raise TimeoutError(f"No web process responded within {TIMEOUT_SECONDS} s.")

    def request_and_decide(self, ref, mode, verdict):
        call = self.retry_request(self.support, lambda api: request_payment(api, ref, mode)).raise_for_status().json()
        if verdict == "approve":
            self.bank.approved.add(ref)
        response = self.retry_request(self.reviewer, lambda api: api.post(f"approvals/{call['id']}/{verdict}"))
        assert response.status_code in (200, 409), (
            response.text
        )  # 409: the first attempt succeeded and its response was lost

    def execute_jobs(self, writes, every):
        verdicts = ["approve"] * writes + ["reject"] * round(writes * REJECTED_FRACTION)
        self.random.shuffle(verdicts)
        jobs = [(str(number), self.random.choice(list(MODES)), verdict) for number, verdict in enumerate(verdicts)]
        for ref, _, _ in jobs:
            if self.random.random() < UPSTREAM_FAULT_RATE:
                self.bank.plan[ref] = list(self.random.choice(UPSTREAM_FAULT_PLANS))
        finished = threading.Event()
        with ThreadPoolExecutor(1) as fault_executor, ThreadPoolExecutor(CLIENT_COUNT) as clients:
            fault_future = fault_executor.submit(self.inject_faults, writes, every, finished)
            try:
                list(clients.map(lambda job: self.request_and_decide(*job), jobs))
                with suppress(AssertionError):  # unfinished calls are reported as stuck
                    wait_until(self.are_calls_finished, TIMEOUT_SECONDS)
            finally:
                finished.set()
            fault_future.result()
        return jobs

    def run_query(self, sql):
        with psycopg.connect(self.database.url) as connection:
            return connection.execute(sql).fetchall()

    def are_calls_finished(self):
        time.sleep(0.3)
        with suppress(psycopg.OperationalError):
            return not self.run_query("SELECT 1 FROM calls_call WHERE state IN ('held', 'approved', 'running') LIMIT 1")

    def build_report(self, jobs):
        ledger = self.run_query("SELECT arguments_text, state, attempt FROM calls_call")
        refs = [json.loads(text)["ref"] for text, _, _ in ledger]
        states, effects = dict(zip(refs, (state for _, state, _ in ledger), strict=True)), self.bank.effects
        allowed = {"reject": {"rejected"}, "approve": {"succeeded", "unknown"}}
        return {
            "states": Counter(states.values()),
            "faults": self.faults,
            "requests": len(self.bank.arrivals),
            "effects": effects.total(),
            "retried": sum((attempts or 0) > 1 for _, _, attempts in ledger),
            "broken": {
                "effects doubled": sum(count > 1 for count in effects.values()),
                "effects without approval": len(self.bank.unapproved),
                "calls doubled": len(refs) - len(states),
                "calls lost or stuck": sum(states.get(ref) not in allowed[verdict] for ref, _, verdict in jobs),
                "succeeded without effect": sum(states[ref] == "succeeded" and not effects[ref] for ref in states),
                "unknown though safe": sum(states.get(ref) == "unknown" and mode != "unsafe" for ref, mode, _ in jobs),
            },
        }


def run_with_faults(directory, writes, every, seed=1):
    with Postgres.running() as database, Redis() as broker, ApprovalCheckingBank().serve() as bank:
        install = Install(directory, database.url, broker.url)
        install.env["COUNTERSIGN_LEASE_SECONDS"] = "5"
        try:
            run = FaultRun(install, database, broker, bank, seed)
            run.start()
            started = time.monotonic()
            jobs = run.execute_jobs(writes, every)
            return run.build_report(jobs) | {"seconds": round(time.monotonic() - started)}
        finally:
            install.kill()
