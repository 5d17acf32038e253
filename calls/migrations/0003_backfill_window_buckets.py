"""Mark the stored writes that failed at an MCP tool, and sum the stored tallies into buckets."""

from collections import defaultdict
from itertools import groupby

from django.db import migrations
from django.db.models import Q

BUCKET_SECONDS = tuple(16**level for level in range(6))
WITHOUT_EFFECT = ("failed", "rejected", "expired", "cancelled", "refused")
TOOL_ERROR = (
    Q(reason="The tool reported an error.")
    | Q(reason__endswith="it sent the MCP error -32602.")
    | Q(reason__endswith="asked for more input, which cannot be passed on.")
)


def mark_tool_errors(apps, schema_editor):
    failed_writes = apps.get_model("calls", "Call").objects.filter(state="failed").exclude(side_effects="read")
    failed_writes.filter(TOOL_ERROR).update(may_have_acted=True)


def sum_by_bucket(amounts):
    """Sum (Unix second, amount) pairs by bucket key. A copy of the key layout at the time of this migration."""
    sums = defaultdict(float)
    for second, amount in amounts:
        for level, size in enumerate(BUCKET_SECONDS):
            sums[(second // size + 1) * size * len(BUCKET_SECONDS) + level] += amount
    return sums


def sum_tallies(apps, schema_editor):
    """Tallies are kept, since a new fill could not read the secret arguments that they were computed from."""
    Tally, WindowBucket, WindowState = (
        apps.get_model("calls", name) for name in ("Tally", "WindowBucket", "WindowState")
    )
    Tally.objects.filter(call__state__in=WITHOUT_EFFECT, call__may_have_acted=None).update(counted=False)
    Tally.objects.filter(amount__gt=1e290).update(amount=1e290)
    tallies = Tally.objects.order_by("rule_id", "member_id")
    rows = tallies.values_list("rule_id", "member_id", "rule__counted", "at", "amount", "counted")
    for (rule_id, member_id, version), group in groupby(rows.iterator(), key=lambda row: row[:3]):
        sums = sum_by_bucket((int(at.timestamp()), amount) for *_, at, amount, counted in group if counted)
        WindowBucket.objects.bulk_create(
            (WindowBucket(rule_id=rule_id, member_id=member_id, key=key, amount=total) for key, total in sums.items()),
            batch_size=1000,
        )
        WindowState.objects.create(rule_id=rule_id, member_id=member_id, version=version)


class Migration(migrations.Migration):
    dependencies = [("calls", "0002_window_buckets")]
    operations = [migrations.RunPython(mark_tool_errors), migrations.RunPython(sum_tallies)]
