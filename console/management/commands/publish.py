from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from console.management.base import ImportCommand, get_organization
from provisioning.importers.skill import SKILL_FILE_NAME
from provisioning.importers.sources import DiskSource
from provisioning.publications import Publisher
from provisioning.publish import publish_file

MANIFEST_FILE_NAME = "app.manifest.yaml"


class Command(ImportCommand):
    help = "Publish a manifest, an OpenAPI document, an mcp.json or a skill folder to an organization."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("path", type=Path)
        parser.add_argument("--org", required=True)
        parser.add_argument("--server", default="", help="the server's code, if not the one that the file suggests")
        parser.add_argument("--address", default="", help="where the app listens; needed the first time")
        super().add_arguments(parser)

    def handle(
        self, *, path: Path, org: str, server: str, address: str, dry_run: bool, expect: str, **options: Any
    ) -> None:
        if path.is_dir():
            path /= MANIFEST_FILE_NAME if (path / MANIFEST_FILE_NAME).exists() else SKILL_FILE_NAME
        publisher = Publisher(get_organization(org).slug, dry_run=dry_run, expect=expect, progress=self.report_progress)
        changes = publish_file(publisher, DiskSource(path.parent), path.name, server=server, address=address)
        self.print_report(changes, dry_run=dry_run)
