"""Counts the members, standing agents and calls that disabling an agent or stopping writes affects."""

from dataclasses import dataclass

from django.db.models import Q

from calls.models import Call, CallState
from calls.search import IS_WRITE
from catalog.actions.grants import get_opt_ins
from catalog.models import Agent
from core.queries import filter_by_selectivity

MAX_LISTED = 50
MAX_COUNTED = 10_000


@dataclass(frozen=True)
class AgentDependents:
    members: int
    standing_agents: list[dict[str, str]]  # the code and name of the first `MAX_LISTED`
    standing_agent_count: int
    calls: list[Call]  # the oldest `MAX_LISTED` held or approved calls
    call_count: int


def get_dependents(agent: Agent) -> AgentDependents:
    is_open = Q(org_id=agent.org_id, state__in=[CallState.HELD, CallState.APPROVED])
    open_calls = filter_by_selectivity(Call.objects.all(), Q(agent=agent.code), [is_open])
    standing_agents = agent.standing_agents.filter(active=True).order_by("code").values_list("code", "name")
    return AgentDependents(
        members=get_opt_ins(agent).count(),
        standing_agents=[{"code": code, "name": name} for code, name in standing_agents[:MAX_LISTED]],
        standing_agent_count=standing_agents.count(),
        calls=list(open_calls.select_related("member").defer("result").order_by("id")[:MAX_LISTED]),
        call_count=open_calls[:MAX_COUNTED].count(),
    )


def count_approved_writes(org_id: int) -> int:
    """Count the approved writes that have not been sent, up to `MAX_COUNTED`."""
    approved = filter_by_selectivity(Call.objects.all(), IS_WRITE, [Q(org_id=org_id, state=CallState.APPROVED)])
    return approved[:MAX_COUNTED].count()
