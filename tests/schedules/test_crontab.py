import re
import stat
import subprocess

import pytest

CRONTAB = '#!/bin/sh\nif [ "$1" = -l ]; then cat "$0.table"; else cp "$1" "$0.table"; fi\n'
UNRELATED_ENTRIES = "0 4 * * * /bin/true\n"


@pytest.fixture
def crontab_file(install):
    """Install a fake `crontab` program, and return the file in which it stores its entries."""
    program, crontab_file = install.folder / "crontab", install.folder / "crontab.table"
    program.write_text(CRONTAB)
    program.chmod(0o700)
    crontab_file.write_text(UNRELATED_ENTRIES)
    install.env["COUNTERSIGN_CRONTAB"] = str(program)
    return crontab_file


def run_as_cron(crontab_file):
    command = crontab_file.read_text().splitlines()[-1].removeprefix("* * * * * ")
    return subprocess.run(["/bin/sh", "-c", command], env={}, cwd="/", capture_output=True, text=True)


def test_the_entry_ticks_without_an_environment_and_a_stale_one_is_replaced(install, crontab_file):
    install.command("crontab", "add")
    entry = crontab_file.read_text()
    crontab_file.write_text(re.sub(r"run \w+", "run 0123", entry))
    stale = run_as_cron(crontab_file)
    assert stale.returncode == 2
    assert "crontab add" in stale.stderr

    install.command("crontab", "add")
    assert crontab_file.read_text() == entry
    assert run_as_cron(crontab_file).returncode == 0

    count = "from schedules.models import Heartbeat; print(Heartbeat.objects.count())"
    assert install.command("shell", "-v0", "-c", count).stdout.strip() == "1"
    assert stat.S_IMODE((install.folder / "data/cron.sh").stat().st_mode) == 0o600
    install.command("crontab", "remove")
    assert crontab_file.read_text() == UNRELATED_ENTRIES
