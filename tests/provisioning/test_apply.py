import json
import re

import pytest

from accounts.models import AuditEvent, Member, Organization
from catalog.models import Agent, Server, Tool
from core.exceptions import UserFacingError
from harness.clients import get_state, get_text
from harness.organization import MANIFEST, Org
from harness.servers import find_free_port
from provisioning.apply import apply_file
from provisioning.export import export_organization
from provisioning.reports import ChangeReport
from schedules.models import StandingAgent
from tests.support.files import BRIEFING, PETS, write_file
from tests.support.mcp_servers import Upstream, build_tool

RULE = {"name": "Long", "tool_codes": ["helpdesk.reply*"], "when": "size(args.body) > 9", "effect": "hold"}
OVERRIDE = {"code": "helpdesk/get_ticket", "side_effects": "write"}


def test_the_same_file_applied_twice_changes_nothing(acme):
    acme.apply(standing_agents=[BRIEFING], rules=[RULE], tools=[OVERRIDE], approval_policy={"expires_after": "1h"})
    events = AuditEvent.objects.count()

    again = acme.apply()

    assert (again.changes, again.notes) == ([], [])
    assert AuditEvent.objects.count() == events


def test_a_dry_run_shows_the_changes_and_saves_nothing(site, tmp_path):
    changes = Org(site, tmp_path, Org.standard("acme", "http://127.0.0.1:9")).apply(dry_run=True)

    assert "+ tool helpdesk.reply_to_ticket" in map(str, changes.changes)
    assert not Organization.objects.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("members:\n  - email: a@example.com\n    rolez: [admin]\n", r"line 4: .*Did you mean 'roles'"),
        ("grants:\n  - {agent: ghost, allowed_tool_codes: []}\n", r"line 3: .*there is no agent ghost"),
        ("name: [unclosed\n", r"line 3: expected ',' or '\]'"),
        ("servers:\n  - {code: a, url: '${NOT_SET}'}\n", r"line 3: .*NOT_SET is not set"),
        ("servers:\n  - {code: a, url: 'http://127.0.0.1:9', env: {A: b}}\n", r"line 3: .*env does not go with url"),
        ("agents:\n  - {code: a, tool_codes: []}\n  - {code: a, tool_codes: ['*']}\n", r"line 4: .*a is listed twice"),
        ("members:\n  - email: a@example.com\n  - email: A@Example.com\n", r"line 4: .*a@example.com is listed twice"),
        (
            "grants:\n  - {agent: a, allowed_tool_codes: []}\n  - {agent: a, allowed_tool_codes: ['*']}\n",
            r"line 4: .*a is listed twice",
        ),
        ("members:\n  - {email: a@example.com, roles: [{role: x, server: no}]}\n", r"line 3: .*there is no server no"),
        (
            "servers:\n  - code: a\n    address: http://127.0.0.1:9\n    manifest:\n      spec: {ai: {tols: []}}",
            "line 6",
        ),
    ],
)
def test_a_broken_file_names_its_line_and_cause_and_changes_nothing(tmp_path, content, message):
    with pytest.raises(UserFacingError, match=rf"org.yaml, {message}"):
        apply_file(write_file(tmp_path / "org.yaml", f"org: acme\n{content}"))

    assert not Organization.objects.exists()


def test_a_broken_manifest_leaves_the_catalog_as_it_was(acme, tmp_path):
    broken = write_file(tmp_path / "app.yaml", MANIFEST.read_text().replace("side_effects: write", "side_efects: read"))

    with pytest.raises(UserFacingError, match=r"app.yaml, line \d+: .*Did you mean 'side_effects'"):
        acme.apply(servers=[acme.file["servers"][0] | {"manifest": str(broken)}])

    assert Tool.objects.get(code="helpdesk.reply_to_ticket").side_effects == "write"


def test_a_grant_removed_from_the_file_is_revoked(acme):
    assert get_state(acme.mcp("member").call("helpdesk_list_tickets")) != "refused"

    changes = acme.apply(grants=[])

    assert list(map(str, changes.changes)) == ["- org grant helpdesk.assistant"]
    assert "not enabled" in get_text(acme.mcp("member").call("helpdesk_list_tickets"))


def test_a_removed_server_takes_its_tools_agents_and_standing_agents_along_and_can_come_back(acme, tmp_path):
    declaring = write_file(
        tmp_path / "app.yaml", MANIFEST.read_text() + f"    standing_agents: {json.dumps([BRIEFING])}\n"
    )
    acme.apply(servers=[acme.file["servers"][0] | {"manifest": str(declaring)}])
    whole = dict(acme.file)

    acme.apply(servers=[], grants=[], members=[{"email": "admin@example.com", "roles": ["admin"]}], service_accounts=[])

    for model in (Server, Tool, Agent, StandingAgent):
        assert not model.objects.filter(active=True).exclude(code__startswith="countersign").exists()
    assert StandingAgent.objects.get().schedule.next_fire_at is None
    acme.apply(**whole)
    assert "helpdesk_list_tickets" in acme.mcp("member").tools()
    assert StandingAgent.objects.get().schedule.next_fire_at


def test_what_a_file_no_longer_says_about_a_tool_a_permission_or_the_policy_is_undone(acme):
    roles = [{"code": "helpdesk.ticket.reply", "roles": ["user"]}]
    milder = [{"code": "helpdesk.refund_order", "side_effects": "read"}]
    acme.apply(tools=milder, permissions=roles, approval_policy={"members_confirm_own": True})
    assert "helpdesk_reply_to_ticket" in acme.mcp("member").tools()

    acme.apply(tools=[], permissions=[], approval_policy={})

    assert Tool.objects.get(code="helpdesk.refund_order").side_effects == "destructive"
    assert "helpdesk_reply_to_ticket" not in acme.mcp("member").tools()
    assert not acme.row.members_confirm_own


def test_a_member_who_leaves_the_file_loses_their_tokens_and_held_calls_for_good(acme):
    held, api = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello"), acme.api("support")
    everyone = acme.file["members"]

    acme.apply(members=[each for each in everyone if each["email"] != "support@example.com"])
    assert acme.apply(members=everyone).notes == []

    assert acme.member("support").active
    assert api.get("calls").status_code == 401
    assert acme.api("admin").get(f"calls/{held}").json()["state"] == "cancelled"


def test_a_file_cannot_leave_an_organization_without_an_admin(acme):
    with pytest.raises(UserFacingError, match=r"without an admin\. Keep admin@"):
        acme.apply(members=[{"email": "reviewer@example.com", "roles": ["reviewer"]}])
    assert acme.member("admin").has_role("admin")

    acme.apply(members=[{"email": "reviewer@example.com", "roles": ["admin"]}])
    assert not acme.member("admin").active


def test_a_new_server_that_is_down_does_not_hold_up_the_rest_of_the_file(acme):
    down = {"code": "crm", "url": f"http://127.0.0.1:{find_free_port()}/mcp"}

    changes = acme.apply(servers=[*acme.file["servers"], down], grants=[])

    assert "- org grant helpdesk.assistant" in map(str, changes.changes)
    assert any("crm" in note and "saved without tools" in note for note in changes.notes)


def test_only_the_first_listing_of_an_mcp_server_is_accepted_as_it_stands(acme):
    with Upstream([build_tool("search", "read", description="First")]) as crm:
        acme.apply(**crm.sections("crm"))
        crm.tools = [build_tool("search", "read", description="Second"), build_tool("send")]
        acme.apply()

    assert list(Tool.objects.filter(server__code="crm").values_list("description", flat=True)) == ["First"]


def test_a_kept_secret_does_not_follow_a_server_to_a_new_address(acme, tmp_path):
    pets = {"code": "pets", "openapi": PETS, "address": "http://127.0.0.1:9"}
    acme.apply(servers=[acme.file["servers"][0], pets | {"credential": "s3cret", "headers": {"X-Team": "s3cret"}}])
    kept = pets | {"credential": None, "headers": {"X-Team": None}}
    assert acme.apply(servers=[acme.file["servers"][0], kept]).changes == []

    changes = acme.apply(servers=[acme.file["servers"][0], kept | {"address": "http://127.0.0.1:10"}])

    assert Server.objects.values_list("credential", "headers").get(code="pets") == ("", {})
    assert "s3cret" not in ChangeReport.from_change_set(changes, dry_run=False).as_text()


def test_an_export_has_no_secret_changes_nothing_here_and_makes_the_same_organization_elsewhere(acme, tmp_path):
    with Upstream([build_tool("search", "read")]) as crm:
        servers = [
            *acme.file["servers"],
            {"code": "crm", "url": crm.url, "public_location": True, "headers": {"Authorization": "Bearer s3cret"}},
            {"code": "pets", "openapi": PETS, "address": "http://127.0.0.1:9", "credential": "s3cret", "active": False},
        ]
        agent = {"code": "all", "tool_codes": ["*"], "temperature": 0, "budget": {"max_cost_usd_per_run": 0.1}}
        roles = [{"code": "helpdesk.ticket.reply", "roles": ["lead"]}]
        acme.apply(
            servers=servers,
            agents=[agent],
            standing_agents=[BRIEFING],
            rules=[RULE],
            tools=[OVERRIDE],
            permissions=roles,
        )
        exported = export_organization(acme.row)
        assert "s3cret" not in exported
        assert apply_file(write_file(tmp_path / "same.yaml", exported)).changes == []

        apply_file(write_file(tmp_path / "copy.yaml", exported.replace("org: acme", "org: copy")))

    copy = Organization.objects.get(slug="copy")
    assert Member.objects.filter(org=copy).count() == 8
    definitions = [
        list(Tool.objects.filter(org=org).order_by("code").values_list("code", "input_schema"))
        for org in (acme.row, copy)
    ]
    assert definitions[0] == definitions[1]
    secrets = r"(?m)^ +(headers:\n.*|credential:.*)\n"
    assert export_organization(copy).replace("copy", "acme") == re.sub(secrets, "", exported)


@pytest.mark.unmigrated
def test_the_commands_work_on_an_empty_data_folder(install):
    install.apply({"org": "acme"})

    published = install.command("publish", MANIFEST.parent, "--org", "acme", "--address", "http://127.0.0.1:9")

    assert "+ tool helpdesk.list_tickets" in published.stdout
    assert published.stderr == ""
    assert "code: helpdesk.list_tickets" in install.command("export", "--org", "acme").stdout


def test_an_export_has_the_settings_made_in_the_console_and_names_what_it_cannot_hold(acme, provider, tmp_path):
    admin, settings = acme.api("admin"), {"require_second_factor": True, "retention_days": 90}
    admin.patch("organization", json=settings).raise_for_status()
    admin.patch("servers/helpdesk", json={"member_auth": "token"}).raise_for_status()
    admin.post("channels", json={"name": "ops", "kind": "chat", "url": "http://127.0.0.1:9"}).raise_for_status()
    binding = provider.bind(acme)

    exported = admin.get("export").json()["file"]
    apply_file(write_file(tmp_path / "copy.yaml", exported.replace("org: acme", "org: copy")))

    assert f"# Not in this file: the provider binding {binding}.\n" in exported
    assert "channels:\n- name: ops\n" in exported
    assert Organization.objects.values(*settings).get(slug="copy") == settings
    assert Tool.objects.filter(org__slug="copy").first().server.member_auth == "token"


def test_a_diff_gives_a_length_of_time_as_the_file_writes_it(acme):
    changes = acme.apply(approval_policy={"expires_after": "90m"})

    assert (
        "expires_after - 3d\n    expires_after + 90m" in ChangeReport.from_change_set(changes, dry_run=False).as_text()
    )
