from typing import Any

from ninja import Field, Router, Schema

from accounts.permissions import RoleTokenAuth, TokenRequest
from calls.api.calls import CallSummaryOut
from calls.dependents import AgentDependents, count_approved_writes, get_dependents
from catalog.actions.agents import set_writes_stopped
from catalog.permissions import get_visible_agent, get_visible_agents
from policies.api import agents


class DependentsOut(Schema):
    members: int
    standing_agents: list[dict[str, str]]
    standing_agent_count: int
    calls: list[CallSummaryOut]
    call_count: int


@agents.router.get("agents/{code}/dependents", auth=RoleTokenAuth("admin"), response=DependentsOut)
def get_agent_dependents(request: TokenRequest, code: str) -> AgentDependents:
    """What disabling the agent would stop."""
    return get_dependents(get_visible_agent(request.member, code))


router = Router(tags=["stop switch"])


class StopIn(Schema):
    stopped: bool


class StopOut(Schema):
    stopped: bool = Field(description="The organization's switch.")
    stopped_agents: list[str]
    approved_writes: int = Field(description="Approved and not yet sent.")


@router.get("stop", auth=RoleTokenAuth("admin"), response=StopOut)
def get_stop_switches(request: TokenRequest) -> dict[str, Any]:
    stopped = get_visible_agents(request.member).filter(writes_stopped=True).order_by("code")
    return {
        "stopped": request.org.writes_stopped,
        "stopped_agents": [agent.code for agent in stopped],
        "approved_writes": count_approved_writes(request.org.pk),
    }


@router.put("stop", auth=RoleTokenAuth("admin"), response=StopOut)
def set_organization_stop_switch(request: TokenRequest, body: StopIn) -> dict[str, Any]:
    set_writes_stopped(request.org, None, stopped=body.stopped, by=request.member)
    return get_stop_switches(request)


@router.put("agents/{code}/stop", auth=RoleTokenAuth("admin"), response=StopOut)
def set_agent_stop_switch(request: TokenRequest, code: str, body: StopIn) -> dict[str, Any]:
    set_writes_stopped(request.org, get_visible_agent(request.member, code), stopped=body.stopped, by=request.member)
    return get_stop_switches(request)
