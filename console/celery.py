"""The Celery app. One worker serves every queue, each with its own threads (`core/task_queue.py`)."""

import os
from urllib.parse import urlsplit

import django
from celery import Celery
from celery.signals import beat_init, celeryd_init, setup_logging, worker_ready, worker_shutdown
from django.conf import settings
from django.db import OperationalError
from kombu import Queue

from core.compat import check_library_internals
from core.event_loop import close_event_loop
from core.exceptions import UserFacingError
from core.task_queue import QueueName

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")  # Django's system checks are for development, and slow the start

app = Celery("countersign")
app.set_default()
app.conf.update(
    broker_url=settings.REDIS_URL or "memory://localhost/",
    # Without options, kombu verifies no certificate. `ssl_*` parameters in REDIS_URL replace these.
    broker_use_ssl={"ssl_cert_reqs": "required"} if urlsplit(settings.REDIS_URL).scheme == "rediss" else False,
    broker_transport_options=(
        {"socket_connect_timeout": 2, "socket_timeout": 10} if settings.REDIS_URL else {"polling_interval": 0.02}
    ),
    broker_connection_max_retries=None,
    task_queues=[Queue(name.value, routing_key=name.value) for name in QueueName],
    task_default_queue=QueueName.MAINTENANCE.value,
    task_routes={
        "approvals.*": {"queue": QueueName.CALLS.value},
        "runs.*": {"queue": QueueName.RUNS.value},
        "schedules.arm": {"queue": QueueName.RUNS.value},  # it makes a dry run
        "notifications.*": {"queue": QueueName.NOTIFICATIONS.value},
    },
    task_ignore_result=True,
    task_publish_retry=False,
    # Tasks wait on the network, and threads share one set of upstream connections.
    worker_pool="console.operations.worker_pool:PerQueuePool",
    # No prefetch limit: it is shared by all queues, so one queue's backlog would stop consumption of the others.
    worker_prefetch_multiplier=0,
    worker_enable_remote_control=False,
    beat_schedule={
        "tick": {"task": "console.tick", "schedule": settings.TICK_SECONDS, "options": {"expires": 60}},
    },
    beat_schedule_filename=str(settings.DATA_DIR / "beat"),
)
app.autodiscover_tasks(settings.APPS)
app.steps["worker"].add("console.operations.worker_heartbeat:HeartbeatStep")
worker_shutdown.connect(lambda **_: close_event_loop(), weak=False)


@celeryd_init.connect
@beat_init.connect
def prepare_process(**_: object) -> None:
    """Run the startup checks of `serve` in a separate worker or beat process."""
    check_library_internals()
    django.setup()
    from console.operations.startup import prepare_database

    try:
        prepare_database()
    except (UserFacingError, OperationalError) as error:
        raise SystemExit(f"Countersign cannot start. {error}") from error


@worker_ready.connect
@beat_init.connect
def finish_process_startup(**_: object) -> None:
    from console.operations.startup import finish_startup

    finish_startup()


@celeryd_init.connect
@beat_init.connect
def start_process_watchdog(**_: object) -> None:
    """Start before the broker connection is made, because the broker may be what has failed."""
    from console.operations.watchdog import start_watchdog

    start_watchdog()


@setup_logging.connect
def skip_celery_logging_setup(**_: object) -> None:
    """Celery does not replace Django's logging configuration if this signal has a receiver."""
