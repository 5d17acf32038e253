from typing import Any

from django.core.management import CommandError

from console.management.base import ConsoleCommand
from console.tasks import run_tick


class Command(ConsoleCommand):
    help = "Make one pass of the scheduler and the sweep."

    def handle(self, **options: Any) -> None:
        if not run_tick():
            raise CommandError("Part of the pass failed; the log above says which.")
