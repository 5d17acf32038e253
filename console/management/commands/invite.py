from typing import Any

from django.core.management import CommandParser
from django.db import transaction

from accounts.actions.invitations import create_invitation, reset_account
from console.management.base import ConsoleCommand, get_organization


class Command(ConsoleCommand):
    help = "Print a link that works once, with which a person joins an organization or sets a new password."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("email")
        parser.add_argument("--org", required=True)
        parser.add_argument("--role", action="append", default=[], help="a role to give them; can be repeated")
        parser.add_argument(
            "--reset",
            action="store_true",
            help="first take away their password, their second factor and their tie to the identity provider",
        )

    def handle(self, *, email: str, org: str, role: list[str], reset: bool, **options: Any) -> None:
        with transaction.atomic():
            invited = create_invitation(get_organization(org), email, role, by=None)
            if reset:
                reset_account(invited.invitation.email)
        self.stdout.write(invited.link or "")
