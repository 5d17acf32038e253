import csv
import io
import json
import threading
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts import exports
from accounts.models import AuditEvent, Member
from calls import exports as calls_exports
from calls.models import Call
from calls.permissions import get_visible_calls
from calls.search import search_calls
from core import queries
from policies.models import Rule
from tests.support.catalogs import create_past_call, enable_auto_commit

pytestmark = pytest.mark.both_databases

DAY = datetime(2026, 3, 10, 23, 30, tzinfo=UTC)


@pytest.fixture(params=[1, queries.MAX_PROBE_ROWS], ids=["common values", "rare values"])
def probe_limit(request, monkeypatch):
    """A search takes one path where few rows meet a filter, and another where many do."""
    monkeypatch.setattr(queries, "MAX_PROBE_ROWS", request.param)


def fetch_all_pages(api, path, **query):
    items, after = [], ""
    while after is not None:
        listed = api.get(path, params=query | {"after": after, "limit": 2}).raise_for_status().json()
        items, after = items + listed["items"], listed["next"]
    return items


def parse_csv(response):
    return list(csv.DictReader(io.StringIO(response.raise_for_status().content.decode("utf-8-sig"), newline="")))


def test_each_role_pages_through_exactly_the_calls_that_it_may_open(probe_limit, acme, globex):
    requesters = [acme.member(who) for who in ("member", "support", "reviewer")] + [globex.member("member")]
    Call.objects.bulk_create(
        create_past_call(requester, deciding_roles=roles, server=server, on_behalf_of=creator)
        for requester in requesters
        for roles, server in [
            (None, "crm"),
            ("|reviewer|support|", "crm"),
            ("|support|", "helpdesk"),
            ("|user|", "crm"),
        ]
        for creator in (None, acme.member("operator") if requester == requesters[0] else None)
    )

    counts = {}
    for who in ("auditor", "reviewer", "operator", "support", "briefings"):
        listed = [call["id"] for call in fetch_all_pages(acme.api(who), "calls")]
        assert listed == [str(call.pk) for call in get_visible_calls(acme.member(who)).order_by("-id")]
        counts[who] = len(listed)

    assert counts == {"auditor": 24, "reviewer": 16, "operator": 9, "support": 16, "briefings": 0}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"state": "refused"}, ["refused"]),
        ({"tool": " helpdesk/refund_order"}, ["write"]),
        ({"agent": "other"}, ["refused"]),
        ({"member": "Support@example.com"}, ["write"]),
        ({"member": "nobody"}, []),
        ({"only": "writes"}, ["write"]),
        ({"since": "2026-03-11", "until": "2026-03-11"}, ["write"]),
        ({"until": "2026-03-11T00:30:00+01:00"}, []),
        ({"since": "2026-03-10T23:30:00Z"}, ["refused", "write", "read"]),
    ],
)
def test_each_filter_narrows_the_page_the_list_and_the_export(acme, query, expected):
    member, write = acme.member("member"), {"tool": "helpdesk.refund_order", "side_effects": "destructive"}
    create_past_call(member, DAY, reason="read").save()
    create_past_call(acme.member("support"), DAY + timedelta(days=1), reason="write", **write).save()
    create_past_call(member, DAY + timedelta(days=2), reason="refused", state="refused", agent="other").save()

    assert [call.reason for call in acme.pages("auditor").get("/calls/", query).context["page"].items] == expected
    assert [call["reason"] for call in fetch_all_pages(acme.api("auditor"), "calls", **query)] == expected
    exported = acme.api("auditor").get("exports/calls", params=query).text
    assert [json.loads(line)["reason"] for line in exported.splitlines()] == expected


@pytest.mark.parametrize("path", ["calls", "audit-log"])
def test_a_bad_filter_is_named(acme, path):
    pages, api = acme.pages("auditor"), acme.api("auditor")
    for query in ("since=soon", "until=9999-12-31", "since=2027-02-01&until=2027-01-01", "after=x"):
        assert query.partition("=")[0] in str(pages.get(f"/{path}/?{query}").context["error"])
        assert api.get(f"{path}?{query}").status_code == 422


@pytest.mark.parametrize(("who", "path"), [("reviewer", "/calls/"), ("admin", "/calls/"), ("admin", "/audit-log/")])
def test_a_page_takes_as_many_queries_for_many_rows_as_for_few(acme, who, path):
    def count_queries(rows):
        member = acme.member("support")
        Call.objects.bulk_create(create_past_call(member, deciding_roles="|reviewer|") for _ in range(rows))
        AuditEvent.objects.bulk_create(AuditEvent(org_id=member.org_id, action=f"a.{n}") for n in range(rows))
        pages = acme.pages(who)
        pages.get(path)
        with CaptureQueriesContext(connection) as captured:
            assert pages.get(path).context["rows"]
        return len(captured)

    assert count_queries(2) == count_queries(200)


def test_an_export_sends_its_first_rows_before_it_has_read_the_last(acme, monkeypatch):
    Call.objects.bulk_create(create_past_call(acme.member("member")) for _ in range(25))
    first_row_arrived, search = threading.Event(), search_calls

    def search_after_first_row(member, filters, rows, after, limit):
        assert not after or first_row_arrived.wait(30)
        return search(member, filters, rows, after, limit)

    monkeypatch.setattr(exports, "EXPORT_PAGE_SIZE", 10)
    monkeypatch.setattr(calls_exports, "search_calls", search_after_first_row)
    with acme.api("auditor").stream("GET", "exports/calls", headers={"Accept-Encoding": "gzip"}) as response:
        lines = response.iter_lines()
        first = next(lines)
        first_row_arrived.set()
        assert len({json.loads(line)["id"] for line in [first, *lines]}) == 25


def test_no_cell_of_a_csv_is_a_formula_and_json_lines_keeps_the_text(acme):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", 'plain, "quoted"\r\n=1 \u2028 é']
    Call.objects.bulk_create(
        create_past_call(acme.member("member"), DAY - timedelta(n), reason=t) for n, t in enumerate(texts)
    )
    api = acme.api("auditor")

    assert [row["reason"] for row in parse_csv(api.get("exports/calls?format=csv"))] == [
        *(f"'{text}" for text in texts[:-1]),
        texts[-1],
    ]
    assert [json.loads(line)["reason"] for line in api.get("exports/calls").text.splitlines()] == texts


def test_the_export_of_writes_says_who_decided_after_the_member_and_the_rule_are_gone(acme):
    enable_auto_commit(acme)
    acme.apply(
        rules=[{"name": "Large", "tool_codes": ["*.refund_order"], "when": "args.amount > 50", "effect": "hold"}]
    )
    client = acme.mcp("support")
    client.call("helpdesk_list_tickets")
    client.call("helpdesk_refund_order", ticket_id=1, amount=5)
    call_id = client.ask("helpdesk_refund_order", ticket_id=1, amount=70)
    acme.pages("reviewer").post(f"/calls/{call_id}/approve/")
    acme.apply(rules=[], members=[each for each in acme.file["members"] if each["email"] != "reviewer@example.com"])
    Rule.objects.update(when="false")
    assert not Member.objects.get(name="reviewer@example.com").active

    decided, automatic = parse_csv(acme.api("auditor").get("exports/writes?format=csv"))

    columns = ("decided_by", "decided", "decided_in_role", "decided_by_route", "rules")
    assert [decided[name] for name in columns] == [
        *("reviewer@example.com", "approve", "reviewer", "console"),
        "Large: args.amount > 50",
    ]
    assert (automatic["decided_by_person"], automatic["decided_by"]) == ("false", "")
    assert automatic["note"].startswith("No person decided")


def test_the_audit_log_filters_pages_and_exports(probe_limit, acme, globex):
    acme.api("admin").put("agents/helpdesk.assistant/grant", json={"allowed_tool_codes": ["helpdesk.get_*"]})
    AuditEvent.objects.bulk_create(AuditEvent(org=acme.row, at=DAY, action="old", subject=str(n)) for n in range(5))
    api = acme.api("auditor")

    (change,) = fetch_all_pages(api, "audit-log", actor="Admin@example.com")
    old = fetch_all_pages(api, "audit-log", until="2026-03-10")
    page_text = acme.pages("auditor").get("/audit-log/?action=agent.grant_changed").text
    exported = parse_csv(api.get("exports/audit-log?format=csv&action=old"))

    assert (change["route"], change["data"]["changes"]["allowed_tool_codes"][1]) == ("api", ["helpdesk.get_*"])
    assert [event["subject"] for event in old] == [row["subject"] for row in exported] == list("43210")
    assert "<ins>[&quot;helpdesk.get_*&quot;]</ins>" in page_text
    assert len(fetch_all_pages(api, "audit-log", subject_type="orggrant", subject_id=change["subject_id"])) == 2
    assert fetch_all_pages(api, "audit-log", action="records.exported")[0]["actor"] == "auditor@example.com"
    assert fetch_all_pages(globex.api("auditor"), "audit-log", action="old") == []
