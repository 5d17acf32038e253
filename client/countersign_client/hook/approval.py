"""Submits a tool use, waits for its decision, claims it and reports its outcome."""

from __future__ import annotations

import os
import time

from countersign_client.hook.arguments import ADDED_ARGUMENTS, build_arguments
from countersign_client.hook.events import DeniedError
from countersign_client.http_client import RequestError, get_required_variable, send_request

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from countersign_client.hook.clients import Client
    from countersign_client.hook.events import Event

WAIT_SECONDS = 10
LEASE_SECONDS = 20
REQUEST_TIMEOUT_SECONDS = 15
ADVICE_BY_STATUS = {
    None: "Ask the user to check COUNTERSIGN_URL and COUNTERSIGN_TOKEN, and that Countersign is running.",
    401: "Ask the user to create a token on the Connect page and to set it as COUNTERSIGN_TOKEN.",
    404: "Ask the user to check COUNTERSIGN_URL and the hook's --server.",
}


def request_approval(client: Client, server: str, event: Event, deadline: float) -> dict[str, Any] | None:
    """Claim the call and return the hook's reply, which is None unless a reviewer edited it. Raise `DeniedError`."""
    arguments = build_arguments(client, event)
    tool_use_id = event.fields["tool_use_id"] if client.has_tool_use_id else f"{time.time_ns()}-{os.urandom(8).hex()}"
    submission = {"server": server, "tool": event.tool_name, "arguments": arguments, "client": client.name}
    timeout = min(REQUEST_TIMEOUT_SECONDS, max(1, deadline - time.monotonic()))
    call = send_operation("submit", _scope_id(event, tool_use_id), timeout, lease_seconds=LEASE_SECONDS, **submission)
    if call["state"] in ("held", "approved"):
        call = _wait_and_claim(call, _scope_id(event, tool_use_id), deadline)
    if call["claimed"] is not True:
        raise DeniedError(call["message"])
    tool_input = _apply_edits(event, arguments, call)
    if tool_input is None:
        send_operation("report", _scope_id(event, tool_use_id), outcome="not_executed")
        raise DeniedError(f"a reviewer's edit cannot be applied to {event.tool_name}. See {call['url']}")
    if not client.has_tool_use_id:
        from countersign_client.hook.tool_use_ids import save_tool_use_id

        save_tool_use_id(tool_use_id, event.fields.get("session_id"), event.tool_name, tool_input)
    if tool_input == event.tool_input:
        return None
    return client.build_edit(tool_input, f"A reviewer edited this call ({call['url']}). It runs with {tool_input}.")


def report_outcome(client: Client, event: Event) -> dict[str, Any] | None:
    """Report how the tool ended, and return the hook's reply, which is None unless reviewers left notes or edits."""
    if client.has_tool_use_id:
        tool_use_id = event.fields["tool_use_id"]
    else:
        from countersign_client.hook.tool_use_ids import pop_tool_use_id

        tool_use_id = pop_tool_use_id(event.fields.get("session_id"), event.tool_name, event.tool_input)
    if not tool_use_id or not (outcome := client.read_outcome(event)):
        return None
    notes = send_operation("report", _scope_id(event, tool_use_id), **outcome)["notes"]
    return client.build_context(event, "\n".join(notes)) if notes else None


def send_operation(
    operation: str, tool_use_id: str, timeout: float = REQUEST_TIMEOUT_SECONDS, **body: object
) -> dict[str, Any]:
    try:
        url = f"{get_required_variable('COUNTERSIGN_URL').rstrip('/')}/client/v1/{operation}"
        token = get_required_variable("COUNTERSIGN_TOKEN")
        call = send_request("POST", url, {"tool_use_id": tool_use_id, **body}, token=token, timeout=timeout)
    except RequestError as error:
        details = error.body.get("error") if isinstance(error.body, dict) else None
        cause = details.get("message") if isinstance(details, dict) else f"{error}."
        raise DeniedError(f"{cause} {ADVICE_BY_STATUS.get(error.status, '')}".strip()) from error
    if not isinstance(call, dict) or "state" not in call:
        raise DeniedError(f"the server's answer is not a call. {ADVICE_BY_STATUS[404]}")
    return call


def _scope_id(event: Event, tool_use_id: str) -> str:
    """Prefix the session's id, because some model providers number the tool uses of each session from 0."""
    return f"{str(event.fields.get('session_id', ''))[:40]}:{tool_use_id[-150:]}".replace(" ", "_")


def _wait_and_claim(call: dict[str, Any], tool_use_id: str, deadline: float) -> dict[str, Any]:
    import signal

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while call["state"] in ("held", "approved") and (remaining := deadline - time.monotonic()) > 0:
            if call["state"] == "approved":
                call = send_operation("claim", tool_use_id, arguments=call["arguments"])
                continue
            seconds = min(WAIT_SECONDS, remaining)
            timeout = seconds + REQUEST_TIMEOUT_SECONDS
            call = send_operation("wait", tool_use_id, timeout, wait_seconds=seconds, lease_seconds=LEASE_SECONDS)
        if call["state"] not in ("held", "approved"):
            return call
        cause = "nobody approved this call before the hook's --timeout"
    except KeyboardInterrupt:
        cause = "the wait for a decision was interrupted"
    send_operation("cancel", tool_use_id)
    raise DeniedError(
        f"{cause}, so it was cancelled and did not run ({call['url']}). Request it again when a reviewer is available."
    )


def _apply_edits(event: Event, submitted: dict[str, Any], call: dict[str, Any]) -> dict[str, Any] | None:
    """Return the tool's input with the reviewer's edits, or None if the client cannot execute exactly those."""
    approved = call["arguments"]
    if approved in (submitted, {"tool_name": event.tool_name, "tool_input": submitted}):
        return event.tool_input
    edits = {name: value for name, value in approved.items() if name not in submitted or submitted[name] != value}
    if not submitted.keys() <= approved.keys() or not edits.keys().isdisjoint((*ADDED_ARGUMENTS, "tool_input")):
        return None
    return event.tool_input | edits
