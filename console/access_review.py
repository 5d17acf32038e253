"""The access review: what approvals cost, and what is granted and unused."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from functools import partial
from statistics import median, quantiles

from django.db import transaction
from django.db.models import Case, Count, Exists, OuterRef, Q, When
from django.urls import reverse
from django.utils import timezone

from accounts.actions.tokens import get_usable_tokens, revoke_token
from accounts.models import Member, Organization
from approvals.models import Decision
from calls.models import Call, CallState
from calls.search import CallFilter
from catalog.actions.grants import disable_agent, enable_agent, opt_out
from catalog.models import Agent
from core.crypto import compute_keyed_digest
from core.date_ranges import get_min_uuid7
from core.exceptions import ConflictError
from policies.actions import set_policy_active
from policies.models import AutoApproval
from policies.snapshot import PolicySnapshot, get_snapshot
from runs.models import Run
from schedules.models import StandingAgent

PERIOD_CHOICES = (7, 30, 90)  # in days
DEFAULT_DAYS = 30
MAX_SAMPLED_DECISIONS = 5000
MAX_COSTLY_TOOLS = 10
MAX_UNUSED_PER_KIND = 100


class GrantKind(StrEnum):
    TOOLS = "tools"
    OPT_IN = "opt_in"
    TOKEN = "token"
    POLICY = "policy"


@dataclass(frozen=True)
class Interval:
    start: datetime
    asked: int  # calls that waited for a person
    saved: int  # calls that a policy, `read_when` or an advance approval let through


@dataclass(frozen=True)
class ToolCost:
    tool: str
    asked: int
    rejected: int
    expired: int
    median_seconds: float | None


@dataclass(frozen=True)
class UnusedGrant:
    kind: GrantKind
    key: str  # changes whenever `narrow` would do something else
    name: str
    url: str
    action: str  # what `narrow` does, as a button's label
    narrow: Callable[..., None]  # takes `by`
    tools: list[str] = field(default_factory=list)  # the unused tools of an agent
    last_used_at: datetime | None = None


@dataclass(frozen=True)
class AccessReview:
    days: int
    intervals: list[Interval]
    decision_count: int  # at most `MAX_SAMPLED_DECISIONS`
    median_seconds: float | None
    p90_seconds: float | None
    costly_tools: list[ToolCost]
    unused: list[UnusedGrant]  # at most `MAX_UNUSED_PER_KIND` of each kind
    unused_count: int

    @property
    def asked(self) -> int:
        return sum(interval.asked for interval in self.intervals)

    @property
    def saved(self) -> int:
        return sum(interval.saved for interval in self.intervals)


def build_access_review(org: Organization, days: int) -> AccessReview:
    """Review the last `days`, or `org.retention_days` if that is shorter. The number of queries is constant."""
    snapshot, days = get_snapshot(org.pk), _limit_days(org, days)
    since = timezone.now() - timedelta(days=days)
    scope = _build_scope(org, since)
    was_ahead = Exists(Decision.objects.filter(call=OuterRef("pk"), advance__isnull=False))
    was_asked = Q(deciding_roles__isnull=False) & ~Q(was_ahead)
    decisions = Decision.objects.filter(
        member__org=org, call__created_at__gte=since, verdict__in=["approve", "reject"], advance=None
    )
    decision_rows = decisions.order_by("-id").values_list("call__tool", "call__created_at", "at")
    seconds_by_tool = defaultdict(list)
    for tool, requested_at, decided_at in decision_rows[:MAX_SAMPLED_DECISIONS]:
        seconds_by_tool[tool].append((decided_at - requested_at).total_seconds())
    seconds = [value for values in seconds_by_tool.values() for value in values]
    tool_counts = (
        Call.objects.filter(scope, was_asked)
        .values_list("tool")
        .annotate(
            asked=Count("pk"),
            rejected=Count("pk", filter=Q(state=CallState.REJECTED)),
            expired=Count("pk", filter=Q(state=CallState.EXPIRED)),
        )
        .order_by("-asked", "tool")
    )
    unused = list(_iterate_unused_grants(snapshot, since))
    return AccessReview(
        days=days,
        intervals=_count_intervals(snapshot, since, days, was_ahead),
        decision_count=len(seconds),
        median_seconds=median(seconds) if seconds else None,
        p90_seconds=quantiles(seconds, n=10, method="inclusive")[-1]
        if len(seconds) > 1
        else max(seconds, default=None),
        costly_tools=[
            ToolCost(tool, asked, rejected, expired, median(seconds_by_tool[tool]) if seconds_by_tool[tool] else None)
            for tool, asked, rejected, expired in tool_counts[:MAX_COSTLY_TOOLS]
        ],
        unused=[item for kind in GrantKind for item in [i for i in unused if i.kind == kind][:MAX_UNUSED_PER_KIND]],
        unused_count=len(unused),
    )


def narrow_unused_grant(org: Organization, key: str, days: int, *, by: Member) -> UnusedGrant:
    """Narrow the `UnusedGrant` with `key`. Raise `ConflictError` if it has been used or changed since the review."""
    since = timezone.now() - timedelta(days=_limit_days(org, days))
    snapshot = get_snapshot(org.pk)
    # The ledger is read before the lock is taken, because that can take seconds.
    unused = next((item for item in _iterate_unused_grants(snapshot, since) if item.key == key), None)
    with transaction.atomic():
        org.lock_row()
        if unused is None or get_snapshot(org.pk).org.revision != snapshot.org.revision:
            raise ConflictError(
                "Nothing was changed, because this was used or changed after the review was made. Review it again.",
                code="stale_review",
            )
        unused.narrow(by=by)
    return unused


def _limit_days(org: Organization, days: int) -> int:
    """A grant would look unused if its calls had been deleted."""
    return min(days, org.retention_days or days)


def _build_scope(org: Organization, since: datetime) -> Q:
    return CallFilter(since=since, until=None).build_scope(org.pk)


def _count_intervals(snapshot: PolicySnapshot, since: datetime, days: int, was_ahead: Exists) -> list[Interval]:
    step_days = 1 if days <= 14 else 3 if days <= 45 else 7
    starts = [since + timedelta(days=offset) for offset in range(0, days, step_days)]
    interval_index = Case(*(When(created_at__gte=start, then=index) for index, start in reversed([*enumerate(starts)])))
    conditional_reads = [code for code, tool in snapshot.tools.items() if not tool.is_read and tool.metadata.read_when]
    was_held = Q(deciding_roles__isnull=False)
    was_exempt = Q(policy__isnull=False) | Q(tool__in=conditional_reads, side_effects="read", verdict="run")
    calls = Call.objects.filter(_build_scope(snapshot.org, since), was_held | was_exempt)
    counts = calls.values_list(interval_index).annotate(Count("pk"), asked=Count("pk", filter=was_held & ~Q(was_ahead)))
    counts_by_index = {index: (asked, total - asked) for index, total, asked in counts}
    return [Interval(start, *counts_by_index.get(index, (0, 0))) for index, start in enumerate(starts)]


def _iterate_unused_grants(snapshot: PolicySnapshot, since: datetime) -> Iterator[UnusedGrant]:
    org = snapshot.org
    calls = Call.objects.filter(_build_scope(org, since)).exclude(verdict="refuse")
    tools_by_member, used_policy_ids = defaultdict(set), set()
    for member_id, code, policy_id in calls.values_list("member", "tool", "policy").distinct():
        tools_by_member[member_id].add(code)
        used_policy_ids.add(policy_id)
    # A standing agent may fire less often than the period, and a chat may call no tool.
    for member_id, codes in StandingAgent.objects.filter(org=org, active=True).values_list("member", "required_tools"):
        tools_by_member[member_id].update(codes)
    recent_runs = Run.objects.filter(org=org, id__gte=get_min_uuid7(since)).values_list("member", "agent")
    scheduled_runs = StandingAgent.objects.filter(org=org, active=True).values_list("member", "agent__code")
    run_agents = set(recent_runs.union(scheduled_runs))
    members_by_agent = defaultdict(list)
    for member_id, grants in snapshot.user_grants.items():
        for agent_id in grants if member_id in snapshot.members else ():
            members_by_agent[agent_id].append(snapshot.members[member_id])
    for agent in sorted(snapshot.agents.values(), key=lambda agent: agent.code):
        if agent.active and agent.pk in snapshot.org_grants:
            members = sorted(members_by_agent[agent.pk], key=lambda member: member.name)
            yield from _iterate_unused_of_agent(snapshot, agent, members, tools_by_member, run_agents)
    tokens = get_usable_tokens().filter(member__org=org, created_at__lt=since).exclude(last_used_at__gte=since)
    for token in tokens.select_related("member").order_by("pk"):
        url, narrow = token.member.get_absolute_url(), partial(revoke_token, token)
        yield UnusedGrant(
            GrantKind.TOKEN, f"token:{token.pk}", str(token), url, "Revoke", narrow, [], token.last_used_at
        )
    for policy in snapshot.auto_approvals:
        if policy.pk not in used_policy_ids:
            url, narrow = reverse("policy", args=[policy.pk]), partial(_switch_off_policy, policy.pk)
            yield UnusedGrant(GrantKind.POLICY, f"policy:{policy.pk}", policy.name, url, "Switch off", narrow)


def _iterate_unused_of_agent(
    snapshot: PolicySnapshot,
    agent: Agent,
    members: list[Member],
    tools_by_member: dict[int, set[str]],
    run_agents: set[tuple[int, str]],
) -> Iterator[UnusedGrant]:
    """A call counts for every agent of its member that allows the tool, since any of them may have been its route."""
    allowed_patterns = snapshot.org_grants[agent.pk].allowed_tool_codes
    granted = snapshot.get_claimed_codes(agent) & snapshot.pattern_cache.expand_patterns(allowed_patterns)
    used, url, has_runs = set[str](), agent.get_absolute_url(), False
    for member in members:
        used |= (member_tools := granted & tools_by_member[member.pk])
        if (member.pk, agent.code) in run_agents:
            has_runs = True
        elif not member_tools:
            key, narrow = f"opt_in:{agent.pk}:{member.pk}", partial(_change_agent, partial(opt_out, member), agent.pk)
            yield UnusedGrant(GrantKind.OPT_IN, key, f"{member} in {agent.code}", url, "Opt out", narrow)
    # Reviewers are shown the result of a write's `review_context`.
    contexts = (snapshot.tools[code].metadata.review_context for code in used)
    used |= granted & {context.tool for context in contexts if context}
    if (unused_codes := sorted(granted - used)) and (used or not has_runs):
        key = f"tools:{agent.pk}:{compute_keyed_digest('unused_tools', repr([unused_codes, sorted(used)]))[:16]}"
        change = partial(enable_agent, allowed_tool_codes=sorted(used)) if used else disable_agent
        action = f"Keep only the {len(used):,} in use" if used else "Disable the agent"
        yield UnusedGrant(
            GrantKind.TOOLS, key, agent.code, url, action, partial(_change_agent, change, agent.pk), unused_codes
        )


# The rows of a snapshot are shared between threads, so these two load their own.
def _change_agent(change: Callable[..., None], agent_id: int, *, by: Member) -> None:
    change(Agent.objects.get(pk=agent_id), by=by)


def _switch_off_policy(policy_id: int, *, by: Member) -> None:
    set_policy_active(AutoApproval.objects.get(pk=policy_id), active=False, by=by)
