"""A window's total, read from buckets, equals the sum over its calls."""

import random
from datetime import timedelta

import pytest
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from calls.models import Call
from calls.windows import backfill
from calls.windows.backfill import _run_step, load_totals
from calls.windows.buckets import FANOUT, LEVEL_COUNT, cover_range, sum_by_bucket
from harness.concurrency import run_concurrently
from policies.models import Rule
from policies.snapshot import get_snapshot
from tests.calls.test_window_load import REFUND, build_rule, request_refund, seed_refunds
from tests.support.catalogs import create_past_call, enable_auto_commit

pytestmark = pytest.mark.both_databases

SECONDS = st.integers(0, 5_000_000)


@pytest.mark.unit
@given(start=SECONDS, end=SECONDS, seconds=st.lists(SECONDS))
def test_the_buckets_of_a_range_contain_each_of_its_seconds_once(start, end, seconds):
    seconds += [start - 1, start, end - 1, end]
    sums = sum_by_bucket((second, 1) for second in seconds)

    keys = list(cover_range(start, end))

    assert sum(sums.get(key, 0) for key in keys) == sum(start <= second < end for second in seconds)
    assert len(keys) <= 2 * FANOUT * LEVEL_COUNT


def load_total(acme, at=None, without=None):
    snapshot = get_snapshot(acme.row.pk)
    member_id, tool = acme.member("support").pk, snapshot.tools[REFUND]
    (total,) = load_totals(snapshot, member_id, tool, at or timezone.now(), without=without).values()
    return total


@pytest.mark.parametrize("window_seconds", [1, 20])
def test_the_total_before_each_call_equals_the_sum_over_the_ledger(acme, window_seconds):
    generator, member, now = random.Random(1), acme.member("support"), timezone.now()
    calls = [
        create_past_call(
            member,
            now - timedelta(milliseconds=250 * generator.randrange(160)),
            tool=REFUND,
            state=generator.choice(["succeeded", "held", "rejected"]),
            arguments_text=f'{{"amount":{generator.randrange(1, 1000)}}}',
        )
        for _ in range(60)
    ]
    Call.objects.bulk_create(calls)
    acme.apply(rules=[build_rule(1) | {"window": {"within": f"{window_seconds}s", "sum": "args.amount", "over": 1}}])

    for call in (call for call in calls if call.state == "held"):
        since = call.created_at - timedelta(seconds=window_seconds)
        earlier_calls = [other for other in calls if other != call and since < other.created_at <= call.created_at]
        expected = sum(other.arguments["amount"] for other in earlier_calls if other.state != "rejected")
        assert load_total(acme, call.created_at, call.pk) == expected


def test_rejecting_a_huge_amount_leaves_the_other_amounts_counted(acme):
    enable_auto_commit(acme)
    acme.apply(rules=[build_rule(100)])
    assert [request_refund(acme, amount) for amount in (60, 1e308, 1.5e308)] == ["succeeded", "held", "held"]

    for call in Call.objects.filter(state="held"):
        acme.api("reviewer").post(f"approvals/{call.pk}/reject").raise_for_status()

    assert [request_refund(acme, amount) for amount in (40, 1)] == ["succeeded", "held"]


def test_a_rule_that_changes_during_a_fill_counts_each_call_once(acme, monkeypatch):
    monkeypatch.setattr(backfill, "BATCH_SIZE", 10)
    seed_refunds(acme, 35)
    acme.apply(rules=[build_rule(100)])
    first_version, member_id = Rule.objects.get(), acme.member("support").pk
    for _ in range(3):
        assert _run_step(first_version, member_id)

    acme.apply(rules=[build_rule(100) | {"window": {"within": "7d", "sum": "2", "over": 100}}])

    assert run_concurrently(*[lambda: load_total(acme)] * 3) == [70] * 3
