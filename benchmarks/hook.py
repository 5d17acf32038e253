"""The duration of `countersign-hook` for a call that a policy covers, as a multiple of `python -c pass`."""

import compileall
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from harness.install import Install
from harness.prerequisites import ROOT

SAMPLE_COUNT, WARM_UP_COUNT = 40, 5
CONSOLE_SCRIPT = "import sys; from countersign_client.hook.command import main; sys.exit(main())"
POLICY = {
    "name": "Looking around",
    "tool_codes": ["laptop.Bash"],
    "when": 'shell.matches(args.command, ["git status *"])',
    "allow": ["destructive"],
    "sample_percent": 0,
}
ORG_FILE = {
    "org": "acme",
    "servers": [{"code": "laptop", "client": "claude-code"}],
    "agents": [{"code": "coder", "tool_codes": ["laptop.*"], "expose_to_mcp": True}],
    "grants": [{"agent": "coder", "allowed_tool_codes": ["laptop.*"]}],
    "members": [{"email": "dev@example.com", "roles": ["admin", "reviewer"], "agents": ["coder"]}],
    "auto_approvals": [POLICY],
}
tool_use_ids = map(str, itertools.count())


def measure_milliseconds(command, environment, directory):
    event = {"hook_event_name": "PreToolUse", "cwd": str(directory), "tool_use_id": (use_id := next(tool_use_ids))}
    event |= {"tool_name": "Bash", "tool_input": {"command": f"git status {use_id}"}}
    started = time.perf_counter()
    result = subprocess.run(command, env=environment, input=json.dumps(event).encode(), capture_output=True, check=True)
    assert not result.stdout, result.stdout  # a denial
    return (time.perf_counter() - started) * 1000


def main():
    compileall.compile_dir(ROOT / "client", quiet=1)
    with tempfile.TemporaryDirectory() as name, Install.create(directory := Path(name)) as install:
        venv.create(directory / "venv", symlinks=sys.platform != "win32")  # no .pth file slows down the baseline
        python = directory / "venv/bin/python"
        install.apply(ORG_FILE)
        environment = {"PYTHONPATH": str(ROOT / "client"), "HOME": name, "COUNTERSIGN_URL": install.url}
        environment["COUNTERSIGN_TOKEN"] = install.token("dev", "mcp", "acme")
        install.start_web("serve", "--no-worker")
        hook = [python, "-c", CONSOLE_SCRIPT, "claude-code", "--server", "laptop", "--timeout", "10"]
        samples = [
            [measure_milliseconds(command, environment, directory) for command in ([python, "-c", "pass"], hook)]
            for _ in range(WARM_UP_COUNT + SAMPLE_COUNT)
        ]
        baseline_ms, hook_ms = map(statistics.median, zip(*samples[WARM_UP_COUNT:], strict=True))
        print(f"python -c pass: {baseline_ms:.1f} ms. The hook: {hook_ms:.1f} ms, or {hook_ms / baseline_ms:.1f} times")
