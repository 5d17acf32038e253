import io
import json
from datetime import timedelta

import pytest
import time_machine
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts.models import AuditEvent, User
from catalog.models import Server
from harness.servers import find_free_port
from runs.engine import advance_run
from runs.models import Run
from schedules import findings
from schedules.finding_kinds import FINDING_KIND_SPECS, FindingKind
from schedules.findings import refresh_findings, send_finding_reminders
from schedules.models import Finding, Schedule
from schedules.scheduler import fire_due_schedules
from tests.schedules.test_creation import MINE, PROMPTED
from tests.schedules.test_scheduler import BRIEFING
from tests.support.periodic_jobs import run_standing_agent_jobs
from tests.support.provider import (
    provider,  # noqa: F401
    script_text,
    script_tool_calls,
)

pytestmark = pytest.mark.both_databases


def get_open_kinds():
    run_standing_agent_jobs()
    return sorted(Finding.objects.filter_open().values_list("kind", flat=True))


def fire_next_slot(late=timedelta(0), code="briefing"):
    with time_machine.travel(Schedule.objects.get(standing_agent__code=code).next_fire_at + late):
        fire_due_schedules()
        for run in Run.objects.filter(status="queued"):
            advance_run(run.pk)
        return get_open_kinds()


def test_every_finding_kind_has_a_spec():
    assert set(FINDING_KIND_SPECS) == set(FindingKind)


def test_audit_reports_what_does_not_resolve_calls_nothing_or_fires_at_another_time(acme, provider):  # noqa: F811
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("All is well."))
    acme.apply(standing_agents=[BRIEFING | PROMPTED])
    call_command("audit", org="acme", stdout=io.StringIO())

    assert fire_next_slot() == ["no_tool_calls"]
    acme.api("operator").patch("standing-agents/briefing/schedule", json={"cron": "5 13 * * *"}).raise_for_status()
    acme.api("admin").patch("servers/helpdesk", json={"active": False}).raise_for_status()

    with pytest.raises(SystemExit, match="1"):
        call_command("audit", org="acme", as_json=True, stdout=(printed := io.StringIO()))
    finding = {item["kind"] for item in json.loads(printed.getvalue())["items"]}
    assert finding == {"file_mismatch", "no_tool_calls", "schedule_mismatch", "unresolvable_tool"}

    acme.api("admin").patch("servers/helpdesk", json={"active": True}).raise_for_status()
    provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("One is open."))
    assert fire_next_slot() == ["schedule_mismatch"]


def test_a_server_that_is_only_unreachable_needs_no_repair(acme, helpdesk):
    acme.apply(standing_agents=[BRIEFING])
    with acme.row.change_atomically():
        Server.objects.update(address=f"http://127.0.0.1:{find_free_port()}")

    assert fire_next_slot() == []
    assert "Server unreachable" in acme.pages("operator").get("/standing-agents/").text

    with acme.row.change_atomically():
        Server.objects.update(address=helpdesk.url)
    fire_next_slot()
    assert [run.status for run in Run.objects.filter(dry=False).order_by("id")] == ["failed", "ok"]


def test_late_and_missed_slots_are_findings_until_one_runs_on_time(acme):
    acme.apply(standing_agents=[BRIEFING])

    assert [fire_next_slot(timedelta(minutes=late)) for late in (20, 90, 0)] == [["late_run"], ["missed_slots"], []]


def test_an_operator_makes_up_for_a_missed_slot_without_leaving_the_findings(acme):
    acme.apply(standing_agents=[BRIEFING])
    assert fire_next_slot(timedelta(minutes=90)) == ["missed_slots"]
    operator = acme.pages("operator")
    assert 'name="stay">Run now' in operator.get("/findings/").text

    rendered = operator.post("/standing-agents/briefing/run/", {"stay": ""}, HTTP_REFERER="/findings/", follow=True)

    assert "has started" in rendered.text and "Nothing needs you" in rendered.text


def test_a_revoked_grant_is_its_authors_finding_and_reminds_daily_unless_snoozed(acme):
    member = acme.member("member")
    acme.api("member").post("standing-agents", json=MINE | {"schedule": "@yearly"}).raise_for_status()
    acme.apply(members=[item | {"agents": []} for item in acme.file["members"]])
    [finding] = acme.api("operator").get("findings").json()["items"]
    assert (finding["kind"], finding["owner"]) == ("unresolvable_tool", member.name)
    assert [f"/findings/{finding['id']}/" in acme.pages(who).get("/").text for who in ("member", "support")] == [
        True,
        False,
    ]
    start, path = timezone.now(), f"findings/{finding['id']}"

    def count_reminders_after(days):
        with time_machine.travel(start + timedelta(days=days, minutes=1)):
            send_finding_reminders()
            send_finding_reminders()
        return AuditEvent.objects.filter(action="finding.reminder").count()

    def snooze_finding(who, days):
        return acme.api(who).post(f"{path}/snooze", json={"until": str(start.date() + timedelta(days))}).status_code

    assert [count_reminders_after(days) for days in (0, 1)] == [0, 1]
    assert [
        snooze_finding("support", 5),
        snooze_finding("auditor", 5),
        snooze_finding("member", 0),
        snooze_finding("member", 5),
    ] == [
        404,
        403,
        422,
        200,
    ]
    assert [count_reminders_after(days) for days in (3, 5)] == [1, 2]
    assert "Snoozed" in acme.pages("member").get(f"/{path}/").text
    assert acme.api("operator").put(f"{path}/owner", json={"owner": None}).json()["owner"] is None


def test_reading_findings_verifies_nothing_when_nothing_has_changed(acme):
    acme.apply(standing_agents=[BRIEFING])
    org = acme.row
    fire_due_schedules()
    refresh_findings(org)

    with CaptureQueriesContext(connection) as created:
        refresh_findings(org)

    assert len(created) == 5


def test_a_change_reaches_the_findings_of_every_batch(acme, monkeypatch):
    monkeypatch.setattr(findings, "BATCH_SIZE", 2)
    acme.apply(standing_agents=[BRIEFING | {"code": f"briefing{n}"} for n in range(5)])

    for active, expected in ((False, 5), (True, 0)):
        acme.api("admin").patch("servers/helpdesk", json={"active": active}).raise_for_status()
        refresh_findings(acme.row)
        assert Finding.objects.filter_open().filter(kind="unresolvable_tool").count() == expected


def test_runs_that_keep_failing_are_a_finding_until_one_goes_through(acme, helpdesk):
    lookup = {"tool": "helpdesk.get_ticket", "arguments": {"ticket_id": 1}}
    acme.apply(standing_agents=[BRIEFING | {"required_tools": [lookup["tool"]], "steps": [lookup]}])
    ticket = helpdesk.tickets.pop(0)

    assert [fire_next_slot() for _ in range(3)] == [[], [], ["failing_runs"]]
    assert "HTTP 404" in Finding.objects.get().detail
    run = acme.api("operator").post("standing-agents/briefing/runs").json()
    assert get_open_kinds() == ["failing_runs"]

    helpdesk.tickets.insert(0, ticket)
    advance_run(run["id"])
    assert get_open_kinds() == []


def test_a_leavers_standing_agent_is_refused_with_a_finding_until_they_sign_in(acme, settings):
    settings.OIDC_ISSUER, account = "https://login.example.com", User.objects.filter(email="member@example.com")
    acme.api("member").post("standing-agents", json=MINE).raise_for_status()
    assert get_open_kinds() == []

    account.update(provider_signed_in_at=timezone.now() - timedelta(days=8))
    assert get_open_kinds() == fire_next_slot() == ["lapsed_sign_in"]
    run = Run.objects.get(dry=False)
    assert (run.status, run.called_tools, "has lapsed" in run.reason) == ("refused", [], True)

    account.update(provider_signed_in_at=timezone.now())
    assert get_open_kinds() == fire_next_slot() == []
    assert Run.objects.latest("id").status == "ok"
