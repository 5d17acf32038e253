from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from console.management.base import ConsoleCommand
from console.operations.backup import create_backup


class Command(ConsoleCommand):
    help = "Write the embedded database and its secret keys to one file. Safe while the server runs."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path, help="for example countersign.tar.gz; it must not exist yet")

    def handle(self, *, file: Path, **options: Any) -> None:
        create_backup(file, self.report_progress)
        self.stdout.write(f"Wrote {file}. It holds the secret keys, so keep it as you would keep them.")
