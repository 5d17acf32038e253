import json
import sys
from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from accounts.actions.organizations import needs_first_account
from catalog.models import Server
from console.management.base import ImportCommand
from core.documents import Document
from core.exceptions import UserFacingError
from provisioning.importers.client_config import read_client_config
from provisioning.importers.file_kinds import FileKind, require_file_kind
from provisioning.importers.sources import DiskSource, read_document
from provisioning.local_setup import get_default_org_slug, get_host_operator_email, set_up_local_servers
from provisioning.organization_file import OrganizationFile
from provisioning.reports import ChangeReport, escape_control_characters


class Command(ImportCommand):
    help = "Put the servers of a client's mcp.json behind approvals, and print the configuration that replaces them."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path)
        parser.add_argument("--org", help="the organization, if there are several; a new one is made")
        parser.add_argument("--email", help="who you are; by default the host's operator")
        parser.add_argument("--yes", action="store_true", help="do not ask before starting the file's commands")
        parser.add_argument("--expect", default="", metavar="DIGEST", help="confirm a change that loosens approvals")

    def handle(self, *, file: Path, org: str | None, email: str | None, yes: bool, **options: Any) -> None:
        file_source = DiskSource(file.parent)
        document = read_document(file_source, file.name)
        require_file_kind(document, FileKind.CLIENT)
        email = (
            email
            or get_host_operator_email()
            or ("" if yes else self.prompt_user("The email address to sign in with:"))
        )
        if not email:
            raise UserFacingError(
                "There is no account yet. Say who will approve the writes, with --email.", code="email_required"
            )
        arguments = {"org": org or get_default_org_slug(), "members": [{"email": email}]}
        validated = Document("The command line", json.dumps(arguments)).parse(OrganizationFile)
        imported = read_client_config(document, file_source)
        for code, values in imported.values.items():
            self.write_message(
                escape_control_characters(
                    f"{code}: {'start' if 'command' in values else 'connect to'} {Server(**values).location}"
                )
            )
        if imported.values and not yes and not self.confirm_start():
            raise UserFacingError("Nothing was started or changed.", code="not_confirmed")
        result = set_up_local_servers(
            document, imported, org=validated.org, email=validated.members[0].name, progress=self.report_progress
        )
        self.write_message(ChangeReport.from_change_set(result.changes, dry_run=False).as_text())
        self.write_message(
            f"Reads now pass, and writes wait for {result.member} to approve them. Run `countersign serve`."
        )
        if needs_first_account():
            self.write_message(f"It prints a link for your account: make that as {result.member}.")
        self.write_message(f"Then put this in place of the servers in {file}:")
        self.stdout.write(json.dumps(result.configuration, indent=2))

    def confirm_start(self) -> bool:
        return self.prompt_user("Do that now, and accept their tools as they are? [y/N]").lower() in ("y", "yes")

    def prompt_user(self, question: str) -> str:
        self.write_message(f"{question} ", ending="")
        self.stderr.flush()
        return sys.stdin.readline().strip()
