from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone
from playwright.sync_api import expect

from calls.models import Call
from catalog.models import Agent, Tool
from runs.engine import advance_run
from runs.models import Run
from schedules import activation
from schedules.actions import transfer_standing_agent
from schedules.activation import arm_standing_agent, retry_arming
from schedules.built_in_tool import AGENT_CODE, ARMING_TOOL_CODE
from schedules.models import Schedule, StandingAgent
from tests.schedules.test_scheduler import BRIEFING
from tests.support.dispatch import dispatch_approved_calls
from tests.support.errors import get_error_reason
from tests.support.provider import (
    provider,  # noqa: F401
    script_structured_output,
    script_text,
    script_tool_calls,
)

MINE = {name: value for name, value in BRIEFING.items() if name != "run_as"}
PROMPTED = {"steps": [], "prompt": "Sum up the tickets."}
NEW = "/standing-agents/-/new/"


def get_error_message(response):
    assert response.status_code in (403, 409, 422), response.text
    return response.json()["error"]["message"]


def test_rest_verifies_makes_a_dry_run_and_arms(acme):
    created = acme.api("member").post("standing-agents", json=MINE | {"required_tools": [" Helpdesk/List_Tickets"]})

    assert (created.status_code, created.json()["armed"], created.json()["run_as"]) == (201, True, "member@example.com")
    assert created.json()["next_fire_at"].endswith("T13:00:00Z")
    assert list(Run.objects.values_list("dry", "status")) == [(True, "ok")]
    assert get_error_reason(acme.api("support").post("standing-agents", json=MINE)) == "standing_agent_code_taken"


def test_what_fails_the_verifier_or_its_dry_run_is_not_created(acme):
    missing_ticket = {"tool": "helpdesk.get_ticket", "arguments": {"ticket_id": 99}}
    for who, change, reason, expected_text in [
        ("member", {"required_tools": []}, "required_tools_empty", "required_tools"),
        ("member", {"required_tools": None}, None, "required_tools"),
        ("member", {"required_tools": ["helpdesk.*"]}, None, "required_tools"),
        ("member", {"schedule": "0 25 * * *"}, "schedule_invalid", "bad hour field"),
        ("member", {"timezone": "Mars/Olympus"}, "timezone_unknown", "Mars/Olympus"),
        ("member", {"channel": "ops"}, "arming_trial_failed", "no notification channel"),
        ("member", {"run_as": "briefings"}, "run_as_requires_admin", "briefings"),
        ("admin", {"run_as": "member@example.com"}, "run_as_other_person", "member@example.com"),
        ("operator", {}, "arming_trial_failed", "has not opted into"),
        (
            "member",
            {"required_tools": ["helpdesk.get_ticket"], "steps": [missing_ticket]},
            "arming_trial_failed",
            "dry run did not pass",
        ),
    ]:
        response = acme.api(who).post("standing-agents", json=MINE | change)
        assert expected_text in get_error_message(response)
        if reason:  # schema validation errors are not specific to standing agents
            assert get_error_reason(response) == reason

    assert not StandingAgent.objects.exists()


def test_creation_and_a_fire_refuse_a_deactivated_server_in_the_same_words(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("admin").patch("servers/helpdesk", json={"active": False}).raise_for_status()

    run_id = acme.api("operator").post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)

    expected_text = get_error_message(acme.api("member").post("standing-agents", json=MINE | {"code": "another"}))
    assert expected_text == Run.objects.get(pk=run_id).reason
    assert "helpdesk.list_tickets" in expected_text


def test_only_its_person_changes_what_it_does_and_an_operator_when(acme):
    acme.api("member").post("standing-agents", json=MINE).raise_for_status()

    def get_response(who):
        api = acme.api(who)
        return (
            api.put("standing-agents/briefing", json=MINE | {"name": who}).status_code,
            api.post("standing-agents/briefing/pause").status_code,
        )

    people = {"member": (200, 200), "operator": (403, 200), "admin": (403, 403), "support": (404, 404)}
    assert {who: get_response(who) for who in people} == people
    assert acme.api("operator").delete("standing-agents/briefing").status_code == 403
    assert acme.api("member").delete("standing-agents/briefing").status_code == 204
    assert acme.api("support").post("standing-agents", json=MINE).json()["next_fire_at"]


def test_an_edit_does_not_move_the_next_fire_and_one_that_fails_changes_nothing(acme, provider):  # noqa: F811
    provider.bind(acme)
    provider.script(*[script_tool_calls("helpdesk_list_tickets"), script_text("Done.")] * 2)
    api, body = acme.api("member"), MINE | PROMPTED | {"history": 2}
    rendered = api.post("standing-agents", json=body).json()["next_fire_at"]

    assert api.put("standing-agents/briefing", json=body | {"prompt": "Count."}).json()["next_fire_at"] == rendered
    assert "without calling any" in get_error_message(
        api.put("standing-agents/briefing", json=body | {"prompt": "Guess."})
    )

    standing_agent = StandingAgent.objects.get()
    assert (standing_agent.prompt, standing_agent.armed, standing_agent.build_run().history) == ("Count.", True, 2)


def test_a_dry_run_does_not_arm_what_was_changed_while_it_ran(acme, monkeypatch):
    acme.apply(standing_agents=[BRIEFING])
    StandingAgent.objects.update(armed=False)
    trial = activation.run_trial

    def edit_then_run_trial(standing_agent):
        StandingAgent.objects.update(steps=[{"tool": "helpdesk.list_tickets", "arguments": {"status": "?"}}])
        return trial(standing_agent)

    monkeypatch.setattr(activation, "run_trial", edit_then_run_trial)

    assert not arm_standing_agent(StandingAgent.objects.get())


def test_a_dry_run_that_cost_tokens_is_tried_again_less_and_less_often(acme, provider):  # noqa: F811
    provider.bind(acme)
    provider.script(script_text("All is well."))
    acme.apply(standing_agents=[BRIEFING | PROMPTED])
    standing_agent, start = StandingAgent.objects.get(), timezone.now()
    assert [item["kind"] for item in acme.api("operator").get("findings").json()["items"]] == ["not_armed"]

    asked = []
    for minutes in (1, 16, 17, 40, 47):
        with time_machine.travel(start + timedelta(minutes=minutes)):
            with acme.row.change_atomically():
                pass
            retry_arming(standing_agent.pk)
        asked.append(len(provider.requests))

    assert asked == [1, 2, 2, 2, 3]


def test_handing_over_disarms_it_until_it_has_passed_as_the_service_account(acme):
    acme.api("member").post("standing-agents", json=MINE).raise_for_status()
    standing_agent = StandingAgent.objects.get()

    transfer_standing_agent(standing_agent, acme.member("briefings"), by=acme.member("admin"))
    assert Schedule.objects.get().next_fire_at is None
    retry_arming(standing_agent.pk)

    assert Schedule.objects.get().next_fire_at
    assert Run.objects.latest("id").member == acme.member("briefings")


def test_the_mcp_tool_is_held_even_under_auto_and_is_safe_to_repeat(acme):
    acme.api("admin").post("scheduler/tool").raise_for_status()
    acme.file["members"][-1]["agents"] = ["helpdesk.assistant", AGENT_CODE]
    Agent.objects.filter(code=AGENT_CODE).update(commit_mode="auto")
    acme.apply(grants=[*acme.file["grants"], {"agent": AGENT_CODE, "allowed_tool_codes": [ARMING_TOOL_CODE]}])
    client, name = acme.mcp("member"), "countersign_arm_standing_agent"
    assert "ARMS ITS SCHEDULE" in client.tools()[name].description
    arguments = MINE | {"timezone": "UTC", "required_tools": ["helpdesk_list_tickets"]}

    for count, asked in enumerate([arguments, arguments | {"name": "briefing"}]):
        call = Call.objects.get(pk=client.ask(name, **asked))
        assert StandingAgent.objects.count() == count
        acme.api("reviewer").post(f"approvals/{call.pk}/approve").raise_for_status()
        dispatch_approved_calls(call)
        call.refresh_from_db()
        assert call.state == "succeeded", call.reason

    standing_agent = StandingAgent.objects.get()
    assert (standing_agent.armed, standing_agent.member, Run.objects.count()) == (True, acme.member("member"), 1)


@pytest.fixture
def many_tools(acme):
    one = Tool.objects.get(code="helpdesk.list_tickets")
    with acme.row.change_atomically():
        Tool.objects.bulk_create(
            Tool(org=one.org, server=one.server, code=f"helpdesk.a{n}", mcp_name=f"a{n}", description=f"Widget {n}.")
            for n in range(938)
        )


def test_a_sentence_is_drafted_from_a_few_of_942_tools_and_saves_nothing(acme, provider, many_tools):  # noqa: F811
    provider.bind(acme)
    drafted = {"name": "Ticket count", "agent": MINE["agent"], "schedule": "30 8 * * *", "timezone": "UTC"}
    drafted |= {"required_tools": ["helpdesk.list_tickets"], "prompt": "Count them."}
    provider.script(
        script_structured_output(drafted),
        script_structured_output(drafted),
        script_tool_calls("helpdesk_list_tickets"),
        script_text("One."),
    )
    sentence = {"sentence": "Every morning at 8:30, list the open tickets"}

    rendered = acme.pages("admin").post("/standing-agents/-/draft/", sentence).text
    draft = acme.api("admin").post("scheduler/drafts", json=sentence).json()

    assert "At 08:30 every day" in rendered
    assert 'value="helpdesk.list_tickets" checked' in rendered
    assert "helpdesk.list_tickets" in provider.requests[0].text
    assert provider.requests[0].text.count("Widget") < 60
    assert not StandingAgent.objects.exists()
    assert acme.api("admin").post("standing-agents", json=draft).json()["armed"]


def test_the_form_finds_a_tool_among_942_and_explains_the_schedule_as_it_is_typed(acme, page, many_tools):
    acme.sign_in(page, "admin", NEW)
    page.get_by_label("Name", exact=True).fill("Open tickets")
    page.get_by_label("Search the tools").fill("list tick")
    expect(page.locator("#picker input")).to_have_count(1)
    page.get_by_label("helpdesk.list_tickets").check()
    page.get_by_label("Search the tools").fill("a937")
    expect(page.locator("#picker input")).to_have_count(2)

    page.get_by_label("Schedule", exact=True).fill("61 * * * *")
    expect(page.locator("#schedule-description")).to_contain_text("bad minute field")
    page.get_by_label("Time zone").fill("europe/berlin")
    page.get_by_label("Schedule", exact=True).fill("30 8 * * mon")
    expect(page.locator("#schedule-description")).to_contain_text("At 08:30 on Monday, Europe/Berlin")
    expect(page.locator("#schedule-description li")).to_have_count(6)

    page.get_by_text("Edit as YAML or JSON").click()
    page.get_by_label("fixed steps").fill("- tool: helpdesk.get_ticket")
    page.get_by_role("button", name="Dry run and arm").click()
    expect(page.get_by_text("not in required_tools")).to_be_visible()
    page.get_by_label("Tool", exact=True).select_option("helpdesk.list_tickets")
    page.get_by_role("button", name="Dry run and arm").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Open tickets")

    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Name", exact=True).fill("Tickets")
    page.get_by_role("button", name="Dry run and save").click()
    expect(page.get_by_text("Tickets is saved.")).to_be_visible()
    assert StandingAgent.objects.get().required_tools == ["helpdesk.list_tickets"]
