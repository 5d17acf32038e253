"""An approved write against the reference git MCP server, with every component in its own process."""

import json
import subprocess

import psutil
import pytest

from harness.clients import get_text
from harness.concurrency import wait_until
from harness.prerequisites import require_program

pytestmark = pytest.mark.both_databases


def test_a_commit_is_made_once_and_only_after_approval(install, tmp_path):
    repo = tmp_path / "repo"

    def run_git(*args):
        return subprocess.run(["git", "-C", repo, *args], check=True, capture_output=True, text=True).stdout

    def run_inspector(*args):
        header = f"Authorization: Bearer {client.token}"
        command = [require_program("mcp-inspector"), "--cli", client.url, "--transport", "http", "--header", header]
        return json.loads(subprocess.run([*command, *args], check=True, capture_output=True).stdout)

    require_program("mcp-inspector")
    repo.mkdir()
    run_git("init")
    run_git("-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "--allow-empty", "-m", "First")
    (repo / "notes.txt").write_text("notes")
    run_git("add", "notes.txt")
    install.apply(
        {
            "org": "acme",
            "servers": [{"code": "git", "command": [require_program("mcp-server-git"), "--repository", str(repo)]}],
            "agents": [{"code": "release.helper", "tool_codes": ["git.*"], "expose_to_mcp": True}],
            "grants": [{"agent": "release.helper", "allowed_tool_codes": ["git/git_status", "git.git_commit"]}],
            "members": [{"email": "dev@example.com", "roles": ["reviewer"], "agents": ["release.helper"]}],
        }
    )
    web = install.start()
    client, api = install.mcp("dev"), install.api("dev")

    granted = {"git_git_status", "git_git_commit", "countersign_get_call"}
    assert client.tools().keys() == granted
    assert {tool["name"] for tool in run_inspector("--method", "tools/list")["tools"]} == granted
    assert "notes.txt" in get_text(client.call("git_git_status", repo_path=str(repo)))
    call = ["--method", "tools/call", "--tool-arg", f"repo_path={repo}"]
    assert "notes.txt" in run_inspector(*call, "--tool-name", "git_git_status")["content"][0]["text"]

    held_result = run_inspector(*call, "--tool-arg", "message=Add notes", "--tool-name", "git_git_commit")
    call_id = held_result["_meta"]["countersign/call"]["id"]
    assert client.ask("git_git_commit", repo_path=str(repo), message="Add notes") == call_id
    assert run_git("log", "--format=%s").splitlines() == ["First"]

    api.post(f"approvals/{call_id}/approve").raise_for_status()
    wait_until(lambda: api.get(f"calls/{call_id}").json()["state"] == "succeeded")
    assert run_git("log", "--format=%s").splitlines() == ["Add notes", "First"]

    children = psutil.Process(web.pid).children(recursive=True)
    web.terminate()
    assert web.wait(30) == 0
    assert children
    assert not any(child.is_running() for child in children)
