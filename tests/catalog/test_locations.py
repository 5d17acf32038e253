"""A secret inside a server's address or command is used, and never shown again."""

import json
import re

import pytest
from django.db import connection

from catalog.locations import mask_address, mask_arguments
from catalog.models import Server
from runs.engine import advance_run
from tests.catalog.test_local_commands import COMMAND
from tests.provisioning.test_publish import upload_file
from tests.schedules.test_scheduler import REPLIES
from tests.support.catalogs import enable_auto_commit
from tests.support.errors import raises_error
from tests.support.files import PETS, create_recording_app, grant_to_member, run_command, write_file


def get_admin_visible_text(org, code):
    routes = ("export", "servers", "exports/audit-log", "file-mismatches")
    pages = [org.pages("admin").get(path).text for path in ("/servers/", f"/servers/{code}/edit/")]
    return "".join([*(org.api("admin").get(route).raise_for_status().text for route in routes), *pages])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://crm.example:8443", "https://crm.example:8443"),
        ("https://crm.example/", "https://crm.example/"),
        ("https://crm.example/correct-horse/mcp", "https://crm.example/***"),
        ("https://crm.example?horse", "https://crm.example/***"),
        ("HTTP://[::1]:8000#horse", "HTTP://[::1]:8000/***"),
        ("${CRM_URL:-https://crm.example/horse}", "${CRM_URL}"),
        ("${CRM_URL}/horse", "${CRM_URL}/***"),
    ],
)
def test_only_the_origin_of_an_address_is_shown(address, expected):
    assert mask_address(address) == mask_address(expected) == expected


@pytest.mark.unit
def test_only_bare_variables_among_arguments_are_shown():
    arguments = ["horse", "--key=horse", "${KEY}", "${env:KEY:-horse}", "${KEY}horse", "${input:horse}"]

    assert mask_arguments(arguments) == ["***", "***", "${KEY}", "${env:KEY}", "***", "***"]


def test_the_hosts_variables_are_shown_by_name_and_an_export_keeps_them(acme, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    local = {"code": "local", "command": [*COMMAND, f"{tmp_path}/${{KEY}}"]}
    with create_recording_app() as app:
        mcp = grant_to_member(acme, local, {"code": "pets", "openapi": PETS, "address": app.url + "/${KEY}"})
        added = mcp.call("pets_add").meta["countersign/call"]["id"]
    assert (app.requests[0].line, (tmp_path / "hunter2").exists()) == ("POST /hunter2/pets", True)
    request = acme.api("member").get(f"approvals/{added}").json()["request"]

    monkeypatch.setenv("KEY", "hunter3")
    output = run_command("apply", acme.path)

    assert (
        "hunter" not in get_admin_visible_text(acme, "local") + get_admin_visible_text(acme, "pets") + output + request
    )
    assert Server.objects.get(code="pets").address.endswith("/hunter3")
    exported = acme.api("admin").get("export").json()["file"]
    assert upload_file(acme.api("admin"), "apply", exported, "org.yaml").json()["changes"] == []
    assert run_command("apply", write_file(tmp_path / "same.yaml", exported)).endswith("No changes.\n")


def test_a_clients_file_gives_no_variable_away(acme, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    entries = {"crm": {"url": "http://127.0.0.1:9/${KEY}"}, "local": {"command": COMMAND[0], "args": ["${KEY}"]}}

    run_command("publish", write_file(tmp_path / "mcp.json", {"mcpServers": entries}), "--org", "acme")

    assert "hunter" not in get_admin_visible_text(acme, "crm") + get_admin_visible_text(acme, "local")


def test_a_typed_key_is_kept_through_an_edit_and_does_not_follow_to_another_command(acme):
    api, submitted = acme.api("admin"), [*COMMAND, "--token", "hunter2"]
    masked_command = api.post("servers", json={"code": "local", "command": submitted}).json()["command"]

    api.patch("servers/local", json={"command": masked_command, "timeout_seconds": 5}).raise_for_status()
    refused = api.patch("servers/local", json={"command": [*masked_command, "--more"]})

    assert (refused.status_code, Server.objects.get(code="local").command) == (422, submitted)
    assert "hunter" not in get_admin_visible_text(acme, "local") + json.dumps(masked_command)


def test_no_table_holds_an_address_a_command_or_a_result_in_the_clear(acme, schema):
    api = acme.api("admin")
    submitted = {"code": "local", "command": [*COMMAND, "--token", "hunter2"]}
    api.post("servers", json=submitted).raise_for_status()
    acme.apply(standing_agents=[REPLIES])
    enable_auto_commit(acme)
    run = acme.api("operator").post("standing-agents/briefing/runs").json()
    advance_run(run["id"])
    assert '"replies":1' in api.get(f"runs/{run['id']}").json()["output"]
    moved = {"address": "http://127.0.0.1:9/s/Zk3v9QhT0aa81LmXw2Pq", "member_auth": "token"}
    api.patch("servers/helpdesk", json=moved).raise_for_status()
    api.put("credentials/helpdesk", json={"token": "mine"}).raise_for_status()

    with connection.cursor() as cursor:
        stored = "".join(str(cursor.execute(f'SELECT * FROM "{table}"').fetchall()) for table in schema)

    assert ":9/***" in stored
    assert re.findall(r'hunter2|Zk3v9QhT0aa81LmXw2Pq|replies\\*":1', stored) == []


@pytest.mark.parametrize("suffix", ["?key=abc", "#part"])
def test_an_apps_address_cannot_end_in_something_that_would_swallow_each_tools_path(acme, suffix):
    address = acme.file["servers"][0]["address"] + suffix

    assert acme.api("admin").patch("servers/helpdesk", json={"address": address}).status_code == 422
    for server in (acme.file["servers"][0], {"code": "pets", "openapi": PETS}):
        with raises_error("invalid_base_url"):
            acme.apply(servers=[server | {"address": address}])
