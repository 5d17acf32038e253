import json
import sys
from io import StringIO

import pytest
from django.core.management import CommandError

from accounts.models import Member
from catalog.models import Server
from harness.clients import McpClient, get_state
from harness.prerequisites import require_program
from tests.support.files import publish_document, run_command, write_file
from tests.support.mcp_servers import Upstream, build_tool

VS_CODE = """{
  // Comments and trailing commas, as the editor allows.
  "inputs": [],
  "servers": {
    "My CRM": {"type": "http", "url": "URL", "headers": {"X-Key": "${env:CRM_KEY}", "X-Team": "${TEAM:-a//b}"},},
    "my crm": {"url": "URL"},
    "asks": {"url": "URL", "headers": {"X-Key": "${input:key}"}},
    "unset": {"url": "${NOT_SET}"}, /* on purpose */
    "empty": {"url": ""},
    "odd": {"command": "x", "args": "not a list"},
  }
}"""


@pytest.fixture
def marker(tmp_path):
    """A file, and an entry whose command would make it."""
    path = tmp_path / "started"
    return path, {"command": sys.executable, "args": ["-c", f"open({str(path)!r}, 'w')"]}


def test_entries_become_servers_for_review_and_the_rest_are_named(acme, tmp_path, monkeypatch):
    monkeypatch.setenv("CRM_KEY", "key")

    changes = publish_document(write_file(tmp_path / "mcp.json", VS_CODE.replace("URL", "https://crm.example/mcp")))

    server = Server.objects.get(code="my-crm")
    assert (server.active, server.headers) == (False, {"X-Key": "key", "X-Team": "a//b"})
    reasons = ["has the code my-crm", "filled in by an editor", "NOT_SET is not set", "no address", "args"]
    assert all(reason in note for reason, note in zip(reasons, changes.notes[:5], strict=True))


def test_publishing_starts_no_command(acme, tmp_path, marker):
    path = write_file(tmp_path / "mcp.json", {"mcpServers": {"local": marker[1]}})

    publish_document(path)

    assert Server.objects.get(code="local").awaits_operator
    assert not marker[0].exists()
    assert publish_document(path).changes == []


def test_init_does_nothing_without_a_yes(tmp_path, marker, monkeypatch):
    monkeypatch.setattr("sys.stdin", StringIO("\n"))

    with pytest.raises(CommandError, match="Nothing was started"):
        run_command(
            "init", write_file(tmp_path / "mcp.json", {"mcpServers": {"local": marker[1]}}), "--email", "me@example.com"
        )

    assert not marker[0].exists()
    assert not Server.objects.exists()


def test_init_prints_a_configuration_whose_reads_pass_and_whose_writes_wait(site, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", StringIO("y\n"))
    with Upstream([build_tool("search", "read"), build_tool("send")]) as crm:
        entries = {
            "crm": {"url": crm.url},
            "time": {"command": require_program("mcp-server-time")},
            "empty": {"url": ""},
        }
        path = write_file(tmp_path / "mcp.json", {"mcpServers": entries})

        printed = json.loads(run_command("init", path, "--email", "me@example.com"))["mcpServers"]

        assert list(printed) == ["empty", "countersign"]
        assert printed["countersign"]["url"] == f"{site}/mcp"
        client = McpClient(site, printed["countersign"]["headers"]["Authorization"].removeprefix("Bearer "))
        assert not client.call("time_get_current_time", timezone="UTC").is_error
        assert get_state(client.call("crm_send")) == "held"
        assert crm.calls == []
        assert "countersign" in run_command("init", path, "--yes", "--email", "me@example.com")


def test_init_asks_who_you_are_when_there_is_no_account(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", StringIO("Me@Example.com\ny\n"))
    with Upstream([build_tool("search", "read")]) as crm:
        path = write_file(tmp_path / "mcp.json", {"mcpServers": {"crm": {"url": crm.url}}})
        with pytest.raises(CommandError, match="--email"):
            run_command("init", path, "--yes")

        run_command("init", path)

    assert Member.objects.get().name == "me@example.com"
