"""An install made of real processes: embedded or, where DATABASE_URL is set, on PostgreSQL and Redis."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import urlsplit

import httpx2
import psutil
import psycopg

from harness.clients import McpClient, create_rest_client
from harness.concurrency import wait_until
from harness.confirmation import find_digest
from harness.prerequisites import ROOT
from harness.servers import find_free_port


@contextmanager
def scratch_database(server_url=None, template="template1"):
    """Yield the URL of a new database on the PostgreSQL server of DATABASE_URL, or "" if there is none."""
    server_url = server_url or os.environ.get("DATABASE_URL")
    if not server_url:
        yield ""
        return
    name = f"countersign_test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        with psycopg.connect(server_url, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Install:
    launch = subprocess.Popen  # tests substitute the faster `ForkedProcess`; benchmarks measure real start-up

    def __init__(self, directory, database_url="", redis_url=""):
        directory.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self.processes = directory, find_free_port(), []
        self.url, self.log = f"http://127.0.0.1:{self.port}", directory / "log"
        self.env = os.environ | {
            "DJANGO_SETTINGS_MODULE": "console.settings",
            "COUNTERSIGN_DATA_DIR": str(directory / "data"),
            "COUNTERSIGN_URL": self.url,
            "COUNTERSIGN_TICK_SECONDS": "1",
            "DATABASE_URL": database_url,
            "REDIS_URL": redis_url,
        }
        self.program, self.cwd = [sys.executable, "manage.py"], ROOT
        self.env.pop("DJANGO_ALLOW_ASYNC_UNSAFE", None)

    @classmethod
    @contextmanager
    def create(cls, directory, template=None):
        """`template` is a migrated database to start from: an SQLite file's path, or a PostgreSQL database's name."""
        # Its workers get a Redis database of their own, so that they consume no message of the test process.
        redis = urlsplit(os.environ.get("REDIS_URL", ""))
        redis_url = redis._replace(path=f"/{int(redis.path[1:] or 0) + 1}").geturl() if redis.netloc else ""
        with scratch_database(template=template or "template1") as database_url:
            install = cls(directory, database_url, redis_url)
            if template and not database_url:
                (directory / "data").mkdir(mode=0o700)
                shutil.copy(template, directory / "data/countersign.sqlite3")
            try:
                yield install
            finally:
                install.kill()
                print(install.output(), file=sys.stderr)

    def command(self, *args, check=True):
        command = [*self.program, *map(str, args)]
        with NamedTemporaryFile("w+") as stdout_file, NamedTemporaryFile("w+") as stderr_file:
            process = self.launch(command, cwd=self.cwd, env=self.env, stdout=stdout_file, stderr=stderr_file)
            try:
                process.wait()
            finally:
                process.kill()
            result = subprocess.CompletedProcess(
                command, process.wait(), *(Path(f.name).read_text() for f in (stdout_file, stderr_file))
            )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def apply(self, file):
        path = self.folder / "org.yaml"
        path.write_text(json.dumps(file))
        result = self.command("apply", path, check=False)
        if result.returncode:  # a change that loosens approvals is confirmed; any other error recurs and fails
            return self.command("apply", path, "--expect", find_digest(result.stderr) or "")
        return result

    def start_process(self, *args):
        with self.log.open("a") as log:
            process = self.launch(
                [self.program[0], *map(str, args)], cwd=self.cwd, env=self.env, stdout=log, stderr=log
            )
        self.processes.append(process)
        return process

    def start_web(self, *args, port=None):
        process = self.start_process(self.program[1], *(args or ["serve"]), "--port", port or self.port)
        wait_until(
            lambda: process.poll() is not None or is_responding(f"http://127.0.0.1:{port or self.port}/healthz"), 90
        )
        assert process.poll() is None, self.output()
        return process

    def start_worker(self):
        return self.start_process("-m", "celery", "-A", "console", "worker")

    def start_beat(self):
        return self.start_process(
            "-m", "celery", "-A", "console", "beat", "-s", self.folder / f"beat-{len(self.processes)}"
        )

    def start(self):
        """One `serve` if embedded. On Redis, `serve --no-worker` with a separate worker and beat."""
        if not self.env["REDIS_URL"]:
            return self.start_web()
        self.start_worker()
        self.start_beat()
        return self.start_web("serve", "--no-worker")

    def kill(self, *processes):
        """Send SIGKILL to `processes` (by default, all that this install started) and to their children."""
        for process in processes or self.processes:
            if process.poll() is None:
                for target in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        target.kill()
            process.wait()

    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def token(self, who, scope, org="acme"):
        return self.command("token", f"{who}@example.com", "--org", org, "--scope", scope).stdout.strip()

    def mcp(self, who, **options):
        return McpClient(self.url, self.token(who, "mcp"), **options)

    def api(self, who):
        return create_rest_client(self.url, self.token(who, "api"))


def is_responding(url):
    try:
        return httpx2.get(url, trust_env=False, verify=False).is_success
    except httpx2.TransportError:
        return False
