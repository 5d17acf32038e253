"""Requests of the protocol for client-executed tools, and the errors that an application can handle."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, Self

from countersign_client.http_client import RequestError, get_required_variable, send_request

REQUEST_TIMEOUT_SECONDS = 20
LONG_POLL_SECONDS = 10
POLL_INTERVAL_SECONDS = 1.0
MAX_OUTAGE_SECONDS = 45  # a repeatable request is retried for this long, which covers a restart of the server
BLOCKING_LEASE_SECONDS = 90  # the server cancels the call this long after its process has died
PAUSED_LEASE_SECONDS = 30 * 86_400  # the protocol's maximum; the call's own expiry still applies


class CountersignError(Exception):
    """The function did not run. `code` is the server's error code, or the state of the call."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class ServerUnavailableError(CountersignError):
    """The request got no response, or a 5xx response."""


class CallNotExecutedError(CountersignError):
    """The call was rejected, refused, cancelled or already claimed, or it expired."""


@dataclass(frozen=True)
class CallStatus:
    tool_use_id: str
    id: str
    url: str
    state: str
    claimed: bool
    arguments: dict[str, Any]
    message: str
    output: str | None
    notes: list[str]

    @classmethod
    def from_response(cls, tool_use_id: str, body: dict[str, Any]) -> Self:
        values = {name: body[name] for name in ("id", "url", "state", "claimed", "message", "output", "notes")}
        return cls(tool_use_id, arguments=body["arguments"] or {}, **values)


class ProtocolClient:
    """`url` and `token` default to `COUNTERSIGN_URL` and `COUNTERSIGN_TOKEN`, which are read for each request."""

    def __init__(self, url: str = "", token: str = "") -> None:
        self._url, self._token = url, token

    def post(self, operation: str, body: dict[str, Any], *, retry: bool = False) -> dict[str, Any]:
        deadline = time.monotonic() + MAX_OUTAGE_SECONDS
        while True:
            try:
                return self._post_once(operation, body)
            except ServerUnavailableError:
                if not retry or time.monotonic() > deadline:
                    raise
                time.sleep(POLL_INTERVAL_SECONDS)

    def send_operation(self, operation: str, tool_use_id: str, *, retry: bool = False, **body: Any) -> CallStatus:
        response = self.post(operation, {"tool_use_id": tool_use_id, **body}, retry=retry)
        return CallStatus.from_response(tool_use_id, response)

    def poll_call(self, tool_use_id: str, lease_seconds: float, wait_seconds: float = 0) -> CallStatus:
        return self.send_operation(
            "wait", tool_use_id, retry=True, lease_seconds=lease_seconds, wait_seconds=wait_seconds
        )

    def wait_for_decision(self, tool_use_id: str, lease_seconds: float) -> CallStatus:
        while (call := self.poll_call(tool_use_id, lease_seconds, LONG_POLL_SECONDS)).state == "held":
            pass
        return call

    async def wait_for_decision_async(self, tool_use_id: str, lease_seconds: float) -> CallStatus:
        # Long polls would occupy one thread of the event loop's small executor for each held call.
        while (call := await asyncio.to_thread(self.poll_call, tool_use_id, lease_seconds)).state == "held":
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        return call

    def _post_once(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            url = f"{(self._url or get_required_variable('COUNTERSIGN_URL')).rstrip('/')}/client/v1/{operation}"
            token = self._token or get_required_variable("COUNTERSIGN_TOKEN")
        except RequestError as error:
            raise CountersignError(f"Countersign is not configured: {error}", "not_configured") from None
        try:
            response = send_request("POST", url, body, token=token, timeout=REQUEST_TIMEOUT_SECONDS)
        except RequestError as error:
            if error.status is None or error.status >= 500:
                raise ServerUnavailableError(f"Countersign is unavailable: {error}", "unavailable") from error
            match error.body:
                case {"error": {"code": str(code), "message": str(message)}}:
                    raise CountersignError(message, code) from error
            raise CountersignError(f"{error}. Check COUNTERSIGN_URL.", "invalid_response") from error
        if not isinstance(response, dict) or "url" not in response:
            raise CountersignError("The response is not from Countersign. Check COUNTERSIGN_URL.", "invalid_response")
        return response
