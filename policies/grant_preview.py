"""Computes which tools an unsaved grant would allow, and under which approvals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from catalog.codes import is_glob
from catalog.models import Agent, Tool
from catalog.tool_search import ToolGroup, group_tools
from policies.auto_approvals import find_caller_mismatch
from policies.exemptions import get_read_condition, list_policies_in_force
from policies.models import Rule
from policies.preflight import needs_reviewer
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class GrantPreview:
    tools: list[Tool]
    unapproved: list[Tool]  # writes that will run without approval
    held: list[Tool]  # reads and writes that will always wait for approval
    exempted: list[Tool]  # writes that a policy or `read_when` lets run without approval for some arguments
    denied: list[Tool]  # denied by an unconditional rule
    globs: list[str]  # each also covers tools that are added later
    unmatched: list[str]  # codes and globs that currently match no tool
    rules: list[Rule]

    @cached_property
    def groups(self) -> list[ToolGroup]:
        return group_tools(self.tools)


def preview_grant(
    snapshot: PolicySnapshot, agent: Agent, patterns: Sequence[str], within: Sequence[Tool] | None = None
) -> GrantPreview:
    """`agent` may be unsaved. For a member's grant, `within` is the tools of the organization's grant."""
    claimed = snapshot.get_claimed_codes(agent) if within is None else frozenset(tool.code for tool in within)
    allowed = claimed & snapshot.pattern_cache.expand_patterns(patterns)
    tools = [snapshot.tools[code] for code in sorted(allowed)]
    rules = [
        rule
        for rule in snapshot.rules
        if not allowed.isdisjoint(snapshot.pattern_cache.expand_patterns(rule.tool_codes))
    ]
    denied, held = (
        _get_unconditional_codes(snapshot, rules, effect) for effect in (Rule.Effect.DENY, Rule.Effect.HOLD)
    )
    usable = [tool for tool in tools if tool.code not in denied]
    held_tools = {tool.code: tool for tool in usable if tool.code in held or needs_reviewer(agent, tool)}
    exempted = {
        code: tool for code, tool in held_tools.items() if code not in held and _is_exempted(snapshot, agent, tool)
    }
    globs = [pattern for pattern in patterns if is_glob(pattern)]
    matching = allowed | {
        glob for glob in globs if not claimed.isdisjoint(snapshot.pattern_cache.expand_patterns([glob]))
    }
    return GrantPreview(
        tools=tools,
        unapproved=[tool for tool in usable if not tool.is_read and tool.code not in held_tools],
        held=[tool for code, tool in held_tools.items() if code not in exempted],
        exempted=list(exempted.values()),
        denied=[tool for tool in tools if tool.code in denied],
        globs=[glob for glob in globs if any(map(is_glob, agent.tool_codes))],
        unmatched=[pattern for pattern in patterns if pattern not in matching],
        rules=rules,
    )


def _is_exempted(snapshot: PolicySnapshot, agent: Agent, tool: Tool) -> bool:
    policies = list_policies_in_force(snapshot, tool)
    return bool(get_read_condition(tool)) or any(not find_caller_mismatch(policy, agent, None) for policy in policies)


def _get_unconditional_codes(snapshot: PolicySnapshot, rules: Sequence[Rule], effect: Rule.Effect) -> frozenset[str]:
    unconditional_rules = (rule for rule in rules if rule.effect == effect and not (rule.when or rule.window))
    return snapshot.pattern_cache.expand_patterns(code for rule in unconditional_rules for code in rule.tool_codes)
