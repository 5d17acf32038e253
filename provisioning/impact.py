"""The effects that a publish or an apply reports in addition to its changes and `policies.loosening`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from calls.models import Call, CallState
from catalog.models import Tool
from policies.snapshot import PolicySnapshot
from provisioning.plan import Change
from schedules.models import StandingAgent

MAX_LISTED_CALLS = 50


def find_hinted_reads(before: PolicySnapshot, after: PolicySnapshot) -> list[str]:
    """The tools that newly run without approval only because their MCP server sets `readOnlyHint`."""

    def is_hinted_read(tool: Tool | None) -> bool:
        return bool(tool and tool.active and tool.upstream_name and tool.is_read and not tool.override_side_effects)

    return [
        tool.code
        for tool in after.sorted_tools
        if is_hinted_read(tool) and not is_hinted_read(before.tools.get(tool.code))
    ]


def find_affected_objects(
    changes: Sequence[Change], before: PolicySnapshot, after: PolicySnapshot
) -> dict[str, list[str]]:
    """Return the names of the existing agents, grants, held calls and standing agents that `changes` affect."""
    names_by_kind = defaultdict(set)
    for change in changes:
        names_by_kind[change.kind].add(change.name)
    tools = names_by_kind["tool"] | {
        code
        for code, tool in before.tools.items()
        if tool.server.code in names_by_kind["server"]
        or not names_by_kind["permission"].isdisjoint(tool.requires_permissions)
    }
    changed_agents = names_by_kind["agent"] | names_by_kind["org grant"]
    agents, grants = [], []
    for agent in sorted((agent for agent in before.agents.values() if agent.active), key=str):
        affected_tools = tools & (before.get_claimed_codes(agent) | after.get_claimed_codes(after.agents[agent.code]))
        if affected_tools or agent.code in changed_agents:
            agents.append(agent.code)
            grant = before.org_grants.get(agent.pk)
            if grant and (agent.code in changed_agents or any(code in grant.allowed for code in affected_tools)):
                member_count = sum(agent.pk in agent_ids for agent_ids in before.user_grants.values())
                grants.append(f"{agent.code} ({member_count} opted in)")
    pending_calls = Call.objects.filter(org=after.org, state__in=(CallState.HELD, CallState.APPROVED))
    # Sorted in Python, because with ORDER BY SQLite scans the whole calls table.
    rows = sorted(pending_calls.values_list("pk", "tool", "agent")) if tools or changed_agents else []
    calls = (f"{tool} ({pk})" for pk, tool, agent in rows if tool in tools or agent in changed_agents)
    listed_calls = list(islice(calls, MAX_LISTED_CALLS))
    omitted_count = sum(1 for _ in calls)
    standing_agents = StandingAgent.objects.filter(org=after.org, active=True).exclude(
        code__in=names_by_kind["standing agent"]
    )
    affected = {
        "agents": agents,
        "grants": grants,
        "held calls": listed_calls + ([f"and {omitted_count:,} more"] if omitted_count else []),
        "standing agents": [
            standing_agent.code
            for standing_agent in standing_agents.select_related("agent", "member").order_by("code")
            if tools & set(standing_agent.required_tools)
            or standing_agent.agent.code in changed_agents
            or standing_agent.member.name in names_by_kind["member"]
        ],
    }
    return {kind: names for kind, names in affected.items() if names}
