"""The single event loop that owns the process's outbound connections, and its bridges to synchronous code.

A web process uses the ASGI server's loop. Any other process runs a loop in a daemon thread.
"""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, ParamSpec, TypeVar

import uvloop
from django.db import connection

P = ParamSpec("P")
T = TypeVar("T")

DRAIN_SECONDS = 30

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_is_adopted = False
_shutdown_hooks: list[Callable[[], Awaitable[None]]] = []
_shielded_tasks: set[asyncio.Task[Any]] = set()
_database_executor = ThreadPoolExecutor(8, thread_name_prefix="database")


def get_event_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = uvloop.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="loop", daemon=True).start()
        return _loop


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the loop and block for its result. Its queries are outside the caller's transaction."""
    if not connection.in_atomic_block:
        _release_connection()  # a blocked thread must not hold a pooled connection
    # An empty context keeps `coroutine` from inheriting the calling request's database connection.
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, coroutine, get_event_loop()).result()


async def run_in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function` in the database thread pool, and release its connection afterwards."""

    def call_and_release() -> T:
        try:
            return function(*args, **kwargs)
        finally:
            _release_connection()

    return await asyncio.get_running_loop().run_in_executor(_database_executor, call_and_release)


async def run_shielded(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion even if the caller is cancelled. Shutdown waits for it."""
    task = asyncio.create_task(coroutine)
    _shielded_tasks.add(task)
    task.add_done_callback(_shielded_tasks.discard)
    return await asyncio.shield(task)


def register_shutdown_hook(hook: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
    _shutdown_hooks.append(hook)
    return hook


@asynccontextmanager
async def adopt_running_loop() -> AsyncIterator[None]:
    """Use the running loop as the process's loop, and drain it on exit."""
    global _loop, _is_adopted
    _loop, _is_adopted = asyncio.get_running_loop(), True
    try:
        yield
    finally:
        await drain_event_loop()


def close_event_loop() -> None:
    """Drain the loop, which also stops local command servers. An adopted loop is drained by the web server."""
    if _loop is not None and not _is_adopted:
        asyncio.run_coroutine_threadsafe(drain_event_loop(), _loop).result()


async def drain_event_loop() -> None:
    """Wait up to `DRAIN_SECONDS` for shielded tasks, then run the shutdown hooks in reverse order."""
    if _shielded_tasks:
        await asyncio.wait(_shielded_tasks, timeout=DRAIN_SECONDS)
    for hook in reversed(_shutdown_hooks):
        await hook()


def _release_connection() -> None:
    if connection.vendor == "postgresql":  # returns the connection to the pool, which checks it before reuse
        connection.close()
