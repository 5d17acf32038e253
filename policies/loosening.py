"""The before-and-after comparison of verdicts: which calls does a change allow with fewer approvals?

Tools and members are grouped by signature, which is everything about them that the verdict depends on. One
representative of each pair of groups is compared, and only if a signature changed. A new input to the preflight
belongs in `_get_tool_signatures` or `_get_member_signature`, and its effect in `policies.requirements`.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from accounts.confirmation import Loosening, Severity
from accounts.models import Member
from catalog.models import Agent, Tool
from core.exceptions import UserFacingError
from policies import requirements
from policies.callers import Caller, Route
from policies.conditions import EvaluationContext, FieldPath, get_referenced_fields, get_referenced_paths
from policies.exemptions import DestinationTerms, get_read_condition, list_policies_in_force
from policies.gates import check_org_grant, check_permissions, count_passed_grants
from policies.models import Rule
from policies.preflight import select_owner
from policies.requirements import (
    Requirement,
    explain_read,
    explain_unapproved_write,
    get_requirement,
)
from policies.rule_validation import find_removed_tested_field, has_changed_fields
from policies.snapshot import PolicySnapshot

# The organization's row is locked while comparing. Candidates beyond this limit are reported as unchecked.
MAX_COMPARISONS = 5000
UNCHECKED_REASON = "it may need fewer approvals: the change affects too many distinct calls to compare each one"

Reasons = Collection[tuple[Severity, str]]
CodePartition = tuple[set[str], tuple[Hashable, ...]]  # tool codes, and a label for each opt-in that allows all of them


class RuleArgumentRemovedError(UserFacingError):
    """A tool's new definition lacks an argument that a rule tests for, so the rule would silently stop matching."""

    code = "rule_argument_removed"


@dataclass
class _ToolGroup:
    """Tools with equal signatures before the change, and equal signatures after it."""

    old: Tool | None  # the representative before the change
    new: Tool
    is_changed: bool
    rules_with_changed_fields: frozenset[int]
    codes: set[str] = field(default_factory=set)


def find_loosenings(before: PolicySnapshot, after: PolicySnapshot) -> list[Loosening]:
    """Return one `Loosening` for each reason why `after` is less strict than `before`. Raises
    `RuleArgumentRemovedError`.
    """
    tools: defaultdict[tuple[Severity, str], set[str]] = defaultdict(set)
    members: defaultdict[tuple[Severity, str], set[str]] = defaultdict(set)
    for reasons, codes, names in _Comparison(before, after).compare_all():
        for reason in reasons:
            tools[reason].update(codes)
            members[reason].update(names)
    # A tool is listed once for each reason, with the highest severity.
    reported: defaultdict[str, set[str]] = defaultdict(set)
    loosenings = []
    for severity, text in sorted(tools, key=lambda key: (-key[0], key[1])):
        if codes := tools[severity, text] - reported[text]:
            reported[text] |= codes
            loosenings.append(Loosening(severity, text, sorted(codes), sorted(members[severity, text])))
    return loosenings


@dataclass
class _Comparison:
    before: PolicySnapshot
    after: PolicySnapshot
    comparison_count: int = 0

    def compare_all(self) -> Iterator[tuple[Reasons, Collection[str], Collection[str]]]:
        """Yields reasons, with the tool codes and the member names to which they apply."""
        groups = list(_group_tools(self.before, self.after))
        indexes_by_agent = defaultdict(set)
        for index, group in enumerate(groups):
            for agent in self.after.get_claiming_agents(group.new):
                indexes_by_agent[agent.pk].add(index)
        changed_indexes = {index for index, group in enumerate(groups) if group.is_changed}
        for index in sorted(changed_indexes):
            yield set(self._compare_agents(groups[index])), groups[index].codes, ()

        results: dict[Hashable, Reasons] = {}
        for (old_signature, new_signature), members in self._group_members().items():
            member, names = members[0], [member.name for member in members]
            opted_in = self.after.user_grants.get(member.pk, {})
            indexes = set[int]().union(*(indexes_by_agent[agent_id] for agent_id in opted_in))
            for index in sorted(indexes & changed_indexes if old_signature == new_signature else indexes):
                group = groups[index]
                for codes, agent_ids in self._split_by_opt_in(member.pk, group):
                    key = (index, old_signature[0], new_signature[0], agent_ids)
                    if key not in results:
                        results[key] = set(self._compare_member(member.pk, group, next(iter(codes))))
                    yield results[key], codes, names

    def _group_members(self) -> Mapping[tuple[tuple[Hashable, Hashable], tuple[Hashable, Hashable]], list[Member]]:
        groups = defaultdict(list)
        expressions = _get_expressions_reading((*self.before.rules, *self.after.rules), ("member", "name"))
        conditions = _list_exemption_conditions(self.before) | _list_exemption_conditions(self.after)
        expressions += _select_expressions({(condition, "") for condition in conditions}, ("member", "name"))
        for pk in sorted(self.before.members.keys() & self.after.members.keys() & self.after.user_grants.keys()):
            old, new = (_get_member_signature(snapshot, pk, expressions) for snapshot in (self.before, self.after))
            groups[old, new].append(self.after.members[pk])
        return groups

    def _split_by_opt_in(self, member_id: int, group: _ToolGroup) -> list[CodePartition]:
        """Partition the group's codes by the opt-ins that allow them, before and after."""
        if group.old is None:
            return []
        parts: list[CodePartition] = [(group.codes, ())]
        for snapshot, tool in ((self.before, group.old), (self.after, group.new)):
            grants = snapshot.user_grants.get(member_id, {})
            for grant in (grants[agent.pk] for agent in snapshot.get_claiming_agents(tool) if agent.pk in grants):
                label, patterns = (snapshot is self.after, grant.agent_id), grant.allowed_tool_codes
                if patterns is not None and len(group.codes) > 1:
                    parts = list(_split_parts(parts, snapshot.pattern_cache.expand_patterns(patterns), label))
                elif patterns is None or tool.code in grant.allowed:
                    parts = [(codes, (*labels, label)) for codes, labels in parts]
        return parts

    def _is_over_budget(self) -> bool:
        self.comparison_count += 1
        return self.comparison_count > MAX_COMPARISONS

    def _compare_agents(self, group: _ToolGroup) -> Iterator[tuple[Severity, str]]:
        """Compare for a member who may opt in later, so that a change counts even while nobody has."""
        old_tool, tool = group.old, group.new
        has_unconditional_rule = any(not rule.when and not rule.window for rule in self.after.get_rules(tool))
        if old_tool and not old_tool.is_read and tool.is_read and not has_unconditional_rule:
            yield Severity.LATENT, explain_read(old_tool, tool)
        old_agents = (
            {old_agent.pk: old_agent for old_agent in self.before.get_claiming_agents(old_tool)} if old_tool else {}
        )
        for agent in self.after.get_claiming_agents(tool):
            if self._is_over_budget():
                yield Severity.FEWER_APPROVALS, UNCHECKED_REASON
                return
            new, old = get_requirement(self.after, None, tool, agent), None
            if old_tool and agent.pk in old_agents:
                old = get_requirement(self.before, None, old_tool, old_agents[agent.pk])
            was_unapproved = old is not None and old.is_unapproved_write
            if not _is_granted(self.after, agent, tool):
                if new.is_unapproved_write and not was_unapproved:
                    yield Severity.LATENT, f"it will run at once under {agent.code}, if an admin grants that"
                for exemption in new.effective_exemptions:
                    if not (old and any(previous.covers(exemption) for previous in old.effective_exemptions)):
                        yield Severity.LATENT, exemption.explain(old.exemptions if old else [])
                continue
            if not (old and _is_granted(old.snapshot, old.owner, old.tool)):
                yield from ((Severity.NEW_WRITE, exemption.explain([])) for exemption in new.effective_exemptions)
            if old is not None:
                yield from _explain_loosening(old, new, group)
            if new.is_unapproved_write and not (
                old and was_unapproved and _is_granted(old.snapshot, old.owner, old.tool)
            ):
                yield Severity.NEW_WRITE, explain_unapproved_write(agent)

    def _compare_member(self, member_id: int, group: _ToolGroup, code: str) -> Iterator[tuple[Severity, str]]:
        if self._is_over_budget():
            yield Severity.FEWER_APPROVALS, UNCHECKED_REASON
            return
        tool = self.after.tools[code]
        old_tool = group.old if group.old and len(group.codes) == 1 else self.before.tools[code]
        old_routes = dict(_get_requirements_by_route(self.before, member_id, old_tool))
        for route, new in _get_requirements_by_route(self.after, member_id, tool):
            if route in old_routes and not check_permissions(self.after, member_id, new.owner, tool):
                yield from _explain_loosening(old_routes[route], new, group)


def _split_parts(parts: Iterable[CodePartition], allowed: frozenset[str], label: Hashable) -> Iterator[CodePartition]:
    for codes, labels in parts:
        inside = codes & allowed
        if inside:
            yield inside, (*labels, label)
        if len(inside) < len(codes):
            yield (codes - inside if inside else codes), labels


def _explain_loosening(old: Requirement, new: Requirement, group: _ToolGroup) -> Iterator[tuple[Severity, str]]:
    for reason in requirements.explain_loosening(old, new, group.rules_with_changed_fields):
        yield Severity.FEWER_APPROVALS, reason


def _get_requirements_by_route(
    snapshot: PolicySnapshot, member_id: int, tool: Tool
) -> Iterator[tuple[Hashable, Requirement]]:
    """One requirement for each way of choosing the owner: by naming an agent, or by the preflight's own choice.

    The stop switch, a deactivated server and a lack of deciders are ignored, since each of them is temporary.
    """
    member, opted_in = snapshot.members[member_id], snapshot.user_grants.get(member_id, {})
    agents = [
        agent
        for agent in snapshot.get_claiming_agents(tool)
        if agent.pk in opted_in and count_passed_grants(snapshot, member_id, agent, tool) == 2
    ]
    for agent in agents:
        yield agent.pk, get_requirement(snapshot, member, tool, agent)
    if possible_owners := [agent for agent in agents if agent.expose_to_mcp]:
        owner = select_owner(snapshot, Caller(snapshot.org.pk, member_id, Route.MCP), tool) or possible_owners[0]
        yield Route.MCP, get_requirement(snapshot, member, tool, owner, possible_owners)
        yield Route.API, get_requirement(snapshot, member, tool, owner)


def _is_granted(snapshot: PolicySnapshot, agent: Agent, tool: Tool) -> bool:
    return check_org_grant(snapshot, 0, agent, tool) is None


def _group_tools(before: PolicySnapshot, after: PolicySnapshot) -> Iterable[_ToolGroup]:
    signature_ids: dict[Hashable, int] = {}
    old_ids, new_ids = (_get_tool_signatures(snapshot, signature_ids) for snapshot in (before, after))
    old_by_target = {_get_target(before.tools[code]): before.tools[code] for code in sorted(old_ids)}
    old_writes = {
        _get_target(tool): tool for tool in map(before.tools.__getitem__, sorted(old_ids)) if not tool.is_read
    }
    groups: dict[Hashable, _ToolGroup] = {}
    for code in sorted(new_ids):
        tool, same_code = after.tools[code], before.tools.get(code)
        predecessors: list[Tool | None] = [same_code] if same_code else []
        # A tool that sends the same request as an earlier one is that tool under another code.
        target = _get_target(tool)
        alias = old_writes.get(target) or old_by_target.get(target)
        if alias and not (same_code and same_code.active and _get_target(same_code) == target):
            predecessors.append(alias)
        for old in predecessors or [None]:
            changed_rules = _find_rules_with_changed_fields(before, after, old, tool) if old else frozenset[int]()
            old_id = old_ids.get(old.code) if old else None
            alias_code = code if old and old_id is not None and old.code != code else ""
            is_redefined = old is not None and _is_redefined_under_exemption(after, old, tool)
            key = (old_id, new_ids[code], changed_rules, alias_code, is_redefined and code)
            if key not in groups:
                is_changed = old_id != new_ids[code] or bool(changed_rules or alias_code or is_redefined)
                groups[key] = _ToolGroup(None if old_id is None else old, tool, is_changed, changed_rules)
            groups[key].codes.add(code)
    return groups.values()


def _is_redefined_under_exemption(after: PolicySnapshot, old: Tool, new: Tool) -> bool:
    if old is new or not (get_read_condition(new) or list_policies_in_force(after, new)):
        return False
    return old.definition_digest != new.definition_digest


def _get_target(tool: Tool) -> Hashable:
    endpoint = tool.endpoint or {}
    if not endpoint and not tool.upstream_name:
        return tool.code
    server = tool.server
    return server.address, *server.command, tool.upstream_name, endpoint.get("method"), endpoint.get("path")


def _get_tool_signatures(snapshot: PolicySnapshot, signature_ids: dict[Hashable, int]) -> dict[str, int]:
    """The id of each active tool's signature, by code. New signatures are added to `signature_ids`."""
    pattern_lists = [
        *(agent.tool_codes for agent in snapshot.agents.values() if agent.active),
        *(grant.allowed_tool_codes for grant in snapshot.org_grants.values()),
        *(rule.tool_codes for rule in snapshot.rules),
    ]
    # Tools that match the same pattern lists have the same agents and rules, which are then looked up only once.
    masks = dict.fromkeys(snapshot.pattern_cache.active, 0)
    for index, codes in enumerate({snapshot.pattern_cache.expand_patterns(patterns) for patterns in pattern_lists}):
        for code in codes:
            masks[code] |= 1 << index
    rule_terms = {rule.pk: _get_rule_terms(rule) for rule in snapshot.rules}
    shared: dict[int, tuple[int, Sequence[tuple[str, str]]]] = {}
    ids = {}
    for code, mask in masks.items():
        tool = snapshot.tools[code]
        if mask not in shared:
            rules = snapshot.get_rules(tool)
            agents = tuple(
                (agent.pk, agent.commit_mode, agent.expose_to_mcp, agent.visibility, _is_granted(snapshot, agent, tool))
                for agent in snapshot.get_claiming_agents(tool)
            )
            policy = (snapshot.org.second_person, snapshot.org.members_confirm_own)
            terms = (agents, tuple(rule_terms[rule.pk] for rule in rules), policy)
            shared_id = signature_ids.setdefault(terms, len(signature_ids))
            shared[mask] = shared_id, _get_expressions_reading(rules, ("tool", "code"))
        shared_id, expressions = shared[mask]
        signature = (
            shared_id,
            tool.server_id,
            tool.side_effects,
            tuple(tool.previous_side_effects),
            tuple(snapshot.permissions.get(permission) for permission in tool.requires_permissions),
            tuple(_evaluate_partially(*expression, ("tool", "code"), code) for expression in expressions),
            _get_exemption_terms(snapshot, tool),
        )
        ids[code] = signature_ids.setdefault(signature, len(signature_ids))
    return ids


def _get_exemption_terms(snapshot: PolicySnapshot, tool: Tool) -> Hashable:
    """What policies, `read_when` and rules on `call` read about `tool`, or None if it has none of them."""
    policies, read_condition = list_policies_in_force(snapshot, tool), get_read_condition(tool)
    if not (policies or read_condition or snapshot.reads_call_variable(tool)):
        return None
    paths = get_referenced_paths(read_condition, *(policy.when for policy in policies))
    return (
        tuple((policy.pk, policy.text, policy.sample_percent) for policy in policies),
        read_condition,
        DestinationTerms.from_tool(snapshot, tool),
        "" if paths.isdisjoint({("tool",), ("tool", "code")}) else tool.code,
    )


def _list_exemption_conditions(snapshot: PolicySnapshot) -> set[str]:
    return {*(policy.when for policy in snapshot.auto_approvals), *map(get_read_condition, snapshot.tools.values())}


def _get_rule_terms(rule: Rule) -> Hashable:
    window = rule.window and (rule.window, rule.window_sum, rule.window_limit, " ".join(rule.tool_codes))
    return rule.pk, rule.when, window, rule.effect, rule.role, rule.quorum, rule.second_person


def _get_member_signature(
    snapshot: PolicySnapshot, member_id: int, expressions: Sequence[tuple[str, str]]
) -> tuple[Hashable, Hashable]:
    """The member's attributes that gates and rules read, and the member's opt-ins."""
    member = snapshot.members[member_id]
    attributes = (
        member.is_service_account,
        frozenset((role.name, role.server) for role in snapshot.roles.get(member_id, ())),
        tuple(_evaluate_partially(*expression, ("member", "name"), member.name) for expression in expressions),
        frozenset(policy.pk for policy in snapshot.auto_approvals if member.name in policy.members),
    )
    opt_ins = frozenset(
        (agent_id, None if grant.allowed_tool_codes is None else tuple(grant.allowed_tool_codes))
        for agent_id, grant in snapshot.user_grants.get(member_id, {}).items()
    )
    return attributes, opt_ins


def _get_expressions_reading(rules: Iterable[Rule], path: FieldPath) -> list[tuple[str, str]]:
    return _select_expressions({(rule.when, rule.window_sum) for rule in rules}, path)


def _select_expressions(expressions: Iterable[tuple[str, str]], path: FieldPath) -> list[tuple[str, str]]:
    return [expression for expression in sorted(expressions) if {path, path[:1]} & get_referenced_paths(*expression)]


@lru_cache(maxsize=65536)
def _evaluate_partially(when: str, window_sum: str, path: FieldPath, value: str) -> Hashable:
    """The result of `when` if `value` at `path` alone decides it, or else `value` itself.

    Without this, one rule that reads a tool's code or a member's name would put each in a group of its own.
    """
    fields = get_referenced_fields(when)
    needs_other_keys = path[:1] in fields.read or any(tested_path[0] == path[0] for tested_path in fields.tested)
    result = (
        None
        if not when or needs_other_keys
        else EvaluationContext({path[0]: {path[1]: value}}, None).evaluate_condition(when)
    )
    return value if result is None or (result and window_sum) else result


def _find_rules_with_changed_fields(
    before: PolicySnapshot, after: PolicySnapshot, old: Tool, new: Tool
) -> frozenset[int]:
    """The ids of the rules that read an argument whose schema differs between `old` and `new`."""
    if old is new or old.input_schema == new.input_schema:
        return frozenset()
    new_rules = {rule.pk: rule for rule in after.get_rules(new)}
    changed = set()
    for rule in (rule for rule in before.rules if old.code in rule.tools):
        if has_changed_fields(rule, old, new):
            changed.add(rule.pk)
            if rule.pk in new_rules and (path := find_removed_tested_field(new_rules[rule.pk], old, new)):
                raise RuleArgumentRemovedError(
                    f"Nothing was changed. The rule “{rule.name}” tests for {path}, which the new definition of "
                    f"{new.code} does not have, so the rule would stop matching. First make the rule test the new "
                    "argument as well, or remove the tool from the rule."
                )
    return frozenset(changed)
