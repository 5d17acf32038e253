"""The real Claude Code, Codex and Gemini CLI, set up with the Connect page's recipe and driven by a scripted model."""

import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from calls.models import Call
from gateway.hook_recipes import build_hook_recipe
from harness.concurrency import wait_until
from tests.support.client_protocol import add_client_server
from tests.support.coding_agents import CodingAgent
from tests.support.scripted_model import serve_scripted_model

CLIENT_DIRECTORY = Path(__file__).parents[2] / "client"
SHELL_TOOLS = {
    "claude-code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "gemini": ("run_shell_command", "command"),
}
MCP_PREFIXES = {"claude-code": "mcp__countersign__", "codex": "mcp__countersign/", "gemini": "mcp_countersign_"}
PATCH = "*** Begin Patch\n*** Add File: notes.txt\n+new\n*** End Patch\n"
FILE_WRITES = {
    "claude-code": ("Write", {"file_path": "notes.txt", "content": "new\n"}),
    "codex": ("apply_patch", PATCH),
    "gemini": ("write_file", {"file_path": "notes.txt", "content": "new\n"}),
}
POLICY = {
    "name": "Touching",
    "tool_codes": ["laptop.*"],
    "when": 'has(args.command) && shell.matches(args.command, ["touch covered"])',
    "allow": ["destructive"],
    "sample_percent": 0,
}


def set_up_agent(agent, acme):
    """Run the recipe's commands with the checkout's hook in place of an installed one."""
    agent.environment |= {"PYTHONPATH": str(CLIENT_DIRECTORY), "COUNTERSIGN_URL": acme.site}
    agent.environment["COUNTERSIGN_TOKEN"] = acme.token("member", "mcp")
    recipe = build_hook_recipe(agent.client, "laptop", acme.site)
    _, *install_arguments = shlex.split(recipe.install_command)
    _, *mcp_arguments = shlex.split(recipe.mcp_command)
    hook = [sys.executable, "-m", "countersign_client.hook"]
    for command in ([*hook, *install_arguments, "--yes", "--timeout", "20"], [*agent.program, *mcp_arguments]):
        result = agent.run_command(command)
        assert result.returncode == 0, result.stderr
    if agent.client == "codex":  # in place of the user's answers to Codex's own prompts
        agent.prompt_arguments[1:1] = ["--dangerously-bypass-hook-trust"]
        agent.prompt_arguments[1:1] = ["-c", 'mcp_servers.countersign.default_tools_approval_mode="approve"']


def decide_held_calls(acme, decisions, process):
    """Apply `decisions` to the held calls in order, and stop if the client exits."""
    for verdict, body in decisions:
        wait_until(lambda: process.done() or Call.objects.filter(state="held").exists(), seconds=90)
        if call := Call.objects.filter(state="held").order_by("id").first():
            acme.api("reviewer").post(f"approvals/{call.pk}/{verdict}", json=body(call)).raise_for_status()


@pytest.mark.timeout(240)
@pytest.mark.parametrize("client", SHELL_TOOLS)
def test_a_coding_agent_executes_only_what_is_approved(acme, worker, tmp_path, client):
    add_client_server(acme, client, auto_approvals=[POLICY])
    acme.apply(members=[m | {"roles": ["support"]} if "member@" in m["email"] else m for m in acme.file["members"]])
    shell_tool, command_key = SHELL_TOOLS[client]
    prefix = MCP_PREFIXES[client]

    def generate_calls():
        for command in ("touch covered", "touch approved; exit 3", "touch rejected", "touch original"):
            yield shell_tool, {command_key: command}
        yield FILE_WRITES[client]
        if client == "codex":
            yield "tool_search", {"query": "helpdesk reply countersign call"}
        for body in ("Approved reply", "Rejected reply"):
            yield f"{prefix}helpdesk_reply_to_ticket", {"ticket_id": 1, "body": body}
            call_id = Call.objects.filter(server="helpdesk").values_list("pk", flat=True).order_by("id").last()
            yield f"{prefix}countersign_get_call", {"id": str(call_id), "wait_seconds": 20}

    decisions = [
        ("approve", lambda call: {"reason": "Note on a failure"}),
        ("reject", lambda call: {"reason": "Not that file"}),
        ("approve", lambda call: {"arguments": call.arguments | {"command": "touch edited"}}),
        ("approve", lambda call: {"reason": "Note on a write"}),
        ("approve", lambda call: {}),
        ("reject", lambda call: {"reason": "Not that reply"}),
    ]
    with serve_scripted_model() as model, ThreadPoolExecutor() as pool:
        agent = CodingAgent(client, tmp_path, model.url)
        set_up_agent(agent, acme)
        model.script = generate_calls()
        process = pool.submit(agent.run_prompt)
        decide_held_calls(acme, decisions, process)
        assert process.result().returncode == 0, process.result().stderr
        calls = list(Call.objects.exclude(side_effects="read").order_by("id"))
        states = ["succeeded", "failed", "rejected", "succeeded", "succeeded", "succeeded", "rejected"]
        assert [call.state for call in calls] == states, process.result().stderr
        assert (calls[0].policy_name, "exit code 3" in calls[1].reason) == ("Touching", True)
        assert {path.name for path in agent.workspace.iterdir()} == {"covered", "approved", "edited", "notes.txt"}
        feedback = ("Not that file", "Not that reply", "Note on a failure", "Note on a write", "edited this call (rev")
        assert [text for text in feedback if text not in str(model.requests[-1])] == []

        (agent.workspace / "covered").unlink()
        with socket.socket() as stopped_server:  # bound and not listening, so it refuses connections
            stopped_server.bind(("127.0.0.1", 0))
            agent.environment["COUNTERSIGN_URL"] = f"http://127.0.0.1:{stopped_server.getsockname()[1]}"
            model.script = iter([(shell_tool, {command_key: "touch covered"})])
            agent.run_prompt()
        assert not (agent.workspace / "covered").exists()
        assert "Countersign is running" in str(model.requests[-1])
    assert model.proxied_targets == []
