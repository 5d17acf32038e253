"""The diff, and the three ways to publish."""

import json

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.models import User
from catalog.actions.grants import enable_agent
from catalog.models import Agent, OrgGrant, Server, Tool
from harness.organization import MANIFEST
from provisioning.models import Draft
from schedules.models import StandingAgent
from tests.provisioning.test_documents import SKILL, STEPS
from tests.support.files import (
    BRIEFING,
    PETS,
    UNREACHABLE_URL,
    build_manifest,
    build_openapi,
    publish_document,
    run_command,
    write_file,
)

REPLY = "helpdesk.reply_to_ticket"
CARELESS = MANIFEST.read_text().replace("side_effects: write", "side_effects: read")
AFFECTED = "(for admin@example.com, briefings, support@example.com)"
AUTO = {"agent": "helpdesk.autoresponder", "allowed_tool_codes": ["helpdesk.*"]}


def upload_file(api, route, content, name="file.json", attachments=None, **terms):
    files = {"file": (name, content if isinstance(content, str) else json.dumps(content))}
    return api.post(route, files=files | {path: (path, text) for path, text in (attachments or {}).items()}, data=terms)


def test_the_diff_leads_with_writes_that_stop_needing_approval_and_names_what_it_touches(acme, tmp_path):
    replying = BRIEFING | {"required_tools": ["helpdesk.list_tickets", REPLY]}
    acme.apply(standing_agents=[replying, BRIEFING | {"code": "untouched"}])
    held = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")

    printed = run_command(
        "publish", write_file(tmp_path / "app.yaml", CARELESS), "--org", "acme", "--dry-run"
    ).splitlines()

    assert printed[:5] == [
        "Calls that need fewer approvals:",
        f"! {REPLY}: it was write, and becomes a read {AFFECTED}.",
        f"~ tool {REPLY}",
        "    side_effects - write",
        "    side_effects + read",
    ]
    assert printed[5:9] == [
        "Touches agents: helpdesk.assistant, helpdesk.autoresponder",
        "Touches grants: helpdesk.assistant (4 opted in)",
        f"Touches held calls: {REPLY} ({held})",
        "Touches standing agents: briefing",
    ]
    assert Tool.objects.get(code=REPLY).side_effects == "write"


def test_every_other_way_for_a_write_to_lose_its_approval_is_named(acme):
    def get_loosenings(**sections):
        return " ".join(acme.apply(**sections).loosened)

    rule = {"name": "Long", "tool_codes": [REPLY], "when": "size(args.body) > 9", "effect": "hold"}
    both = {"email": "admin@example.com", "roles": ["admin"], "agents": ["helpdesk.assistant", AUTO["agent"]]}
    hitl, bot = acme.file["grants"][0], {"code": "bot", "tool_codes": ["helpdesk.refund_order"]}

    assert get_loosenings(agents=[bot], rules=[rule], members=[both]) == ""
    assert "refund_order: it will run at once under bot" in get_loosenings(agents=[bot | {"commit_mode": "auto"}])
    assert f"{REPLY}: it runs at once under helpdesk.autoresponder" in get_loosenings(grants=[hitl, AUTO])
    assert "“Long” changes" in get_loosenings(rules=[rule | {"when": "size(args.body) > 99"}])
    assert "“Long” no longer covers it" in get_loosenings(rules=[])
    assert "helpdesk.assistant held now fall to" in get_loosenings(members=[both | {"agents": [AUTO["agent"]]}])
    assert get_loosenings(grants=[hitl]) == ""


def test_a_write_cannot_pass_as_a_read_under_a_new_code(acme, tmp_path):
    changes = publish_document(
        write_file(tmp_path / "app.yaml", CARELESS.replace("reply_to_ticket", "peek")), dry_run=True
    )

    assert changes.loosened == [
        f"helpdesk.peek: it is a read that sends the same request as {REPLY}, which was write {AFFECTED}."
    ]


def test_an_admin_publishes_in_the_console_after_reading_the_diff(acme, page, tmp_path):
    acme.sign_in(page, "admin", "/publish/")
    page.get_by_label("Or paste one").fill(CARELESS.replace("side_effects: read", "side_efects: read", 1))
    page.get_by_role("button", name="Show what would change").click()
    assert "Did you mean 'side_effects'" in page.locator("form [role=alert]").inner_text()
    assert "side_efects" in page.get_by_label("Or paste one").input_value()

    page.get_by_label("Or paste one").fill("")
    schema = write_file(
        tmp_path / "Note.json", {"type": "object", "required": ["ticket_id"], "properties": {"ticket_id": {}}}
    )
    app = write_file(tmp_path / "app.yaml", CARELESS.replace("schemas/Reply", "schemas/Note"))
    page.get_by_label("Files").set_input_files([schema, app])
    page.get_by_role("button", name="Show what would change").click()
    page.get_by_role("heading", name="1 tool needs fewer approvals").wait_for()
    assert Tool.objects.get(code=REPLY).side_effects == "write"
    page.get_by_role("button", name="Publish 1 change, and let 1 tool run with fewer approvals").click()

    page.get_by_role("heading", name="Published").wait_for()
    assert Tool.objects.get(code=REPLY).side_effects == "read"


def test_a_confirmation_is_refused_when_the_diff_has_changed_since_it_was_shown(acme, globex):
    admin = acme.pages("admin")
    diff = admin.post("/publish/", {"text": MANIFEST.read_text().replace("Send a reply", "Answer")}).url
    shown = {"digest": Draft.objects.get().report["digest"]}
    assert globex.pages("admin").post(f"{diff}confirm/".replace("/acme/", "/globex/"), shown).status_code == 404
    Tool.objects.filter(org=acme.row, code="helpdesk.get_ticket").update(title="Changed meanwhile")

    for _ in range(2):  # the second is a double click, from the page that is now out of date
        assert b"no longer the one that was shown" in admin.post(f"{diff}confirm/", shown, follow=True).content

    assert not Tool.objects.filter(title="Answer").exists()
    admin.post(f"{diff}confirm/", {"digest": Draft.objects.get().report["digest"]})
    assert Tool.objects.filter(title="Answer").count() == 1


def test_ci_publishes_exactly_what_a_dry_run_showed(acme):
    api, app = acme.api("admin"), build_manifest({"code": "shop.order", "input_schema_ref": "app://shop/schemas/Order"})
    terms = {"attachments": {"schemas/Order.json": '{"type": "object"}'}, "address": "https://shop.example"}
    shown = upload_file(api, "publish", app, dry_run=True, **terms).json()
    assert [change["name"] for change in shown["changes"]] == ["shop", "shop.order"]

    other = terms | {"attachments": {"schemas/Order.json": '{"type": "object", "title": "Other"}'}}
    assert upload_file(api, "publish", app, expect=shown["digest"], **other).status_code == 409
    assert upload_file(acme.api("operator"), "publish", app, **terms).status_code == 403
    assert not Server.objects.filter(code="shop").exists()

    made = upload_file(api, "publish", app, expect=shown["digest"], **terms).json()
    assert made["changes"] == shown["changes"]
    assert not Server.objects.get(code="shop").host_approved


def test_ci_applies_the_organizations_file_and_its_export(acme):
    api, helpdesk = acme.api("admin"), acme.file["servers"][0] | {"manifest": "apps/helpdesk.yaml"}
    assert upload_file(api, "apply", api.get("export").json()["file"], "org.yaml").json()["changes"] == []

    file = acme.file | {"servers": [helpdesk], "grants": []}
    answer = upload_file(api, "apply", file, attachments={"apps/helpdesk.yaml": MANIFEST.read_text()}).json()

    assert [(change["verb"], change["kind"]) for change in answer["changes"]] == [("removed", "org grant")]
    assert not OrgGrant.objects.get().active
    assert Server.objects.get(code="helpdesk").host_approved
    assert upload_file(api, "apply", {"org": "globex"}).status_code == 403


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"url": "https://crm.example", "headers": {"X-Key": "${HOME}"}}, "resolved on the command line only"),
        ({"manifest": str(MANIFEST), "address": "https://crm.example"}, "only the command line reads the host's files"),
        ({"command": ["true"]}, "only the host's operator can register a local command"),
        ({"openapi": PETS, "address": UNREACHABLE_URL}, "127.0.0.1 is a private address"),
    ],
)
def test_an_admin_who_is_not_the_hosts_operator_gets_nothing_of_the_host(acme, server, message):
    answer = upload_file(acme.api("admin"), "apply", acme.file | {"servers": [{"code": "crm", **server}]})

    assert answer.status_code == 403
    assert message in answer.json()["error"]["message"]
    assert not Server.objects.filter(code="crm").exists()


def test_the_hosts_operator_opens_a_private_address_and_secrets_stay_behind_when_it_moves(acme):
    User.objects.filter(email="admin@example.com").update(is_superuser=True)
    upload_file(acme.api("admin"), "publish", PETS, address=UNREACHABLE_URL)
    Server.objects.filter(code="pets", host_approved=True).update(credential="s3cret", headers={"X-Key": "s3cret"})
    User.objects.update(is_superuser=False)

    upload_file(acme.api("admin"), "publish", PETS)
    assert Server.objects.get(code="pets").credential == "s3cret"
    upload_file(acme.api("admin"), "publish", PETS, address="https://pets.example")

    assert Server.objects.values_list("credential", "headers", "host_approved").get(code="pets") == ("", {}, False)


def test_a_skill_folder_becomes_an_armed_standing_agent(acme, tmp_path):
    write_file(tmp_path / "digest/SKILL.md", SKILL)
    run_command("publish", tmp_path / "digest", "--org", "acme")
    assert StandingAgent.objects.get().prompt == "Résumé of the tickets,\nin two lines."

    write_file(tmp_path / "digest/actions.json", STEPS)
    run_command("publish", tmp_path / "digest", "--org", "acme")

    standing = StandingAgent.objects.get()
    assert (standing.steps, standing.armed) == ([{"tool": "helpdesk.list_tickets", "arguments": {}}], True)
    assert acme.apply().changes == []


def test_a_skill_is_refused_with_the_line_of_its_mistake(acme):
    for wrong, message in [
        (SKILL.replace("30 8", "61 8"), "SKILL.md, line 5: schedule"),
        (SKILL.replace("run_as", "runas"), "SKILL.md, line 4: runas: unknown key"),
        (SKILL.replace("name: digest", "name: A digest"), "SKILL.md, line 2: name"),
    ]:
        assert message in upload_file(acme.api("admin"), "publish", wrong, "SKILL.md").json()["error"]["message"]


def test_a_publish_takes_effect_on_the_next_call(acme, tmp_path):
    enable_agent(Agent.objects.get(code="helpdesk.assistant"), ["helpdesk.*"], by=None)
    assert "helpdesk_get_ticket" in acme.mcp("member").tools()

    publish_document(
        write_file(tmp_path / "app.yaml", MANIFEST.read_text().replace("helpdesk.get_ticket", "helpdesk.read_ticket"))
    )

    assert {"helpdesk_get_ticket", "helpdesk_read_ticket"} & acme.mcp("member").tools().keys() == {
        "helpdesk_read_ticket"
    }


def test_publishing_an_unchanged_file_takes_as_many_queries_for_200_tools_as_for_2(acme, tmp_path):
    def count_queries(tools):
        path = write_file(tmp_path / "api.json", build_openapi({f"/{n}": {"get": {}} for n in range(tools)}))
        publish_document(path, address=UNREACHABLE_URL)
        with CaptureQueriesContext(connection) as captured:
            publish_document(path)
        return len(captured)

    assert count_queries(2) == count_queries(200)
