"""The approvals that a call requires, for all possible arguments at once, and how two such requirements differ.

`preflight` decides one concrete call. Here a condition that depends on the arguments stays symbolic, so that two
revisions can be compared without enumerating arguments.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accounts.models import Member
from catalog.models import Agent, Tool
from policies.conditions import (
    EvaluationContext,
    FieldPath,
    build_variable_sets,
    build_variables,
    is_implied,
    select_inputs,
)
from policies.exemptions import DestinationTerms, Exemption, iterate_exemptions
from policies.holds import Hold
from policies.models import Rule
from policies.preflight import get_holds, needs_reviewer
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class Clause:
    """A rule that can match the call."""

    rule: Rule
    is_unconditional: bool
    inputs: dict[FieldPath, Any]  # the values that its expressions read, apart from `args`
    counted_tools: frozenset[str]  # the tools whose calls its window counts
    destination_terms: DestinationTerms | None  # set if the rule reads `call`

    def covers(self, other: "Clause") -> bool:
        """Whether this clause provably matches every call that `other` matches."""
        new, old = self.rule, other.rule
        if not is_implied(new.when, by=old.when):
            return False
        if any(other.inputs.get(path) != value for path, value in self.inputs.items()):
            return False
        terms, old_terms = self.destination_terms, other.destination_terms
        if terms and old_terms and terms.explain_loosening(old_terms):
            return False
        return new.window is None or (
            old.window is not None
            and new.window >= old.window
            and new.window_sum == old.window_sum
            and (new.window_limit or 0) <= (old.window_limit or 0)
            and all(code in new.tools for code in other.counted_tools - self.counted_tools)
        )


@dataclass(frozen=True)
class Requirement:
    snapshot: PolicySnapshot
    tool: Tool
    owner: Agent
    clauses: list[Clause]
    exemptions: list[Exemption]

    @property
    def unconditional_rules(self) -> list[Rule]:
        return [clause.rule for clause in self.clauses if clause.is_unconditional]

    @property
    def is_unapproved_write(self) -> bool:
        """Whether the tool is a write that runs without approval for at least some arguments."""
        return not self.tool.is_read and self.get_holds(self.unconditional_rules) == ()

    @property
    def effective_exemptions(self) -> list[Exemption]:
        """The exemptions under which the tool runs without approval for at least some arguments."""
        return [] if self.unconditional_rules else self.exemptions

    def get_holds(self, matched_rules: Sequence[Rule], exemption: Exemption | None = None) -> tuple[Hold, ...] | None:
        """The holds of a call that matches `matched_rules` and `exemption`, or None if one of the rules denies it."""
        if any(rule.effect == Rule.Effect.DENY for rule in matched_rules):
            return None
        if exemption and exemption.policy and not matched_rules:
            return ()
        as_read = exemption is not None and exemption.policy is None
        return get_holds(self.snapshot, self.owner, self.tool, matched_rules, as_read=as_read)


def get_requirement(
    snapshot: PolicySnapshot, member: Member | None, tool: Tool, owner: Agent, possible_owners: Sequence[Agent] = ()
) -> Requirement:
    """`member=None` is a member without roles. `possible_owners` are the agents that could own the call over MCP."""
    roles = snapshot.get_roles(member.pk, tool.server.code) if member else {"user"}
    name, is_service_account = (member.name, member.is_service_account) if member else ("", False)
    clauses: list[Clause] = []
    for agent in dict.fromkeys((owner, *possible_owners)):
        rules = [rule for rule in snapshot.get_rules(tool) if agent is owner or rule.references_agent]
        if not rules:
            continue
        for variables in build_variable_sets(tool, agent, name, roles, service_account=is_service_account):
            clauses += _build_clauses(snapshot, tool, rules, variables)
    exemptions: list[Exemption] = []
    if needs_reviewer(owner, tool):
        variables = build_variables(tool, owner, name, roles, service_account=is_service_account)
        if member is None:  # a condition on the member may be true for one who opts in later
            del variables["member"]
        exemptions += iterate_exemptions(snapshot, member, tool, owner, variables)
    return Requirement(snapshot, tool, owner, clauses, exemptions)


def explain_loosening(before: Requirement, after: Requirement, rules_with_changed_fields: Collection[int]) -> set[str]:
    """Each reason why some call may need fewer approvals under `after`, or may no longer be denied.

    A matching rule only ever adds to a requirement, so it is enough to examine the calls that match no conditional
    rule, and those that match one, with and without each exemption. `rules_with_changed_fields` has the ids of the
    rules in `before` that read an argument whose schema changed.
    """
    reasons: set[str] = set()
    exemption_pairs: list[tuple[Exemption | None, Exemption | None]] = [(None, None)]
    exemption_pairs += [
        (new, next((old for old in before.exemptions if old.covers(new)), None)) for new in after.exemptions
    ]
    for clause in (None, *(candidate for candidate in before.clauses if not candidate.is_unconditional)):
        old_rules, new_rules = before.unconditional_rules, after.unconditional_rules
        if clause is not None:
            old_rules.append(clause.rule)
            if clause.rule.pk not in rules_with_changed_fields:
                new_rules += [candidate.rule for candidate in after.clauses if candidate.covers(clause)]
        for exemption, old_exemption in exemption_pairs:
            if (new_holds := after.get_holds(new_rules, exemption)) is None:
                continue
            for rule, hold in _get_lost_constraints(old_rules, before.get_holds(old_rules, old_exemption), new_holds):
                if rule is not None:
                    reasons.add(_explain_rule(rule, after, has_changed_fields=rule.pk in rules_with_changed_fields))
                elif hold is not None and exemption is None:
                    reasons.add(_explain_commit_mode(hold, before, after))
                elif exemption is not None and not any(not new.rule for new in new_holds):
                    reasons.add(exemption.explain(before.exemptions))
    return reasons


def _build_clauses(
    snapshot: PolicySnapshot, tool: Tool, rules: Sequence[Rule], variables: dict[str, Any]
) -> Iterator[Clause]:
    context = EvaluationContext(variables, None)
    for rule in rules:
        result = context.evaluate_condition(rule.when) if rule.when else True  # None: it depends on the arguments
        if result is not False:
            inputs = select_inputs(variables, rule.when, rule.window_sum)
            terms = DestinationTerms.from_tool(snapshot, tool) if rule.references_call else None
            counted_tools = snapshot.pattern_cache.expand_patterns(rule.tool_codes) if rule.window else frozenset[str]()
            yield Clause(rule, result is True and not rule.window, inputs, counted_tools, terms)


def _get_lost_constraints(
    old_rules: Sequence[Rule], old_holds: Sequence[Hold] | None, new_holds: Sequence[Hold]
) -> Iterator[tuple[Rule | None, Hold | None]]:
    """Each denial, and each hold that none of `new_holds` is as strict as. The `hitl` hold has no rule."""
    yield from ((rule, None) for rule in old_rules if rule.effect == Rule.Effect.DENY)
    for hold in old_holds or ():
        if not any(_is_as_strict(new, hold) for new in new_holds):
            yield next((rule for rule in old_rules if rule.name == hold.rule), None), hold


def _is_as_strict(new: Hold, old: Hold) -> bool:
    return (
        new.role == old.role
        and new.quorum >= old.quorum
        and new.second_person >= old.second_person
        and (new.second_person or new.own_confirmation <= old.own_confirmation)
    )


def _explain_commit_mode(hold: Hold, before: Requirement, after: Requirement) -> str:
    old_tool, tool = before.tool, after.tool
    if needs_reviewer(after.owner, tool):
        if hold.second_person and not after.snapshot.org.second_person:
            return "it no longer needs a second person"
        return "the member who requests it can approve it without the reviewer role"
    if tool.is_read:
        return explain_read(old_tool, tool)
    if before.owner.code != after.owner.code:
        return f"calls that {before.owner.code} held now fall to {after.owner.code}, which commits by itself"
    return explain_unapproved_write(after.owner)


def explain_read(write: Tool, read: Tool) -> str:
    if write.code == read.code:
        return f"it was {write.side_effects}, and becomes a read"
    return f"it is a read that sends the same request as {write.code}, which was {write.side_effects}"


def explain_unapproved_write(agent: Agent) -> str:
    return f"it runs at once under {agent.code}, which commits by itself"


def _explain_rule(old: Rule, after: Requirement, *, has_changed_fields: bool) -> str:
    new = next((rule for rule in after.snapshot.get_rules(after.tool) if rule.pk == old.pk), None)
    subject = f"the rule “{old.name}”"
    if new is None:
        return f"{subject} no longer covers it"
    if new.text != old.text:
        return f"{subject} changes from {old.text} to {new.text}"
    if _describe_effect(new) != _describe_effect(old):
        return f"{subject} changes from {_describe_effect(old)} to {_describe_effect(new)}"
    if has_changed_fields:
        return f"{subject} reads an argument whose schema changes, so it may no longer match"
    if any(clause.rule.pk == old.pk and clause.is_unconditional for clause in after.clauses):
        return "it no longer needs a second person"
    return f"{subject} ({old.text}) may match fewer of its calls, or need fewer approvals for them"


def _describe_effect(rule: Rule) -> str:
    if rule.effect == Rule.Effect.DENY:
        return "denying the call"
    approvals = f"{rule.quorum} approval{'' if rule.quorum == 1 else 's'} by the {rule.role or 'reviewer'} role"
    return approvals + (" other than the requester's" if rule.excludes_requesters else "")
