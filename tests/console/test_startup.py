"""What a process does with its settings when it starts."""

import json
import secrets
import subprocess

import httpx2
import pytest

from harness.concurrency import run_concurrently

pytestmark = pytest.mark.both_databases


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("COUNTERSIGN_URL", "http://countersign.example.com", "it has to be https"),
        ("COUNTERSIGN_SECRET_KEYS", "hunter2", "needs at least 50 random characters"),
        ("COUNTERSIGN_MAX_TOOLS", "many", "COUNTERSIGN_MAX_TOOLS is 'many'"),
        ("COUNTERSIGN_OPEN_ADDRESSES", "127.0.0.1:9", "should look like https://"),
        ("COUNTERSIGN_OIDC_ISSUER", "http://127.0.0.1:9", "COUNTERSIGN_OIDC_CLIENT_ID is not set"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(install, name, value, message):
    install.env[name] = value

    stopped = install.command("tick", check=False)

    assert stopped.returncode
    assert message in stopped.stderr
    assert "Traceback" not in stopped.stderr


def test_a_command_that_calls_no_tool_does_not_load_the_mcp_sdk(install):
    install.launch, install.env["PYTHONPROFILEIMPORTTIME"] = subprocess.Popen, "1"

    output = install.command("token", "nobody", "--org", "acme", "--scope", "api", check=False).stderr

    assert "There is no organization" in output and "accounts.models" in output
    assert "mcp_types" not in output


@pytest.mark.unmigrated
def test_processes_that_start_together_migrate_once_and_one_with_other_keys_is_stopped(install):
    assert [done.returncode for done in run_concurrently(*[lambda: install.command("tick")] * 2)] == [0, 0]
    assert (install.folder / "data/secret-keys").stat().st_mode & 0o777 == 0o600

    install.env["COUNTERSIGN_SECRET_KEYS"] = secrets.token_hex(32)

    assert install.start_worker().wait(90) == 1
    assert "are not the ones that this database was made with" in install.output()


def test_a_public_address_hardens_the_site_behind_a_proxy(install):
    install.env |= {"COUNTERSIGN_URL": " https://Countersign.example.com/ ", "COUNTERSIGN_METRICS_TOKEN": "scrape"}
    install.command("check", "--deploy", "--fail-level", "WARNING")
    install.start_web("serve", "--no-worker")
    proxy = httpx2.Client(base_url=install.url, headers={"Host": "countersign.example.com"}, trust_env=False)

    page = proxy.get("/accounts/login/")
    assert page.status_code == 200
    assert "max-age=31536000" in page.headers["Strict-Transport-Security"]
    assert "Secure" in page.headers["Set-Cookie"]
    assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
    plain = proxy.get("/", headers={"X-Forwarded-Proto": "http"})
    assert plain.headers["Location"] == "https://countersign.example.com/"
    elsewhere = proxy.get("/accounts/login/", headers={"Host": "other.example.com"})
    assert (elsewhere.status_code, "set COUNTERSIGN_URL" in elsewhere.text) == (400, True)
    elsewhere = proxy.post("/accounts/login/", headers={"Origin": "https://other.example.com"})
    assert (elsewhere.status_code, "set COUNTERSIGN_URL" in elsewhere.text) == (403, True)
    assert proxy.get("/readyz", headers={"Host": "a-probe"}).status_code == 200
    assert proxy.get("/metrics").status_code == 401
    assert "countersign_workers 0.0" in proxy.get("/metrics", headers={"Authorization": "Bearer scrape"}).text
    logged = [json.loads(line) for line in install.output().splitlines() if line.startswith("{")]
    assert "other.example.com" in logged[0]["message"]


def test_a_command_writes_utf8_whatever_the_system_would(install):
    install.apply({"org": "acme", "name": "Café 東京"})
    install.launch, install.env["PYTHONIOENCODING"] = subprocess.Popen, "cp1252"  # as a pipe on Windows

    assert "name: Café 東京" in install.command("export", "--org", "acme").stdout
