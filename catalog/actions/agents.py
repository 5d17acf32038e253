"""Actions that create and update agents, and that stop or resume writes."""

from collections.abc import Mapping
from typing import Any

from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization
from catalog.definitions import AgentDefinition, BudgetDefinition
from catalog.models import Agent
from core.exceptions import ConflictError


def create_agent(org: Organization, definition: AgentDefinition, *, by: Member | None) -> Agent:
    with org.change_atomically():
        if existing := Agent.objects.filter(org=org, code__iexact=definition.code).first():
            suffix = "" if existing.active else ", which is switched off"
            raise ConflictError(
                f"There is already an agent {existing.code}{suffix}. Edit it, or pick another code.",
                code="agent_code_taken",
            )
        agent = Agent.objects.create(org=org, code=definition.code, **definition.to_field_values())
        record_event("agent.created", subject=agent, by=by, **serialize_agent(agent))
    return agent


def update_agent(agent: Agent, values: Mapping[str, Any], *, by: Member | None) -> None:
    """`values` maps field names to values: those of `AgentDefinition.to_field_values`, and `active`."""
    with agent.org.change_atomically():
        agent.refresh_from_db()
        update_and_record("agent.changed", agent, by=by, **values)


def serialize_agent(agent: Agent) -> dict[str, Any]:
    """Return `agent` in the format of a manifest entry."""
    values = {name: getattr(agent, name) for name in AgentDefinition.model_fields if name != "budget"}
    budget = {name: getattr(agent, name) for name in BudgetDefinition.model_fields if getattr(agent, name)}
    return {name: value for name, value in values.items() if value not in ("", None)} | {"budget": budget}


def set_writes_stopped(org: Organization, agent: Agent | None, *, stopped: bool, by: Member | None) -> None:
    """Stop or resume the writes of `agent`, or of all of `org` if `agent` is None."""
    action = "writes.stopped" if stopped else "writes.resumed"
    with org.change_atomically(check_loosening=False):
        (agent or org).refresh_from_db()
        if agent is None:
            update_and_record(action, org, by=by, writes_stopped=stopped)
        else:  # no file declares `writes_stopped`, so changing it must not set `overridden`
            update_and_record(action, agent, by=by, writes_stopped=stopped, overridden=agent.overridden)
