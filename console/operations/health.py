"""Whether each part of the install is working, for the status page, the API and `doctor`."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.conf import settings
from django.db import connection
from django.db.models import QuerySet
from django.utils.timesince import timesince
from kombu.exceptions import OperationalError

from catalog.models import Server
from console.celery import app
from console.operations.queue_delays import MAX_QUEUE_DELAY, get_queue_delays
from console.operations.worker_heartbeat import count_live_workers
from schedules.scheduler import get_last_heartbeat, get_silence_start


@dataclass(frozen=True)
class HealthCheck:
    name: str
    ok: bool
    detail: str


def run_health_checks(servers: QuerySet[Server]) -> Iterator[HealthCheck]:
    version = ".".join(map(str, connection.get_database_version()))
    yield HealthCheck("Database", True, f"{connection.display_name} {version} answers.")
    yield _check_broker()
    worker_count = count_live_workers()
    advice = "None has been heard from, so approved calls wait. Start `serve` or `celery -A console worker`."
    yield HealthCheck("Workers", worker_count > 0, f"{worker_count} running." if worker_count else advice)
    yield _check_scheduler()
    yield from _check_queues()
    active_servers = servers.filter(active=True)
    down_servers = list(active_servers.filter(health="down").order_by("code")[:20])
    for server in down_servers:
        yield HealthCheck(f"Server {server.code}", False, server.health_detail)
    if not down_servers:
        yield HealthCheck("Servers", True, f"{active_servers.count()} active, and none was down when last checked.")


def _check_queues() -> Iterator[HealthCheck]:
    late_queues = {queue: delay for queue, delay in get_queue_delays().items() if delay > MAX_QUEUE_DELAY}
    for queue, delay in late_queues.items():
        yield HealthCheck(f"Queue {queue}", False, f"Its oldest work has been due for {delay.total_seconds():,.0f} s.")
    if not late_queues:
        yield HealthCheck("Queues", True, "No queue is late.")


def _check_broker() -> HealthCheck:
    if not settings.REDIS_URL:
        return HealthCheck("Broker", True, "In memory, inside `serve`.")
    try:
        with app.connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
    except OperationalError as error:
        detail = f"Redis does not answer. Nothing is lost, but approved calls wait until it does. {error}"
        return HealthCheck("Broker", False, detail)
    return HealthCheck("Broker", True, "Redis answers.")


def _check_scheduler() -> HealthCheck:
    last_heartbeat = get_last_heartbeat()
    if last_heartbeat and not get_silence_start():
        return HealthCheck("Scheduler", True, "It is ticking.")
    silence = f"It has been silent for {timesince(last_heartbeat)}." if last_heartbeat else "It has never ticked."
    return HealthCheck("Scheduler", False, f"{silence} Start `serve`, `celery -A console beat`, or `tick` from cron.")
