"""What pages leave out, put off or remember so that they stay quick. benchmarks/pages.py has their times."""

import pytest
from django.db import connection
from django.db.models import Q
from django.test.utils import CaptureQueriesContext

from approvals.actions import get_cancellable_calls
from calls import dependents
from calls.models import Call
from core import queries
from core.queries import filter_by_selectivity
from schedules import findings
from tests.schedules.test_scheduler import BRIEFING
from tests.support.catalogs import create_past_call
from tests.support.periodic_jobs import run_standing_agent_jobs

pytestmark = pytest.mark.both_databases

ASSISTANT = "agents/helpdesk.assistant"


@pytest.fixture
def two_briefings(acme):
    acme.apply(standing_agents=[BRIEFING, BRIEFING | {"code": "second", "name": "Second briefing"}])


def test_a_leavers_calls_are_found_without_walking_the_ledger(acme):
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL's plan depends on the table's size")

    plan = get_cancellable_calls(acme.member("support")).order_by("id").explain()

    assert "calls_by_state" in plan
    assert "calls_of_org" not in plan and "SCAN" not in plan


def test_the_latest_slots_are_found_without_walking_them_all(acme, two_briefings):
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL's plan depends on the table's size")

    with CaptureQueriesContext(connection) as made:
        acme.pages("operator").get("/standing-agents/")
    [slots] = [each["sql"] for each in made if each["sql"].startswith('SELECT "schedules_slot"')]

    with connection.cursor() as cursor:
        assert "SCAN" not in str(cursor.execute(f"EXPLAIN QUERY PLAN {slots}").fetchall())


def test_disabling_names_the_first_standing_agents_and_counts_them_all(acme, two_briefings, monkeypatch):
    monkeypatch.setattr(dependents, "MAX_LISTED", 1)

    shown = acme.pages("admin").get(f"/{ASSISTANT}/disable/").text
    stops = acme.api("admin").get(f"{ASSISTANT}/dependents").json()

    assert "2 standing agents will stop" in shown
    assert "Second briefing" not in shown
    assert ([each["code"] for each in stops["standing_agents"]], stops["standing_agent_count"]) == (["briefing"], 2)


@pytest.mark.parametrize(("batch_size", "found_at_once"), [(2, 2), (1, 0)])
def test_a_page_leaves_verifying_many_standing_agents_to_the_sweep(
    acme, two_briefings, monkeypatch, batch_size, found_at_once
):
    monkeypatch.setattr(findings, "BATCH_SIZE", batch_size)
    acme.api("admin").delete(f"{ASSISTANT}/grant").raise_for_status()

    def count_findings():
        return len(acme.pages("operator").get("/findings/?kind=unresolvable_tool").context["page"].items)

    assert count_findings() == found_at_once
    run_standing_agent_jobs()
    assert count_findings() == 2


def test_an_agents_page_shows_each_member_their_own_tools_and_a_change_at_once(acme):
    def get_usable_codes(who):
        return [tool.code for tool in acme.pages(who).get(f"/{ASSISTANT}/own/").context["unlocked"].tools]

    narrowed = {"allowed": "helpdesk.get_ticket", "save": ""}
    assert len(everything := get_usable_codes("support")) > 1

    acme.pages("support").post(f"/{ASSISTANT}/own/", narrowed)

    assert (get_usable_codes("support"), get_usable_codes("member")) == (["helpdesk.get_ticket"], everything)


def test_a_search_takes_as_many_queries_whichever_of_its_filters_is_rare(acme, monkeypatch):
    monkeypatch.setattr(queries, "MAX_PROBE_ROWS", 3)
    Call.objects.bulk_create(create_past_call(acme.member("member"), agent=agent) for agent in "aaab")
    common, rare = Q(agent="a"), Q(agent="b")

    for conditions, expected in ([common, common], 3), ([rare, Q(route="mcp")], 1), ([common, rare], 0):
        with CaptureQueriesContext(connection) as made:
            assert len(filter_by_selectivity(Call.objects.all(), Q(), conditions)) == expected
        assert len(made) == 2


def test_the_overview_gives_one_row_to_many_findings_of_a_kind(acme, two_briefings):
    acme.api("admin").delete(f"{ASSISTANT}/grant").raise_for_status()

    items = acme.pages("auditor").get("/").context["attention_items"]

    expected = ("Unresolvable tool: 2 findings", "/o/acme/findings/?kind=unresolvable_tool")
    assert expected in [(item.title, item.url) for item in items]
