"""The installed product, away from the checkout. PYTHONS lists the interpreters to try, separated by spaces."""

import os
import re
import secrets
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from harness.clients import get_state
from harness.concurrency import wait_until
from harness.install import Install, is_responding
from harness.organization import Org
from harness.prerequisites import ROOT, require_present
from harness.servers import create_helpdesk, serve_asgi
from tests.console.test_demo import (
    test_a_reviewer_approves_a_reply_that_appears_once_in_the_helpdesk,
    test_an_admin_enables_an_agent_and_opts_in,
    test_an_operator_clears_the_mismatch,
)
from tests.release.conftest import create_virtualenv

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("python", os.environ.get("PYTHONS", sys.executable).split())
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_does_the_main_job(tmp_path, wheel, page, python, origin):
    bin_directory = create_virtualenv(tmp_path / "venv", wheel if origin == "wheel" else f"git+{ROOT.as_uri()}", python)
    demo = Install(tmp_path / "elsewhere")
    demo.launch = subprocess.Popen
    demo.program, demo.cwd = [str(bin_directory / "python"), str(bin_directory / "countersign")], demo.folder
    try:
        demo.start_web("demo")
        wait_until(lambda: "The demo is ready" in demo.output(), 120)
        for step in (
            test_a_reviewer_approves_a_reply_that_appears_once_in_the_helpdesk,
            test_an_admin_enables_an_agent_and_opts_in,
            test_an_operator_clears_the_mismatch,
        ):
            page.goto("about:blank")  # a page that refreshes itself would go to the sign-in page on its own
            page.context.clear_cookies()
            step(demo, page)
    finally:
        demo.kill()


@pytest.mark.unmigrated
def test_the_compose_files_commands_work_as_plain_processes(tmp_path, wheel, install):
    require_present(install.env["REDIS_URL"], "this needs DATABASE_URL and REDIS_URL")
    bin_directory = create_virtualenv(tmp_path / "venv", wheel)
    services = YAML(typ="safe").load(ROOT / "compose.yaml")["services"]
    install.env["COUNTERSIGN_SECRET_KEYS"] = secrets.token_hex(32)
    for name in ("web", "worker", "beat"):
        # Each has its own data directory, as each container does. A container's own interfaces become loopback.
        program, *args = (re.sub(r"^0\.0\.0\.0$", "127.0.0.1", argument) for argument in services[name]["command"])
        args += ["--port", str(install.port)] * (name == "web")
        env = install.env | {"COUNTERSIGN_DATA_DIR": str(tmp_path / name)}
        install.processes.append(subprocess.Popen([bin_directory / program, *args], cwd=tmp_path, env=env))
    wait_until(lambda: is_responding(f"{install.url}/readyz"), 120)

    helpdesk = create_helpdesk(install.url)
    with serve_asgi(helpdesk.app) as address:
        install.apply(Org.standard("acme", address))
        client = install.mcp("support")
        call_id = client.ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
        install.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()
        assert get_state(client.call("countersign_get_call", id=call_id)) == "succeeded"
        wait_until(lambda: install.command("doctor", check=False).returncode == 0, 60)
