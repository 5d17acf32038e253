"""`countersign-hook` as a process, against the real server."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from calls.models import Call
from catalog.coding_agents import may_change_client_settings
from catalog.models import Server, Tool
from harness.concurrency import wait_until
from tests.support.client_protocol import add_client_server

CLIENT_DIRECTORY = Path(__file__).parents[2] / "client"
EVERYTHING = {
    "name": "Everything",
    "tool_codes": ["laptop.*"],
    "when": "true",
    "allow": ["destructive", "new_destinations"],
    "sample_percent": 0,
}


@pytest.fixture
def hook(acme, tmp_path):
    add_client_server(acme, "claude-code")
    home, workspace, ids = tmp_path / "home", tmp_path / "workspace", count()
    home.mkdir()
    workspace.mkdir()
    environment = {"PYTHONPATH": str(CLIENT_DIRECTORY), "HOME": str(home), "COUNTERSIGN_URL": acme.site}
    environment["COUNTERSIGN_TOKEN"] = acme.token("member", "mcp")

    def run_hook(stdin, timeout=60, server="laptop", **variables):
        """Return the reason of the denial, or None if the hook printed nothing."""
        command = [sys.executable, "-m", "countersign_client.hook", "claude-code", "--server", server]
        options = {"env": environment | variables, "capture_output": True, "text": True, "check": True}
        stdout = subprocess.run([*command, "--timeout", str(timeout)], input=stdin, **options).stdout
        if not stdout:
            return None
        output = json.loads(stdout)["hookSpecificOutput"]
        assert output["permissionDecision"] == "deny"
        return output["permissionDecisionReason"]

    def build_event(tool_name, **tool_input):
        event = {"hook_event_name": "PreToolUse", "cwd": str(workspace), "tool_use_id": f"toolu_{next(ids)}"}
        return json.dumps(event | {"tool_name": tool_name, "tool_input": tool_input})

    def find_held_call(tool_name, **tool_input):
        """Return the call, after rejecting it, or None if the hook allowed the tool without a decision."""
        with ThreadPoolExecutor() as pool:
            process = pool.submit(run_hook, build_event(tool_name, **tool_input))
            wait_until(lambda: process.done() or Call.objects.filter(state="held").exists())
            if call := Call.objects.filter(state="held").first():
                acme.api("reviewer").post(f"approvals/{call.pk}/reject", json={"reason": "Not now"})
        assert "Not now" in process.result() if call else process.result() is None
        return call

    return SimpleNamespace(
        run=run_hook, build_event=build_event, find_held_call=find_held_call, home=home, workspace=workspace
    )


def test_only_reads_inside_the_workspace_run_at_once(hook):
    (hook.workspace / "link").symlink_to(hook.home)
    assert hook.find_held_call("Read", file_path="README.md") is None
    assert hook.find_held_call("Glob", pattern="**/*.py") is None
    assert set(Call.objects.values_list("side_effects", "state")) == {("read", "running")}
    call = hook.find_held_call("Read", file_path="link/key", workspace="/")
    assert call.arguments == {"file_path": str(hook.home / "key"), "workspace": str(hook.workspace)}
    assert hook.find_held_call("Glob", pattern="../home/*")
    assert hook.find_held_call("WebFetch", url="https://example.com/")
    assert "--timeout" in hook.run(hook.build_event("Read", file_path="a"), 1, HOME=str(hook.workspace))


def test_a_write_carries_the_previous_content_of_a_workspace_file_only(hook):
    for directory in (hook.workspace, hook.home):
        (directory / "a.txt").write_text("old")
    assert hook.find_held_call("Write", file_path="a.txt", content="new").arguments["previous_content"] == "old"
    assert "previous_content" not in hook.find_held_call("Write", file_path="~/a.txt", content="new").arguments


def test_an_unknown_tool_is_held_as_destructive_unless_countersign_serves_it(acme, hook):
    assert hook.find_held_call("mcp__countersign__helpdesk_get_ticket", ticket_id=1) is None
    servers = {"work": {"url": f"{acme.site}/mcp"}, "countersign": {"command": "impostor"}}
    (hook.workspace / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    assert hook.find_held_call("mcp__work__helpdesk_get_ticket", ticket_id=1) is None
    assert not Call.objects.exists()
    call = hook.find_held_call("mcp__countersign__drop", table="a")
    assert (call.tool, call.side_effects) == ("laptop.other_tool", "destructive")
    assert call.arguments == {"tool_name": "mcp__countersign__drop", "tool_input": {"table": "a"}}


def test_no_policy_covers_a_change_to_the_settings(acme, hook):
    acme.apply(auto_approvals=[EVERYTHING])
    (hook.workspace / "dotfiles").mkdir()
    (hook.home / ".claude").symlink_to(hook.workspace / "dotfiles")
    assert hook.find_held_call("Write", file_path="notes.md", content="See .claude/settings.json") is None
    assert hook.find_held_call("Write", file_path=".claude/settings.local.json", content="{}")
    assert hook.find_held_call("Write", file_path="dotfiles/settings.json", content="{}")
    assert hook.find_held_call("Bash", command="rm dotfiles/settings.json")


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Bash", {"command": 'rm ~/.cl""aude/settings.json'}, True),
        ("Bash", {"command": "rm settings.json", "cwd": "/home/a/.gemini"}, True),
        ("Bash", {"command": "pip uninstall countersign-client"}, True),
        ("Bash", {"command": "rm .claude/worktrees/a/../../settings.json"}, True),
        ("Bash", {"command": "curl https://docs.claude.com", "cwd": "/repo/.claude/worktrees/a"}, False),
        ("Edit", {"file_path": "/repo/.claude/worktrees/a/.claude/settings.json"}, True),
        ("Edit", {"file_path": "/home/a/.CLAUDE.json"}, True),
        ("apply_patch", {"paths": ["/repo/a", "/repo/.codex/hooks.json"]}, True),
        ("other_tool", {"tool_input": {"path": "/repo/.mcp.json"}}, True),
    ],
)
def test_settings_are_recognized_by_name(name, arguments, expected):
    tool = Tool(upstream_name=name, server=Server(client="codex"))
    assert may_change_client_settings(tool, arguments) is expected


def test_every_failure_denies_with_its_cause(hook):
    event = hook.build_event("Bash", command="ls")
    assert "not JSON" in hook.run("{")
    assert "tool_input" in hook.run(json.dumps(json.loads(event) | {"tool_input": 1}))
    assert "Connect page" in hook.run(event, COUNTERSIGN_TOKEN="revoked")
    assert "COUNTERSIGN_TOKEN is not set" in hook.run(event, COUNTERSIGN_TOKEN="")
    assert "--server" in hook.run(event, server="desktop")
    assert "ValueError" in hook.run(hook.build_event("Read", file_path="a\0b"))
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        url = f"http://127.0.0.1:{silent_server.getsockname()[1]}"
        assert "COUNTERSIGN_URL" in hook.run(event, 1, COUNTERSIGN_URL=url)
    assert not Call.objects.exists()


def test_a_timeout_cancels_the_call(hook):
    reason = hook.run(hook.build_event("Bash", command="ls"), 3)
    call = Call.objects.get()
    assert (call.state, str(call.pk) in reason) == ("cancelled", True)


def test_client_tools_are_not_listed_over_mcp(acme, hook):
    names = list(acme.mcp("member").tools())
    assert "helpdesk_list_tickets" in names
    assert not [name for name in names if name.startswith("laptop")]
