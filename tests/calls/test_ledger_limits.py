"""What refused calls may store, and how much of the ledger one response holds."""

import json
from datetime import timedelta

import time_machine
from django.utils import timezone

from calls import refusals
from calls.models import Call
from core import pagination
from harness.clients import get_text

REPLY = {"agent": "helpdesk.assistant", "tool": "helpdesk.reply_to_ticket"}


def test_a_refusal_stores_short_arguments_and_a_prefix_of_the_rest(acme):
    arguments = {"body": '"é' * 100_000, "ticket_id": 1}

    assert acme.api("auditor").post("calls", json=REPLY | {"arguments": arguments}).status_code == 403
    acme.mcp("auditor").call("no_such_tool", **{f"name{index}": 1 for index in range(5000)})

    known, unknown = Call.objects.order_by("id")
    assert max(len(call.arguments_text.encode()) for call in (known, unknown)) <= 4096
    assert known.arguments["ticket_id"] == 1
    assert known.arguments["(truncated)"].startswith('{"body":"\\"é')
    assert acme.pages("auditor").get(known.get_absolute_url(), follow=True).status_code == 200
    assert "(truncated)" not in acme.pages("auditor").get(f"/why/?call={known.pk}", follow=True).text


def test_refusals_past_the_limit_are_not_stored_and_other_calls_still_run(acme, monkeypatch):
    monkeypatch.setattr(refusals, "MAX_REFUSALS_PER_WINDOW", 3)
    api, invalid = acme.api("support"), REPLY | {"arguments": {}}

    responses = [api.post("calls", json=invalid) for _ in range(5)]
    over_mcp = acme.mcp("support").call("no_such_tool")

    assert [response.status_code for response in responses] == [422, 422, 422, 429, 429]
    assert responses[-1].headers["Retry-After"] == "60"
    assert (over_mcp.is_error, "no_such_tool" in get_text(over_mcp)) == (True, True)
    assert ["not recorded" in call.reason for call in Call.objects.order_by("id")] == [False, False, True]
    assert not acme.mcp("support").call("helpdesk_list_tickets").is_error
    assert acme.api("admin").post("calls", json=invalid).status_code in (403, 422)
    with time_machine.travel(timezone.now() + timedelta(seconds=61)):
        assert api.post("calls", json=invalid).status_code == 422


def test_refusals_for_too_many_held_calls_are_limited_too(acme, settings, monkeypatch):
    settings.MAX_HELD_CALLS = 1
    monkeypatch.setattr(refusals, "MAX_REFUSALS_PER_WINDOW", 1)
    api = acme.api("support")

    bodies = [REPLY | {"arguments": {"ticket_id": 1, "body": f"Reply {index}"}} for index in range(3)]

    assert [api.post("calls", json=body).status_code for body in bodies] == [202, 422, 429]
    assert Call.objects.count() == 2


def test_lists_and_exports_are_cut_by_size_and_lose_no_call(acme, monkeypatch):
    monkeypatch.setattr(pagination, "MAX_PAGE_BYTES", 25_000)
    ids = [acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body=str(index)) for index in range(5)]
    for call_id, size in zip(ids, (10_000, 10_000, 40_000, 10_000, 10_000), strict=True):
        Call.objects.filter(pk=call_id).update(arguments_text=json.dumps({"body": "x" * size}))
    api = acme.api("reviewer")

    def list_pages(path):
        pages, after = [], ""
        while after is not None:
            listed = api.get(path, params={"after": after}).json()
            pages.append([ids.index(item["id"]) for item in listed["items"]])
            after = listed["next"]
        return pages

    assert list_pages("approvals") == [[0, 1], [2], [3, 4]]
    assert list_pages("calls") == [[4, 3], [2], [1, 0]]
    assert [json.loads(line)["id"] for line in api.get("exports/calls").text.splitlines()] == ids[::-1]
