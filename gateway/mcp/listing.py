"""The `tools/list` response, and the agents and MCP addresses that are available to a member."""

import json
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from catalog.models import Agent, Tool
from gateway.addresses import get_mcp_url
from gateway.invoke import MCP_WAIT_SECONDS
from gateway.responses import GET_CALL_TOOL_NAME
from policies.callers import Caller, Route
from policies.gates import can_own_call, can_see_agent
from policies.preflight import Verdict, list_allowed_tools
from policies.snapshot import PolicySnapshot

PAGE_SIZE = 1000  # large, because many clients read only the first page
MAX_WAIT_SECONDS = 600

GET_CALL_TOOL = {
    "name": GET_CALL_TOOL_NAME,
    "title": "Get the outcome of a call",
    "description": (
        "Returns the outcome of a call that was waiting for approval. Waits up to wait_seconds for "
        "it, and otherwise says that it is still waiting. It never runs anything."
    ),
    "inputSchema": {
        "type": "object",
        "required": ["id"],
        "properties": {
            "id": {"type": "string", "description": "The id that the waiting call answered with."},
            "wait_seconds": {
                "type": "number",
                "minimum": 0,
                "maximum": MAX_WAIT_SECONDS,
                "description": f"The default is {MCP_WAIT_SECONDS}. A value over your tool timeout fails the request.",
            },
        },
    },
    "annotations": {"readOnlyHint": True},
}

# Each tool's JSON, cached for the lifetime of its snapshot: encoding a large catalog costs more than sending it.
_encoded_tools: WeakKeyDictionary[PolicySnapshot, dict[tuple[str, bool, bool], bytes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class AvailableAgent:
    """An agent that a member can use from an MCP client."""

    agent: Agent
    opted_in: bool


@dataclass(frozen=True)
class McpAddress:
    agent: str | None  # the agent's code; None for `/mcp`
    name: str
    url: str
    tools: int  # the tool count for a client that supports prompts, which is the maximum


def has_mcp_address(snapshot: PolicySnapshot, member_id: int, agent: Agent) -> bool:
    return agent.active and agent.expose_to_mcp and can_see_agent(snapshot, member_id, agent)


def get_available_agents(snapshot: PolicySnapshot, member_id: int) -> list[AvailableAgent]:
    opted_in = snapshot.user_grants.get(member_id, {})
    return [
        AvailableAgent(agent, agent.pk in opted_in)
        for _, agent in sorted(snapshot.agents.items())
        if agent.pk in snapshot.org_grants and has_mcp_address(snapshot, member_id, agent)
    ]


def get_mcp_addresses(snapshot: PolicySnapshot, member_id: int) -> list[McpAddress]:
    """Return `/mcp`, followed by the address of each agent that `member_id` opted into."""
    return snapshot.memoize(("addresses", member_id), lambda: _build_mcp_addresses(snapshot, member_id))


def _build_mcp_addresses(snapshot: PolicySnapshot, member_id: int) -> list[McpAddress]:
    verdicts = list_allowed_tools(snapshot, Caller(snapshot.org.pk, member_id, Route.MCP, can_prompt=True))
    is_pending_by_code = {_get_verdict_tool(verdict).code: _can_be_pending(verdict) for verdict in verdicts}

    def build_address(agent: str | None, name: str, codes: Collection[str]) -> McpAddress:
        return McpAddress(agent, name, get_mcp_url(agent), len(codes) + any(is_pending_by_code[code] for code in codes))

    def get_owned_codes(agent: Agent) -> list[str]:
        listed_codes = is_pending_by_code.keys() & snapshot.get_claimed_codes(agent)
        return [code for code in listed_codes if can_own_call(snapshot, member_id, agent, snapshot.tools[code])]

    agents = (available.agent for available in get_available_agents(snapshot, member_id) if available.opted_in)
    return [
        build_address(None, "All your tools", is_pending_by_code),
        *(build_address(agent.code, agent.name, get_owned_codes(agent)) for agent in agents),
    ]


def encode_tool_page(snapshot: PolicySnapshot, caller: Caller, after: str, *, modern: bool) -> tuple[bytes, str | None]:
    """Return the tools whose codes follow `after`, as comma-separated JSON, and the next page's `after` or None."""
    verdicts = list_allowed_tools(snapshot, caller)
    start = bisect_right(verdicts, after, key=lambda verdict: _get_verdict_tool(verdict).code)
    cache, items = _encoded_tools.setdefault(snapshot, {}), []
    for verdict in verdicts[start : start + PAGE_SIZE]:
        tool, can_be_pending = _get_verdict_tool(verdict), _can_be_pending(verdict)
        key = (tool.code, can_be_pending, modern)
        if key not in cache:
            cache[key] = _encode_tool(_serialize_tool(tool, can_be_pending=can_be_pending, modern=modern))
        items.append(cache[key])
    if not after and any(map(_can_be_pending, verdicts)):
        items.append(_encode_tool(GET_CALL_TOOL))
    last_index = start + PAGE_SIZE - 1
    return b",".join(items), _get_verdict_tool(verdicts[last_index]).code if last_index + 1 < len(verdicts) else None


def _get_verdict_tool(verdict: Verdict) -> Tool:
    assert verdict.tool is not None
    return verdict.tool


def _can_be_pending(verdict: Verdict) -> bool:
    """Return whether a call can return before its outcome is known. Every write can, because it may be retried."""
    return verdict.may_hold or not _get_verdict_tool(verdict).is_read


def _encode_tool(definition: dict[str, Any]) -> bytes:
    return json.dumps(definition, separators=(",", ":")).encode()


def _serialize_tool(tool: Tool, *, can_be_pending: bool, modern: bool) -> dict[str, Any]:
    hints = {"readOnlyHint": tool.is_read, "destructiveHint": tool.side_effects == "destructive"}
    definition: dict[str, Any] = {"name": tool.mcp_name, "annotations": tool.annotations | hints}
    definition |= {name: text for name, text in (("title", tool.title), ("description", tool.description)) if text}
    schemas = {"inputSchema": {"type": "object"} | tool.schema.public_schema}
    # Clients validate every result against the output schema, which a "waiting for approval" result would fail.
    if tool.output_schema and not can_be_pending and (modern or tool.output_schema.get("type") == "object"):
        schemas["outputSchema"] = tool.output_schema
    return definition | {name: schema if modern else _adapt_for_handshake(schema) for name, schema in schemas.items()}


def _adapt_for_handshake(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace boolean property schemas with objects. Handshake-era clients reject the whole list otherwise."""
    properties: dict[str, Any] = {
        name: {} if field is True else {"not": {}} if field is False else field
        for name, field in schema.get("properties", {}).items()
    }
    return schema | {"properties": properties} if properties else schema
