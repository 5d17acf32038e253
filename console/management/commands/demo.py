from typing import Any

from django.core.management import CommandParser

from console.demo.sample import populate_demo
from console.management.base import ConsoleCommand
from console.operations.server import create_listener, run_server


class Command(ConsoleCommand):
    help = "Serve a sample organization and a sample app, from a temporary data folder."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *, port: int, **options: Any) -> None:
        def populate_and_announce() -> None:
            self.stdout.write(populate_demo())
            self.stdout.flush()

        run_server(create_listener("127.0.0.1", port), with_worker=True, when_ready=populate_and_announce)
