"""Matches calls against auto-approval policies. Pure functions for the preflight, replays and advance approvals."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from functools import cached_property
from typing import Any

from accounts.models import Member
from catalog.models import Agent, Server, SideEffects, Tool
from policies.conditions import EvaluationContext, build_call_variable, build_variables
from policies.models import Allowance, AutoApproval


class Mismatch(StrEnum):
    """Why a policy does not cover a call."""

    INACTIVE = "inactive"
    SUSPENDED = "suspended"
    EXPIRED = "expired"
    TOOL = "tool"
    AGENT = "agent"
    MEMBER = "member"
    UNCONSTRAINED = "unconstrained"
    UNCONFIRMED = "unconfirmed"
    DESTRUCTIVE = "destructive"
    CONDITION = "condition"
    CONDITION_ERROR = "condition_error"
    NEW_DESTINATIONS = "new_destinations"
    SENSITIVE_DATA = "sensitive_data"
    REPEATED_EFFECT = "repeated_effect"
    RULE = "rule"
    EXCLUDED = "excluded"
    LIMIT = "limit"
    SAMPLED = "sampled"

    @property
    def description(self) -> str:
        """A clause that completes "The policy does not cover the call, because"."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Mismatch.INACTIVE: "it is switched off",
    Mismatch.SUSPENDED: "it was suspended when a reviewer rejected a sampled call",
    Mismatch.EXPIRED: "it has expired",
    Mismatch.TOOL: "it does not apply to this tool",
    Mismatch.AGENT: "it is for other agents",
    Mismatch.MEMBER: "it is for other members",
    Mismatch.UNCONSTRAINED: "it has no condition and the tool does not declare its destinations",
    Mismatch.UNCONFIRMED: "no admin has confirmed it for the tool's current definition and address",
    Mismatch.DESTRUCTIVE: "the tool is destructive",
    Mismatch.CONDITION: "the call does not meet its condition",
    Mismatch.CONDITION_ERROR: "its condition could not be evaluated for the call",
    Mismatch.NEW_DESTINATIONS: "the call has a new destination",
    Mismatch.SENSITIVE_DATA: "the call contains sensitive data",
    Mismatch.REPEATED_EFFECT: "an earlier call has the same effect key",
    Mismatch.RULE: "a rule holds the call",
    Mismatch.EXCLUDED: "only a person can approve this call",
    Mismatch.LIMIT: "the member has reached its limit",
    Mismatch.SAMPLED: "the call was sampled for review",
}


@dataclass(frozen=True)
class PolicyCandidate:
    """A call, present or past, as a policy sees it."""

    tool: Tool
    agent: Agent
    member: Member
    roles: Collection[str]
    arguments: Mapping[str, Any]
    new_destinations: Sequence[str] = ()
    sensitive_data: Sequence[str] = ()

    @cached_property
    def context(self) -> EvaluationContext:
        variables = build_variables(
            self.tool, self.agent, self.member.name, set(self.roles), service_account=self.member.is_service_account
        )
        call = build_call_variable(self.new_destinations, self.sensitive_data)
        return EvaluationContext(variables | call, self.arguments)


def find_mismatch(policy: AutoApproval, candidate: PolicyCandidate) -> Mismatch | None:
    """Return why `policy`, which may be unsaved, does not match `candidate`, or None if it does.

    This compares the policy's text with the call. The preflight also applies `find_state_mismatch`, rules, the limit
    and sampling.
    """
    return (
        find_tool_mismatch(policy, candidate.tool)
        or find_caller_mismatch(policy, candidate.agent, candidate.member)
        or _find_argument_mismatch(policy, candidate)
    )


def find_state_mismatch(policy: AutoApproval, tool: Tool, today: date) -> Mismatch | None:
    """Return why the saved `policy` is not in force for `tool` on `today`, or None."""
    if not policy.active:
        return Mismatch.INACTIVE
    if policy.suspended_at:
        return Mismatch.SUSPENDED
    if policy.expires_on and today > policy.expires_on:
        return Mismatch.EXPIRED
    return None if policy.confirmed_definitions.get(tool.code) == tool.definition_digest else Mismatch.UNCONFIRMED


def find_tool_mismatch(policy: AutoApproval, tool: Tool) -> Mismatch | None:
    if tool.code not in policy.tools or not is_coverable(tool):
        return Mismatch.TOOL
    if not policy.when and policy.fixed_arguments is None and tool.metadata.destinations is None:
        return Mismatch.UNCONSTRAINED
    if tool.side_effects == SideEffects.DESTRUCTIVE and Allowance.DESTRUCTIVE not in policy.allow:
        return Mismatch.DESTRUCTIVE
    return None


def find_caller_mismatch(policy: AutoApproval, agent: Agent, member: Member | None) -> Mismatch | None:
    """`member=None` stands for any member."""
    if policy.agents and agent.code not in policy.agents:
        return Mismatch.AGENT
    if policy.members and member and member.name not in policy.members:
        return Mismatch.MEMBER
    return None


def is_coverable(tool: Tool) -> bool:
    """Whether `tool` has a `hitl` hold that a policy can satisfy."""
    return not tool.is_read and tool.server.kind != Server.Kind.BUILT_IN


def _find_argument_mismatch(policy: AutoApproval, candidate: PolicyCandidate) -> Mismatch | None:
    if fixed := policy.fixed_arguments:
        values = {name: candidate.arguments[name] for name in fixed if name in candidate.arguments}
        # Compared as JSON because `1 == True` in Python.
        if json.dumps(values, sort_keys=True) != json.dumps(fixed, sort_keys=True):
            return Mismatch.CONDITION
    if policy.when and not (result := candidate.context.evaluate_condition(policy.when)):
        return Mismatch.CONDITION_ERROR if result is None else Mismatch.CONDITION
    if candidate.new_destinations and Allowance.NEW_DESTINATIONS not in policy.allow:
        return Mismatch.NEW_DESTINATIONS
    if candidate.sensitive_data and Allowance.SENSITIVE_DATA not in policy.allow:
        return Mismatch.SENSITIVE_DATA
    return None
