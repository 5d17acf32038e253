"""Drift between an organization file and console edits."""

from accounts.audit import update_and_record
from accounts.models import Organization
from catalog.actions.agents import update_agent
from catalog.actions.grants import disable_agent, enable_agent
from catalog.actions.servers import set_server_active
from catalog.models import Agent, OrgGrant, Server, Tool
from provisioning.drift import get_drifted_declarations, refresh_all_drift_findings
from schedules.models import Finding, StandingAgent
from tests.support.files import BRIEFING, PETS, UNREACHABLE_URL

LIST, GET, REPLY = "helpdesk.list_tickets", "helpdesk.get_ticket", "helpdesk.reply_to_ticket"


def get_assistant():
    return Agent.objects.get(org__slug="acme", code="helpdesk.assistant")


def build_grants(*codes):
    return [{"agent": "helpdesk.assistant", "allowed_tool_codes": list(codes)}]


def get_open_findings():
    return list(Finding.objects.filter_open().filter(kind="file_mismatch").values_list("subject", flat=True))


def reconcile_first_drift(org, keep):
    api = org.api("admin")
    (mismatch,) = api.get("file-mismatches").json()["items"]
    assert api.post(f"file-mismatches/{mismatch['id']}/reconcile", json={"keep": keep}).status_code == 200
    return mismatch


def test_a_grant_revoked_in_the_console_is_not_restored_until_an_admin_says_so(acme):
    acme.pages("admin").post("/agents/helpdesk.assistant/disable/")

    changes = acme.apply()

    assert (changes.changes, get_open_findings()) == ([], ["org grant helpdesk.assistant"])
    assert "helpdesk_list_tickets" not in acme.mcp("member").tools()
    assert reconcile_first_drift(acme, "file")["differences"] == [
        {"field": "state", "in_force": "off", "in_file": "on"}
    ]
    assert "helpdesk_list_tickets" in acme.mcp("member").tools()
    assert get_open_findings() == []


def test_a_kept_change_is_raised_again_until_the_file_agrees_and_then_the_file_leads(acme):
    enable_agent(get_assistant(), [LIST], by=acme.member("admin"))
    acme.apply()

    reconcile_first_drift(acme, "console")
    assert get_open_findings() == []
    acme.apply()
    assert get_open_findings() == ["org grant helpdesk.assistant"]
    acme.apply(grants=build_grants(LIST))
    assert get_open_findings() == []
    acme.apply(grants=build_grants(LIST, GET))
    assert OrgGrant.objects.get().allowed_tool_codes == [LIST, GET]


def test_a_finding_closes_when_the_person_undoes_their_change(acme):
    set_server_active(Server.objects.get(code="helpdesk"), False, by=acme.member("admin"))
    acme.apply()
    assert get_open_findings() == ["server helpdesk"]

    set_server_active(Server.objects.get(code="helpdesk"), True, by=acme.member("admin"))
    refresh_all_drift_findings()

    assert get_open_findings() == []


def test_a_file_that_narrows_narrows_what_a_person_changed_too(acme):
    enable_agent(get_assistant(), [LIST, REPLY], by=acme.member("admin"))

    acme.apply(grants=build_grants(LIST, GET))

    assert OrgGrant.objects.get().allowed_tool_codes == [LIST]
    assert get_open_findings() == ["org grant helpdesk.assistant"]
    acme.apply(grants=[])
    assert (OrgGrant.objects.get().active, get_open_findings()) == (False, [])


def test_a_change_to_one_field_does_not_hold_back_the_files_change_to_another(acme):
    bot = {"code": "bot", "tool_codes": ["helpdesk.*"], "commit_mode": "auto"}
    acme.apply(agents=[bot])
    update_agent(Agent.objects.get(code="bot"), {"name": "Renamed"}, by=acme.member("admin"))

    acme.apply(agents=[bot | {"commit_mode": "hitl"}])

    assert Agent.objects.values_list("name", "commit_mode").get(code="bot") == ("Renamed", "hitl")


def test_what_the_console_made_is_left_alone_until_the_file_lists_it(acme):
    autoresponder, in_file = Agent.objects.get(code="helpdesk.autoresponder"), acme.file["grants"]
    enable_agent(autoresponder, [LIST], by=acme.member("admin"))
    assert (acme.apply().changes, get_open_findings()) == ([], [])

    acme.apply(grants=[*in_file, {"agent": autoresponder.code, "allowed_tool_codes": [LIST]}])
    acme.apply(grants=in_file)

    assert not OrgGrant.objects.get(agent=autoresponder).active


def test_a_policy_and_an_override_set_in_the_console_stay(acme):
    acme.apply(approval_policy={"second_person": False}, tools=[{"code": REPLY, "side_effects": "read"}])
    Organization.objects.update(second_person=True)
    update_and_record(
        "tool.overridden", Tool.objects.get(code=REPLY), by=acme.member("admin"), override_side_effects=""
    )

    acme.apply()

    assert (acme.row.second_person, Tool.objects.get(code=REPLY).side_effects) == (True, "write")
    assert sorted(get_open_findings()) == ["organization Acme", f"tool {REPLY}"]


def test_the_files_secrets_do_not_go_to_an_address_that_a_person_set(acme):
    helpdesk, pets = acme.file["servers"][0], {"code": "pets", "openapi": PETS, "address": UNREACHABLE_URL}
    acme.apply(servers=[helpdesk, pets])
    moved = {"address": "https://pets.example", "host_approved": False}
    update_and_record("server.changed", Server.objects.get(code="pets"), by=acme.member("admin"), **moved)

    acme.apply(servers=[helpdesk, pets | {"credential": "s3cret"}])

    assert Server.objects.values("address", "host_approved", "credential").get(code="pets") == moved | {
        "credential": ""
    }
    assert "s3cret" not in Finding.objects.get(kind="file_mismatch").detail + str(reconcile_first_drift(acme, "file"))
    assert Server.objects.values_list("address", "credential").get(code="pets") == (UNREACHABLE_URL, "s3cret")


def test_a_standing_agent_taken_back_to_its_file_needs_a_new_dry_run(acme):
    acme.apply(standing_agents=[BRIEFING])
    steps = [{"tool": LIST, "arguments": {"status": "closed"}}]
    update_and_record("standing_agent.changed", StandingAgent.objects.get(), by=acme.member("admin"), steps=steps)
    acme.apply()

    reconcile_first_drift(acme, "file")

    assert StandingAgent.objects.values_list("steps", "armed").get() == ([{"tool": LIST, "arguments": {}}], False)


def test_only_an_admin_of_the_organization_reconciles_and_only_once(acme, globex):
    disable_agent(get_assistant(), by=acme.member("admin"))
    acme.apply()
    page = Finding.objects.get(kind="file_mismatch").link
    form = f"{page}{get_drifted_declarations(acme.row).get().pk}/"

    assert b"Org grant helpdesk.assistant" in acme.pages("operator").get(page).content
    assert acme.pages("operator").post(form, {"keep": "file"}).status_code == 403
    assert globex.pages("admin").post(form, {"keep": "file"}).status_code == 404
    assert b"now agrees" in acme.pages("admin").post(form, {"keep": "file"}, follow=True).content
    assert b"reconciled already" in acme.pages("admin").post(form, {"keep": "console"}, follow=True).content
