import sys
from typing import Any

from catalog.models import Server
from console.management.base import ConsoleCommand
from console.operations.health import run_health_checks


class Command(ConsoleCommand):
    help = "Check the database, the broker, the workers, the scheduler and the servers. Exits with 1 if one is down."

    def handle(self, **options: Any) -> None:
        checks = list(run_health_checks(Server.objects.all()))
        width = max(len(check.name) for check in checks)
        for check in checks:
            self.stdout.write(f"{'ok' if check.ok else 'DOWN':<5} {check.name:<{width}}  {check.detail}")
        if not all(check.ok for check in checks):
            sys.exit(1)
