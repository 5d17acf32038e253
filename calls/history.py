"""Loads the `CallHistory` that the preflight needs for rules on destinations and for auto-approval policies."""

import math
from collections.abc import Mapping
from dataclasses import replace
from random import SystemRandom
from typing import Any

from django.utils import timezone

from calls.models import Call
from catalog.models import Tool
from core.date_ranges import MIN_DATETIME, get_min_uuid7
from policies.auto_approvals import find_state_mismatch
from policies.destinations import inspect_call
from policies.models import AutoApproval
from policies.preflight import CallHistory
from policies.snapshot import PolicySnapshot

_random = SystemRandom()  # an agent must not be able to predict which call is sampled


def load_history(snapshot: PolicySnapshot, member_id: int, tool: Tool, arguments: Mapping[str, Any]) -> CallHistory:
    """Return the history of a new call, which only a policy that samples every call would sample."""
    today = timezone.now().date()
    policies = [policy for policy in snapshot.get_auto_approvals(tool) if not find_state_mismatch(policy, tool, today)]
    counts = {policy.pk: _count_covered_calls(policy, member_id) for policy in policies}
    return CallHistory(inspect_call(snapshot.org, tool, arguments, member_id), today, counts)


def draw_sample(history: CallHistory) -> CallHistory:
    return replace(history, sample_value=_random.random() * 100)


def load_recheck_history(snapshot: PolicySnapshot, call: Call, tool: Tool) -> CallHistory | None:
    """Return the history of an admitted call, to which limits and sampling do not apply again."""
    if not (call.is_approved_by_policy or call.repeated_call_id or snapshot.reads_call_variable(tool)):
        return None
    inspection = inspect_call(snapshot.org, tool, call.full_arguments, call.member_id)
    return CallHistory(
        inspection,
        timezone.now().date(),
        sample_value=math.inf,
        admitted_policy_id=call.policy_id,
        repeats_effect=bool(call.repeated_call_id),
    )


def _count_covered_calls(policy: AutoApproval, member_id: int) -> int:
    first_id = get_min_uuid7(max(timezone.now() - policy.limit_window, MIN_DATETIME))
    return Call.objects.filter(policy=policy, member_id=member_id, id__gte=first_id, is_sampled=None).count()
