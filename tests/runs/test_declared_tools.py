"""A standing agent's model is offered exactly its declared tools, and the export lists them."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from accounts import exports
from catalog.models import Tool
from core.exceptions import UserFacingError
from harness.prerequisites import require_program
from runs.engine import advance_run
from runs.models import Run
from tests.runs.support import LIST, as_host_operator, execute_run
from tests.support.mcp_servers import Upstream, build_tool
from tests.support.provider import PROVIDERS, script_text, script_tool_calls

SIX_TOOLS = ["crm.t1", "crm.t20", "crm.t300", "wiki.t1", "wiki.t20", "wiki.t300"]
BRIEFING = {
    "code": "briefing",
    "agent": "everything",
    "run_as": "briefings",
    "schedule": "0 13 * * *",
    "required_tools": SIX_TOOLS,
    "prompt": "Brief me.",
}


@pytest.fixture
def large_org(acme):
    """An organization with 942 tools. One agent claims all except the four helpdesk tools."""
    with ExitStack() as running:
        servers = {
            code: running.enter_context(Upstream(build_tool(f"t{n}", "read") for n in range(469)))
            for code in ("crm", "wiki")
        }
        held = ["crm.*", "wiki.*"]
        acme.apply(
            servers=[*acme.file["servers"], *({"code": code, "url": item.url} for code, item in servers.items())],
            agents=[{"code": "everything", "tool_codes": held}],
            grants=[{"agent": "everything", "allowed_tool_codes": held}],
            members=[{"email": f"{role}@example.com", "roles": [role]} for role in ("admin", "operator")],
            service_accounts=[{"name": "briefings", "agents": ["everything"]}],
        )
        assert Tool.objects.count() == 942
        yield acme


def run_now(org):
    operator = org.api("operator")
    run_id = operator.post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)
    return operator.get(f"runs/{run_id}").json()


def test_of_942_tools_the_model_is_sent_the_six_declared_or_nothing_at_all(large_org, provider):
    admin = large_org.api("admin")
    provider.bind(large_org)
    provider.script(script_tool_calls("crm_t1"), script_text("Briefed."))
    large_org.apply(standing_agents=[BRIEFING])

    for kind in PROVIDERS:
        change = {"provider": kind, "address": provider.address(kind), "key": "k", "host_approved": True}
        as_host_operator(large_org).patch("bindings/scripted", json=change).raise_for_status()
        provider.requests.clear()
        provider.script(script_tool_calls("wiki_t20"), script_text("Briefed."))
        assert run_now(large_org)["status"] == "ok"
        assert [request.tools for request in provider.requests] == [[code.replace(".", "_") for code in SIX_TOOLS]] * 2

    provider.requests.clear()
    admin.patch("servers/wiki", json={"active": False}).raise_for_status()
    run = run_now(large_org)
    with pytest.raises(UserFacingError) as refused:
        large_org.apply(standing_agents=[BRIEFING, BRIEFING | {"code": "another"}])

    assert (run["status"], provider.requests) == ("refused", [])
    assert "Declared tool wiki.t20: wiki.t20 is on the server wiki, which is deactivated." in run["reason"]
    assert run["reason"] in str(refused.value)


def test_the_jq_check_prints_the_runs_that_declared_tools_and_called_none(acme, provider, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "EXPORT_PAGE_SIZE", 2)
    provider.bind(acme)
    provider.script(
        script_tool_calls("helpdesk_list_tickets"), script_text("One is open."), script_text("All is well.")
    )
    run_with_calls, run_without_calls = execute_run(acme), execute_run(acme)
    execute_run(acme, dry=True)
    advance_run(acme.api("member").post("threads", json={"agent": "helpdesk.assistant", "text": "Hi"}).json()["id"])
    exported = acme.api("auditor").get("runs.jsonl")
    (tmp_path / "runs.jsonl").write_bytes(exported.content)

    check = f"""{require_program("jq")} -r 'select(.event=="run_end")
        | [.run_id, (.declared_tools|length), (.called_tools|length), .status] | @tsv' runs.jsonl |
        awk -F'\\t' '$2>0 && $3==0'"""
    printed = subprocess.run(check, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert printed == f"{run_without_calls.pk}\t1\t0\tno_tool_calls\n"
    events = [json.loads(line) for line in exported.text.splitlines()]
    assert [event["event"] for event in events] == ["run_start", "run_end"] * 3
    assert (events[1]["run_id"], events[1]["called_tools"]) == (str(run_with_calls.pk), [LIST])
    assert "content-length" not in exported.headers
    assert exported.headers["content-encoding"] == "identity"  # some clients stop after the first gzipped chunk
    logged = acme.api("auditor").get("audit-log", params={"action": "records.exported"}).json()["items"]
    assert [event["actor"] for event in logged] == ["auditor@example.com"]
    assert len(acme.api("member").get("runs.jsonl").text.splitlines()) == 2
    assert acme.api("auditor").get("runs.jsonl", params={"since": Run.objects.latest("id").finished_at}).text == ""
