import re

import pytest
from django.utils.html import strip_tags
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from catalog.codes import CodeMatcher
from catalog.models import Agent, OrgGrant, UserGrant
from catalog.tool_search import update_patterns
from harness.clients import get_text
from harness.confirmation import submit_confirmation
from tests.support.catalogs import add_tools
from tests.support.errors import get_error_reason

ASSISTANT, AUTO = "/agents/helpdesk.assistant/", "/agents/helpdesk.autoresponder/"
FORM = {"code": "triage", "tool_codes": "\ufeffhelpdesk/get_ticket,\r\n helpdesk.list_*", "expose_to_mcp": "on"}
FORM |= {"commit_mode": "hitl", "visibility": "platform"}


def test_an_agent_made_in_the_console_works_once_it_is_enabled_and_opted_into(acme):
    admin = acme.pages("admin")
    assert admin.post("/agents/-/new/", FORM).url == "/o/acme/agents/triage/"
    assert acme.mcp("reviewer").tools() == {}

    admin.post("/agents/triage/", {"allowed": "helpdesk.*", "save": ""})
    acme.pages("reviewer").post("/agents/triage/opt-in/")

    assert acme.mcp("reviewer").tools().keys() == {"helpdesk_get_ticket", "helpdesk_list_tickets"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"code": "Helpdesk.Assistant"}, "There is already an agent helpdesk.assistant"),
        ({"code": "two words"}, "should be letters, digits"),
        ({"tool_codes": "git[.*"}, "or a glob such as git.*"),
        ({"temperature": "9"}, "less than or equal to 2"),
        ({"max_tokens_per_run": "many"}, "valid integer"),
    ],
)
def test_a_bad_agent_is_explained_and_what_was_typed_is_kept(acme, fields, message):
    page_text = acme.pages("admin").post("/agents/-/new/", FORM | {"name": "Kept name"} | fields).text

    assert message in page_text
    assert "Kept name" in page_text
    assert Agent.objects.count() == 2


def test_an_edit_that_removes_approvals_names_the_writes_and_waits_for_a_second_click(acme):
    admin, change = acme.pages("admin"), FORM | {"tool_codes": "helpdesk.*", "commit_mode": "auto", "active": "on"}

    response = admin.post(f"{ASSISTANT}edit/", change)
    assert [item.tools for item in response.context["loosenings"]] == [
        ["helpdesk.refund_order", "helpdesk.reply_to_ticket"]
    ]
    assert Agent.objects.get(code="helpdesk.assistant").commit_mode == "hitl"

    submit_confirmation(admin, response)
    assert Agent.objects.values_list("commit_mode", "overridden").get(code="helpdesk.assistant") == ("auto", True)


def test_agents_grants_and_opt_ins_over_rest(acme):
    admin, member = acme.api("admin"), acme.api("reviewer")
    created = admin.post("agents", json={"code": "triage", "tool_codes": ["helpdesk.*"], "commit_mode": "auto"})
    assert (created.status_code, created.json()["enabled"]) == (201, False)
    refused = member.put("agents/triage/opt-in", json={})
    assert (refused.status_code, get_error_reason(refused)) == (422, "agent_not_enabled")
    assert "Did you mean 'expose_to_mcp'" in admin.patch("agents/triage", json={"expose_mcp": True}).text
    admin.patch("agents/triage", json={"expose_to_mcp": True}).raise_for_status()

    grant = {"allowed_tool_codes": ["helpdesk.*_ticket", "crm.*"]}
    preview = admin.post("agents/triage/grant/preview", json=grant).json()
    admin.put("agents/triage/grant", json=grant).raise_for_status()
    member.put("agents/triage/opt-in", json={"allowed_tool_codes": ["helpdesk/get_ticket"]}).raise_for_status()

    assert [tool["code"] for tool in preview["unapproved"]] == ["helpdesk.reply_to_ticket"]
    assert preview["unmatched"] == ["crm.*"]
    assert acme.mcp("reviewer").tools().keys() == {"helpdesk_get_ticket"}
    assert [item["member"] for item in admin.get("agents/triage/opt-ins").json()["items"]] == ["reviewer@example.com"]
    assert member.get("agents/triage").json()["definition"] is None
    assert member.delete("agents/triage/opt-in").status_code == 204
    assert acme.mcp("reviewer").tools() == {}


def test_an_admin_opts_in_service_accounts_but_never_other_people(acme):
    admin, path = acme.api("admin"), "agents/helpdesk.assistant/opt-in?member="

    assert admin.put(f"{path}briefings", json={"allowed_tool_codes": ["helpdesk.get_*"]}).status_code == 200
    assert admin.put(f"{path}reviewer@example.com", json={}).status_code == 403
    assert acme.api("member").delete(f"{path}briefings").status_code == 403


def test_a_private_agent_does_not_exist_for_other_members(acme):
    acme.api("admin").patch("agents/helpdesk.assistant", json={"visibility": "private"})

    assert acme.pages("member").get(ASSISTANT).status_code == 404
    assert [agent["code"] for agent in acme.api("member").get("agents").json()["items"]] == ["helpdesk.autoresponder"]
    assert "helpdesk.assistant" not in get_text(acme.mcp("member").call("helpdesk_list_tickets"))


def test_the_preview_says_which_writes_run_without_approval_and_that_a_glob_covers_future_tools(acme):
    admin = acme.pages("admin")
    assert "This write will run without approval" in admin.get(AUTO).text
    assert "future tools" not in admin.get(AUTO).text
    assert "also covers future tools" in admin.get(ASSISTANT).text

    acme.apply(rules=[{"name": "All replies", "tool_codes": ["helpdesk.reply_*"], "effect": "hold"}])

    assert "will run without approval" not in admin.get(AUTO).text


def test_a_grant_that_could_allow_nothing_is_refused(acme):
    admin = acme.pages("admin")

    assert "Pick at least one tool" in admin.post(AUTO, {"allowed": " ", "save": ""}).text
    assert (
        "does not claim helpdesk.refund_order"
        in admin.post(AUTO, {"allowed": "helpdesk.refund_order", "save": ""}).text
    )
    assert OrgGrant.objects.count() == 1


def test_disabling_first_shows_the_standing_agents_and_held_calls_that_it_stops(acme):
    briefing = {"code": "briefing", "name": "Morning briefing", "agent": "helpdesk.assistant", "run_as": "briefings"}
    briefing |= {"schedule": "0 9 * * *", "timezone": "UTC", "required_tools": ["helpdesk.list_tickets"]}
    acme.apply(standing_agents=[briefing | {"steps": [{"tool": "helpdesk.list_tickets"}]}])
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    admin = acme.pages("admin")

    page_text = admin.get(f"{ASSISTANT}disable/").text
    dependents = acme.api("admin").get("agents/helpdesk.assistant/dependents").json()
    admin.post(f"{ASSISTANT}disable/")

    assert "Morning briefing" in page_text
    assert "1 waiting call will be refused" in page_text
    assert [call["id"] for call in dependents["calls"]] == [call_id]
    assert acme.mcp("support").tools() == {}


def test_the_preview_tells_what_a_rule_always_denies_from_what_will_wait(acme):
    rules = {"helpdesk.refund_order": "deny", "helpdesk.get_ticket": "hold"}
    unconditional_rules = [{"name": effect, "tool_codes": [code], "effect": effect} for code, effect in rules.items()]
    acme.apply(
        rules=[*unconditional_rules, {"name": "Some", "tool_codes": ["helpdesk.*"], "effect": "deny", "when": "1 > 2"}]
    )

    preview = acme.api("admin").post("agents/helpdesk.assistant/grant/preview", json={"allowed_tool_codes": ["*"]})
    page_text = " ".join(strip_tags(acme.pages("admin").get(ASSISTANT).text).split())

    assert [[tool["code"] for tool in preview.json()[kind]] for kind in ("held", "denied", "unapproved")] == [
        ["helpdesk.get_ticket", "helpdesk.reply_to_ticket"],
        ["helpdesk.refund_order"],
        [],
    ]
    assert "4 tools. 2 will wait for approval. 1 is denied by a rule." in page_text


def test_an_admin_picks_among_942_tools_by_group_and_by_search(acme, page):
    effects = ("read", "write", "destructive")
    for server in ("crm", "erp", "wiki"):
        add_tools(acme.row, server, {f"tool_{n}": {"declared_side_effects": effects[n % 3]} for n in range(314)})
    acme.apply(agents=[{"code": "wide", "tool_codes": ["crm.*", "erp.*", "wiki.*"], "commit_mode": "auto"}])
    acme.sign_in(page, "admin", "/agents/wide/")
    preview = page.locator("#unlocked")
    expect(preview).to_contain_text("These 627 writes will run without approval")

    page.get_by_label(re.compile("crm.*Destructive", re.S)).uncheck()
    expect(preview).to_contain_text("838 tools")
    page.get_by_label("Search tools").fill("erp.tool_313")
    page.get_by_role("checkbox", name="erp.tool_313").uncheck()
    expect(preview).to_contain_text("These 522 writes will run without approval")
    expect(preview).to_contain_text("wiki.* also covers future tools")
    page.get_by_role("button", name="Enable").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Let 522 tools run")
    page.get_by_role("button", name="Save and allow fewer approvals").click()

    expect(page.get_by_role("heading", level=1)).to_contain_text("Enabled")
    grant = OrgGrant.objects.get(agent__code="wide")
    codes = ("crm.tool_1", "crm.tool_2", "erp.tool_312", "erp.tool_313", "wiki.later")
    assert [code in grant.allowed for code in codes] == [True, False, True, False, True]


def test_a_member_narrows_their_tools(acme, page):
    acme.sign_in(page, "member", ASSISTANT)

    page.get_by_role("checkbox", name="helpdesk.get_ticket").uncheck()
    expect(page.locator("#unlocked")).to_contain_text("3 tools")  # the preview moves the button
    page.get_by_role("button", name="Save the tools").click()

    expect(page.get_by_role("status")).to_contain_text("saved")
    assert acme.mcp("member").tools().keys() == {"helpdesk_list_tickets"}
    assert UserGrant.objects.get(member=acme.member("support")).allowed_tool_codes is None


AVAILABLE_CODES = ["a.get", "a.put", "ab.get", "b.get", "b.put"]
CODE_SUBSETS = st.sets(st.sampled_from(AVAILABLE_CODES))


@given(st.lists(st.sampled_from([*AVAILABLE_CODES, "*", "a.*", "*.get", "c.*"])), CODE_SUBSETS, CODE_SUBSETS)
def test_updating_patterns_changes_exactly_the_selected_tools(patterns, add, drop):
    after = update_patterns(patterns, AVAILABLE_CODES, add=add, drop=drop)

    assert (
        CodeMatcher(after).select_matches(AVAILABLE_CODES)
        == (CodeMatcher(patterns).select_matches(AVAILABLE_CODES) - drop) | add
    )
    assert ("c.*" in after) == ("c.*" in patterns)
