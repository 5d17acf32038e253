import json
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import uuid4

import httpx2
import pytest
import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import strip_tags
from ruamel.yaml import YAML

from core.exceptions import UserFacingError
from harness.concurrency import run_concurrently
from provisioning.export import export_organization
from schedules.external import check_ins
from schedules.models import ExternalRun, Finding
from schedules.scheduler import record_heartbeat
from schedules.tasks import refresh_stale_findings
from tests.schedules.test_scheduler import BRIEFING

EXPORT = {"code": "export", "schedule": "0 13 * * *", "timezone": "UTC", "grace": "10m"}
PATH = "external-schedules/export"


class Job:
    """The external schedule `export`, its scheduler and its wrapper, on a clock that starts on 1 March 2031."""

    def __init__(self, org, clock):
        self.org, self.clock, self.api = org, clock, org.api("operator")
        org.apply(external_schedules=[EXPORT])
        self.url = self.get_details()["check_in_url"]

    def set_time(self, day, time):
        self.clock.move_to(f"2031-03-{day:02}T{time}Z")

    def get_details(self):
        return self.api.get(PATH).json()

    def send_check_in(self, suffix="", method="POST", **options):
        return httpx2.request(method, self.url + suffix, trust_env=False, verify=False, **options)

    def report_run(self, day, time, exit_status=0, **body):
        self.set_time(day, time)
        options = {"params": {"rid": str(uuid4())}, "json": body}
        for suffix in ("/start", f"/{exit_status}"):
            self.send_check_in(suffix, **options).raise_for_status()

    def report_scan(self, *entries, source="cron:web-1", scheduler="cron", complete=True):
        entries = [{"code": "export", "schedule": "0 13 * * *", "location": "crontab:3"} | entry for entry in entries]
        report = {"source": source, "scheduler": scheduler, "complete": complete, "entries": entries}
        return self.api.post("external-schedules/scans", json=report).raise_for_status().json()

    def get_finding_kinds(self):
        record_heartbeat()
        refresh_stale_findings()
        return set(Finding.objects.filter_open().values_list("kind", flat=True))


@pytest.fixture
def job(acme):
    with time_machine.travel(datetime(2031, 3, 1, 12, tzinfo=UTC), tick=False) as clock:
        yield Job(acme, clock)


@pytest.mark.parametrize(
    ("method", "suffix", "expected"),
    [
        ("GET", "", [(False, 0)]),
        ("HEAD", "/", [(False, 0)]),
        ("POST", "/fail", [(False, 1)]),
        ("PUT", "/255", [(False, 255)]),
        ("GET", "/start", [(True, None)]),
        ("POST", "/log", []),
    ],
)
def test_check_in_takes_the_suffixes_and_methods_of_healthchecks(job, method, suffix, expected):
    response = job.send_check_in(suffix, method, content=b"job output \xff" if method == "POST" else None)

    assert response.status_code == 200
    assert list(ExternalRun.objects.values_list("has_start", "exit_status")) == expected


def test_invalid_check_in_is_refused_and_records_nothing(job):
    responses = [
        job.send_check_in("/256"),
        job.send_check_in("/begin"),
        job.send_check_in("?rid=7"),
        job.send_check_in(json={"called_tools": "search"}),
        job.send_check_in("0"),
    ]

    assert [response.status_code for response in responses] == [400, 400, 400, 400, 404]
    assert job.get_details()["last_check_in_at"] is None


@pytest.mark.both_databases
def test_concurrent_retries_of_a_check_in_make_one_run(job):
    params = {"rid": str(uuid4())}

    for suffix in ("/start", "/3", "/0", "/start"):
        responses = run_concurrently(*[partial(job.send_check_in, suffix, params=params)] * 3)
        assert {response.status_code for response in responses} == {200}

    assert list(ExternalRun.objects.values_list("has_start", "exit_status")) == [(True, 3)]


def test_flood_is_throttled_until_the_next_minute_and_old_runs_are_deleted(job, monkeypatch):
    monkeypatch.setattr(check_ins, "MAX_CHECK_INS_PER_MINUTE", 4)
    monkeypatch.setattr(check_ins, "MAX_STORED_RUNS", 3)
    job.set_time(1, "12:00:45")

    responses = [job.send_check_in() for _ in range(6)]

    assert [response.status_code for response in responses] == [200] * 4 + [429] * 2
    assert (responses[-1].headers["Retry-After"], ExternalRun.objects.count()) == ("15", 3)
    job.set_time(1, "12:01:00")
    assert job.send_check_in().status_code == 200


def test_only_operators_and_admins_get_the_url_and_rotating_revokes_it(job):
    assert job.org.api("auditor").get(PATH).json()["check_in_url"] is None
    assert job.url not in job.org.pages("auditor").get(f"/{PATH}/").text
    assert job.org.api("member").get(PATH).status_code == 404

    new_url = job.api.post(f"{PATH}/rotate-url").json()["check_in_url"]

    assert job.send_check_in().status_code == 404
    job.url = new_url
    assert job.send_check_in().status_code == 200


def test_missed_fire_opens_after_the_grace_and_closes_at_the_next_check_in(job):
    job.set_time(1, "13:09:59")
    assert job.get_finding_kinds() == set()
    job.set_time(1, "13:10:00")
    assert job.get_finding_kinds() == {"missed_slots"}
    assert "1 missed" in job.org.pages("operator").get("/standing-agents/-/timeline/?day=last").text
    assert job.org.pages("operator").get("/findings/").status_code == 200
    job.report_run(2, "13:00:01")
    assert job.get_finding_kinds() == set()


def test_failed_run_is_a_finding_until_one_succeeds(job):
    job.report_run(1, "13:00:01", exit_status=2)
    assert job.get_finding_kinds() == {"failed_run"}
    job.report_run(2, "13:00:01")
    assert job.get_finding_kinds() == set()


def test_overrun_is_a_finding_until_a_run_finishes_in_time(job):
    job.org.apply(external_schedules=[EXPORT | {"max_runtime": "1h"}])
    job.set_time(1, "13:00:00")
    job.send_check_in("/start")
    job.set_time(1, "13:59:00")
    assert job.get_finding_kinds() == set()
    job.set_time(1, "14:00:00")
    assert job.get_finding_kinds() == {"overran"}
    job.send_check_in()
    assert job.get_finding_kinds() == {"overran"}
    job.report_run(2, "13:00:01")
    assert job.get_finding_kinds() == set()


def test_suspended_entry_is_a_finding_and_misses_no_fire(job):
    job.report_run(1, "13:00:01")
    job.report_scan({"suspended": True})
    job.set_time(4, "14:00:00")
    assert (job.get_finding_kinds(), job.get_details()["next_fire_at"]) == ({"suspended_entry"}, None)
    job.report_scan({})
    assert job.get_finding_kinds() == set()


def test_only_a_complete_scan_removes_an_entry_and_another_source_restores_it(job):
    job.report_scan({})
    job.report_scan(complete=False)
    outcome = job.report_scan({"code": "other"}, {"schedule": "61 * * * *"})
    assert (outcome["undeclared"], len(outcome["errors"]), job.get_finding_kinds()) == (["other"], 1, set())
    job.report_scan()
    assert job.get_finding_kinds() == {"removed_entry"}
    job.report_scan({}, source="cron:web-2")
    assert job.get_finding_kinds() == set()


def test_entries_that_together_give_the_declared_times_agree(job):
    job.report_scan({"schedule": "0 13 * * 1-5"}, {"schedule": "0 13 * * 0,6"})
    assert job.get_details()["mismatch"] is False
    job.report_scan({}, {"schedule": "0 1 * * *"})
    assert [(item["current"], item["replacement"]) for item in job.get_details()["corrections"]] == [("0 1 * * *", "")]


@pytest.mark.parametrize(
    ("scheduler", "entry", "expected"),
    [
        ("cron", {"schedule": "5 13 * * *"}, "0 13 * * *"),
        ("cron", {"timezone": "Europe/Berlin"}, "CRON_TZ=UTC\n0 13 * * *"),
        ("kubernetes", {"timezone": "Europe/Berlin"}, 'schedule: "0 13 * * *"\ntimeZone: UTC'),
        ("github_actions", {"schedule": "5 13 * * *"}, '- cron: "0 13 * * *"'),
    ],
)
def test_mismatch_gives_the_line_to_change_and_closes_after_a_scan(job, scheduler, entry, expected):
    job.report_scan(entry, scheduler=scheduler)
    assert job.get_finding_kinds() == {"schedule_mismatch"}
    assert [correction["replacement"] for correction in job.get_details()["corrections"]] == [expected]
    job.report_scan({}, scheduler=scheduler)
    assert job.get_finding_kinds() == set()


def test_observed_offset_leads_the_pages_and_can_be_declared(job):
    for day in (1, 2, 3):
        assert job.get_finding_kinds() == set()
        job.report_run(day, f"13:05:0{day}")
    details = job.get_details()

    assert (details["observed_offset_seconds"], details["next_fire_at"]) == (300, "2031-03-04T13:05:00Z")
    assert job.get_finding_kinds() == {"schedule_mismatch"}
    assert "At 13:05" in job.org.pages("operator").get("/standing-agents/").text
    assert job.api.post(f"{PATH}/reconcile", json={"keep": "scheduler"}).json()["schedule"] == "5 13 * * *"
    assert job.get_finding_kinds() == {"file_mismatch"}
    job.org.apply(external_schedules=[EXPORT | {"schedule": "5 13 * * *"}])
    assert job.get_finding_kinds() == set()


def test_runs_under_an_entry_that_was_corrected_are_not_an_offset(job):
    job.report_scan({"schedule": "5 13 * * *"})
    for day in (1, 2, 3):
        job.report_run(day, "13:05:01")
    job.set_time(3, "15:00:00")

    job.report_scan({})

    assert job.get_finding_kinds() == set()


def test_runs_that_contradict_the_entry_cannot_be_declared(job):
    job.report_scan({})
    for day in (1, 2, 3):
        job.report_run(day, "18:00:01")

    response = job.api.post(f"{PATH}/reconcile", json={"keep": "scheduler"})

    assert response.json()["error"]["reason"] == "schedule_not_declarable"
    assert job.get_details()["observed_timezone"] == "America/New_York"


def test_declared_tools_must_resolve_and_be_called(job):
    declared = ["helpdesk/list_tickets"]
    job.report_run(1, "13:00:01", declared_tools=[*declared, "crm.search"], called_tools=[])
    assert job.get_finding_kinds() == {"unresolvable_tool", "no_tool_calls"}
    job.report_run(2, "13:00:01", declared_tools=declared, called_tools=["helpdesk_list_tickets"])
    assert job.get_finding_kinds() == set()
    job.report_run(3, "13:00:01", declared_tools=declared)
    assert job.get_finding_kinds() == {"no_tool_calls"}
    job.org.apply(servers=[job.org.file["servers"][0] | {"active": False}])
    assert "unresolvable_tool" in job.get_finding_kinds()


def test_file_is_exported_and_dropping_the_schedule_revokes_it(job):
    exported = YAML(typ="safe").load(export_organization(job.org.row))["external_schedules"]
    assert job.org.apply(external_schedules=json.loads(json.dumps(exported))).changes == []
    job.report_run(1, "13:00:01", exit_status=1)

    job.org.apply(external_schedules=[])

    assert (job.send_check_in().status_code, job.get_finding_kinds()) == (404, set())


def test_invalid_schedule_in_the_file_is_located(acme):
    with pytest.raises(UserFacingError, match=r"external_schedules.*schedule.*bad hour field"):
        acme.apply(external_schedules=[EXPORT | {"schedule": "0 25 * * *"}])


def test_rest_creates_replaces_and_removes_a_schedule_that_was_scanned_first(job, globex):
    job.report_scan({"code": "Backup", "schedule": "5 13 * * *"})
    backup = EXPORT | {"code": "backup"}
    assert "code=backup" in job.org.pages("operator").get("/standing-agents/").text

    created = job.api.post("external-schedules", json=backup)

    assert (created.status_code, created.json()["mismatch"]) == (201, True)
    assert job.api.post("external-schedules", json=backup).status_code == 409
    assert globex.api("operator").get("external-schedules/backup").status_code == 404
    assert (
        job.api.put("external-schedules/backup", json=backup | {"schedule": "5 13 * * *"}).json()["mismatch"] is False
    )
    assert job.api.delete("external-schedules/backup").status_code == 204
    assert job.api.post("external-schedules", json=backup).json()["check_in_url"] != created.json()["check_in_url"]


def test_standing_agent_with_the_same_code_has_its_own_row_and_finding(job):
    job.org.apply(standing_agents=[BRIEFING | {"code": "export"}])
    job.api.patch("standing-agents/export/schedule", json={"cron": "7 13 * * *"}).raise_for_status()
    job.report_scan({"schedule": "5 13 * * *"})

    findings = job.api.get("findings").json()["items"]

    assert [(item["standing_agent"], item["external_schedule"]) for item in findings] == [
        ("export", None),
        (None, "export"),
    ]
    assert strip_tags(job.org.pages("operator").get("/standing-agents/").text).count("Reconcile") == 2


def test_pages_take_as_many_queries_for_more_schedules_and_paginate_across_kinds(job):
    pages, query_counts = job.org.pages("operator"), []
    paths = ["/standing-agents/", "/standing-agents/-/timeline/", "/standing-agents/-/timeline/?day=last", "/findings/"]
    for count in (2, 55):
        schedules = [EXPORT | {"code": f"a{index:02}"} for index in range(count)]
        job.org.apply(external_schedules=schedules, standing_agents=[BRIEFING | {"code": "a00"}, BRIEFING])
        job.clock.shift(timedelta(hours=2 if count == 2 else 24))
        job.get_finding_kinds()
        pages.get(paths[0])
        with CaptureQueriesContext(connection) as captured:
            assert {pages.get(path).status_code for path in paths} == {200}
        query_counts.append(len(captured))

    assert query_counts[1] <= query_counts[0]
    last_page = pages.get(paths[0], {"after": "a49"}).text
    assert ["/a49/" in last_page, "/a50/" in last_page, "/briefing/" in last_page] == [False, True, True]
