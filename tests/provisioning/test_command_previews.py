"""A preview starts no local command that was not allowed, and applying an export allows nothing."""

import re

import pytest

from core.exceptions import UserFacingError
from tests.catalog.test_local_commands import COMMAND
from tests.provisioning.test_publish import upload_file
from tests.support.files import create_recording_app, run_command, write_file
from tests.support.mcp_servers import make_host_operator


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "started"


@pytest.fixture
def entry(tmp_path, marker):
    """A server whose command has no arguments, and creates `marker` when it starts."""
    script = write_file(tmp_path / "server", f'#!/bin/sh\ntouch "{marker}"\nexec {" ".join(map(str, COMMAND))}\n')
    script.chmod(0o700)
    return {"code": "local", "command": [str(script)]}


def export_file(org, tmp_path):
    return write_file(tmp_path / "export.yaml", run_command("export", "--org", org.file["org"]))


def declare_server(org, entry, **sections):
    org.file |= {"servers": [*org.file["servers"], entry], **sections}
    org.write()


def get_server(org, code="local"):
    return org.api("admin").get(f"servers/{code}").json()


@pytest.mark.parametrize("options", [["--dry-run"], []], ids=["preview", "apply"])
@pytest.mark.parametrize("arguments", [[], ["--token", "hunter2"]], ids=["bare", "arguments"])
def test_an_exported_command_that_was_not_allowed_does_not_start(acme, tmp_path, entry, marker, options, arguments):
    entry["command"] += arguments
    acme.api("admin").post("servers", json=entry | {"env": {"KEY": "value"}}).raise_for_status()
    before = get_server(acme)

    run_command("apply", export_file(acme, tmp_path), *options)

    after = get_server(acme)
    assert (marker.exists(), after["host_approved"], after["fingerprint"]) == (False, False, before["fingerprint"])


def test_a_command_that_is_allowed_after_the_export_stays_allowed(acme, tmp_path, entry):
    acme.api("admin").post("servers", json=entry).raise_for_status()
    path = export_file(acme, tmp_path)
    run_command("allow", "local", "--org", "acme", "--yes")

    run_command("apply", path)

    assert get_server(acme)["host_approved"]


def test_an_export_does_not_open_a_private_address(acme, tmp_path):
    with create_recording_app() as app:
        client_file = {"mcpServers": {"internal": {"url": app.url}}}
        upload_file(acme.api("admin"), "publish", client_file, "mcp.json").raise_for_status()
        acme.api("admin").patch("servers/internal", json={"active": True}).raise_for_status()

        run_command("apply", export_file(acme, tmp_path))

    assert (app.requests, get_server(acme, "internal")["host_approved"]) == ([], False)


def test_an_export_does_not_expand_a_variable_that_an_admin_typed(acme, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    entry = {"code": "local", "command": ["${HOST_SECRET}"], "cwd": "/${HOST_SECRET}"}
    acme.api("admin").post("servers", json=entry).raise_for_status()

    run_command("apply", export_file(acme, tmp_path))

    assert {key: get_server(acme)[key] for key in entry} == entry


def test_a_preview_and_its_digest_do_not_start_a_new_command(acme, entry, marker):
    declare_server(acme, entry)

    preview = acme.apply(dry_run=True)
    run_command("apply", acme.path, "--expect", preview.digest)

    assert (marker.exists(), get_server(acme)["tool_count"]) == (False, 0)
    assert any("--allow-command local" in note for note in preview.notes)
    assert "+ tool local." in run_command("apply", acme.path, "--dry-run")  # the apply allowed the command


def test_an_uploaded_preview_does_not_start_a_new_command(acme, entry, marker):
    make_host_operator(acme)
    file = {"org": "acme", "members": [{"email": "admin@example.com", "roles": ["admin"]}], "servers": [entry]}

    upload_file(acme.api("admin"), "apply", file, dry_run=True).raise_for_status()

    assert not marker.exists()


def test_allow_command_lets_a_preview_list_the_tools_that_the_file_refers_to(acme, entry):
    declare_server(acme, entry, tools=[{"code": "local.about", "side_effects": "write"}])
    with pytest.raises(UserFacingError, match="--allow-command local"):
        acme.apply(dry_run=True)

    output = run_command("apply", acme.path, "--dry-run", "--allow-command", "local")

    assert re.search(r"^\+ tool local\.about", output, re.MULTILINE)
