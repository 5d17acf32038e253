"""Rules applied to the calls that are already in the ledger: versioning a window, and replaying a rule."""

import hashlib
import json
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts.models import Organization
from calls.models import Call
from calls.search import CallFilter
from catalog.models import Agent
from core.date_ranges import MIN_DATETIME
from core.task_queue import enqueue_task
from policies.conditions import build_call_variable
from policies.gates import Gate
from policies.models import Rule
from policies.rules import RuleEvaluator
from policies.snapshot import PolicySnapshot

REPLAY_PERIOD = timedelta(days=7)
MAX_REPLAYED_CALLS = 20_000
MAX_FILTERED_TOOLS = 500  # above this count, the query does not filter by tool
EXAMPLE_COUNT = 10
FINGERPRINT_LENGTH = 48
EVALUATED_FIELDS = (
    "member_id",
    "tool",
    "agent",
    "route",
    "state",
    "may_have_acted",
    "verdict",
    "arguments_text",
    "created_at",
    "new_destinations",
    "sensitive_data",
)


@dataclass
class Replay:
    calls: int = 0
    held: int = 0
    denied: int = 0
    errored: int = 0  # of those held or denied
    ran_without_approval: int = 0  # held or denied calls that originally ran without approval
    complete: bool = True  # False if only the latest `MAX_REPLAYED_CALLS` calls were evaluated
    examples: list[Call] = field(default_factory=list)  # the latest of those held or denied

    @property
    def summary(self) -> str:
        if not self.calls:
            return "Its tools had no calls in the last week, so there is nothing to replay it against."
        calls = f"{self.calls:,} call{'' if self.calls == 1 else 's'}"
        scope_text = f"last week's {calls}" if self.complete else f"the latest {calls}"
        if not self.held and not self.denied:
            return f"Of {scope_text}, none would have been held or denied."
        return f"Of {scope_text}, {self.held or self.denied:,} would have been {'held' if self.held else 'denied'}."


def backfill_windows(org: Organization) -> None:
    """Give each new or changed window a new version, and enqueue its backfill. Call it in the rule's transaction."""
    for rule in Rule.objects.filter(org=org):
        window_terms = [rule.tool_codes, rule.when, rule.window_sum, str(rule.window)]
        fingerprint = (
            hashlib.sha256(json.dumps(window_terms).encode()).hexdigest() if rule.active and rule.window else ""
        )
        if rule.counted[:FINGERPRINT_LENGTH] != fingerprint[:FINGERPRINT_LENGTH]:
            # The random suffix makes a rule that is switched off and on again count the calls in between.
            version = fingerprint and fingerprint[:FINGERPRINT_LENGTH] + secrets.token_hex(8)
            with org.change_atomically():
                Rule.objects.filter(pk=rule.pk).update(counted=version)
            if version:
                enqueue_task("calls.fill_windows", org.pk)


def replay_rule(snapshot: PolicySnapshot, rule: Rule) -> Replay:
    """Evaluate `rule`, which may be unsaved, against the calls of `REPLAY_PERIOD` that passed the gates."""
    start, window = timezone.now() - REPLAY_PERIOD, rule.window or timedelta()
    calls = list(select_recorded_calls(snapshot, rule, start - window).order_by("-id")[: MAX_REPLAYED_CALLS + 1])
    replay = Replay(complete=len(calls) <= MAX_REPLAYED_CALLS or calls[-1].created_at < start)
    counted: defaultdict[int, deque[tuple[datetime, float]]] = defaultdict(deque)
    totals: defaultdict[int, float] = defaultdict(float)
    for call, evaluator in build_evaluators(snapshot, rule, reversed(calls[:MAX_REPLAYED_CALLS])):
        member_amounts = counted[call.member_id]
        while member_amounts and member_amounts[0][0] <= call.created_at - window:
            totals[call.member_id] -= member_amounts.popleft()[1]
        result = evaluator.evaluate_rule(rule, totals[call.member_id])
        denied = result.matched and rule.effect == Rule.Effect.DENY and call.created_at >= start
        if result.amount is not None and not denied and call.counts_in_windows:
            member_amounts.append((call.created_at, result.amount))
            totals[call.member_id] += result.amount
        if call.created_at >= start:
            replay.calls += 1
            if result.matched:
                replay.denied += denied
                replay.held += not denied
                replay.errored += result.errored
                replay.ran_without_approval += call.verdict == "run"
                replay.examples = [call, *replay.examples[: EXAMPLE_COUNT - 1]]
    return replay


def select_recorded_calls(snapshot: PolicySnapshot, rule: Rule, since: datetime) -> QuerySet[Call]:
    scope = CallFilter(since=max(since, MIN_DATETIME), until=None).build_scope(snapshot.org.pk)
    return Call.objects.filter(scope, build_call_filter(snapshot, rule)).only(*EVALUATED_FIELDS)


def build_call_filter(snapshot: PolicySnapshot, rule: Rule) -> Q:
    """Matches the calls to the rule's tools that got as far as the rules."""
    reached_rules = ~Q(verdict="refuse") | Q(gate__in=(Gate.RULE, Gate.DECIDERS, Gate.STOPPED))
    covered = snapshot.pattern_cache.expand_patterns(rule.tool_codes)
    return reached_rules & Q(tool__in=covered) if len(covered) <= MAX_FILTERED_TOOLS else reached_rules


def build_evaluators(
    snapshot: PolicySnapshot, rule: Rule, calls: Iterator[Call]
) -> Iterator[tuple[Call, RuleEvaluator]]:
    """Pair each call with an evaluator on current members and agents. Secrets stay masked, so they cannot be probed."""
    covered = snapshot.pattern_cache.expand_patterns(rule.tool_codes)
    for call in calls:
        if call.tool in covered and call.member_id in snapshot.all_members:
            agent = snapshot.agents.get(call.agent) or Agent(code=call.agent)
            arguments = json.loads(call.arguments_text)
            tool, variable = (
                snapshot.tools[call.tool],
                build_call_variable(call.new_destinations or (), call.sensitive_data or ()),
            )
            yield call, RuleEvaluator(snapshot, call.member_id, call.route, agent, tool, arguments, variable)
