"""Batches the queries of concurrent callers into one database round trip."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from django.db import InterfaceError, OperationalError, connection

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH_SIZE = 200  # keeps a statement's parameters under both databases' limits


class QueryBatcher(Generic[Item, Result]):
    """`await batcher(item)` returns the result for `item` from `execute_batch(items)`, which must be idempotent.

    A batch starts without waiting to fill. It starts only after all of its items were submitted, so no result predates
    its request.
    """

    def __init__(self, execute_batch: Callable[[list[Item]], Sequence[Result]]) -> None:
        self._execute_batch = execute_batch
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="batch")
        self._pending: list[tuple[Item, asyncio.Future[Result]]] = []
        self._is_running = False

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if not self._is_running:
            self._start_batch()
        return future

    def _start_batch(self) -> None:
        batch, self._pending = self._pending[:MAX_BATCH_SIZE], self._pending[MAX_BATCH_SIZE:]
        self._is_running = bool(batch)
        if batch:
            self._executor.submit(self._run_batch, asyncio.get_running_loop(), batch)

    def _run_batch(self, loop: asyncio.AbstractEventLoop, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        items = [item for item, _ in batch]
        outcome: Sequence[Result] | Exception
        try:
            try:
                outcome = self._execute_batch(items)
            except (OperationalError, InterfaceError):
                connection.close()  # this thread's persistent connection may be stale
                outcome = self._execute_batch(items)
        except Exception as error:
            outcome = error
        loop.call_soon_threadsafe(self._deliver_results, [future for _, future in batch], outcome)

    def _deliver_results(self, futures: list[asyncio.Future[Result]], outcome: Sequence[Result] | Exception) -> None:
        for index, future in enumerate(futures):
            if future.cancelled():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome[index])
        self._start_batch()
