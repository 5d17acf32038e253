"""The policies and the `read_when` that let some calls skip the `hitl` hold, for all possible arguments at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

from django.utils import timezone

from accounts.models import Member
from catalog.models import Agent, Tool
from policies.auto_approvals import find_caller_mismatch, find_state_mismatch, find_tool_mismatch, is_coverable
from policies.conditions import EvaluationContext, FieldPath, get_referenced_paths, is_implied, select_inputs
from policies.models import Allowance, AutoApproval
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class DestinationTerms:
    """The configuration that decides which destinations of a tool's calls are new."""

    declared_paths: frozenset[str]
    trusted_patterns: frozenset[str]

    @classmethod
    def from_tool(cls, snapshot: PolicySnapshot, tool: Tool) -> "DestinationTerms":
        return cls(frozenset(tool.metadata.destinations or ()), frozenset(snapshot.org.trusted_destinations))

    def explain_loosening(self, old: "DestinationTerms") -> str:
        """Return why fewer destinations may be new than under `old`, or ""."""
        if patterns := self.trusted_patterns - old.trusted_patterns:
            return f"the organization now trusts {', '.join(sorted(patterns))}"
        if paths := old.declared_paths - self.declared_paths:
            return f"its destinations no longer include {', '.join(sorted(paths))}"
        return ""


@dataclass(frozen=True)
class Exemption:
    policy: AutoApproval | None  # None for the tool's `read_when`
    condition: str
    inputs: dict[FieldPath, Any]  # the values that `condition` reads, apart from `args` and `call`
    tool: Tool
    destination_terms: DestinationTerms

    def covers(self, other: "Exemption") -> bool:
        """Whether this exemption provably applies to every call that `other` applies to."""
        return self._has_wider_terms(other) and not other._explain_destinations(self)

    def explain(self, previous: list["Exemption"]) -> str:
        """Return the reason to show for an exemption that none of `previous` covers."""
        if self.policy is None:
            return f"it runs as a read, without approval, when {self.condition}"
        subject = f"the policy “{self.policy.name}” approves"
        if old := next((old for old in previous if old._has_wider_terms(self)), None):
            return f"{subject} more of its calls, because {self._explain_destinations(old)}"
        return f"{subject} it without a person: {self.policy.text}"

    def _has_wider_terms(self, other: "Exemption") -> bool:
        if not is_implied(self.condition, by=other.condition):
            return False
        if any(other.inputs.get(path) != value for path, value in self.inputs.items()):
            return False
        wide, narrow = self.policy, other.policy
        if wide is None or narrow is None:
            return wide is narrow and self.tool.input_schema == other.tool.input_schema
        return (
            wide.pk == narrow.pk  # each policy has its own limit
            and self.tool.definition_digest == other.tool.definition_digest
            and set(wide.allow) >= set(narrow.allow)
            and wide.limit_calls >= narrow.limit_calls
            and wide.limit_window <= narrow.limit_window
            and wide.sample_percent <= narrow.sample_percent
            and (wide.expires_on or date.max) >= (narrow.expires_on or date.max)
        )

    def _explain_destinations(self, old: "Exemption") -> str:
        checks_destinations = old.policy is not None and Allowance.NEW_DESTINATIONS not in old.policy.allow
        if checks_destinations or any(path[0] == "call" for path in get_referenced_paths(old.condition)):
            return self.destination_terms.explain_loosening(old.destination_terms)
        return ""


def list_policies_in_force(snapshot: PolicySnapshot, tool: Tool) -> list[AutoApproval]:
    """Return the policies that cover calls to `tool` for some agent, member and arguments."""
    if not (policies := snapshot.get_auto_approvals(tool)):
        return policies
    today = timezone.now().date()
    return [
        policy
        for policy in policies
        if not (find_tool_mismatch(policy, tool) or find_state_mismatch(policy, tool, today))
    ]


def get_read_condition(tool: Tool) -> str:
    """Return the tool's `read_when`, or "" if it has none or cannot have one."""
    return tool.metadata.read_when if is_coverable(tool) else ""


def iterate_exemptions(
    snapshot: PolicySnapshot, member: Member | None, tool: Tool, owner: Agent, variables: dict[str, Any]
) -> Iterator[Exemption]:
    """`member=None` is any member, for whom `variables` has no `member`."""
    conditions: list[tuple[AutoApproval | None, str]] = [
        (policy, policy.when)
        for policy in list_policies_in_force(snapshot, tool)
        if not find_caller_mismatch(policy, owner, member)
    ]
    if read_condition := get_read_condition(tool):
        conditions.append((None, read_condition))
    for policy, condition in conditions:
        if not condition or EvaluationContext(variables, None).evaluate_condition(condition) is not False:
            terms = DestinationTerms.from_tool(snapshot, tool)
            yield Exemption(policy, condition, select_inputs(variables, condition), tool, terms)
