"""The host operator's approval never extends to a location that an organization's admin substituted."""

import pytest

from catalog.actions.servers import allow_server
from catalog.models import Server
from tests.catalog.test_local_commands import COMMAND, get_process_info
from tests.provisioning.test_publish import upload_file
from tests.support.files import PETS, run_command
from tests.support.mcp_servers import build_sections


@pytest.mark.parametrize("entry", [{}, {"env": {"KEY": None}}], ids=["no variables", "a kept variable"])
def test_putting_the_file_in_force_does_not_allow_an_admins_variables(acme, entry):
    acme.apply(**build_sections("local", "auto", command=COMMAND, **entry))
    api = acme.api("admin")
    api.patch("servers/local", json={"env": {"KEY": "the admin's"}}).raise_for_status()
    acme.apply()

    (mismatch,) = api.get("file-mismatches").json()["items"]
    api.post(f"file-mismatches/{mismatch['id']}/reconcile", json={"keep": "file"}).raise_for_status()

    assert "KEY" not in get_process_info(acme)["env"]


def test_apply_does_not_start_a_command_with_variables_that_wait_to_be_allowed(acme, tmp_path):
    script = ["/bin/sh", "-c", 'echo "$KEY" > seen; exec "$@"', "sh", *COMMAND]
    entry = {"code": "local", "command": script, "cwd": str(tmp_path)}
    acme.api("admin").post("servers", json=entry | {"env": {"KEY": "the admin's"}}).raise_for_status()

    acme.file["servers"].append(entry)
    acme.write()
    run_command("apply", acme.path, "--dry-run", "--allow-command", "local")

    assert (tmp_path / "seen").read_text() == "\n"


def test_an_opened_address_does_not_follow_a_server_that_an_upload_moves(acme):
    api = acme.api("admin")

    def upload_server(address):
        file = {"org": "acme", "members": [{"email": "admin@example.com", "roles": ["admin"]}]}
        pets = {"code": "pets", "openapi": PETS, "address": address}
        upload_file(api, "apply", file | {"servers": [pets]}).raise_for_status()

    upload_server("http://pets.invalid")
    allow_server(Server.objects.get(code="pets"), by=None)  # the command would go on to contact it
    api.patch("servers/pets", json={"timeout_seconds": 5}).raise_for_status()
    assert Server.objects.get(code="pets").host_approved

    upload_server("http://payroll.invalid")

    assert Server.objects.values_list("address", "host_approved").get(code="pets") == ("http://payroll.invalid", False)
