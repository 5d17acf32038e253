"""The list, a run's page, and starting a run over the REST API."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts.models import AuditEvent
from runs import actions
from runs.actions import create_thread, send_message
from runs.engine import advance_run
from runs.models import Entry, Run
from runs.transcript import MAX_TRANSCRIPT_BYTES
from tests.runs.support import GET, LIST, REPLY, build_step, create_run, execute_run, update_test_agent
from tests.support.provider import Turn, script_text, script_tool_calls

pytestmark = pytest.mark.both_databases

START = "agents/helpdesk.assistant/runs"


def test_only_an_agent_exposed_to_workflows_is_started_over_rest(acme, provider):
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("One is open."))
    member = acme.api("member")
    assert "expose_to_workflow" in member.post(START, json={"prompt": "Count"}).json()["error"]["message"]

    update_test_agent(acme, expose_to_workflow=True)
    run = member.post(START, json={"prompt": "Count"}).json()
    advance_run(run["id"])

    run = member.get(f"runs/{run['id']}").json()
    assert (run["status"], run["output"], run["declared_tools"]) == ("ok", "One is open.", [GET, LIST])
    assert [line["kind"] for line in member.get(f"runs/{run['id']}/transcript").json()["items"]] == [
        "prompt",
        "call",
        "model",
    ]
    assert AuditEvent.objects.get(action="run.ended").data == {"status": "ok", "dry": False}


def test_a_run_started_over_rest_is_verified_at_once_and_limited(acme, provider, monkeypatch):
    provider.bind(acme)
    update_test_agent(acme, expose_to_workflow=True)
    member = acme.api("member")

    def start_run(**body):
        return member.post(START, json={"prompt": "Count"} | body)

    assert f"Declared tool {REPLY}" in start_run(tools=[REPLY]).text
    assert [start_run(**invalid).status_code for invalid in ({"tools": []}, {"prompt": " "}, {"on_hold": "x"})] == [
        422
    ] * 3
    assert acme.api("reviewer").post(START, json={"prompt": "Count"}).status_code == 403
    assert member.post("agents/nobody/runs", json={"prompt": "Count"}).status_code == 404
    assert start_run(tools=["helpdesk/list_tickets"]).json()["declared_tools"] == [LIST]
    monkeypatch.setattr(actions, "MAX_ACTIVE_RUNS_PER_MEMBER", 1)
    assert start_run().status_code == 409


def test_a_runs_page_sets_declared_against_called_with_cost_and_lateness(acme, provider):
    provider.bind(acme, prices={"scripted-1": {"input": "100", "output": "100"}})
    provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("<script>One</script>"))
    run = execute_run(acme, [GET, LIST], scheduled_for=timezone.now() - timedelta(hours=2))

    rendered = acme.pages("operator").get(run.get_absolute_url()).text

    for expected_text in (
        "Called 1 of 2 declared tools",
        "Not called",
        "2.0 h late",
        "$0.0240",
        "200 in, 40 out",
        "Late parcel",
    ):
        assert expected_text in rendered
    assert "&lt;script&gt;One" in rendered
    assert "Late parcel" not in acme.pages("auditor").get(run.get_absolute_url()).text


def test_the_list_is_filtered_paged_and_kept_to_those_who_may_see(acme, globex):
    done, own, dry = (
        execute_run(acme, steps=[build_step(LIST)]),
        create_run(acme, who="member", standing_agent="mine"),
        create_run(acme, dry=True),
    )

    def list_runs(org, who, **query):
        return [item["id"] for item in org.api(who).get("runs", params=query).json()["items"]]

    assert list_runs(acme, "operator") == [str(own.pk), str(done.pk)]
    assert list_runs(acme, "operator", status="ok") == list_runs(acme, "operator", after=str(own.pk)) == [str(done.pk)]
    assert list_runs(acme, "member") == list_runs(acme, "auditor", standing_agent=" Mine") == [str(own.pk)]
    assert (list_runs(acme, "operator", kind="dry"), list_runs(globex, "admin")) == ([str(dry.pk)], [])
    assert globex.api("admin").get(f"runs/{done.pk}").status_code == 404
    assert acme.api("auditor").post(f"runs/{own.pk}/stop").status_code == 403
    for query in ("status=x", "kind=x", "after=x"):
        assert acme.api("operator").get(f"runs?{query}").status_code == 422
        assert acme.pages("operator").get(f"/runs/?{query}").status_code in (200, 403)


def test_pages_make_as_many_queries_for_much_as_for_little(acme, provider):
    provider.bind(acme)
    pages = acme.pages("support")

    def count_queries(size):
        writes = [("helpdesk_reply_to_ticket", {"ticket_id": 1, "body": f"{n}"}) for n in range(size)]
        provider.script(*[script_tool_calls("helpdesk_list_tickets"), script_text("Hello.")] * size, Turn(calls=writes))
        run = create_thread("helpdesk.assistant", "Hi", by=acme.member("support"))
        for _ in range(size):
            advance_run(run.pk)
            run = send_message(run.thread, "More", by=acme.member("support"))
        advance_run(run.pk)
        assert Run.objects.get(pk=run.pk).status == "waiting"
        counts = []
        for path in ("/runs/", "/chat/", run.get_absolute_url(), run.thread.get_absolute_url()):
            pages.get(path)
            with CaptureQueriesContext(connection) as created:
                assert pages.get(path).status_code == 200
            counts.append(len(created))
        return counts

    assert count_queries(1) == count_queries(4)


def test_a_large_transcript_is_truncated_and_keeps_its_short_lines(acme):
    run = create_run(acme, who="support", status="ok")
    body = {"arguments": {"body": "é" * 100_000}, "text": "Sent."}
    Entry.objects.bulk_create(Entry(run=run, number=number, kind="call", tool=REPLY, body=body) for number in range(30))

    response = acme.api("support").get(f"runs/{run.pk}/transcript")

    lines = response.json()["items"]
    assert [line["text"] for line in lines] == ["Brief me.", *["Sent."] * 30]
    assert all("[Truncated after" in line["arguments"] for line in lines[1:])
    assert sum(len(line["arguments"].encode()) for line in lines) == pytest.approx(MAX_TRANSCRIPT_BYTES, rel=0.01)
