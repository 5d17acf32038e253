from typing import Any

from django.conf import settings
from django.core.management import CommandParser

from accounts.actions.organizations import get_first_account_url, needs_first_account
from console.management.base import ConsoleCommand
from console.operations.server import create_listener, run_server


class Command(ConsoleCommand):
    help = "Migrate, then run the console, the MCP endpoint, a worker and the scheduler."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--no-worker", action="store_true", help="leave the worker and the scheduler to Celery")

    def handle(self, *, host: str, port: int, no_worker: bool, **options: Any) -> None:
        listener = create_listener(host, port)
        lines = [f"Countersign is at {settings.URL}, with its data in {settings.DATA_DIR}"]
        if needs_first_account():
            lines.append(f"Make the first account (this link works once): {get_first_account_url()}")

        def print_startup_message() -> None:
            self.stdout.write("\n".join(lines))
            self.stdout.flush()

        run_server(listener, with_worker=not no_worker, when_ready=print_startup_message)
