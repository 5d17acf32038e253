"""The Celery pool that gives each queue its own threads, so that a full queue delays no other."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.concurrency.base import BasePool, apply_target

from core.event_loop import DRAIN_SECONDS
from core.task_queue import EXECUTORS, QueueExecutor, QueueName

TICK_TASK_NAME = "console.tick"
SUCCESS_RESULT = (False, None, 0.0)  # Celery's (failed, return value, runtime)

_tick_executor = QueueExecutor("tick", lambda: 1)  # slow maintenance tasks must not delay the scheduler


class PerQueuePool(BasePool):
    body_can_be_buffer = True
    signal_safe = False

    def on_apply(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        callback: Callable[..., Any],
        accept_callback: Callable[..., Any],
        **_: Any,
    ) -> None:
        task_name, _task_id, request, body, *_encoding = args
        executor = EXECUTORS.get(request["delivery_info"]["routing_key"], EXECUTORS[QueueName.MAINTENANCE])
        if task_name == TICK_TASK_NAME:
            executor = _tick_executor
        key = (task_name, body if isinstance(body, str) else bytes(body))
        if not executor.submit(partial(apply_target, target, args, kwargs, callback, accept_callback), key):
            # An identical message has yet to start. Acknowledging this one keeps periodic jobs from growing a backlog.
            apply_target(lambda: SUCCESS_RESULT, callback=callback, accept_callback=accept_callback)

    def on_stop(self) -> None:
        executors, deadline = [_tick_executor, *EXECUTORS.values()], time.monotonic() + DRAIN_SECONDS
        for executor in executors:
            executor.discard_pending()
        for executor in executors:
            if executor.name != QueueName.RUNS:  # `runs.engine` releases their leases, and they resume elsewhere
                executor.join_threads(deadline)
