import json
import sys
from typing import Any

from django.core.management import CommandParser
from django.utils.timesince import timesince

from console.management.base import ConsoleCommand, get_organization
from schedules.api.findings import FindingOut
from schedules.findings import refresh_findings
from schedules.models import Finding


class Command(ConsoleCommand):
    help = "Print the open findings, and exit with 1 if there are any."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--org", required=True)
        parser.add_argument("--json", action="store_true", dest="as_json")

    def handle(self, *, org: str, as_json: bool, **options: Any) -> None:
        organization = get_organization(org)
        refresh_findings(organization)
        findings = list(
            Finding.objects.filter_open()
            .filter(org=organization)
            .select_related("standing_agent", "external_schedule", "owner")
            .order_by("id")
        )
        if as_json:
            items = [FindingOut.from_orm(finding).model_dump(mode="json") for finding in findings]
            self.stdout.write(json.dumps({"items": items}, indent=2))
        else:
            lines = [
                f"{finding.kind}  {finding.subject}  (open {timesince(finding.opened_at)})\n  {finding.detail}"
                for finding in findings
            ]
            self.stdout.write("\n".join(lines) or "No open findings.")
        if findings:
            sys.exit(1)
