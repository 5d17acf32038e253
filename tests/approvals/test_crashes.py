"""A worker is killed at every step between an approval and its recorded result."""

import itertools
import os
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from django.conf import settings
from django.db import connection

from harness.bank import MODES
from harness.prerequisites import ROOT
from tests.approvals.conftest import get_call_state, travel_forward
from tests.support.dispatch import dispatch_approved_calls
from tests.support.periodic_jobs import run_call_jobs

pytestmark = pytest.mark.both_databases


@pytest.fixture(scope="module")
def run_worker_until_killed(schema):
    """Return a function that runs a worker and kills it at `step`. It returns False if the worker finished first."""
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "console.settings", "COUNTERSIGN_DATA_DIR": str(settings.DATA_DIR)}
    if url := env.get("DATABASE_URL"):
        env["DATABASE_URL"] = urlsplit(url)._replace(path=f"/{connection.settings_dict['NAME']}").geturl()
    command = [sys.executable, "-m", "tests.support.mortal_worker"]
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as fork_server:

        def run_worker(call, step):
            print(call.org_id, call.server, step, file=fork_server.stdin, flush=True)
            exit_code = int(fork_server.stdout.readline())
            assert exit_code in (0, -signal.SIGKILL)
            return exit_code != 0

        yield run_worker


@pytest.mark.parametrize("mode", MODES)
def test_the_apps_own_count_is_right_wherever_the_worker_dies(firm, bank, run_worker_until_killed, mode):
    observed_states = set()
    for step in itertools.count(1):
        ref = str(step)
        call = firm.create_approved_call(ref, mode)
        if not run_worker_until_killed(call, step):
            break
        state_at_kill = (get_call_state(call), bank.effects[ref])
        observed_states.add(state_at_kill)

        with travel_forward(minutes=1):
            run_call_jobs()
        with travel_forward(minutes=2):
            dispatch_approved_calls(call)

        if mode == "unsafe" and state_at_kill[0] == "running":
            assert (get_call_state(call), bank.effects[ref]) == ("unknown", state_at_kill[1]), step
        else:
            assert (get_call_state(call), bank.effects[ref]) == ("succeeded", 1), step

    assert observed_states == {("approved", 0), ("running", 0), ("running", 1), ("succeeded", 1)}
