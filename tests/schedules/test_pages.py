from datetime import timedelta

import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from django.utils.html import strip_tags

from schedules.models import Slot
from schedules.scheduler import fire_due_schedules
from tests.schedules.test_scheduler import BRIEFING

LIST = "/standing-agents/"
PAGES = ["", "-/timeline/", "-/timeline/?day=last", "?only=attention&q=a"]
ZONES = ["UTC", "Europe/Berlin", "America/New_York"]


def build_hourly_agents(count):
    return [BRIEFING | {"code": f"a{n}", "schedule": f"{n} * * * *", "timezone": ZONES[n % 3]} for n in range(count)]


def test_after_an_outage_the_pages_say_what_was_missed_in_as_many_queries_for_more_agents(acme):
    queries, start = [], timezone.now()
    for night, count in enumerate((2, 9), 1):
        acme.apply(standing_agents=build_hourly_agents(count))
        with time_machine.travel(start + timedelta(hours=8 * night)):
            fire_due_schedules()
            pages = acme.pages("operator")
            pages.get(LIST)
            with CaptureQueriesContext(connection) as captured:
                rendered = [pages.get(LIST + path).text for path in PAGES]
        queries.append(len(captured))

    assert queries[0] == queries[1]
    assert rendered[0].count("Missed slots") >= 9
    assert "Agrees with its file" in rendered[0]
    assert "in America/New_York" in rendered[0]
    assert rendered[1].count("24 due") == 9
    assert "15 missed" in rendered[2]


def test_the_list_and_the_detail_page_link_each_recent_slot_to_its_run(acme):
    with time_machine.travel("2031-03-03T00:30Z"):
        acme.apply(standing_agents=build_hourly_agents(1))
    with time_machine.travel("2031-03-03T01:00:10Z"):
        fire_due_schedules()
        run_url = Slot.objects.get().run.get_absolute_url()
        pages = acme.pages("operator")

        for path in (LIST, f"{LIST}a0/"):
            assert pages.get(path).text.count(f'{run_url}"') == 2  # as the last run, and as a slot


def test_a_finding_gives_its_times_in_the_viewers_zone(acme):
    with time_machine.travel("2031-03-03T00:30Z"):
        acme.apply(standing_agents=build_hourly_agents(1))
    with time_machine.travel("2031-03-03T08:30Z"):
        fire_due_schedules()
        pages = acme.pages("operator")
        pages.cookies["countersign_zone"] = "Asia/Tokyo"
        rendered = strip_tags(pages.get(f"{LIST}a0/").text)

    assert "It missed 7 slots, from Mon 3 Mar, 10:00 JST to Mon 3 Mar, 16:00 JST." in rendered


def test_every_schedule_page_says_when_the_scheduler_is_silent(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("operator").patch("standing-agents/briefing/schedule", json={"cron": "5 13 * * *"})
    paths = [LIST + path for path in (*PAGES, "-/new/", "briefing/", "briefing/reconcile/", "briefing/schedule/")]
    pages = acme.pages("operator")

    def get_warning_states():
        return {"has been silent since" in pages.get(path).text for path in (*paths, "/findings/")}

    assert get_warning_states() == {False}
    with time_machine.travel(timezone.now() + timedelta(minutes=4)):
        assert get_warning_states() == {True}
        assert "silent_scheduler" in acme.api("operator").get("findings").text
        fire_due_schedules()
        assert get_warning_states() == {False}
        assert "silent_scheduler" not in acme.api("operator").get("findings").text


def test_the_reconcile_page_says_who_set_each_schedule(acme, globex):
    acme.apply(standing_agents=[BRIEFING])
    pages = acme.pages("operator")
    refused = pages.post(f"{LIST}briefing/schedule/", {"schedule": "5 13 32 * *", "timezone": "UTC"})
    assert "bad day-of-month field" in refused.text
    pages.post(f"{LIST}briefing/schedule/", {"schedule": "5 13 * * *", "timezone": "UTC"})

    rendered = pages.get(f"{LIST}briefing/reconcile/").text

    assert "Set by operator@example.com" in rendered
    assert "Set by the command line" in rendered
    assert globex.pages("operator").get(f"{LIST}briefing/reconcile/").status_code == 404
