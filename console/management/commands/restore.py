from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from console.management.base import ConsoleCommand
from console.operations.backup import restore_backup


class Command(ConsoleCommand):
    help = "Fill an empty install from a backup. With DATABASE_URL set, this moves it to PostgreSQL."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path)

    def handle(self, *, file: Path, **options: Any) -> None:
        unknown_call_count = restore_backup(file, self.report_progress)
        if unknown_call_count:
            self.stdout.write(
                f"Calls that were under way, and are now unknown until a reviewer settles them: {unknown_call_count}"
            )
        self.stdout.write("Restored.")
