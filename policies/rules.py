"""Evaluates rules against a call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from catalog.models import Agent, Tool
from policies.callers import Caller, Route
from policies.conditions import EvaluationContext, build_variable_sets
from policies.gates import can_own_call
from policies.models import Rule
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class RuleMatches:
    rules: list[Rule] = field(default_factory=list)
    amounts: dict[int, float] = field(default_factory=dict)  # what the call adds to each rule's window


@dataclass(frozen=True, slots=True)
class RuleResult:
    matched: bool
    amount: float | None = None  # what the call adds to the rule's window
    errored: bool = False


@dataclass
class RuleEvaluator:
    """Evaluates rules against one call, reusing its CEL contexts."""

    snapshot: PolicySnapshot
    member_id: int
    route: str
    owner: Agent
    tool: Tool
    arguments: Mapping[str, Any] | None
    call_variable: Mapping[str, Any] = field(default_factory=dict)  # without it, a rule that reads `call` fails
    _contexts: dict[str, list[EvaluationContext]] = field(default_factory=dict)

    def evaluate_rule(self, rule: Rule, total: float) -> RuleResult:
        """Evaluate `rule`, given its current window `total`. A rule whose expression fails counts as matched."""
        owner_result = self._evaluate_for_agent(rule, self.owner, total)
        if owner_result.matched or not rule.references_agent or self.route != Route.MCP:
            return owner_result
        # An MCP caller does not choose the owner, so a rule that reads `agent` applies for every possible owner.
        other_results = (self._evaluate_for_agent(rule, agent, total) for agent in self._get_possible_owners())
        return max((owner_result, *other_results), key=_get_strictness)

    def _evaluate_for_agent(self, rule: Rule, agent: Agent, total: float) -> RuleResult:
        return max((_evaluate_rule(rule, context, total) for context in self._get_contexts(agent)), key=_get_strictness)

    def _get_possible_owners(self) -> Iterator[Agent]:
        if self.member_id in self.snapshot.members:
            for agent in self.snapshot.get_claiming_agents(self.tool):
                if can_own_call(self.snapshot, self.member_id, agent, self.tool):
                    yield agent

    def _get_contexts(self, agent: Agent) -> list[EvaluationContext]:
        if agent.code not in self._contexts:
            member = self.snapshot.all_members[self.member_id]
            roles = self.snapshot.get_roles(self.member_id, self.tool.server.code)
            service_account = member.is_service_account
            variable_sets = build_variable_sets(self.tool, agent, member.name, roles, service_account=service_account)
            self._contexts[agent.code] = [
                EvaluationContext({**variables, **self.call_variable}, self.arguments) for variables in variable_sets
            ]
        return self._contexts[agent.code]


def match_rules(
    snapshot: PolicySnapshot,
    caller: Caller,
    owner: Agent,
    tool: Tool,
    arguments: Mapping[str, Any] | None,
    totals: Mapping[int, float],
    call_variable: Mapping[str, Any],
) -> RuleMatches:
    """Without arguments, the rules that need arguments or a window are skipped."""
    matches = RuleMatches()
    if rules := snapshot.get_rules(tool) if arguments is not None else snapshot.get_listing_rules(tool):
        evaluator = RuleEvaluator(snapshot, caller.member_id, caller.route, owner, tool, arguments, call_variable)
        for rule in rules:
            result = evaluator.evaluate_rule(rule, totals.get(rule.pk, 0))
            if result.matched:
                matches.rules.append(rule)
            if result.amount is not None:
                matches.amounts[rule.pk] = result.amount
    return matches


def _get_strictness(result: RuleResult) -> tuple[bool, bool, float]:
    return result.matched, result.amount is not None, result.amount or 0


def _evaluate_rule(rule: Rule, context: EvaluationContext, total: float) -> RuleResult:
    applies = context.evaluate_condition(rule.when) if rule.when else True
    if applies is False or rule.window_limit is None:
        return RuleResult(applies is not False, errored=applies is None)
    amount = context.evaluate_number(rule.window_sum) if rule.window_sum else 1.0
    if amount is None:
        return RuleResult(True, errored=True)
    amount = max(amount, 0)  # a negative amount must not lower the total
    return RuleResult(applies is None or round(total + amount, 9) > rule.window_limit, amount, applies is None)
