from typing import Any

from django.apps import AppConfig

from calls.signals import call_due
from core.task_queue import enqueue_task


class ApprovalsConfig(AppConfig):
    name = "approvals"

    def ready(self) -> None:
        call_due.connect(_enqueue_dispatch)


def _enqueue_dispatch(org_id: int, server: str, delay: float | None, **_: Any) -> None:
    enqueue_task("approvals.carry_out", org_id, server, delay=delay)
