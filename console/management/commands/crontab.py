import os
import re
import shlex
import shutil
import sys
from typing import Any

from django.conf import settings
from django.core.management import CommandParser

from console.management.base import ConsoleCommand
from core.exceptions import UserFacingError

PRESERVED_VARIABLES = re.compile(
    r"COUNTERSIGN_\w+|DATABASE_URL|REDIS_URL|EMAIL_\w+|PG[A-Z]+|SSL_CERT_\w+|(?i:\w+_proxy)|PATH"
)


class Command(ConsoleCommand):
    help = "Have the host's cron run `tick` every minute (add), stop it (remove), or print the entry (show)."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["add", "show", "remove", "run"])
        parser.add_argument("job", nargs="?", help="What the entry passes to `run`.")

    def handle(self, *, action: str, job: str | None, **options: Any) -> None:
        if action == "run":
            try:
                _open_crontab().run_job(job)
            except RuntimeError as error:
                raise UserFacingError(
                    "This cron entry is out of date. Run `crontab add` again.", code="cron_entry_outdated"
                ) from error
            return
        if not shutil.which(settings.CRONTAB_EXECUTABLE):
            raise UserFacingError(
                f"There is no program {settings.CRONTAB_EXECUTABLE}. Install cron, or use Celery beat.",
                code="crontab_not_found",
            )
        if action != "show":
            _update_crontab(add=action == "add")
        with _open_crontab(readonly=True) as crontab:
            entries = [line for line in crontab.crontab_lines if line.rstrip().endswith(_get_entry_comment())]
        if action != "show" and bool(entries) != (action == "add"):
            raise UserFacingError(
                f"{settings.CRONTAB_EXECUTABLE} did not take the change; its own message above says why.",
                code="crontab_update_failed",
            )
        self.stdout.write("".join(entries) or "This install has no cron entry.")


def _update_crontab(*, add: bool) -> None:
    script = settings.DATA_DIR / "cron.sh"
    if re.search(r"[%#\n]", str(script)):
        raise UserFacingError(
            f"Cron cannot name {script}, because of the % or # in it. Use another data folder.",
            code="invalid_data_directory",
        )
    script.unlink(missing_ok=True)
    if add:
        # Cron provides no environment, and the database password must not be stored in the crontab.
        script.touch(mode=0o600)
        script.write_text(_build_script())
    with _open_crontab() as crontab:
        crontab.settings.PYTHON_EXECUTABLE, crontab.settings.DJANGO_MANAGE_PATH = "/bin/sh", shlex.quote(str(script))
        crontab.remove_jobs()
        if add:
            crontab.add_jobs()


def _build_script() -> str:
    variables = {name: value for name, value in os.environ.items() if PRESERVED_VARIABLES.fullmatch(name)}
    variables["COUNTERSIGN_DATA_DIR"] = str(settings.DATA_DIR)
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in sorted(variables.items()))
    command = shlex.join([sys.executable, "-c", "from console.cli import main; main()"])
    return f'{exports}cd {shlex.quote(str(settings.PACKAGE_DIR.parent))} && exec {command} "$@"\n'


def _get_entry_comment() -> str:
    """Return the comment that identifies this install's entry among those of the same user's other installs."""
    return f"countersign {settings.DATA_DIR}"


def _open_crontab(*, readonly: bool = False) -> Any:
    from django_crontab.crontab import Crontab  # it needs fcntl, which the rest of Countersign does not

    # At a higher verbosity django-crontab raises on an unknown entry instead of replacing it.
    crontab = Crontab(verbosity=0, readonly=readonly)
    crontab.settings.CRONTAB_COMMENT = _get_entry_comment()
    return crontab
