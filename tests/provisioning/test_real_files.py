"""Public files as they are shipped. They are only parsed: nothing here reaches an address or a command of theirs."""

import json
import re
import subprocess
from urllib.parse import parse_qs

import pytest

from catalog.definitions import slugify_server_code
from catalog.models import Server, Tool
from harness.prerequisites import require_program, require_real_data
from provisioning.apply import apply_file
from schedules.models import StandingAgent
from tests.support.files import UNREACHABLE_URL, create_recording_app, grant_to_member, publish_document, write_file
from tests.support.mcp_servers import Upstream

OPERATIONS = {"petstore-expanded.yaml": 4, "uspto.yaml": 3, "tictactoe.yaml": 3, "twilio_verify_v2.json": 57}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_of_an_openapi_document_imports(acme, name):
    changes = publish_document(require_real_data(f"openapi/{name}"), server="api", address=UNREACHABLE_URL)

    assert (Tool.objects.filter(server__code="api").count(), changes.notes) == (OPERATIONS[name], [])


def test_twilios_operations_list_and_a_form_post_arrives(acme):
    document, account = require_real_data("openapi/twilio_api_v2010.json"), "AC" + "0" * 32
    with create_recording_app() as app:
        member = grant_to_member(
            acme, {"code": "twilio", "openapi": str(document), "address": app.url, "credential": "a:b"}
        )
        listed = [name for name in member.tools() if name.startswith("twilio_")]
        member.call("twilio_CreateMessage", AccountSid=account, To="+15550100", Body="a & b", MediaUrl=["x:1", "x:2"])

    (request,) = app.requests
    assert len(listed) == 197
    assert request.line == f"POST /2010-04-01/Accounts/{account}/Messages.json"
    assert parse_qs(request.body) == {"To": ["+15550100"], "Body": ["a & b"], "MediaUrl": ["x:1", "x:2"]}
    assert request.headers["authorization"] == "Basic YTpi"


@pytest.mark.parametrize("name", ["bio-research", "customer-support", "pdf-viewer", "zoom-plugin"])
def test_each_entry_of_an_mcp_json_waits_for_review_or_is_named_with_its_reason(acme, name):
    path = require_real_data(f"mcp-json/{name}.json")

    changes = publish_document(path, dry_run=True)

    added = {change.name for change in changes.changes}
    left_out = {found[1] for note in changes.notes if (found := re.match(r"Left out (.+?): .", note))}
    entries = json.loads(path.read_text())["mcpServers"]
    assert added == {slugify_server_code(entry) for entry in entries.keys() - left_out}
    assert left_out - {"pdf"} == {n for n, each in entries.items() if each.get("url") == "" or "${" in str(each)}


def test_all_644_tools_of_71_servers_list_with_their_schemas_unchanged(acme):
    lists = {}
    for name in ("livemcpbench", "github-2026-08"):
        for server, tools in json.loads(require_real_data(f"tool-lists/{name}.json").read_text()).items():
            lists[slugify_server_code(f"{name[0]}-{server}")] = tools

    class Several(Upstream):
        async def _list_tools(self, context, params):
            self.tools = lists[context.request.headers["x-list"]]
            return await super()._list_tools(context, params)

    with Several() as upstream:
        member = grant_to_member(
            acme, *({"code": code, "url": upstream.url, "headers": {"X-List": code}} for code in lists)
        )
    listed = member.tools()

    names = {(t.server.code, t.upstream_name): t.mcp_name for t in Tool.objects.select_related("server")}
    given = {names[code, tool["name"]]: tool["inputSchema"] for code, tools in lists.items() for tool in tools}
    assert len(given) == 527 + 117
    assert {name: listed[name].input_schema for name in given} == given


def test_the_example_organization_and_skill_apply_as_written(site, tmp_path, monkeypatch):
    examples = require_real_data("../examples")
    require_program("mcp-server-git")
    subprocess.run([require_program("git"), "init", "-q", tmp_path], check=True)
    monkeypatch.setenv("REPO", str(tmp_path))
    monkeypatch.setenv("TRACKER_TOKEN", "token")
    with Upstream() as tracker, create_recording_app() as app:
        # The one difference: its fixed ports give way to those of servers that this test started.
        text = (examples / "org.yaml").read_text().replace("http://127.0.0.1:8102", tracker.origin)
        path = write_file(tmp_path / "examples/org.yaml", re.sub(r"http://127.0.0.1:810[13]\b", app.url, text))
        (tmp_path / "examples/helpdesk").symlink_to(examples / "helpdesk")
        (tmp_path / "data").symlink_to(require_real_data("."))
        apply_file(path)
        publish_document(examples / "weekly-digest/SKILL.md")
        assert apply_file(path).changes == []

    assert {"helpdesk", "git", "tracker", "pets"} <= set(Server.objects.values_list("code", flat=True))
    assert Tool.objects.get(code="git.git_add").approval_retry == {"mode": "inherent"}
    assert StandingAgent.objects.filter(armed=True).count() == 2
