"""A button acts on the state that its page showed. After a colleague's change it changes nothing."""

from datetime import timedelta

import pytest
from django.urls import reverse
from django.utils import timezone

from tests.schedules.test_scheduler import BRIEFING
from tests.support.html_forms import open_form


def check_refused_until_reloaded(client, path, button, change, read_state, **values):
    form = open_form(client, path, button).fill(**values)
    change().raise_for_status()
    expected = read_state()

    response = form.submit(client, follow=True)

    assert read_state() == expected
    assert "changed after you opened" in response.text
    open_form(client, path, button).fill(**values).submit(client)
    assert read_state() != expected


@pytest.mark.parametrize("button", ["Keep the time that fires", "Use the declared time"])
def test_reconciling_a_schedule(acme, button):
    acme.apply(standing_agents=[BRIEFING])
    api, path = acme.api("operator"), "standing-agents/briefing"
    api.patch(f"{path}/schedule", json={"cron": "1 1 * * *"}).raise_for_status()

    check_refused_until_reloaded(
        acme.pages("operator"),
        reverse("reconcile", args=["briefing"]),
        button,
        change=lambda: api.patch(f"{path}/schedule", json={"cron": "2 2 * * *"}),
        read_state=lambda: api.get(path).json(),
    )


@pytest.mark.parametrize("button", ["Put the file's values", "Keep what is in force"])
def test_reconciling_a_file_mismatch(acme, button):
    api, agent = acme.api("admin"), {"code": "helper", "name": "From the file", "tool_codes": ["helpdesk.list*"]}
    acme.apply(agents=[agent])
    api.patch("agents/helper", json={"name": "First"}).raise_for_status()
    acme.apply()

    check_refused_until_reloaded(
        acme.pages("admin"),
        reverse("file_mismatches"),
        button,
        change=lambda: api.patch("agents/helper", json={"name": "Second"}),
        read_state=lambda: api.get("file-mismatches").json(),
    )


def test_overriding_a_tool(acme):
    api, code = acme.api("admin"), "helpdesk.reply_to_ticket"

    check_refused_until_reloaded(
        acme.pages("admin"),
        reverse("tool", args=[code]),
        "Save the override",
        change=lambda: api.patch(f"tools/{code}", json={"side_effects": "destructive"}),
        read_state=lambda: api.get(f"tools/{code}").json(),
        retry="unsafe",
    )


def test_adding_roles_to_a_permission(acme):
    api, client, path = acme.api("admin"), acme.pages("admin"), reverse("server", args=["helpdesk"])
    (code,) = open_form(client, path, "Save").values["permission"]

    check_refused_until_reloaded(
        client,
        path,
        "Save",
        change=lambda: api.patch(f"permissions/{code}", json={"added_roles": ["auditor"]}),
        read_state=lambda: api.get("permissions").json(),
        roles="operator",
    )


@pytest.mark.parametrize("button", ["Change its owner", "Snooze its reminders"])
def test_changing_a_finding(acme, button):
    acme.apply(standing_agents=[BRIEFING])
    api = acme.api("operator")
    api.patch("standing-agents/briefing/schedule", json={"cron": "1 1 * * *"}).raise_for_status()
    finding_id, until = api.get("findings").json()["items"][0]["id"], timezone.localdate() + timedelta(days=5)
    changes = {
        "Change its owner": lambda: api.put(f"findings/{finding_id}/owner", json={"owner": "admin@example.com"}),
        "Snooze its reminders": lambda: api.post(f"findings/{finding_id}/snooze", json={"until": str(until)}),
    }

    check_refused_until_reloaded(
        acme.pages("operator"),
        reverse("finding", args=[finding_id]),
        button,
        change=changes[button],
        read_state=lambda: api.get("findings").json(),
    )


def test_opting_in_does_not_widen_an_opt_in_that_was_narrowed_meanwhile(acme):
    api, client, path = acme.api("reviewer"), acme.pages("reviewer"), "agents/helpdesk.assistant/opt-in"
    form = open_form(client, reverse("agent", args=["helpdesk.assistant"]), "Opt in")
    expected = api.put(path, json={"allowed_tool_codes": ["helpdesk.list_tickets"]}).json()

    form.submit(client)

    assert api.get(f"{path}s").json()["items"] == [expected]
