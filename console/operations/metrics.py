"""Prometheus metrics. They are read from the database, so any web process gives those of the whole install."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db.models import Count
from django.utils import timezone
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from accounts.models import Organization
from calls.models import Call, CallState
from console.operations.worker_heartbeat import count_live_workers
from core.date_ranges import get_min_uuid7
from schedules.models import Finding, Schedule

WINDOW = timedelta(minutes=5)
LATENCY_SAMPLE_SIZE = 2000


class DatabaseCollector(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = timezone.now()

        def create_gauge(name: str, documentation: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"countersign_{name}", documentation, labels=labels)

        def get_age_seconds(timestamp: datetime | None) -> float:
            return max((now - timestamp).total_seconds(), 0) if timestamp else 0

        verdicts = create_gauge("recent_calls", "Calls of the last five minutes.", "org", "verdict")
        latency = create_gauge(
            "recent_call_seconds",
            "Time from request to response, for recent calls that ran without approval.",
            "org",
            "quantile",
        )
        oldest = create_gauge("oldest_held_call_seconds", "How long the oldest held call has waited.", "org")
        states = create_gauge("calls", "Calls that are open, or whose outcome is unknown.", "org", "state")
        findings = create_gauge("open_findings", "Findings that are open.", "org")
        for org in Organization.objects.all():
            calls = Call.objects.filter(org=org)
            recent = calls.filter(id__gte=get_min_uuid7(now - WINDOW))
            counts = dict(recent.values_list("verdict").annotate(Count("id")))
            for verdict in ("run", "hold", "refuse"):
                verdicts.add_metric([org.slug, verdict], counts.get(verdict, 0))
            timestamps = (
                recent.filter(verdict="run")
                .order_by("-id")
                .values_list("created_at", "finished_at")[:LATENCY_SAMPLE_SIZE]
            )
            seconds = sorted((end - start).total_seconds() for start, end in timestamps if end)
            for quantile in (0.5, 0.95, 0.99) if seconds else ():
                latency.add_metric([org.slug, str(quantile)], seconds[int(quantile * len(seconds))])
            held = calls.filter(state=CallState.HELD).order_by("id")
            oldest.add_metric([org.slug], get_age_seconds(held.values_list("created_at", flat=True).first()))
            for state in ("held", "approved", "running", "unknown"):
                states.add_metric([org.slug, state], calls.filter(state=state).count())
            findings.add_metric([org.slug], Finding.objects.filter_open().filter(org=org).count())
        lag = create_gauge("scheduler_lag_seconds", "How long the most overdue schedule has been due.")
        due = Schedule.objects.filter(next_fire_at__lte=now).order_by("next_fire_at")
        lag.add_metric([], get_age_seconds(due.values_list("next_fire_at", flat=True).first()))
        workers = create_gauge("workers", "Workers that sent a heartbeat in the last 30 seconds.")
        workers.add_metric([], count_live_workers())
        yield from (verdicts, latency, oldest, states, findings, lag, workers)


def render_metrics() -> bytes:
    return generate_latest(DatabaseCollector())
