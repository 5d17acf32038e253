"""Reading and adding to a member's window totals, at a cost that does not depend on the number of calls.

The functions here require the member's lock (`Member.lock_row`). `backfill` brings a window up to date.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from uuid import UUID

from django.db import connection
from django.db.models import Exists, OuterRef, Q, QuerySet, Sum

from calls.models import Call, Tally, WindowBucket, WindowState
from calls.windows.buckets import BUCKET_SECONDS, LEVEL_COUNT, cover_range, get_child_keys, get_key, sum_by_bucket
from catalog.models import Tool
from core.date_ranges import MIN_DATETIME
from policies.models import Rule
from policies.snapshot import PolicySnapshot

MAX_AMOUNT = 1e290  # PostgreSQL raises an error when a sum overflows
MAX_CLOCK_SKEW = timedelta(days=1)  # a tally from a process whose clock is ahead counts too

# The ORM's upsert can replace a value, but cannot add to it.
ADD_TO_BUCKET = """
    INSERT INTO calls_windowbucket (rule_id, member_id, "key", amount) VALUES (%s, %s, %s, %s)
    ON CONFLICT (rule_id, member_id, "key") DO UPDATE SET amount = calls_windowbucket.amount + excluded.amount
"""


class WindowNotReady(Exception):
    """A member's window has to be filled or recomputed before its total can be read."""

    def __init__(self, rule: Rule, member_id: int) -> None:
        super().__init__(f"The window of rule {rule.pk} is not ready for member {member_id}.")
        self.rule, self.member_id = rule, member_id


def read_totals(
    snapshot: PolicySnapshot, member_id: int, tool: Tool, at: datetime, *, without: UUID | None = None
) -> dict[int, float]:
    """The total of each of the tool's window rules at `at`, by rule id. Raises `WindowNotReady`.

    `without` names a call that was made at `at`: it and all later calls are left out.
    """
    rules = [rule for rule in snapshot.get_rules(tool) if rule.window]
    if not rules:
        return {}
    stale_tallies = Tally.objects.filter(rule=OuterRef("rule"), member_id=member_id, stale=True)
    ready_states = WindowState.objects.filter(
        ~Exists(stale_tallies), rule__in=rules, member_id=member_id, fill_cursor=None
    )
    versions = dict(ready_states.values_list("rule", "version"))
    for rule in rules:
        if versions.get(rule.pk) != rule.counted:
            raise WindowNotReady(rule, member_id)
    return {rule.pk: _read_total(rule, member_id, at, without) for rule in rules}


def build_tally(rule_id: int, call: Call, amount: float) -> Tally:
    return Tally(
        rule_id=rule_id,
        member_id=call.member_id,
        call_id=call.pk,
        amount=min(amount, MAX_AMOUNT),
        at=call.created_at,
        counted=call.counts_in_windows,
    )


def add_call(call: Call, amounts: Mapping[int, float]) -> None:
    """Count a new call. `amounts` is what it adds to each rule's window."""
    for rule_id, amount in amounts.items():
        add_tallies(rule_id, call.member_id, [build_tally(rule_id, call, amount)])


def add_tallies(rule_id: int, member_id: int, tallies: Sequence[Tally]) -> None:
    Tally.objects.bulk_create(tallies)
    sums = sum_by_bucket((_to_second(tally.at), tally.amount) for tally in tallies if tally.counted)
    with connection.cursor() as cursor:
        cursor.executemany(ADD_TO_BUCKET, [(rule_id, member_id, key, amount) for key, amount in sums.items()])


def recompute_buckets(rule_id: int, member_id: int, times: Sequence[datetime]) -> None:
    """Sum the buckets that contain `times` again. Subtracting a large amount instead would erase small ones."""
    tallies = Tally.objects.filter(rule_id=rule_id, member_id=member_id, counted=True)
    buckets = WindowBucket.objects.filter(rule_id=rule_id, member_id=member_id)
    for level in range(LEVEL_COUNT):
        for key, second in {get_key(level, second): second for second in map(_to_second, times)}.items():
            if level:
                amount = _sum_amounts(buckets.filter(key__in=get_child_keys(level, second)))
            else:
                amount = _sum_amounts(tallies.filter(at__gte=_to_datetime(second), at__lt=_to_datetime(second + 1)))
            bucket = WindowBucket(rule_id=rule_id, member_id=member_id, key=key, amount=amount)
            WindowBucket.objects.bulk_create(
                [bucket], update_conflicts=True, update_fields=["amount"], unique_fields=["rule", "member", "key"]
            )


def filter_buckets_before(org_id: int, cutoff: datetime) -> QuerySet[WindowBucket]:
    return WindowBucket.objects.filter(rule__org_id=org_id, key__lt=get_key(0, _to_second(cutoff) - 1))


def _read_total(rule: Rule, member_id: int, at: datetime, without: UUID | None) -> float:
    """Whole seconds come from buckets, and the partial seconds at the ends from tallies."""
    assert rule.window is not None
    since = max(at - rule.window, MIN_DATETIME)
    start = _to_second(since) + 1
    tallies = Tally.objects.filter(rule=rule, member_id=member_id, counted=True)
    if without:
        end = max(_to_second(at), start)
        tallies = tallies.filter(~Q(call_id=without))
        total = _sum_amounts(tallies.filter(at__gt=since, at__lte=min(at, _to_datetime(start) - timedelta.resolution)))
        total += _sum_amounts(tallies.filter(at__gte=_to_datetime(end), at__lte=at))
    else:
        max_bucket_seconds = BUCKET_SECONDS[-1]
        end = (_to_second(at + MAX_CLOCK_SKEW) // max_bucket_seconds + 1) * max_bucket_seconds
        total = _sum_amounts(tallies.filter(at__gt=since, at__lt=_to_datetime(start)))
    keys = list(cover_range(start, end))
    return total + _sum_amounts(WindowBucket.objects.filter(rule=rule, member_id=member_id, key__in=keys))


def _sum_amounts(rows: QuerySet[Tally] | QuerySet[WindowBucket]) -> float:
    return float(rows.aggregate(total=Sum("amount"))["total"] or 0)


def _to_second(at: datetime) -> int:
    return int(at.replace(microsecond=0).timestamp())


def _to_datetime(second: int) -> datetime:
    return datetime.fromtimestamp(second, UTC)
