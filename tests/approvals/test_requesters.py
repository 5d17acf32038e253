"""Who counts as having asked for a call, and when their approval does not count."""

import pytest

from calls.models import Call
from harness.bank import request_payment
from harness.clients import create_rest_client
from policies.models import Rule
from runs.engine import advance_run
from tests.schedules.test_scheduler import REPLIES


@pytest.mark.usefixtures("decision_route")
def test_a_quorum_excludes_the_requester(firm):
    firm.change_member("admin", roles=["admin", "reviewer"])
    firm.add_hold_rule(quorum=2)
    call = firm.create_held_call(who="reviewer")

    assert firm.approve(call, "reviewer").status_code == 403
    assert [firm.approve(call, who).json()["state"] for who in ("second", "admin")] == ["held", "approved"]


def test_a_quorum_that_needs_the_requester_is_refused_at_once(firm):
    firm.add_hold_rule(quorum=2)

    assert request_payment(firm.api("reviewer"), "a").status_code == 403
    assert Call.objects.get().gate == "deciders"


@pytest.mark.usefixtures("decision_route")
def test_second_person_false_lets_the_requester_count_towards_a_quorum(firm):
    firm.add_hold_rule(quorum=2, second_person=False)
    call = firm.create_held_call(who="reviewer")

    assert [firm.approve(call, who).json()["state"] for who in ("reviewer", "second")] == ["held", "approved"]


@pytest.mark.parametrize("setting", [{}, {"second_person": False}, {"second_person": True}])
def test_second_person_survives_the_editor_and_rest(firm, setting):
    firm.add_hold_rule(quorum=2, **setting)
    rule, pages = Rule.objects.get(), firm.pages("admin")
    editor = pages.get(f"/rules/{rule.pk}/", follow=True)

    values = {field.name: field.value() or "" for field in editor.context["form"]}
    assert pages.post(editor.request["PATH_INFO"], values | {"save": ""}).status_code == 302

    definition = firm.api("admin").get(f"rules/{rule.pk}").json()["definition"]
    assert definition == {"name": "Payments", "tool_codes": ["bank.*"], "effect": "hold", "quorum": 2} | setting


@pytest.mark.parametrize("credential", ["own token", "service account's token"])
@pytest.mark.usefixtures("decision_route")
def test_whoever_started_a_run_is_no_second_person_for_its_call(acme, credential):
    acme.apply(standing_agents=[REPLIES], approval_policy={"second_person": True})
    admin = starter = acme.api("admin")
    for role in ("reviewer", "operator"):
        admin.put(f"members/admin@example.com/roles/{role}").raise_for_status()
    if credential == "service account's token":
        admin.put("members/briefings/roles/operator").raise_for_status()
        token = admin.post("tokens", json={"label": "Script", "scope": "api", "member": "briefings"})
        starter = create_rest_client(acme.site, token.json()["secret"])

    advance_run(starter.post("standing-agents/briefing/runs").raise_for_status().json()["id"])

    path = f"approvals/{Call.objects.get(state='held').pk}/approve"
    assert [api.post(path).status_code for api in (admin, acme.api("reviewer"))] == [403, 200]
