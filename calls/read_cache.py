"""A per-process cache of read results for tools with `cache_seconds`, consulted only after the preflight.

Any process may send a write, so a random token for each server's latest write is stored in the database and included in
every cache key.
"""

import hashlib
import json
import secrets
from contextlib import suppress
from typing import Any

from django.core.cache import cache as shared
from django.core.cache.backends.locmem import LocMemCache
from django.db import InterfaceError, OperationalError

from calls.outcomes import DeliveryStatus, Outcome
from catalog.models import Server
from core import event_loop

MAX_CACHED_RESULTS = 1000
MAX_CACHED_RESULT_BYTES = 64 * 1024

_results = LocMemCache("reads", {"OPTIONS": {"MAX_ENTRIES": MAX_CACHED_RESULTS}})


async def build_cache_key(server: Server, *parts: Any) -> str:
    write_token = await event_loop.run_in_thread(shared.get, f"written:{server.pk}")
    return hashlib.sha256(json.dumps([server.pk, write_token, *parts], sort_keys=True).encode()).hexdigest()


def get_cached_outcome(key: str) -> Outcome | None:
    text = _results.get(key)
    return Outcome(DeliveryStatus.ANSWERED, *json.loads(text)) if text else None


def cache_outcome(key: str, outcome: Outcome, seconds: int) -> None:
    if outcome.succeeded and len(text := json.dumps([outcome.result, outcome.detail])) <= MAX_CACHED_RESULT_BYTES:
        _results.set(key, text, seconds)


async def invalidate_server_cache(server: Server) -> None:
    """Replace the server's write token, which invalidates its cached reads in every process."""
    with suppress(OperationalError, InterfaceError):  # a database outage must not discard the write's outcome
        await event_loop.run_in_thread(shared.set, f"written:{server.pk}", secrets.token_hex(8), None)
