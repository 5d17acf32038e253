"""The standing agent definition used by files and REST, and its conversion to and from `StandingAgent` fields."""

import hashlib
from typing import Annotated, Any, Literal, Self

from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.text import slugify
from pydantic import Field, model_validator

from accounts.actions.members import get_active_member
from accounts.models import Member, Organization
from catalog.definitions import Code
from catalog.models import Agent
from core.exceptions import ForbiddenError, UserFacingError
from core.validation import Label, Lowercased, Name, StrictModel, Text, suggest_closest_match
from policies.snapshot import PolicySnapshot, get_snapshot
from schedules.cron import CronSchedule
from schedules.models import Schedule, StandingAgent
from schedules.signals import standing_agent_codes_reused

MAX_HISTORY = 10
MAX_STEPS = 100
# Removed, with no drift from a file pending. A skill cannot undeclare its standing agent, so that removal is final.
IS_VACANT = Q(active=False) & (Q(overridden=False) | Q(source__startswith="skill:"))


class StepDefinition(StrictModel):
    tool: Code
    arguments: dict[str, Any] = {}


class StandingAgentDefinition(StrictModel):
    code: Name
    name: Label = ""
    description: Text = Field("", max_length=2000)
    agent: Code
    run_as: Annotated[str, Lowercased] = ""
    schedule: Text
    timezone: Label = "UTC"
    required_tools: list[Code] = Field(max_length=128)  # the largest tool count that every provider accepts
    steps: list[StepDefinition] = Field([], max_length=MAX_STEPS)
    prompt: Text = Field("", max_length=100_000)
    history: int = Field(0, ge=0, le=MAX_HISTORY)
    channel: Annotated[Label, Lowercased] = ""
    on_hold: Annotated[Literal["wait", "continue"], Lowercased] = "wait"

    @model_validator(mode="after")
    def _check_steps_or_prompt(self) -> Self:
        if bool(self.steps) == bool(self.prompt):
            raise ValueError("give either steps or a prompt")
        if self.history and self.steps:
            raise ValueError("history is for a prompt: steps cannot see earlier outputs")
        return self


def derive_code(name: str) -> str:
    """Return a valid code for `name`. If it has letters with no ASCII form, a digest keeps the code unique."""
    slug = slugify(name)[:50].strip("-_")
    if slug and not any(character.isalpha() and not slugify(character) for character in name):
        return slug
    prefix = slug[:43].rstrip("-_") if any(map(str.isalpha, slug)) else "standing-agent"
    return f"{prefix}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def build_standing_agent_values(
    org: Organization, definition: StandingAgentDefinition, by: Member | None
) -> dict[str, Any]:
    """Validate `definition` and return `StandingAgent` field values. `by` is None on the command line."""
    timing = CronSchedule.parse(definition.schedule, definition.timezone, timezone.now())
    agents = Agent.objects.filter(org=org, active=True)
    agent = agents.filter(code=definition.agent).first() or agents.filter(code__iexact=definition.agent).first()
    if agent is None:
        raise UserFacingError(
            f"There is no agent {definition.agent}."
            + suggest_closest_match(definition.agent, agents.values_list("code", flat=True)),
            code="agent_not_found",
        )
    snapshot = get_snapshot(org.pk)
    return definition.model_dump(include={"code", "description", "prompt", "on_hold", "history", "channel"}) | {
        "name": definition.name or definition.code,
        "agent": agent,
        "member": _resolve_principal(org, definition.run_as, by),
        "required_tools": list(dict.fromkeys(_resolve_tool_code(snapshot, name) for name in definition.required_tools)),
        "steps": [step.model_dump() | {"tool": _resolve_tool_code(snapshot, step.tool)} for step in definition.steps],
        "declared_cron": timing.cron,
        "declared_timezone": timing.timezone,
    }


def serialize_standing_agent(standing_agent: StandingAgent) -> dict[str, Any]:
    """Return `standing_agent` in the format of `StandingAgentDefinition`."""
    copied_fields = (
        "code",
        "name",
        "description",
        "required_tools",
        "steps",
        "prompt",
        "history",
        "channel",
        "on_hold",
    )
    return {name: getattr(standing_agent, name) for name in copied_fields} | {
        "agent": standing_agent.agent.code,
        "run_as": standing_agent.member.name,
        "schedule": standing_agent.declared_cron,
        "timezone": standing_agent.declared_timezone,
    }


def reuse_vacant_codes(candidates: QuerySet[StandingAgent], source: str) -> list[int]:
    """Assign the vacant rows among `candidates` to `source` and return their ids. They keep their slots and runs."""
    ids = list(candidates.filter(IS_VACANT).select_for_update(no_key=True).values_list("pk", flat=True))
    # A standing agent that moves between files keeps its `Schedule` row, including an operator's pause.
    schedules = Schedule.objects.filter(standing_agent__in=ids)
    (schedules.filter(standing_agent__source="") if source else schedules).delete()
    standing_agent_codes_reused.send(StandingAgent, standing_agent_ids=ids)
    StandingAgent.objects.filter(pk__in=ids).update(source=source, overridden=False, runs_since=timezone.now())
    return ids


def _resolve_tool_code(snapshot: PolicySnapshot, name: str) -> str:
    """Return the code that `name` identifies unambiguously, else `name` itself, which verification rejects."""
    if tool := snapshot.find_tool(name):
        return tool.code
    matches = [code for code in snapshot.tools if code.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else name


def _resolve_principal(org: Organization, run_as: str, by: Member | None) -> Member:
    member = get_active_member(org, run_as) if run_as else by
    if member is None:
        raise UserFacingError("run_as is required: name the service account that it runs as", code="run_as_required")
    if not member.is_service_account and member != by:
        raise ForbiddenError(
            f"run_as must name a service account. Only {member} can have it run as themselves.",
            code="run_as_other_person",
        )
    if member.is_service_account and by and not by.has_role("admin"):
        raise ForbiddenError(
            f"Only an admin can have a standing agent run as the service account {member}.",
            code="run_as_requires_admin",
        )
    return member
