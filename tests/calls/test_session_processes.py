"""Upstream sessions in an install of real processes, with the real Playwright MCP server among the servers."""

import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from starlette.requests import Request
from starlette.responses import HTMLResponse

from harness.bank import issue_tokens
from harness.clients import McpClient, create_rest_client, get_text
from harness.concurrency import wait_until
from harness.prerequisites import require_program
from harness.servers import find_free_port, serve_asgi
from harness.services import Redis
from tests.support import stateful_server
from tests.support.mcp_servers import build_sections

pytestmark = [pytest.mark.both_databases, pytest.mark.timeout(300)]


@pytest.fixture
def broker():
    with Redis() as server:
        yield server


def create_clients(install):
    scopes = (("member", "mcp"), ("admin", "mcp"), ("reviewer", "api"))
    alice, bob, reviewer = issue_tokens(install, *(("acme", who, scope) for who, scope in scopes))
    return SimpleNamespace(
        alice=McpClient(install.url, alice),
        bob=McpClient(install.url, bob),
        reviewer=create_rest_client(install.url, reviewer),
    )


def wait_for_state(clients, call_id, *states):
    def get_call():
        call = clients.reviewer.get(f"calls/{call_id}").json()
        return call["state"] in states and call

    return wait_until(get_call, 90)


def approve_call(clients, call_id):
    clients.reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
    return wait_for_state(clients, call_id, "succeeded", "failed", "unknown", "refused", "held")


@pytest.mark.parametrize("deployment", ["embedded", "separate worker"])
def test_members_never_see_each_others_page_or_cookie_in_playwright(install, tmp_path, deployment):
    cookies_by_path = {}

    async def website(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope)
            cookies_by_path[request.url.path] = request.cookies
            response = HTMLResponse(f"<h1>Page {request.url.path}</h1>")
            if request.url.path == "/alice-login":
                response.set_cookie("user", "alice")
            await response(scope, receive, send)

    with ExitStack() as stack:
        url = stack.enter_context(serve_asgi(website))
        command = [require_program("playwright-mcp"), "--headless", "--isolated", "--no-sandbox"]
        command += ["--executable-path", require_program("chromium-headless-shell"), "--allowed-origins", url]
        server = {"command": command, "cwd": str(tmp_path), "env": {"HOME": str(tmp_path)}, "timeout": "90s"}
        install.env["REDIS_URL"] = stack.enter_context(Redis()).url if deployment == "separate worker" else ""
        install.apply({"org": "acme", **build_sections("browser", **server)})
        install.start()
        clients = create_clients(install)

        def navigate_to(client, path):
            call_id = client.ask("browser_browser_navigate", url=url + path)
            assert approve_call(clients, call_id)["state"] == "succeeded"

        def take_snapshot(client):
            return get_text(client.call("browser_browser_snapshot"))

        # With a separate worker, Alice's session starts in the worker and Bob's in the web process.
        navigate_to(clients.alice, "/alice-login")
        assert "alice" not in take_snapshot(clients.bob)
        navigate_to(clients.bob, "/bob-home")
        assert "Page /alice-login" in take_snapshot(clients.alice)
        navigate_to(clients.alice, "/alice-inbox")
        assert "Page /bob-home" in take_snapshot(clients.bob)
        assert (cookies_by_path["/bob-home"], cookies_by_path["/alice-inbox"]) == ({}, {"user": "alice"})


def test_a_session_serves_every_process_until_its_owner_dies(install, broker, tmp_path):
    install.env |= {"REDIS_URL": broker.url, "COUNTERSIGN_LEASE_SECONDS": "6"}
    command = [sys.executable, "-S", stateful_server.__file__]
    install.apply({"org": "acme", **build_sections("db", command=command, cwd=str(tmp_path))})
    install.start()
    clients, port, truncated = create_clients(install), find_free_port(), tmp_path / "truncated"
    owner = install.start_web("serve", "--no-worker", port=port)
    McpClient(f"http://127.0.0.1:{port}", clients.alice.token).call("db_use", database="staging")

    assert json.loads(get_text(clients.alice.call("db_current")))["database"] == "staging"
    assert approve_call(clients, clients.alice.ask("db_truncate", table="a"))["state"] == "succeeded"

    waiting_id, approved_id = (clients.alice.ask("db_truncate", table=table) for table in "bc")
    running_id = clients.alice.ask("db_truncate", seconds=60)
    clients.reviewer.post(f"approvals/{running_id}/approve").raise_for_status()
    wait_until(lambda: truncated.read_text() == "staging\n" * 2)
    install.kill(owner)

    # The answer is 409 if the owner's lease has already expired. Otherwise the approved call returns to `held`.
    assert clients.reviewer.post(f"approvals/{approved_id}/approve").status_code in (200, 409)
    assert "session with db was lost" in wait_for_state(clients, approved_id, "held")["reason"]
    assert "session with db was lost" in wait_for_state(clients, waiting_id, "held")["reason"]
    wait_for_state(clients, running_id, "unknown")
    assert truncated.read_text() == "staging\n" * 2


def test_a_session_is_reachable_while_redis_is_down(install, tmp_path):
    install.env["REDIS_URL"] = f"redis://127.0.0.1:{find_free_port()}/0"
    command = [sys.executable, "-S", stateful_server.__file__]
    install.apply({"org": "acme", **build_sections("db", "auto", command=command, cwd=str(tmp_path))})
    install.start_web("serve", "--no-worker")
    clients, port = create_clients(install), find_free_port()
    install.start_web("serve", "--no-worker", port=port)

    clients.alice.call("db_use", database="staging")
    McpClient(f"http://127.0.0.1:{port}", clients.alice.token).call("db_truncate")

    assert (tmp_path / "truncated").read_text() == "staging\n"
