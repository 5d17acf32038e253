"""Replays an auto-approval policy against the calls that reviewers and policies decided recently."""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum

from django.db.models import Exists, OuterRef, Q
from django.template.defaultfilters import pluralize
from django.utils import timezone

from approvals.models import Decision
from calls.models import Call, CallState
from calls.search import CallFilter
from calls.windows.replay import EXAMPLE_COUNT, MAX_FILTERED_TOOLS
from catalog.models import Agent, Tool
from policies.actions import validate_policy
from policies.auto_approvals import Mismatch, PolicyCandidate, find_mismatch, is_coverable
from policies.definitions import AutoApprovalDefinition
from policies.models import AutoApproval
from policies.snapshot import PolicySnapshot

HISTORY_PERIOD = timedelta(days=30)
WEEK = timedelta(days=7)
# Each of these bounds one query.
MAX_LOADED_CALLS = 2000
MAX_LOADED_CHARACTERS = 10_000_000
LOADED_FIELDS = (
    *("member_id", "tool", "agent", "state", "created_at", "arguments_text", "hold_data", "policy_id"),
    *("edit_count", "edit_data", "new_destinations", "sensitive_data"),
)
RELEASED_STATES = (CallState.APPROVED, CallState.RUNNING, CallState.SUCCEEDED, CallState.FAILED, CallState.UNKNOWN)


class Outcome(StrEnum):
    APPROVED = "approved"
    REJECTED = "rejected"
    CORRECTED = "corrected"  # a reviewer edited the arguments, which a policy would have sent as they were
    AUTOMATIC = "automatic"  # by a policy or an advance approval


@dataclass(frozen=True)
class DecidedCall:
    call: Call
    candidate: PolicyCandidate
    outcome: Outcome


@dataclass(frozen=True)
class DecisionHistory:
    calls: list[DecidedCall]  # oldest first
    complete: bool  # False if a limit left out older calls

    @property
    def week_count(self) -> float:
        """The number of weeks since the oldest approval, and at least 1."""
        times = (item.call.created_at for item in self.calls if item.outcome == Outcome.APPROVED)
        return max((timezone.now() - min(times, default=timezone.now())) / WEEK, 1)


@dataclass
class PolicyReplay:
    calls: int = 0
    complete: bool = True
    approved: int = 0  # this count and the next three are of covered calls
    rejected: int = 0
    corrected: int = 0
    automatic: int = 0
    over_limit: int = 0  # approved calls that match, and would have waited because of the limit
    saved_per_week: int = 0
    mismatches: dict[str, int] = field(default_factory=dict)  # approved calls that it does not match, by `Mismatch`
    objections: list[DecidedCall] = field(default_factory=list)  # the latest covered, rejected or corrected calls

    @property
    def summary(self) -> str:
        if not self.calls:
            return f"Its tools had no decided calls in the last {HISTORY_PERIOD.days} days to replay it against."
        corrected = f", and {self.corrected:,} that a reviewer corrected" if self.corrected else ""
        approved = f"{self.approved:,} approved call{pluralize(self.approved)}"
        return f"It would have covered {approved} and {self.rejected:,} rejected{corrected}."

    def describe_mismatches(self) -> list[tuple[int, str]]:
        return sorted(((count, Mismatch(key).description) for key, count in self.mismatches.items()), reverse=True)


@dataclass(frozen=True)
class PolicyTrial:
    policy: AutoApproval  # unsaved
    tools: list[Tool]
    warnings: list[str]
    replay: PolicyReplay


def try_policy(snapshot: PolicySnapshot, definition: AutoApprovalDefinition) -> PolicyTrial:
    """Validate `definition` and replay it against recent calls, without saving it."""
    policy = AutoApproval(**definition.to_field_values())
    warnings = validate_policy(snapshot, policy)
    if policy.expires_on and policy.expires_on < timezone.now().date():
        warnings.append(f"The policy “{policy.name}” covers no call, because it expired on {policy.expires_on}.")
    tools = [tool for tool in snapshot.match_tools(policy.tool_codes) if is_coverable(tool)]
    history = load_decision_history(snapshot, {tool.code for tool in tools})
    return PolicyTrial(policy, tools, warnings, replay_policy(policy, history))


def load_decision_history(snapshot: PolicySnapshot, tool_codes: Collection[str] | None = None) -> DecisionHistory:
    """Load the decided calls of `HISTORY_PERIOD` to `tool_codes` or, if it is None, the held calls to any tool.

    Rejections have their own query and limits, so that a large number of approvals cannot hide one.
    """
    scope = CallFilter(since=timezone.now() - HISTORY_PERIOD, until=None).build_scope(snapshot.org.pk)
    was_decided = Q(deciding_roles__isnull=False)
    if tool_codes is not None:
        was_decided |= Q(policy__isnull=False)
        if len(tool_codes) <= MAX_FILTERED_TOOLS:
            scope &= Q(tool__in=tool_codes)
    advance_decisions = Decision.objects.filter(call=OuterRef("pk"), advance__isnull=False)
    rows = Call.objects.filter(scope).only(*LOADED_FIELDS).annotate(is_ahead=Exists(advance_decisions)).order_by("-id")
    calls, complete = [], True
    for condition in (Q(state=CallState.REJECTED), was_decided & Q(state__in=RELEASED_STATES)):
        character_count = 0
        for index, call in enumerate(rows.filter(condition)[: MAX_LOADED_CALLS + 1].iterator(chunk_size=200)):
            if index == MAX_LOADED_CALLS or character_count > MAX_LOADED_CHARACTERS:
                complete = False
                break
            character_count += len(call.arguments_text)
            candidate = build_candidate(snapshot, call) if tool_codes is None or call.tool in tool_codes else None
            if candidate and _needs_only_reviewer(snapshot, call, candidate):
                calls.append(DecidedCall(call, candidate, _get_outcome(call, is_ahead=call.is_ahead)))
    return DecisionHistory(sorted(calls, key=lambda item: item.call.pk), complete)


def build_candidate(snapshot: PolicySnapshot, call: Call) -> PolicyCandidate | None:
    """Return `call` as its requester sent it, or None if no policy can cover its tool. Secrets stay masked."""
    tool, member = snapshot.tools.get(call.tool), snapshot.all_members.get(call.member_id)
    if not (tool and member and tool.active and is_coverable(tool)):
        return None
    return PolicyCandidate(
        tool,
        snapshot.agents.get(call.agent) or Agent(code=call.agent),
        member,
        snapshot.get_roles(member.pk, tool.server.code),
        call.edits[0].previous_arguments if call.is_edited else call.arguments,
        call.new_destinations or (),
        call.sensitive_data or (),
    )


def replay_policy(policy: AutoApproval, history: DecisionHistory) -> PolicyReplay:
    """A rejected call that matches counts as covered whatever the limit, which stops it only by chance."""
    replay = PolicyReplay(calls=len(history.calls), complete=history.complete)
    covered_times: defaultdict[int, deque[datetime]] = defaultdict(deque)
    for item in history.calls:
        if mismatch := find_mismatch(policy, item.candidate):
            if item.outcome == Outcome.APPROVED:
                replay.mismatches[mismatch.value] = replay.mismatches.get(mismatch.value, 0) + 1
        elif item.outcome in (Outcome.REJECTED, Outcome.CORRECTED):
            replay.rejected += item.outcome == Outcome.REJECTED
            replay.corrected += item.outcome == Outcome.CORRECTED
            replay.objections = [item, *replay.objections[: EXAMPLE_COUNT - 1]]
        else:
            times = covered_times[item.call.member_id]
            while times and item.call.created_at - times[0] >= policy.limit_window:
                times.popleft()
            if len(times) >= policy.limit_calls:
                replay.over_limit += 1
            else:
                times.append(item.call.created_at)
                replay.approved += item.outcome == Outcome.APPROVED
                replay.automatic += item.outcome == Outcome.AUTOMATIC
    replay.saved_per_week = round(replay.approved * (1 - policy.sample_percent / 100) / history.week_count)
    return replay


def _needs_only_reviewer(snapshot: PolicySnapshot, call: Call, candidate: PolicyCandidate) -> bool:
    """False if a rule that is still in force held `call`, or if it now runs as a read."""
    rule_names = {rule.name for rule in snapshot.get_rules(candidate.tool)}
    if any(hold.rule in rule_names for hold in call.holds):
        return False
    read_when = candidate.tool.metadata.read_when
    return not (read_when and candidate.context.evaluate_condition(read_when))


def _get_outcome(call: Call, *, is_ahead: bool) -> Outcome:
    if call.state == CallState.REJECTED:
        return Outcome.REJECTED
    if call.is_edited:
        return Outcome.CORRECTED
    return Outcome.AUTOMATIC if is_ahead or call.is_approved_by_policy else Outcome.APPROVED
