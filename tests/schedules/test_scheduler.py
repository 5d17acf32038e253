from datetime import timedelta

import pytest
import time_machine

from calls.models import Call
from core.exceptions import UserFacingError
from harness.concurrency import run_concurrently, wait_until
from runs.engine import advance_run
from runs.models import Run
from schedules.models import Schedule, Slot, StandingAgent
from schedules.scheduler import fire_due_schedules
from tests.support.dispatch import dispatch_approved_calls

pytestmark = pytest.mark.both_databases

BRIEFING = {
    "code": "briefing",
    "agent": "helpdesk.assistant",
    "run_as": "briefings",
    "schedule": "0 13 * * *",
    "required_tools": ["helpdesk/list_tickets"],
    "steps": [{"tool": "helpdesk/list_tickets"}],
}
REPLIES = BRIEFING | {
    "required_tools": ["helpdesk.reply_to_ticket"],
    "steps": [{"tool": "helpdesk.reply_to_ticket", "arguments": {"ticket_id": 1, "body": "Hello"}}],
}


def test_two_schedulers_make_one_run_for_a_slot(acme, worker):
    acme.apply(standing_agents=[BRIEFING])
    rendered = Schedule.objects.get().next_fire_at

    with time_machine.travel(rendered + timedelta(seconds=1)):
        assert run_concurrently(*[fire_due_schedules] * 4) == [None] * 4
        run = wait_until(lambda: Run.objects.filter(dry=False, status="ok").first())

    assert (Slot.objects.get().at, Run.objects.filter(dry=False).count()) == (rendered, 1)
    assert run.called_tools == run.declared_tools == ["helpdesk.list_tickets"]
    assert Schedule.objects.get().next_fire_at == rendered + timedelta(days=1)


def test_after_downtime_only_a_recent_slot_runs(acme):
    acme.apply(standing_agents=[BRIEFING])

    with time_machine.travel(Schedule.objects.get().next_fire_at + timedelta(days=2, minutes=30)):
        fire_due_schedules()

    assert list(Slot.objects.order_by("at").values_list("outcome", "count")) == [("missed", 2), ("fired", 1)]


def test_a_dry_run_only_records_a_write_and_a_real_run_waits_for_its_approval(acme, helpdesk):
    acme.apply(standing_agents=[REPLIES])
    assert (StandingAgent.objects.get().armed, Call.objects.count()) == (True, 0)

    run_id = acme.api("operator").post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)
    assert Run.objects.get(pk=run_id).status == "waiting"

    call = Call.objects.get()
    acme.api("reviewer").post(f"approvals/{call.pk}/approve").raise_for_status()
    dispatch_approved_calls(call)
    advance_run(run_id)
    assert acme.api("operator").get(f"runs/{run_id}").json()["status"] == "ok"
    assert len(helpdesk.tickets[0].replies) == 1


def test_a_tool_that_is_gone_refuses_creation_by_name(acme):
    with pytest.raises(UserFacingError, match=r"line \d+: .*There is no tool helpdesk.close_ticket"):
        acme.apply(standing_agents=[BRIEFING | {"required_tools": ["helpdesk/list_tickets", "helpdesk/close_ticket"]}])

    assert not StandingAgent.objects.exists()


def test_a_deactivated_server_refuses_the_run_and_raises_a_finding(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("admin").patch("servers/helpdesk", json={"active": False}).raise_for_status()
    operator = acme.api("operator")

    run_id = operator.post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)

    run = operator.get(f"runs/{run_id}").json()
    assert run["status"] == "refused"
    assert "helpdesk.list_tickets" in run["reason"]
    findings = {(finding["kind"], finding["standing_agent"]) for finding in operator.get("findings").json()["items"]}
    assert findings == {("unresolvable_tool", "briefing"), ("file_mismatch", None)}  # the file says that it is active


def test_without_a_grant_it_is_saved_unarmed_and_armed_once_granted(acme):
    grants = acme.file["grants"]
    acme.apply(standing_agents=[BRIEFING], grants=[])
    assert Schedule.objects.get().next_fire_at is None

    acme.apply(grants=grants)

    assert Schedule.objects.get().next_fire_at is not None
    assert acme.api("operator").get("findings").json()["items"] == []
