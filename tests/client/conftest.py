import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

CLIENT_DIRECTORY = Path(__file__).parents[2] / "client"


@pytest.fixture(autouse=True)
def database():
    """Override the project's fixture: the client uses no database."""


class RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/redirected")
        self.end_headers()
        self.wfile.write(json.dumps({"check_in_url": f"{self.server.url}/ping/secret"}).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def fake_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.requests, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def start_client(fake_server, tmp_path):
    def start_process(*arguments, **variables):
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(CLIENT_DIRECTORY),
            "COUNTERSIGN_URL": fake_server.url,
            "COUNTERSIGN_TOKEN": "test-token",
        }
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "countersign_client", *arguments]
        return subprocess.Popen(command, env=environment | variables, cwd=tmp_path, text=True, **streams)

    return start_process


@pytest.fixture
def run_client(start_client):
    def run_process(*arguments, stdin="", **variables):
        process = start_client(*arguments, **variables)
        stdout, stderr = process.communicate(stdin, timeout=60)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    return run_process
