"""Forks the product's processes from one that has already imported the libraries, which saves most start-up time."""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from multiprocessing.connection import wait

LIBRARIES = """
cel_expr_python.cel celery.apps.worker celery.bin.celery django.contrib.admin django.core.management
django.db.migrations.executor httpcore2 jsonschema_rs jwcrypto.jwk jwt mcp.client.oauth oauthlib.oauth2
prometheus_client psycopg redis referencing requests ruamel.yaml uvicorn
"""

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(LIBRARIES.split())
# An exit status can be read only once, and starting a process reads the status of every other child.
_exit_status_lock = threading.Lock()


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use, for `python SCRIPT` and `python -m MODULE`."""

    def __init__(self, args, *, cwd, env, stdout, stderr):
        self._process = _fork_context.Process(target=_run_program, args=(args[1:], cwd, env, stdout.name, stderr.name))
        with _exit_status_lock:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _exit_status_lock:
            return self._process.exitcode

    def wait(self, timeout=None):
        if not wait([self._process.sentinel], timeout):
            raise TimeoutError(f"Process {self.pid} is still running after {timeout} s.")
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_program(args, cwd, env, *outputs):
    from django.conf import settings

    assert not settings.configured, "one of LIBRARIES reads the settings when it is imported"
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")
