"""An install that release 0.1.0 populated and the current code serves, with the upstream servers that both use."""

import io
import json
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.requests import Request
from starlette.responses import Response

from harness.clients import McpClient, create_rest_client
from harness.install import Install
from harness.prerequisites import ROOT, require_present, require_program
from harness.servers import create_helpdesk, serve_asgi
from tests.support.mcp_servers import Upstream, build_tool
from tests.support.oauth_upstream import ProtectedUpstream
from tests.support.provider import Provider, script_text, script_tool_calls

RELEASE_COMMIT = "c63fa99"
POPULATE_SCRIPT = Path(__file__).parent / "release_0_1_0/populate.py"
PASSWORD_SCHEMA = {"type": "object", "properties": {"password": {"type": "string", "writeOnly": True}}}


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    archive = subprocess.run([require_program("git"), "archive", RELEASE_COMMIT], cwd=ROOT, capture_output=True)
    require_present(
        archive.returncode == 0, f"commit {RELEASE_COMMIT} is not in the git history: {archive.stderr.decode()}"
    )
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(directory)
    return directory


def get_model_turn(request):
    """Request one reply if that tool is offered and has no result yet; otherwise answer with text."""
    has_result = any(message["role"] == "tool" for message in request.body["messages"])
    if "helpdesk_reply_to_ticket" in request.tools and not has_result:
        return script_tool_calls("helpdesk_reply_to_ticket", ticket_id=1, body="From the model")
    return script_text("Model output")


async def fail_charge(scope, receive, send):
    """Answer `charge` with HTTP 502, which leaves its outcome unknown."""
    is_charge = Request(scope).headers.get("mcp-name") == "charge"
    if is_charge:
        await Response(status_code=502)(scope, receive, send)
    return is_charge


def start_upstreams(stack, site_url):
    crm_tools = [build_tool("add_note"), build_tool("charge"), build_tool("set_password", inputSchema=PASSWORD_SCHEMA)]
    upstreams = SimpleNamespace(
        helpdesk=create_helpdesk(site_url),
        crm=stack.enter_context(Upstream(crm_tools)),
        drive=stack.enter_context(ProtectedUpstream([build_tool("search", "read")])),
        provider=Provider(),
        webhook_requests=[],
    )

    async def receive_webhook(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            upstreams.webhook_requests.append((await request.body(), dict(request.headers)))
            await Response(status_code=204)(scope, receive, send)

    upstreams.crm.in_front = fail_charge
    upstreams.provider.script(get_model_turn)
    upstreams.urls = {
        "helpdesk": stack.enter_context(serve_asgi(upstreams.helpdesk.app)),
        "crm": upstreams.crm.url,
        "drive": upstreams.drive.url,
        "provider": stack.enter_context(serve_asgi(upstreams.provider.app)) + "/v1",
        "webhook": stack.enter_context(serve_asgi(receive_webhook)),
    }
    return upstreams


def populate_install(install, release_directory, urls, backup_path):
    """Run the populate script in the release's source tree. For a backup, it uses an SQLite install of its own."""
    input_path, output_path = install.folder / "input.json", install.folder / "output.json"
    input_path.write_text(json.dumps({"port": install.port, "urls": urls, "backup_path": backup_path}))
    env = install.env | {"PYTHONPATH": str(release_directory), "REDIS_URL": ""}
    if backup_path:
        env |= {"COUNTERSIGN_DATA_DIR": str(install.folder / "source"), "DATABASE_URL": ""}
    command = [sys.executable, POPULATE_SCRIPT, input_path, output_path]
    process = subprocess.run(command, cwd=release_directory, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return json.loads(output_path.read_text())


@pytest.fixture(scope="module", params=["in_place", "restored"])
def upgraded(request, release_directory, tmp_path_factory):
    """The upgraded install. `recorded` is the output of the populate script, and `responses` its routes read again."""
    with ExitStack() as stack:
        install = stack.enter_context(Install.create(tmp_path_factory.mktemp(request.param)))
        upstreams = start_upstreams(stack, install.url)
        backup_path = str(install.folder / "backup.tar.gz") if request.param == "restored" else None
        recorded = populate_install(install, release_directory, upstreams.urls, backup_path)
        upstreams.crm.in_front = None
        if backup_path:
            install.command("restore", backup_path)
        install.start()
        api = {
            name: stack.enter_context(create_rest_client(install.url, token))
            for name, token in recorded["tokens"]["api"].items()
        }
        yield SimpleNamespace(
            install=install,
            is_restored=bool(backup_path),
            recorded=recorded,
            responses={path: api["admin"].get(path).raise_for_status().json() for path in recorded["responses"]},
            api=api,
            mcp={name: McpClient(install.url, token) for name, token in recorded["tokens"]["mcp"].items()},
            **vars(upstreams),
        )
        install.kill()  # before the upstream servers stop
