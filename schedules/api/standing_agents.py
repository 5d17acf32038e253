from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from django.utils import timezone
from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from runs.api.runs import RunOut
from runs.models import Run
from schedules import actions, drafts, scheduler
from schedules.actions import update_standing_agent
from schedules.activation import arm_standing_agent
from schedules.built_in_tool import ARMING_TOOL_CODE, install_arming_tool
from schedules.cron import CronSchedule, resolve_timezone
from schedules.definitions import StandingAgentDefinition
from schedules.drafts import StandingAgentDraft
from schedules.models import Slot, StandingAgent
from schedules.permissions import (
    get_armable_standing_agent,
    get_editable_standing_agent,
    get_operable_standing_agent,
    get_visible_standing_agent,
    get_visible_standing_agents,
)
from schedules.schedule_updates import (
    change_schedule,
    format_schedule_yaml,
    reconcile_to_declared,
    reconcile_to_scheduled,
    set_paused,
)
from schedules.scheduler import get_last_heartbeat, get_silence_start

router = Router(tags=["standing agents"])


class StandingAgentOut(Schema):
    code: str
    name: str
    agent: str = Field(validation_alias="agent.code")
    run_as: str = Field(validation_alias="member.name")
    required_tools: list[str]
    description: str
    prompt: str
    steps: list[dict[str, Any]]
    history: int
    channel: str
    on_hold: str
    source: str
    armed: bool
    unarmed_reason: str
    declared_cron: str
    declared_timezone: str
    cron: str = Field(validation_alias="schedule.cron")
    timezone: str = Field(validation_alias="schedule.timezone")
    next_fire_at: datetime | None = Field(validation_alias="schedule.next_fire_at")
    paused: bool = Field(validation_alias="schedule.paused")
    overridden: bool = Field(validation_alias="schedule.overridden")
    last_run: UUID | None = Field(validation_alias="schedule.last_run_id")
    mismatch: bool


class ReconciledOut(StandingAgentOut):
    file_lines: str = Field(description="The YAML lines with which its file matches the effective schedule.")

    @staticmethod
    def resolve_file_lines(standing_agent: StandingAgent) -> str:
        return format_schedule_yaml(standing_agent)


class SlotOut(Schema):
    at: datetime
    last_at: datetime
    count: int = Field(description="Slots that were missed in a row are one item, from `at` to `last_at`.")
    outcome: str
    run_id: UUID | None


class SentenceIn(Schema):
    sentence: str
    timezone: str = "UTC"


class DraftOut(StandingAgentDraft):
    code: str
    description: str


class ScheduleExplanationOut(Schema):
    english: str
    timezone: str
    next_times: list[datetime]


class SchedulerOut(Schema):
    last_tick_at: datetime | None
    silent_since: datetime | None


class BuiltInOut(Schema):
    agent: str
    tool: str


class ScheduleIn(Schema):
    cron: str = Field(max_length=200)
    timezone: str | None = None


class ReconcileIn(Schema):
    keep: Literal["declared", "scheduler"]


@router.get("standing-agents", auth=RoleTokenAuth("user"), response=PageOut[StandingAgentOut])
def list_standing_agents(request: TokenRequest, paging: Query[PaginationParams]) -> Page[StandingAgent]:
    return paginate_queryset(get_visible_standing_agents(request.member), "code", paging.after, paging.limit)


@router.get("standing-agents/{code}", auth=RoleTokenAuth("user"), response=StandingAgentOut)
def get_standing_agent(request: TokenRequest, code: str) -> StandingAgent:
    return get_visible_standing_agent(request.member, code)


@router.post("standing-agents", auth=RoleTokenAuth("user"), response={201: StandingAgentOut})
def create_standing_agent(request: TokenRequest, body: StandingAgentDefinition) -> Status[StandingAgent]:
    """Verify the standing agent, execute a dry run and arm it. If either check fails, nothing is created."""
    return Status(201, actions.create_standing_agent(body, by=request.member))


@router.put("standing-agents/{code}", auth=RoleTokenAuth("user"), response=StandingAgentOut)
def edit_standing_agent(request: TokenRequest, code: str, body: StandingAgentDefinition) -> StandingAgent:
    standing_agent = get_editable_standing_agent(request.member, code)
    update_standing_agent(standing_agent, body, by=request.member)
    return standing_agent


@router.delete("standing-agents/{code}", auth=RoleTokenAuth("user"), response={204: None})
def remove_standing_agent(request: TokenRequest, code: str) -> Status[None]:
    actions.remove_standing_agent(get_visible_standing_agent(request.member, code), by=request.member)
    return Status(204, None)


@router.patch("standing-agents/{code}/schedule", auth=RoleTokenAuth("user"), response=StandingAgentOut)
def update_schedule(request: TokenRequest, code: str, body: ScheduleIn) -> StandingAgent:
    standing_agent = get_operable_standing_agent(request.member, code)
    change_schedule(standing_agent, body.cron, body.timezone, by=request.member)
    return standing_agent


@router.post("standing-agents/{code}/reconcile", auth=RoleTokenAuth("user"), response=ReconciledOut)
def reconcile_schedule(request: TokenRequest, code: str, body: ReconcileIn) -> StandingAgent:
    standing_agent = get_operable_standing_agent(request.member, code)
    (reconcile_to_declared if body.keep == "declared" else reconcile_to_scheduled)(standing_agent, by=request.member)
    return standing_agent


@router.post("standing-agents/{code}/pause", auth=RoleTokenAuth("user"), response=StandingAgentOut)
def pause_schedule(request: TokenRequest, code: str) -> StandingAgent:
    set_paused(standing_agent := get_operable_standing_agent(request.member, code), True, by=request.member)
    return standing_agent


@router.post("standing-agents/{code}/resume", auth=RoleTokenAuth("user"), response=StandingAgentOut)
def resume_schedule(request: TokenRequest, code: str) -> StandingAgent:
    set_paused(standing_agent := get_operable_standing_agent(request.member, code), False, by=request.member)
    return standing_agent


@router.post("standing-agents/{code}/arm", auth=RoleTokenAuth("user"), response=StandingAgentOut)
def retry_standing_agent_arming(request: TokenRequest, code: str) -> StandingAgent:
    arm_standing_agent(standing_agent := get_armable_standing_agent(request.member, code), by=request.member)
    return standing_agent


@router.post("standing-agents/{code}/runs", auth=RoleTokenAuth("user"), response={201: RunOut})
def run_now(request: TokenRequest, code: str) -> Status[Run]:
    return Status(201, scheduler.run_now(get_operable_standing_agent(request.member, code), by=request.member))


@router.get("standing-agents/{code}/slots", auth=RoleTokenAuth("user"), response=PageOut[SlotOut])
def list_slots(request: TokenRequest, code: str, paging: Query[PaginationParams]) -> Page[Slot]:
    return paginate_queryset(
        get_visible_standing_agent(request.member, code).slots.all(), "-id", paging.after, paging.limit
    )


@router.get("scheduler", auth=RoleTokenAuth("user"), response=SchedulerOut)
def get_scheduler(request: TokenRequest) -> dict[str, Any]:
    return {"last_tick_at": get_last_heartbeat(), "silent_since": get_silence_start()}


@router.get("scheduler/explain", auth=RoleTokenAuth("user"), response=ScheduleExplanationOut)
def explain_schedule(request: TokenRequest, query: Query[ScheduleIn]) -> dict[str, Any]:
    timing = CronSchedule.parse(query.cron, query.timezone or "UTC", now := timezone.now())
    return {"english": timing.description, "timezone": timing.timezone, "next_times": timing.get_upcoming_fires(now)}


@router.post("scheduler/drafts", auth=RoleTokenAuth("user"), response=DraftOut)
def draft_standing_agent(request: TokenRequest, body: SentenceIn) -> dict[str, Any]:
    """Saves nothing. To confirm the draft, send it to `POST standing-agents`."""
    return drafts.draft_standing_agent(body.sentence, resolve_timezone(body.timezone), by=request.member)


@router.post("scheduler/tool", auth=RoleTokenAuth("admin"), response=BuiltInOut)
def add_arming_tool(request: TokenRequest) -> dict[str, str]:
    """Adds the built-in tool that arms a standing agent, and an agent that claims it, to the catalog."""
    return {"agent": install_arming_tool(by=request.member).code, "tool": ARMING_TOOL_CODE}
