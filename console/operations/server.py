"""Runs the web server and, for an embedded install, the worker and the scheduler beside it."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
import uvloop
from celery.worker import state as worker_state
from django.conf import settings
from django.db import close_old_connections

from console.asgi import create_application
from console.celery import app
from console.operations.watchdog import start_watchdog
from console.tasks import tick_scheduler
from core.data_directory import URL_FILE
from core.event_loop import drain_event_loop
from core.exceptions import UserFacingError
from core.task_queue import enqueue_task


def create_listener(host: str, port: int) -> socket.socket:
    """Bind `host` and `port`. Unless COUNTERSIGN_URL is set, the bound port determines `settings.URL`."""
    try:
        listener = socket.create_server((host, port), backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}. Pick another with --port."
        raise UserFacingError(message, code="port_unavailable") from error
    if not settings.URL_IS_SET:
        settings.URL = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (settings.DATA_DIR / URL_FILE).write_text(settings.URL)
    return listener


def create_web_server() -> uvicorn.Server:
    config = uvicorn.Config(
        create_application(),
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="on",
        ws="none",
        forwarded_allow_ips=settings.TRUSTED_PROXIES,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=30,
    )
    return uvicorn.Server(config)


@contextmanager
def run_embedded_worker() -> Iterator[None]:
    app.loader.import_default_modules()
    controller = app.WorkController(without_heartbeat=True, without_mingle=True, without_gossip=True)
    thread = threading.Thread(target=controller.start, name="worker", daemon=True)
    thread.start()
    try:
        yield
    finally:
        worker_state.should_stop = 0  # type: ignore[assignment]
        enqueue_task("celery.accumulate")  # a built-in no-op task, which interrupts the worker's 2 s poll
        thread.join(timeout=30)
        worker_state.should_stop = None


@contextmanager
def run_embedded_ticker() -> Iterator[None]:
    stop_event = threading.Event()

    def tick_until_stopped() -> None:
        while not stop_event.is_set():
            tick_scheduler()
            close_old_connections()
            stop_event.wait(settings.TICK_SECONDS)

    thread = threading.Thread(target=tick_until_stopped, name="ticker", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(timeout=30)


def run_server(listener: socket.socket, *, with_worker: bool, when_ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM. `when_ready` runs in a thread once the server accepts requests."""
    server = create_web_server()

    async def serve_until_stopped() -> None:
        background = ExitStack()
        server_task = asyncio.create_task(server.serve([listener]))
        while not server.started and not server_task.done():
            await asyncio.sleep(0.01)
        try:
            if with_worker:
                await asyncio.to_thread(background.enter_context, run_embedded_worker())
                background.enter_context(run_embedded_ticker())
            background.callback(start_watchdog().set)
            await asyncio.to_thread(when_ready)
            while not server.should_exit and not server_task.done():
                await asyncio.sleep(0.1)
        finally:
            server.should_exit = True
            await asyncio.to_thread(background.close)  # running tasks still need this loop
            await server_task
            await drain_event_loop()  # the worker's last tasks may have connected again

    # Once it has drained, uvicorn raises the signal again; these handlers let the worker drain too.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
    uvloop.run(serve_until_stopped())
