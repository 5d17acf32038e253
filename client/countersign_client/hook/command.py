"""The entry point. A client runs a tool when its hook crashes or times out, so every failure here must deny."""

import _thread
import json
import os
import sys
import time

from countersign_client.hook.approval import report_outcome, request_approval
from countersign_client.hook.clients import CLIENTS, Client
from countersign_client.hook.events import DeniedError, parse_event
from countersign_client.hook.mcp_servers import is_countersign_tool

WATCHDOG_GRACE_SECONDS = 2


def main() -> int:
    arguments = sys.argv[1:]
    if not (options := _parse_installed_arguments(arguments)):
        from countersign_client.hook.install import build_parser, install_hook

        namespace = build_parser().parse_args(arguments)  # a usage error exits with 2, which blocks the tool
        if namespace.command == "install":
            return install_hook(namespace)
        options = CLIENTS[namespace.command], namespace.server, namespace.timeout
    return run_hook(*options)


def _parse_installed_arguments(arguments: list[str]) -> tuple[Client, str, float] | None:
    """Parse `CLIENT --server CODE [--timeout SECONDS]` without `argparse`, which is slow to import."""
    match arguments:
        case [name, "--server", server] if name in CLIENTS:
            return CLIENTS[name], server, CLIENTS[name].default_timeout
        case [name, "--server", server, "--timeout", seconds] if name in CLIENTS and seconds.isdecimal():
            return (CLIENTS[name], server, int(seconds)) if 1 <= int(seconds) <= 86_400 else None
    return None


def run_hook(client: Client, server: str, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    reply_lock = _thread.allocate_lock()  # never released: only one thread replies
    is_after_tool = False

    def send_reply(reply: object) -> None:
        reply_lock.acquire()
        if reply:
            print(json.dumps(reply), flush=True)

    def report_failure(cause: str) -> int:
        if is_after_tool:
            print(f"Countersign did not record the outcome of this call: {cause}", file=sys.stderr, flush=True)
            return 1  # a warning; 2 would replace the tool's result
        send_reply(client.build_denial(f"Countersign: {cause}"))
        return 0

    def enforce_deadline() -> None:
        """Socket timeouts do not cover standard input, name resolution or a response that arrives slowly."""
        time.sleep(timeout + WATCHDOG_GRACE_SECONDS)
        os._exit(report_failure(f"the hook did not finish within --timeout {timeout:g}. Check COUNTERSIGN_URL."))

    _thread.start_new_thread(enforce_deadline, ())
    try:
        event = parse_event(client, sys.stdin.buffer.read())
        is_after_tool = event.name != client.before_event
        if is_countersign_tool(client, event):
            send_reply(None)
        elif is_after_tool:
            send_reply(report_outcome(client, event))
        else:
            send_reply(request_approval(client, server, event, deadline))
    except DeniedError as error:
        return report_failure(str(error))
    except BaseException as error:
        return report_failure(f"the hook failed with {type(error).__name__}: {error}. Tell the user.")
    return 0
