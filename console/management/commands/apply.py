from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from console.management.base import ImportCommand
from provisioning.apply import apply_file


class Command(ImportCommand):
    help = "Make an organization match a file."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path)
        parser.add_argument(
            "--allow-command",
            action="append",
            default=[],
            metavar="CODE",
            help="let a dry run start this server's new local command, to list its tools; may be repeated",
        )
        super().add_arguments(parser)

    def handle(self, *, file: Path, dry_run: bool, expect: str, allow_command: list[str], **options: Any) -> None:
        changes = apply_file(
            file, dry_run=dry_run, expect=expect, progress=self.report_progress, allowed_commands=allow_command
        )
        self.print_report(changes, dry_run=dry_run)
