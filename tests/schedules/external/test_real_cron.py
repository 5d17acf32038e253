"""Debian's cron fires a wrapped job, in a mount namespace that hides the host's crontabs from it."""

import os
import shlex
import subprocess
import sys
from datetime import timedelta

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from harness.concurrency import wait_until
from harness.prerequisites import ROOT, require_program
from schedules.models import ExternalRun, Finding

CLIENT = [sys.executable, "-m", "countersign_client"]
# Cron's paths are fixed at compile time. Empty mounts replace its spool, its system crontabs and its pid file.
START_CRON = """
mount -t tmpfs none /run && mount -t tmpfs none /var/spool/cron && mount --bind "$1" /etc/cron.d &&
{ [ ! -e /etc/crontab ] || mount --bind "$2" /etc/crontab; } && exec "$3" -f
"""


@pytest.fixture
def start_cron(tmp_path):
    cron, unshare, processes = require_program("cron"), require_program("unshare"), []
    if os.geteuid() or subprocess.run([unshare, "--mount", "true"], check=False).returncode:
        pytest.skip("cron needs root and a private mount namespace")
    (empty_file := tmp_path / "empty").touch()

    def start_process(directory):
        command = [unshare, "--mount", "sh", "-c", START_CRON, "sh", directory, empty_file, cron]
        processes.append(subprocess.Popen(command, env={"PATH": os.environ["PATH"], "TZ": "UTC"}))

    yield start_process
    for process in processes:
        process.terminate()
        process.wait()


@pytest.mark.timeout(240)
def test_mismatch_of_a_real_crontab_is_shown_and_closes_after_it_is_corrected(acme, start_cron, page, tmp_path):
    # The entry lists two minutes, in case cron starts just after the first. Neither is a declared time.
    now = timezone.now()
    minutes = ",".join(str((now + timedelta(minutes=count)).minute) for count in (1, 2))
    declared = f"{(now.minute + 30) % 60} * * * *"
    acme.apply(external_schedules=[{"code": "export", "schedule": declared}])
    environment = {
        "PYTHONPATH": str(ROOT / "client"),
        "COUNTERSIGN_URL": acme.site,
        "COUNTERSIGN_TOKEN": acme.token("operator", "api"),
    }
    (directory := tmp_path / "cron.d").mkdir(mode=0o755)
    crontab = directory / "export"
    variables = "".join(f"{name}={value}\n" for name, value in environment.items())
    crontab.write_text(f'MAILTO=""\n{variables}{minutes} * * * * root {shlex.join(CLIENT)} run export -- true\n')
    crontab.chmod(0o644)
    scan = [*CLIENT, "scan", "crontab", directory, "--timezone", "UTC", "--daemon", "debian"]
    start_cron(directory)
    subprocess.run(scan, env=environment, check=True)

    wait_until(ExternalRun.objects.filter(exit_status=0, has_start=True).exists, 130)
    acme.sign_in(page, "operator", "/standing-agents/")
    page.get_by_role("link", name="Reconcile").click()

    times = page.get_by_role("definition")
    expect(times.nth(0)).to_contain_text(declared)
    expect(times.nth(1)).to_contain_text(f"{minutes} * * * *")
    expect(times.nth(2)).to_contain_text(f"{ExternalRun.objects.earliest('at').at:%H:%M} UTC")
    expect(page.get_by_role("heading", name=f"{crontab}:5")).to_be_visible()
    current, replacement = (page.locator("section pre").nth(index).inner_text() for index in (0, 1))
    assert Finding.objects.filter_open().get().kind == "schedule_mismatch"

    crontab.write_text(crontab.read_text().replace(current, replacement))
    subprocess.run(scan, env=environment, check=True)

    assert not Finding.objects.filter_open().exists()
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_contain_text("As declared")
