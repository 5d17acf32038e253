"""Servers on loopback."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from console.demo.helpdesk.app import Helpdesk, Ticket
from harness.concurrency import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serve_asgi(app, port=0):
    """Serve an ASGI app from a thread, and yield its URL."""
    listener = socket.create_server(("127.0.0.1", port))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(10)


def create_helpdesk(countersign_url):
    """The demo's app, with ticket 1 for acme and ticket 2 for globex."""
    tickets = [
        Ticket(1, "acme", "a@example.org", "Late parcel", 1000),
        Ticket(2, "globex", "g@example.org", "Rust", 50),
    ]
    return Helpdesk(countersign_url, tickets)
