"""The task queues: publishing Celery messages, and the threads that execute each queue in this process.

A message only names work that is stored in the database. A lost message delays that work until a periodic job finds
the row, and a duplicate message has no effect.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum

from celery import current_app
from django.conf import settings
from django.db import connection, transaction

log = logging.getLogger(__name__)


class QueueName(StrEnum):
    CALLS = "calls"
    RUNS = "runs"
    NOTIFICATIONS = "notifications"
    MAINTENANCE = "maintenance"


class QueueExecutor:
    """Executes functions in submission order on at most `get_capacity()` threads.

    Unlike those of `ThreadPoolExecutor`, the threads are daemons, so a process can stop during a slow model request.
    """

    def __init__(self, name: str, get_capacity: Callable[[], int]) -> None:
        self.name, self.get_capacity = name, get_capacity
        self._lock = threading.Lock()
        self._pending: OrderedDict[Hashable, Callable[[], object]] = OrderedDict()
        self._threads: set[threading.Thread] = set()

    def submit(self, function: Callable[[], object], key: Hashable | None = None) -> bool:
        """Queue `function`. Return False, and queue nothing, if a function with the same `key` has yet to start."""
        with self._lock:
            if key in self._pending:
                return False
            self._pending[key or object()] = function
            if len(self._threads) < self.get_capacity():
                thread = threading.Thread(target=self._execute_pending, name=self.name, daemon=True)
                thread.start()
                self._threads.add(thread)
        return True

    def discard_pending(self) -> None:
        with self._lock:
            self._pending.clear()

    def join_threads(self, deadline: float) -> None:
        """Wait for the running functions until `deadline`, a value of `time.monotonic()`."""
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _execute_pending(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._threads.remove(threading.current_thread())
                    return
                _, function = self._pending.popitem(last=False)
            try:
                try:
                    function()
                finally:
                    connection.close()
            except BaseException:  # a thread that exited here would reduce the capacity permanently
                log.exception("A task on the %s queue failed", self.name)


EXECUTORS: dict[str, QueueExecutor] = {
    # A task on this queue only wakes a dispatcher. The calls are sent on the event loop.
    QueueName.CALLS: QueueExecutor(QueueName.CALLS, lambda: 4),
    QueueName.RUNS: QueueExecutor(QueueName.RUNS, lambda: settings.MAX_RUNS_AT_ONCE),
    QueueName.NOTIFICATIONS: QueueExecutor(QueueName.NOTIFICATIONS, lambda: 16),
    QueueName.MAINTENANCE: QueueExecutor(QueueName.MAINTENANCE, lambda: 8),
}

# Publishing has its own thread, so that an unavailable broker does not block the request that has just committed.
_publisher = ThreadPoolExecutor(1, thread_name_prefix="publisher")


def enqueue_task(task_name: str, *arguments: object, delay: float | None = None, queue: str | None = None) -> None:
    """Publish a task when the transaction commits. `queue` overrides the routes in `console/celery.py`."""
    strings = [str(argument) for argument in arguments]
    transaction.on_commit(lambda: _publisher.submit(_publish_task, task_name, strings, delay, queue))


def _publish_task(task_name: str, arguments: list[str], delay: float | None, queue: str | None) -> None:
    try:
        current_app.send_task(task_name, arguments, countdown=delay, queue=queue, ignore_result=True, retry=False)
    except Exception as error:
        log.warning("Could not queue %s; a periodic job will find its work: %s", task_name, error)
