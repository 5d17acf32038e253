import threading

import pytest

from harness.clients import get_state
from harness.install import Install
from harness.organization import Org
from harness.prerequisites import ROOT
from harness.servers import create_helpdesk, serve_asgi

pytestmark = pytest.mark.both_databases


def test_a_backup_taken_under_load_restores_with_its_held_calls(tmp_path, install):
    """Where the tests run on PostgreSQL, this is also the move from SQLite to it."""
    old, archive = Install(tmp_path / "old"), tmp_path / "backup.tar.gz"
    old.port, old.url, old.env["COUNTERSIGN_URL"] = install.port, install.url, install.url
    helpdesk = create_helpdesk(install.url)
    with serve_asgi(helpdesk.app) as address:
        file = Org.standard("acme", address)
        file["servers"][0]["headers"] = {"X-Key": "an encrypted value"}
        try:
            old.apply(file)
            old.start_web("serve", "--no-worker")
            client, reviewer = old.mcp("support"), old.api("reviewer")
            held, approved = (client.ask("helpdesk_reply_to_ticket", ticket_id=1, body=body) for body in ("A", "B"))
            reviewer.post(f"approvals/{approved}/approve").raise_for_status()
            backing_up = threading.Thread(target=old.command, args=("backup", archive))
            backing_up.start()
            for _ in range(2000):
                if backing_up.is_alive():
                    assert not client.call("helpdesk_list_tickets").is_error
            backing_up.join()
        finally:
            old.kill()
        assert archive.stat().st_mode & 0o777 == 0o600

        install.command("restore", archive)
        install.start()

        assert "restored from a backup" in reviewer.get(f"calls/{held}").json()["reason"]
        reviewer.post(f"approvals/{held}/approve").raise_for_status()
        assert get_state(client.call("countersign_get_call", id=held)) == "succeeded"
        assert reviewer.get(f"calls/{approved}").json()["state"] == "unknown"
        assert [reply["body"] for reply in helpdesk.tickets[0].replies] == ["A"]
    assert "is not empty" in install.command("restore", archive, check=False).stderr


def test_a_file_that_is_no_backup_is_named_as_such(install):
    refused = install.command("restore", ROOT / "README.md", check=False)

    assert (refused.returncode, "is not a whole backup" in refused.stderr) == (2, True)


DATA_MIGRATION = """
from django.db import migrations


def rename_organizations(apps, schema_editor):
    apps.get_model("accounts", "Organization").objects.update(name="Migrated")


class Migration(migrations.Migration):
    dependencies = [("accounts", "0001_initial")]
    operations = [migrations.RunPython(rename_organizations)]
"""


def test_a_data_migration_that_names_no_database_is_applied_to_the_backup(tmp_path, install):
    source, archive = Install(tmp_path / "source"), tmp_path / "backup.tar.gz"
    source.apply({"org": "acme", "name": "Acme", "members": [{"email": "admin@example.com", "roles": ["admin"]}]})
    source.command("backup", archive)
    migrations_directory = tmp_path / "later_release/migrations"
    migrations_directory.mkdir(parents=True)
    (migrations_directory / "__init__.py").touch()
    (migrations_directory / "0001_rename.py").write_text(DATA_MIGRATION)
    (tmp_path / "later_settings.py").write_text("from console.settings import *\nINSTALLED_APPS += ['later_release']")

    install.command("restore", archive, "--pythonpath", tmp_path, "--settings", "later_settings")

    assert "name: Migrated" in install.command("export", "--org", "acme").stdout
