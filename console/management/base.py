"""Base classes for commands: database preparation, progress output, and errors without a traceback."""

from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import OperationalError

from accounts.confirmation import ConfirmationRequired, ConfirmationScope, format_lines, use_scope
from accounts.models import Organization
from console.operations.startup import prepare_database
from core.event_loop import close_event_loop
from core.exceptions import UserFacingError
from provisioning.plan import ChangeSet
from provisioning.reports import ChangeReport, escape_control_characters


class ConsoleCommand(BaseCommand):
    requires_system_checks = []
    suppressed_base_arguments = {
        "--version",
        "--verbosity",
        "--settings",
        "--pythonpath",
        "--traceback",
        "--no-color",
        "--force-color",
    }

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            prepare_database(self.report_progress)
            return super().execute(*args, **options)
        except UserFacingError as error:
            raise CommandError(error, returncode=2) from error
        except OperationalError as error:
            raise CommandError(f"The database cannot be used: {error}", returncode=2) from error

    def run_from_argv(self, argv: list[str]) -> None:
        try:
            super().run_from_argv(argv)
        finally:
            close_event_loop()

    def write_message(self, text: str, ending: str = "\n") -> None:
        """Write `text` to stderr, which leaves stdout for the command's result."""
        self.stderr.write(text, style_func=str, ending=ending)

    def report_progress(self, step: str) -> None:
        if self.stderr.isatty():
            self.write_message(f"{step}…")


def get_organization(slug: str) -> Organization:
    org = Organization.objects.filter(slug=slug.strip().lower()).first()
    if org is None:
        slugs = ", ".join(Organization.objects.values_list("slug", flat=True)) or "none yet; `apply` makes one"
        raise UserFacingError(
            f"There is no organization {slug!r}. Organizations: {slugs}.", code="organization_not_found"
        )
    return org


class ImportCommand(ConsoleCommand):
    """The dry run, confirmation and diff output of `apply`, `publish` and `init`."""

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="show the changes; save nothing and call no tool")
        parser.add_argument(
            "--expect", default="", metavar="DIGEST", help="make the changes that a dry run showed, or none"
        )

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            with use_scope(lambda: ConfirmationScope([options.get("expect", "")])):
                return super().execute(*args, **options)
        except ConfirmationRequired as error:
            lines = [
                "Nothing was changed, because these calls would need fewer approvals:",
                *(f"! {line}" for line in format_lines(error.loosenings)),
                f"To confirm exactly this change, run the command again with --expect {error.digest}",
            ]
            raise CommandError("\n".join(map(escape_control_characters, lines)), returncode=2) from error

    def print_report(self, changes: ChangeSet, *, dry_run: bool) -> None:
        self.stdout.write(ChangeReport.from_change_set(changes, dry_run=dry_run).as_text())
        if dry_run and changes.changes:
            self.write_message(f"To make exactly these, run it with --expect {changes.digest}")
