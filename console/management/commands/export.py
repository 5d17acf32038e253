from typing import Any

from django.core.management import CommandParser

from console.management.base import ConsoleCommand, get_organization
from provisioning.export import export_organization


class Command(ConsoleCommand):
    help = "Print an organization as a file that `apply` reads back, without its secrets."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--org", required=True)

    def handle(self, *, org: str, **options: Any) -> None:
        self.stdout.write(export_organization(get_organization(org), self.report_progress))
