"""Only a server's host or program is shown, unless an admin entered the rest as public."""

import pytest

from tests.catalog.test_local_commands import COMMAND
from tests.catalog.test_locations import get_admin_visible_text
from tests.provisioning.test_publish import upload_file
from tests.support.files import PETS, run_command, write_file

ADDRESS = "http://127.0.0.1:9/correct-horse"
MASKED_ADDRESS = "http://127.0.0.1:9/***"


def declare_pets(org, **keys):
    return org.apply(servers=[org.file["servers"][0], {"code": "pets", "openapi": PETS, "address": ADDRESS} | keys])


def get_address(org):
    return org.api("admin").get("servers/pets").json()["address"]


def test_a_key_that_reads_as_words_is_not_shown(acme, tmp_path):
    declare_pets(acme)
    acme.api("admin").post("servers", json={"code": "local", "command": [*COMMAND, "correct-horse"]}).raise_for_status()

    assert "correct-horse" not in get_admin_visible_text(acme, "pets") + get_admin_visible_text(acme, "local")
    assert get_address(acme) == MASKED_ADDRESS
    assert "No changes." in run_command(
        "apply", write_file(tmp_path / "export.yaml", run_command("export", "--org", "acme"))
    )


def test_a_public_location_is_shown_and_its_export_applies_to_a_new_organization(acme, globex, tmp_path):
    declare_pets(acme, public_location=True)

    exported = run_command("export", "--org", "acme").replace("org: acme", "org: globex")
    run_command("apply", write_file(tmp_path / "export.yaml", exported))

    assert (get_address(acme), get_address(globex)) == (ADDRESS, ADDRESS)


@pytest.mark.parametrize("body", [{}, {"address": MASKED_ADDRESS}])
def test_a_stored_location_becomes_public_only_if_it_is_entered_again(acme, body):
    declare_pets(acme)
    admin = acme.api("admin")
    exported = admin.get("export").json()["file"].replace("- code: pets\n", "- code: pets\n  public_location: true\n")

    assert admin.patch("servers/pets", json=body | {"public_location": True}).status_code == 422
    assert upload_file(admin, "apply", exported, "org.yaml").status_code == 422
    assert get_address(acme) == MASKED_ADDRESS

    admin.patch("servers/pets", json={"address": ADDRESS, "public_location": True}).raise_for_status()
    assert get_address(acme) == ADDRESS


def test_a_new_location_does_not_inherit_the_public_flag(acme):
    declare_pets(acme, public_location=True)

    acme.api("admin").patch("servers/pets", json={"address": "http://127.0.0.1:9/battery-staple"}).raise_for_status()

    assert "battery-staple" not in get_admin_visible_text(acme, "pets")


def test_a_public_override_does_not_reveal_the_location_in_the_file(acme):
    declare_pets(acme)
    admin = acme.api("admin")
    admin.patch("servers/pets", json={"address": "http://127.0.0.1:9/v2", "public_location": True}).raise_for_status()
    acme.apply()
    (mismatch,) = admin.get("file-mismatches").json()["items"]

    admin.post(f"file-mismatches/{mismatch['id']}/reconcile", json={"keep": "file"}).raise_for_status()

    assert "correct-horse" not in str(mismatch) + get_admin_visible_text(acme, "pets")


def test_the_edit_form_makes_a_location_public_and_private_again(acme, page):
    declare_pets(acme)
    acme.sign_in(page, "admin", "/servers/pets/edit/")
    page.get_by_label("Address", exact=True).fill(ADDRESS)
    page.get_by_label("holds no secret").check()
    with page.expect_navigation():
        page.get_by_label("Address", exact=True).press("Enter")
    assert get_address(acme) == ADDRESS

    acme.sign_in(page, "admin", "/servers/pets/edit/")
    page.get_by_label("holds no secret").uncheck()
    with page.expect_navigation():
        page.get_by_label("Address", exact=True).press("Enter")
    assert get_address(acme) == MASKED_ADDRESS
