from typing import Any

from django.core.management import CommandParser

from accounts.actions.members import get_active_member
from accounts.actions.tokens import issue_token
from accounts.models import TokenScope
from console.management.base import ConsoleCommand, get_organization


class Command(ConsoleCommand):
    help = "Print a new bearer token for a member or a service account."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", help="a member's email address, or a service account's name")
        parser.add_argument("--org", required=True)
        parser.add_argument("--scope", required=True, choices=TokenScope.values)
        parser.add_argument("--label", default="Command line", help="what the console calls this token")

    def handle(self, *, name: str, org: str, scope: str, label: str, **options: Any) -> None:
        member = get_active_member(get_organization(org), name)
        self.stdout.write(issue_token(member, TokenScope(scope), label=label, by=None))
