"""A worker process that dies by SIGKILL at a chosen step: `python -m tests.support.mortal_worker`.

For each line "ORG_ID SERVER N" that it reads, it forks a worker that sends that server's approved calls and kills
itself at its Nth step, and prints the exit status. A step is the point before a statement, or before or after a commit.
Forking avoids the start-up time of Django for each worker.
"""

import asyncio
import itertools
import os
import signal
import sys
import time

import django


def dispatch_until_killed(org_id, server, last_step):
    from django.db.backends.base.base import BaseDatabaseWrapper
    from django.db.backends.utils import CursorWrapper

    from approvals.dispatcher import _dispatchers
    from approvals.tasks import dispatch_calls
    from core.event_loop import run_coroutine
    from policies.snapshot import get_snapshot

    get_snapshot(int(org_id))
    steps, execute, commit = itertools.count(1), CursorWrapper.execute, BaseDatabaseWrapper.commit

    def count_step():
        if next(steps) == int(last_step):
            os.kill(os.getpid(), signal.SIGKILL)

    CursorWrapper.execute = lambda *args: (count_step(), execute(*args))[1]
    BaseDatabaseWrapper.commit = lambda connection: (count_step(), commit(connection), count_step())
    dispatch_calls.run(org_id, server)
    run_coroutine(asyncio.sleep(0))  # the dispatcher has started
    while _dispatchers:
        time.sleep(0.005)


if __name__ == "__main__":
    django.setup()
    import approvals.tasks  # noqa: F401

    for line in sys.stdin:
        if (child := os.fork()) == 0:
            dispatch_until_killed(*line.split())
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
