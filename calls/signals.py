"""Signals that higher apps connect to in `AppConfig.ready()`."""

from collections.abc import Awaitable, Callable
from typing import Any

from django.dispatch import Signal

# Its one receiver takes `call`, an `OutgoingCall`, and returns an awaitable of the `Outcome`.
built_in_tool_called = Signal()

# These are sent inside the call's transaction.
call_due = Signal()  # `org_id`, `server` and `delay`: an approved call can be sent after `delay` seconds, or now
call_ended = Signal()  # `call`

# Each is awaited with the snapshot and the running call, outside a transaction. It returns why not to send, or None.
pre_send_checks: list[Callable[[Any, Any], Awaitable[str | None]]] = []
