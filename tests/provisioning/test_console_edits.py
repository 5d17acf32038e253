"""A console edit of a file's object stays in force, and its finding opens with the edit."""

import pytest

from provisioning.models import Declaration
from tests.provisioning.test_drift import LIST, get_open_findings, reconcile_first_drift
from tests.schedules.test_scheduler import BRIEFING

FILE_CRON, EDITED_CRON = "0 13 * * *", "30 7 * * *"


@pytest.fixture
def org(acme):
    acme.apply(standing_agents=[BRIEFING])
    return acme


def edit_schedule(org, cron):
    pages = org.pages("admin")
    form = pages.get("/standing-agents/briefing/edit/").context["form"]
    values = {field.name: field.value() for field in form if field.value() is not None}
    assert pages.post("/standing-agents/briefing/edit/", values | {"schedule": cron}).status_code == 302


def get_cron(org):
    return org.api("admin").get("standing-agents/briefing").json()["cron"]


def test_an_edited_schedule_survives_apply(org):
    edit_schedule(org, EDITED_CRON)

    changes = org.apply()

    assert (get_cron(org), changes.changes, get_open_findings()) == (EDITED_CRON, [], ["standing agent briefing"])


def test_a_schedule_edit_opens_a_finding_for_a_declaration_from_the_previous_release(org):
    declaration = Declaration.objects.get(model_label="schedules.StandingAgent")
    declaration.stored_values = {
        key: value for key, value in declaration.stored_values.items() if not key.startswith("declared_")
    }
    declaration.save()

    edit_schedule(org, EDITED_CRON)

    assert get_open_findings() == ["standing agent briefing"]


def test_reconciling_with_the_file_restores_its_schedule(org):
    edit_schedule(org, EDITED_CRON)

    reconcile_first_drift(org, "file")

    assert (get_cron(org), org.api("admin").get("findings").json()["items"]) == (FILE_CRON, [])


def test_the_file_controls_the_schedule_again_once_it_agrees(org):
    edit_schedule(org, EDITED_CRON)

    org.apply(standing_agents=[BRIEFING | {"schedule": EDITED_CRON}])
    org.apply(standing_agents=[BRIEFING])

    assert (get_cron(org), get_open_findings()) == (FILE_CRON, [])


def test_reverting_an_edit_closes_its_finding(org):
    edit_schedule(org, EDITED_CRON)
    assert get_open_findings() == ["standing agent briefing"]

    edit_schedule(org, FILE_CRON)

    assert get_open_findings() == []


@pytest.mark.parametrize(
    ("method", "path", "body", "subject"),
    [
        ("PATCH", "servers/helpdesk", {"active": False}, "server helpdesk"),
        ("PUT", "agents/helpdesk.assistant/grant", {"allowed_tool_codes": [LIST]}, "org grant helpdesk.assistant"),
        ("POST", "members/member@example.com/suspend", {}, "member member@example.com"),
        ("DELETE", "members/auditor@example.com/roles/auditor", None, "role auditor for auditor@example.com"),
        ("PATCH", "organization", {"second_person": True}, "organization Acme"),
    ],
)
def test_an_edit_opens_its_finding_without_a_publish(acme, method, path, body, subject):
    acme.apply(approval_policy={"second_person": False})

    acme.api("admin").request(method, path, json=body).raise_for_status()

    assert get_open_findings() == [subject]


def test_editing_a_field_that_the_file_omits_opens_no_finding(acme):
    acme.apply(approval_policy={"second_person": False})
    admin = acme.api("admin")
    admin.patch("organization", json={"second_person": True}).raise_for_status()
    reconcile_first_drift(acme, "console")

    admin.patch("organization", json={"retention_days": 400}).raise_for_status()

    assert get_open_findings() == []
