"""A process does not start if a private library name that it depends on has changed."""

import subprocess
import sys

import pytest

from core.compat import PROBES, check_library_internals, find_changed_internals
from harness.prerequisites import ROOT

# Runs `python ARGUMENTS` with a Celery whose stop flag is no longer read.
CHANGED_LIBRARY_SCRIPT = """
import runpy, sys
from celery.worker import state
state.maybe_shutdown = lambda: None
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


@pytest.mark.unit
def test_the_installed_libraries_pass_every_probe():
    assert find_changed_internals() == []


@pytest.mark.unit
@pytest.mark.parametrize(
    "name",
    [
        "mcp.client.stdio.DEFAULT_INHERITED_ENV_VARS",
        "mcp.client.stdio.TextReceiveStream",
        "allauth.account.internal.flows.login.record_authentication",
        "celery.worker.state.should_stop",
    ],
)
def test_a_removed_name_is_reported(monkeypatch, name):
    assert PROBES[name]()
    monkeypatch.delattr(name)

    with pytest.raises(SystemExit, match=f"changed {name}\\. "):
        check_library_internals()


@pytest.mark.parametrize("process", ["web", "worker"])
def test_a_changed_library_stops_the_process(install, process):
    arguments = {
        "web": ["manage", "serve", "--port", str(install.port)],
        "worker": ["celery", "-A", "console", "worker"],
    }[process]
    command = [sys.executable, "-c", CHANGED_LIBRARY_SCRIPT, *arguments]

    result = subprocess.run(command, cwd=ROOT, env=install.env, capture_output=True, text=True, timeout=120)

    assert result.returncode != 0
    assert "has changed celery.worker.state.should_stop" in result.stderr


def test_importing_the_module_does_not_load_the_mcp_sdk():
    script = "import sys, core.compat; sys.exit('mcp' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
