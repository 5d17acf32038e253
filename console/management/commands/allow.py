import sys
from typing import Any

from django.core.management import CommandParser

from catalog.actions.servers import allow_server
from catalog.models import Server
from catalog.sync import check_server
from console.management.base import ConsoleCommand, get_organization
from core.exceptions import UserFacingError


class Command(ConsoleCommand):
    help = "As the host's operator, let a server's local command start, or open its private address."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("code", help="the server's code")
        parser.add_argument("--org", required=True)
        parser.add_argument("--yes", action="store_true", help="do not ask")

    def handle(self, *, code: str, org: str, yes: bool, **options: Any) -> None:
        servers = Server.objects.filter(org=get_organization(org)).exclude(kind=Server.Kind.BUILT_IN)
        server = servers.filter(code=code.strip().lower()).first()
        if server is None:
            raise UserFacingError(
                f"There is no server {code!r}. Servers: {', '.join(map(str, servers)) or 'none'}.",
                code="server_not_found",
            )
        fingerprint = server.fingerprint
        if server.kind == Server.Kind.LOCAL:  # as literals, so that no control character can hide a part
            self.stdout.write(f"{server.code} would run on this host, as the user that runs Countersign:")
            self.stdout.write(f"  command    {server.location!r}\n  folder     {server.cwd or '/'!r}")
            self.stdout.write(f"  variables  {list(server.env) or 'none'}")
        else:
            self.stdout.write(f"{server.code} would reach {server.address!r}, even if that is a private address.")
        if not yes:
            self.stdout.write("Allow it? [y/N] ", ending="")
            self.stdout.flush()
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise UserFacingError(f"{server.code} was not allowed. Answer y, or pass --yes.", code="not_confirmed")
        allow_server(server, by=None, seen=fingerprint)
        self.stdout.write(f"{server.code} is allowed." + ("" if server.active else " An admin can now activate it."))
        if server.active:
            self.report_progress(f"Checking {server.code}")
            self.stdout.write(f"It {check_server(server)}. An admin can accept what waits on its page.")
