from datetime import timedelta

import pytest
import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.concurrency import run_concurrently
from runs.models import Run
from schedules.models import Schedule, Slot, StandingAgent
from schedules.schedule_updates import change_schedule
from schedules.scheduler import fire_due_schedules
from tests.schedules.test_cron import list_fires, moments, timings
from tests.schedules.test_scheduler import BRIEFING

pytestmark = pytest.mark.both_databases


def test_the_time_shown_is_the_time_that_fires_and_every_slot_is_accounted_for_once(acme):
    acme.apply(standing_agents=[BRIEFING])
    standing_agent, operator = StandingAgent.objects.get(), acme.member("operator")
    downtimes = st.sampled_from([0, 1, 59, 61, 600, 3000])

    @settings(max_examples=20)
    @given(timings, moments, st.lists(st.tuples(downtimes, st.booleans()), min_size=1, max_size=5))
    def check_invariants(timing, start, ticks):
        Schedule.objects.update(next_fire_at=None)
        Slot.objects.all().delete()
        Run.objects.all().delete()
        with time_machine.travel(start, tick=False) as clock:
            change_schedule(standing_agent, timing.cron, timing.timezone, by=operator)
            for late, last_run_ends in ticks:
                rendered, taken = Schedule.objects.get().next_fire_at, Slot.objects.count()
                clock.move_to(rendered - timedelta(microseconds=1))
                fire_due_schedules()
                assert Slot.objects.count() == taken
                clock.move_to(now := rendered + timedelta(minutes=late))
                assert run_concurrently(fire_due_schedules, fire_due_schedules) == [None, None]
                assert (Slot.objects.get(at=rendered).outcome != "missed") or late > 0
                if last_run_ends:
                    Run.objects.update(status="ok")
        due, slots = list_fires(timing, start, now), Slot.objects.order_by("at")
        assert [at for slot in slots for at in due if slot.at <= at <= slot.last_at] == due
        assert sum(slot.count for slot in slots) == len(due)
        ran = Run.objects.order_by("scheduled_for").values_list("scheduled_for", flat=True)
        assert list(ran) == [slot.at for slot in slots if slot.outcome == "fired"]

    check_invariants()


def test_a_year_without_a_tick_is_two_rows(acme):
    acme.apply(standing_agents=[BRIEFING | {"schedule": "* * * * *", "timezone": "Europe/Berlin"}])

    with time_machine.travel(Schedule.objects.get().next_fire_at + timedelta(days=365), tick=False):
        fire_due_schedules()

    assert list(Slot.objects.order_by("at").values_list("outcome", "count")) == [("missed", 525_600), ("fired", 1)]


def test_resuming_after_a_long_pause_fires_nothing(acme):
    acme.apply(standing_agents=[BRIEFING])
    rendered, api = Schedule.objects.get().next_fire_at, acme.api("operator")
    assert api.post("standing-agents/briefing/pause").json()["next_fire_at"] is None
    acme.apply()

    with time_machine.travel(rendered + timedelta(days=9, minutes=1)):
        fire_due_schedules()
        api.post("standing-agents/briefing/resume").raise_for_status()
        fire_due_schedules()

    assert not Slot.objects.exists()
    assert Schedule.objects.get().next_fire_at == rendered + timedelta(days=10)


def test_a_bad_row_stops_no_other(acme):
    acme.apply(standing_agents=[BRIEFING | {"code": code} for code in ("a", "b", "c")])
    rendered = Schedule.objects.earliest("next_fire_at").next_fire_at
    Slot.objects.create(
        standing_agent=StandingAgent.objects.get(code="a"), at=rendered, last_at=rendered, outcome="missed"
    )
    Schedule.objects.filter(standing_agent__code="b").update(timezone="Gone/Zone")

    with time_machine.travel(rendered + timedelta(seconds=1)):
        fire_due_schedules()
        assert "Broken schedule" in acme.pages("operator").get("/standing-agents/").text

    assert Run.objects.filter(standing_agent="c", dry=False).exists()
    assert not Run.objects.filter(standing_agent="a", dry=False).exists()


def test_a_tick_with_nothing_due_asks_only_for_the_heartbeat_and_the_due_rows(acme):
    acme.apply(standing_agents=[BRIEFING])

    with time_machine.travel(Schedule.objects.get().next_fire_at - timedelta(seconds=1), tick=False):
        fire_due_schedules()
        with CaptureQueriesContext(connection) as created:
            fire_due_schedules()

    assert len(created) == 2
