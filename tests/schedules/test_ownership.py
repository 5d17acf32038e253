"""When a code passes to a new owner, the previous owner's data stays private."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from calls.models import Call
from core.exceptions import UserFacingError
from runs.engine import advance_run
from schedules.models import Schedule, StandingAgent
from schedules.scheduler import fire_due_schedules
from tests.schedules.test_creation import MINE, get_error_message
from tests.schedules.test_scheduler import BRIEFING, REPLIES
from tests.support.errors import get_error_reason
from tests.support.files import UNREACHABLE_URL, build_manifest, grant_to_member, publish_document, write_file

SKILL = """---
name: briefing
agent: helpdesk.assistant
run_as: briefings
schedule: "0 9 * * *"
required_tools: [helpdesk/list_tickets]
---
"""


@pytest.fixture
def skill(tmp_path):
    write_file(tmp_path / "actions.json", {"steps": [{"tool": "helpdesk.list_tickets"}]})
    return write_file(tmp_path / "SKILL.md", SKILL)


def test_a_file_cannot_take_over_a_standing_agent_that_runs_as_a_person(acme):
    acme.api("support").post("standing-agents", json=MINE).raise_for_status()

    with pytest.raises(UserFacingError, match=r"runs as support@example\.com"):
        acme.apply(standing_agents=[BRIEFING])
        acme.apply(standing_agents=[REPLIES])

    assert acme.api("support").get("standing-agents/briefing").json()["required_tools"] == ["helpdesk.list_tickets"]


def test_a_file_cannot_change_what_its_standing_agent_does_once_that_runs_as_a_person(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("admin").put("standing-agents/briefing", json=MINE | {"run_as": "admin@example.com"}).raise_for_status()

    with pytest.raises(UserFacingError, match=r"runs as admin@example\.com"):
        acme.apply(standing_agents=[REPLIES])


@pytest.mark.parametrize("by_skill", [True, False])
def test_a_removed_standing_agent_gives_up_its_code_to_a_file(acme, skill, by_skill):
    member = acme.api("member")
    member.post("standing-agents", json=MINE).raise_for_status()
    member.post("standing-agents/briefing/pause").raise_for_status()
    member.delete("standing-agents/briefing").raise_for_status()

    publish_document(skill) if by_skill else acme.apply(standing_agents=[BRIEFING])

    now = acme.api("operator").get("standing-agents/briefing").json()
    assert (now["run_as"], now["armed"], now["paused"]) == ("briefings", True, False)
    assert acme.api("operator").get("findings").json()["items"] == []


def test_a_removed_skill_gives_up_its_code_and_its_finding(acme, skill):
    publish_document(skill)
    acme.api("admin").delete("standing-agents/briefing").raise_for_status()
    publish_document(skill)

    acme.api("member").post("standing-agents", json=MINE).raise_for_status()

    assert acme.api("admin").get("file-mismatches").json()["items"] == []


def test_a_code_stays_taken_while_a_file_declares_it(acme):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("admin").delete("standing-agents/briefing").raise_for_status()
    assert get_error_reason(acme.api("member").post("standing-agents", json=MINE)) == "standing_agent_still_declared"

    acme.apply(standing_agents=[])

    assert acme.api("member").post("standing-agents", json=MINE).status_code == 201


@pytest.mark.parametrize("by_file", [True, False])
def test_removing_a_standing_agent_stops_its_open_run(acme, by_file):
    acme.apply(standing_agents=[REPLIES])
    run_id = acme.api("operator").post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)

    acme.apply(standing_agents=[]) if by_file else acme.api("admin").delete("standing-agents/briefing")

    run = acme.api("operator").get(f"runs/{run_id}").json()
    assert (run["status"], Call.objects.get().state) == ("failed", "cancelled")
    assert "briefing was removed" in run["reason"]
    assert not StandingAgent.objects.get().active


def test_a_run_that_was_stopped_before_it_started_is_not_waiting_for_a_worker(acme):
    acme.apply(standing_agents=[BRIEFING])
    operator = acme.api("operator")
    with time_machine.travel(Schedule.objects.get().next_fire_at):
        fire_due_schedules()
        operator.post(f"runs/{Schedule.objects.get().last_run_id}/stop").raise_for_status()
        later = timezone.now() + timedelta(minutes=10)

    with time_machine.travel(later):
        fire_due_schedules()
        assert operator.get("findings").json()["items"] == []


def test_a_finding_does_not_go_to_a_creator_who_can_no_longer_change_it(acme):
    admin = acme.api("admin")
    admin.post("standing-agents", json=BRIEFING).raise_for_status()
    admin.put("members/operator@example.com/roles/admin").raise_for_status()
    next_owner = acme.api("operator")
    next_owner.delete("members/admin@example.com/roles/admin").raise_for_status()

    next_owner.patch("servers/helpdesk", json={"active": False}).raise_for_status()

    findings = next_owner.get("findings").json()["items"]
    assert [finding["owner"] for finding in findings if finding["kind"] != "file_mismatch"] == [None]


def test_a_secret_cannot_be_written_into_a_step_where_others_read_it(acme, tmp_path):
    schema = {"type": "object", "properties": {"password": {"type": "string", "writeOnly": True}}}
    login = {"code": "shop.log_in", "input_schema_ref": "app://shop/schemas/Login"}
    app = build_manifest(login, schemas={"Login": schema})
    grant_to_member(acme, {"code": "shop", "manifest": app, "address": UNREACHABLE_URL})

    def create_with_password(password):
        steps = [{"tool": "shop.log_in"}, {"tool": "shop.log_in", "arguments": {"password": password}}]
        values_by_name = MINE | {"agent": "direct", "required_tools": ["shop.log_in"], "steps": steps}
        return acme.api("member").post("standing-agents", json=values_by_name)

    refused = create_with_password("hunter22")
    assert get_error_reason(refused) == "step_contains_secret"
    assert "Step 2" in get_error_message(refused)
    assert create_with_password("{{ steps.1.password }}").status_code == 201


def test_a_standing_agent_that_moves_from_one_file_to_another_stays_paused(acme, skill):
    acme.apply(standing_agents=[BRIEFING])
    acme.api("operator").post("standing-agents/briefing/pause").raise_for_status()
    acme.apply(standing_agents=[])

    publish_document(skill)

    moved = acme.api("operator").get("standing-agents/briefing").json()
    assert (moved["cron"], moved["paused"], moved["next_fire_at"]) == ("0 9 * * *", True, None)
