from typing import Any

from django.apps import AppConfig

from calls.signals import call_ended
from core.task_queue import enqueue_task


class RunsConfig(AppConfig):
    name = "runs"

    def ready(self) -> None:
        call_ended.connect(_enqueue_run_of_call)


def _enqueue_run_of_call(call: Any, **_: Any) -> None:
    if call.run_id:
        enqueue_task("runs.advance", call.run_id)
