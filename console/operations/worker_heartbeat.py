"""Worker heartbeats, which the status page and `doctor` read."""

import logging
import os
import socket
import threading
from datetime import timedelta
from typing import Any

from celery import bootsteps
from django.db import Error, connection
from django.utils import timezone

from console.models import WorkerPulse

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = timedelta(seconds=10)


class HeartbeatStep(bootsteps.StartStopStep):
    def start(self, parent: Any) -> None:
        self.stop_event = threading.Event()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def stop(self, parent: Any) -> None:
        self.stop_event.set()

    def _send_heartbeats(self) -> None:
        name = f"{socket.gethostname()}:{os.getpid()}"
        while not self.stop_event.is_set():
            try:
                WorkerPulse.objects.update_or_create(name=name, defaults={"at": timezone.now()})
                WorkerPulse.objects.filter(at__lt=timezone.now() - timedelta(days=1)).delete()
            except Error as error:
                log.warning("This worker's heartbeat was not recorded: %s", error)
            connection.close()
            self.stop_event.wait(HEARTBEAT_INTERVAL.total_seconds())


def count_live_workers() -> int:
    return WorkerPulse.objects.filter(at__gt=timezone.now() - 3 * HEARTBEAT_INTERVAL).count()
