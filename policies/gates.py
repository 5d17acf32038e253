"""The access checks between a member and a tool. Each `check_` function returns a refusal reason or None."""

from collections.abc import Callable
from enum import StrEnum

from catalog.models import Agent, Tool
from policies.snapshot import PolicySnapshot


class Gate(StrEnum):
    MEMBER = "member"
    TOOL = "tool"
    OWNER = "owner"
    ORG_GRANT = "org_grant"
    USER_GRANT = "user_grant"
    TOOL_CODES = "tool_codes"
    PERMISSION = "permission"
    DECLARED = "declared"
    CONNECTION = "connection"
    WITHHELD = "withheld"
    ARGUMENTS = "arguments"
    RULE = "rule"
    DECIDERS = "deciders"
    STOPPED = "stopped"
    LIMIT = "limit"
    BINDING = "binding"
    CREDENTIAL = "credential"


def can_see_agent(snapshot: PolicySnapshot, member_id: int, agent: Agent) -> bool:
    return agent.visibility != "private" or "admin" in snapshot.get_roles(member_id)


def check_org_grant(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool) -> str | None:
    grant = snapshot.org_grants.get(agent.pk)
    if agent.gated_by_feature and agent.gated_by_feature not in snapshot.org.features:
        return f"{agent.code} needs the feature {agent.gated_by_feature}. An admin can switch it on."
    if grant is None:
        return f"{agent.code} is not enabled for this organization. An admin can enable it."
    if tool.code not in grant.allowed:
        return f"The organization's grant for {agent.code} does not allow {tool.code}. An admin can add it."
    return None


def check_user_grant(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool) -> str | None:
    grant = snapshot.user_grants.get(member_id, {}).get(agent.pk)
    if not can_see_agent(snapshot, member_id, agent):
        return f"{agent.code} is private, so only admins can use it."
    if grant is None:
        return f"{snapshot.members[member_id]} has not opted into {agent.code}. That is done on the agent's page."
    if tool.code not in grant.allowed:
        return f"{snapshot.members[member_id]} opted into {agent.code} without {tool.code}. See the agent's page."
    return None


def count_passed_grants(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool) -> int:
    if check_org_grant(snapshot, member_id, agent, tool):
        return 0
    return 1 if check_user_grant(snapshot, member_id, agent, tool) else 2


def can_own_call(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool) -> bool:
    """Whether `agent`, which must claim `tool`, can own the member's MCP call to it."""
    return agent.expose_to_mcp and count_passed_grants(snapshot, member_id, agent, tool) == 2


def check_tool_codes(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool) -> str | None:
    if tool.code not in agent.claims:
        return f"{agent.code} does not claim {tool.code} in its tool_codes. The agent's author can add it."
    return None


def check_permissions(snapshot: PolicySnapshot, member_id: int, agent: Agent, tool: Tool) -> str | None:
    for code in tool.requires_permissions:
        if snapshot.permissions.get(code, frozenset()).isdisjoint(snapshot.get_roles(member_id, tool.server.code)):
            return f"No role of {snapshot.members[member_id]} grants {code}. An admin can give them one that does."
    return None


GRANT_GATES: tuple[tuple[Gate, Callable[[PolicySnapshot, int, Agent, Tool], str | None]], ...] = (
    (Gate.ORG_GRANT, check_org_grant),
    (Gate.USER_GRANT, check_user_grant),
    (Gate.TOOL_CODES, check_tool_codes),
    (Gate.PERMISSION, check_permissions),
)
