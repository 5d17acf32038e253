"""Small bar charts. Each reads a fixed number of the latest rows, so it costs the same on a ledger of any size."""

from bisect import bisect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from statistics import median

from django.urls import reverse
from django.utils.http import urlencode

from accounts.models import Member
from approvals.models import Decision
from calls.models import Call, CallState
from runs.models import Run

SAMPLE_SIZE = 500
WAIT_BUCKETS = {
    "Under a minute": 60,
    "1 to 10 minutes": 600,
    "Up to an hour": 3600,
    "Up to a day": 86400,
    "Longer": 1e12,
}


@dataclass(frozen=True)
class Bar:
    label: str
    figure: str
    percent: int  # of the longest bar
    state: str = ""
    url: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    since: datetime | None
    bars: list[Bar]


def build_charts(member: Member) -> list[Chart]:
    """Return charts of the organization if `member` has a console role, and of their own activity otherwise."""
    is_organization_wide = member.has_role("admin", "reviewer", "operator", "auditor")
    scope = {"org_id": member.org_id} if is_organization_wide else {"member_id": member.pk}
    return [
        _build_outcome_chart(scope),
        *([_build_wait_chart(member.org_id)] if is_organization_wide else []),
        _build_spend_chart(scope),
    ]


def _build_outcome_chart(scope: Mapping[str, int]) -> Chart:
    rows = list(Call.objects.filter(**scope).order_by("-id").values_list("state", "created_at")[:SAMPLE_SIZE])
    if not rows:
        return Chart("Calls by outcome", "No calls yet.", None, [])
    counts = Counter(state for state, _ in rows).most_common()
    bars = [
        Bar(CallState(state).label, str(count), _compute_percent(count, counts[0][1]), state, _get_ledger_url(state))
        for state, count in counts
    ]
    return Chart("Calls by outcome", f"The last {len(rows)}", rows[-1][1], bars)


def _build_wait_chart(org_id: int) -> Chart:
    decisions = Decision.objects.filter(member__org_id=org_id, verdict__in=["approve", "reject"], advance=None)
    rows = list(decisions.order_by("-id").values_list("call__created_at", "at")[:SAMPLE_SIZE])
    if not rows:
        return Chart("Time to decision", "No decisions yet.", None, [])
    seconds = [(at - requested_at).total_seconds() for requested_at, at in rows]
    counts = Counter(bisect(list(WAIT_BUCKETS.values()), wait_seconds) for wait_seconds in seconds)
    bars = [
        Bar(label, str(counts[index]), _compute_percent(counts[index], max(counts.values())))
        for index, label in enumerate(WAIT_BUCKETS)
    ]
    return Chart("Time to decision", f"Median {_format_seconds(median(seconds))}", rows[-1][1], bars)


def _build_spend_chart(scope: Mapping[str, int]) -> Chart:
    rows = list(
        Run.objects.filter(**scope).order_by("-id").values_list("agent", "cost_usd", "created_at")[:SAMPLE_SIZE]
    )
    cost_by_agent: dict[str, Decimal] = {}
    for agent, cost, _ in rows:
        if cost:
            cost_by_agent[agent] = cost_by_agent.get(agent, Decimal()) + cost
    if not cost_by_agent:
        return Chart("Spend by agent", "No recent run has used a model with a known price.", None, [])
    top_costs = sorted(cost_by_agent.items(), key=lambda item: -item[1])[:6]
    bars = [Bar(agent, _format_dollars(cost), _compute_percent(cost, top_costs[0][1])) for agent, cost in top_costs]
    return Chart(
        "Spend by agent",
        f"{_format_dollars(sum(cost_by_agent.values(), Decimal()))} in {len(rows)} runs",
        rows[-1][2],
        bars,
    )


def _get_ledger_url(state: str) -> str:
    return f"{reverse('calls')}?{urlencode({'state': state})}"


def _compute_percent(value: int | Decimal, max_value: int | Decimal) -> int:
    return max(round(100 * float(value) / float(max_value)), 1) if value else 0


def _format_dollars(amount: Decimal) -> str:
    return f"${amount:,.2f}" if amount >= Decimal("0.01") else "<$0.01"


def _format_seconds(seconds: float) -> str:
    unit, size = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{seconds / size:.0f} {unit}"
