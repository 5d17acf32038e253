"""Private PostgreSQL and Redis servers on loopback, which their caller may kill and restart."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import redis

from harness.concurrency import wait_until
from harness.prerequisites import require_program
from harness.servers import find_free_port


class Redis:
    def __init__(self):
        self.program, self.port = require_program("redis-server"), find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        command = [self.program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, cwd=tempfile.gettempdir(), stdout=subprocess.DEVNULL)
        wait_until(self.is_responding)

    def is_responding(self):
        try:
            return redis.from_url(self.url).ping()
        except redis.ConnectionError:
            return False

    def flush(self):
        redis.from_url(self.url).flushall()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Postgres:
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self.port}/postgres"
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root

    @classmethod
    @contextmanager
    def running(cls):
        with tempfile.TemporaryDirectory(prefix="countersign-postgres-") as directory:
            server = cls(directory)
            if server.user:
                shutil.chown(directory, server.user)
            server.run("initdb", "--username", "postgres", "--auth", "trust", "--encoding", "UTF8", "--no-sync")
            server.start()
            try:
                yield server
            finally:
                server.crash()

    def run(self, program, *args):
        command = [require_program(program), "-D", self.directory, *args]
        subprocess.run(command, user=self.user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.directory} -N 200"
        self.run("pg_ctl", "start", "--log", f"{self.directory}/log", "--options", options)

    def crash(self):
        """Stop without a checkpoint, so that the next start has to recover."""
        self.run("pg_ctl", "stop", "--mode", "immediate")
