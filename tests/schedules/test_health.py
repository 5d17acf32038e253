"""Health, next fire times, findings and counts stay true after clock jumps, outages, repairs and removals."""

from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.utils import timezone

from accounts.models import AuditEvent
from notifications.routing import NOTIFIED_ACTIONS, build_notice
from policies.snapshot import get_snapshot
from provisioning.offboarding import suspend_member
from runs.actions import stop_run
from runs.engine import advance_run
from runs.models import Run
from schedules.cron import CronSchedule
from schedules.models import Finding, Schedule, Slot
from schedules.scheduler import fire_due_schedules
from tests.schedules.test_creation import MINE, PROMPTED
from tests.schedules.test_findings import fire_next_slot, get_open_kinds
from tests.schedules.test_scheduler import BRIEFING, REPLIES
from tests.support.provider import provider, script_text, script_tool_calls  # noqa: F401

pytestmark = pytest.mark.both_databases

START = datetime(2031, 3, 3, 0, 30, tzinfo=UTC)
HOURLY = BRIEFING | {"schedule": "0 * * * *"}


@pytest.fixture
def clock():
    with time_machine.travel(START) as traveller:
        yield traveller


def run_tick(clock, **offset):
    clock.move_to(START + timedelta(**offset))
    fire_due_schedules()
    for run in Run.objects.filter(status="queued"):
        advance_run(run.pk)


def build_last_notice(org, action):
    assert action in NOTIFIED_ACTIONS
    return build_notice(get_snapshot(org.row.pk), AuditEvent.objects.filter(action=action).latest("id"), None)


def test_a_schedule_recovers_from_a_tick_30_days_ahead_with_a_finding(acme, clock):
    acme.apply(standing_agents=[HOURLY])
    run_tick(clock, days=30)
    run_tick(clock, minutes=1)

    assert Schedule.objects.get().next_fire_at == START + timedelta(minutes=30)
    assert (get_open_kinds(), Slot.objects.count()) == (["clock_jump"], 0)
    assert "started 1 run early" in Finding.objects.get(kind="clock_jump").detail
    run_tick(clock, minutes=30)
    assert (get_open_kinds(), Slot.objects.get().state) == ([], "ok")


def test_a_host_whose_clock_stays_ahead_does_not_start_a_run_at_every_tick(acme, clock):
    acme.apply(standing_agents=[HOURLY])
    for minutes in (1, 2, 3):
        run_tick(clock, days=30, minutes=minutes)
        run_tick(clock, minutes=minutes)

    assert Run.objects.filter(dry=False).count() == 1


def test_a_cron_that_was_changed_after_a_clock_jump_fires_at_its_next_time(acme, clock):
    acme.apply(standing_agents=[HOURLY])
    run_tick(clock, days=30)
    clock.move_to(START)
    acme.api("operator").patch("standing-agents/briefing/schedule", json={"cron": "45 * * * *"}).raise_for_status()
    run_tick(clock, minutes=1)

    assert Schedule.objects.get().next_fire_at == START + timedelta(minutes=15)


def test_a_slot_does_not_fire_twice_when_clocks_differ_by_minutes(acme, clock):
    acme.apply(standing_agents=[HOURLY])
    for minutes in (30, 27, 30):
        run_tick(clock, minutes=minutes)

    assert (Run.objects.filter(dry=False).count(), get_open_kinds()) == (1, [])


def test_slots_that_are_skipped_behind_an_approval_are_a_finding_until_the_run_ends(acme, clock):
    acme.apply(standing_agents=[REPLIES | {"schedule": "0 * * * *"}])
    run_tick(clock, minutes=30)
    assert get_open_kinds() == []
    run_tick(clock, minutes=90)
    run_tick(clock, minutes=150)

    assert get_open_kinds() == ["skipped_slots"]
    assert "skipped 2 slots" in Finding.objects.get().detail
    assert "Healthy" not in acme.pages("operator").get("/standing-agents/").text
    stop_run(Run.objects.get(dry=False), by=acme.member("operator"))
    assert get_open_kinds() == []


def test_a_binding_that_is_off_is_a_finding_before_any_run(acme, provider):  # noqa: F811
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("Done."))
    acme.apply(standing_agents=[BRIEFING | PROMPTED, BRIEFING | {"code": "steps"}])

    for active, expected in ((False, ["unusable_model"]), (True, [])):
        acme.api("admin").patch("bindings/scripted", json={"active": active}).raise_for_status()
        assert get_open_kinds() == expected


def test_a_suspended_members_standing_agent_has_no_next_fire_and_cannot_be_resumed(acme):
    acme.api("member").post("standing-agents", json=MINE).raise_for_status()
    suspend_member(acme.member("member"), by=acme.member("admin"))

    response = acme.api("operator").post(f"standing-agents/{MINE['code']}/resume")

    assert response.json()["error"]["reason"] == "standing_agent_member_inactive"
    assert Schedule.objects.get().next_fire_at is None


def test_reactivating_a_server_opens_no_finding_and_the_notice_names_the_server(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("admin").patch("servers/helpdesk", json={"active": False}).raise_for_status()
    assert all("unresolvable_tool" in fire_next_slot() for _ in range(3))
    event = AuditEvent.objects.get(action="finding.opened", subject_id=Finding.objects.get(kind="unresolvable_tool").pk)
    assert "the server helpdesk" in build_notice(get_snapshot(acme.row.pk), event, None).line

    acme.api("admin").patch("servers/helpdesk", json={"active": True}).raise_for_status()

    assert get_open_kinds() == []
    assert not Finding.objects.filter(kind="failing_runs").exists()


@pytest.mark.parametrize("source", ["console", "file"])
def test_a_standing_agent_inherits_no_finding_from_a_removed_one_with_its_code(acme, clock, source):
    def add_standing_agent():
        if source == "file":
            acme.apply(standing_agents=[HOURLY])
        else:
            acme.api("admin").post("standing-agents", json=HOURLY).raise_for_status()

    add_standing_agent()
    run_tick(clock, minutes=30)
    Run.objects.filter(dry=False).update(status="no_tool_calls")
    assert get_open_kinds() == ["no_tool_calls"]
    if source == "file":
        acme.apply(standing_agents=[])
    else:
        acme.api("admin").delete("standing-agents/briefing").raise_for_status()

    add_standing_agent()

    assert get_open_kinds() == []


def test_a_finding_that_is_handed_to_a_member_notifies_them_and_its_links_open(acme):
    acme.apply(standing_agents=[BRIEFING])
    assert fire_next_slot(timedelta(minutes=20)) == ["late_run"]
    finding, pages = Finding.objects.get(), acme.pages("member")
    assert pages.get(finding.link).status_code == 404

    acme.api("operator").put(f"findings/{finding.pk}/owner", json={"owner": "member@example.com"}).raise_for_status()

    assert build_last_notice(acme, "finding.assigned").member_ids == {acme.member("member").pk}
    responses = [pages.get(path) for path in ("/findings/", finding.get_absolute_url(), finding.link)]
    assert [response.status_code for response in responses] == [200, 200, 200]
    assert ">Resolve</a>" in responses[1].text
    assert str(Run.objects.get(dry=False).pk) not in responses[2].text + pages.get("/standing-agents/").text
    assert acme.api("member").post("standing-agents/briefing/runs").status_code == 403
    assert finding.title not in acme.pages("support").get("/findings/").text


def test_a_finding_has_no_link_to_a_page_that_its_owner_cannot_open(acme):
    finding = Finding.objects.create(
        org=acme.row, kind="missing_workers", subject="workers", link="/settings/", owner=acme.member("member")
    )

    pages_by_member = {name: acme.pages(name).get(finding.get_absolute_url()).text for name in ("member", "admin")}

    assert [">Resolve</a>" in text for text in pages_by_member.values()] == [False, True]


@pytest.mark.parametrize("is_cron_changed", [False, True])
def test_after_a_three_day_outage_the_last_24_hours_count_24_slots(acme, clock, is_cron_changed):
    acme.apply(standing_agents=[HOURLY])
    run_tick(clock, days=3)
    assert get_open_kinds() == ["missed_slots"]
    assert "A catch-up run has started since" in Finding.objects.get(kind="missed_slots").detail
    if is_cron_changed:
        acme.apply(standing_agents=[BRIEFING])

    [track] = acme.pages("operator").get("/standing-agents/-/timeline/?day=last").context["tracks"]

    assert track.counts == {"missed": 23, "ok": 1}


@pytest.mark.parametrize(("cron", "days"), [("0 9 */2 * MON", [3, 17, 31]), ("0 9 4 * MON", [3, 4, 10])])
def test_both_day_fields_must_match_only_if_one_starts_with_an_asterisk(clock, cron, days):
    assert [fire.day for fire in CronSchedule(cron, "UTC").get_upcoming_fires(timezone.now(), 3)] == days
