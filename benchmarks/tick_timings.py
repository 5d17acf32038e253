"""The parts of benchmarks/ticking.py that run in the install's process."""

import time
from collections import Counter
from datetime import timedelta

from django.utils import timezone

from accounts.models import Member, Organization
from catalog.models import Agent, OrgGrant, Server, Tool, UserGrant
from console.tasks import run_tick
from runs.models import Run
from schedules.models import Schedule, Slot, StandingAgent

TIMEOUT_SECONDS = 300


def seed_schedules(address, count):
    org = Organization.objects.create(slug="acme")
    server = Server.objects.create(org=org, code="app", kind="http", address=address, host_approved=True)
    tool = {"endpoint": {"method": "GET", "path": "/echo"}, "declared_side_effects": "read"}
    Tool.objects.create(org=org, server=server, code="app.read", mcp_name="app_read", **tool)
    agent = Agent.objects.create(org=org, code="reader", tool_codes=["app.read"], expose_to_workflow=True)
    common_fields = {"org": org, "agent": agent, "member": Member.objects.create(org=org, name="nightly")}
    OrgGrant.objects.create(org=org, agent=agent, allowed_tool_codes=["app.read"])
    UserGrant.objects.create(**common_fields)
    common_fields |= {"required_tools": ["app.read"], "steps": [{"tool": "app.read", "arguments": {}}], "armed": True}
    common_fields |= {"declared_cron": "0 7 1 * *", "declared_timezone": "Europe/Berlin"}
    standing_agents = StandingAgent.objects.bulk_create(
        StandingAgent(code=f"s{n}", **common_fields) for n in range(count)
    )
    tomorrow = timezone.now() + timedelta(1)
    Schedule.objects.bulk_create(
        Schedule(standing_agent=row, cron=row.declared_cron, timezone=row.declared_timezone, next_fire_at=tomorrow)
        for row in standing_agents
    )


def measure_ticks(max_due):
    """Return a report line for each number of due schedules. No worker is running, and the queued runs are deleted."""
    run_tick()
    lines = []
    for count in (0, max_due // 100, max_due // 10, max_due):
        _make_due(count)
        wall, cpu = time.perf_counter(), time.process_time()
        run_tick()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        lines.append(f"{count:5} due: {wall:7.3f} s, of which CPU {cpu:7.3f} s; {Run.objects.count()} runs queued")
        Slot.objects.all().delete()
        Run.objects.all().delete()
    return lines


def measure_start_delays(count):
    """Make `count` schedules due, and return a report line on the start delays of their runs."""
    due_at, deadline = _make_due(count), time.monotonic() + TIMEOUT_SECONDS
    while Run.objects.exclude(finished_at=None).count() < count and time.monotonic() < deadline:
        time.sleep(1)
    delays = sorted((at - due_at).total_seconds() for at in Run.objects.values_list("started_at", flat=True) if at)
    return (
        f"With a worker, {sum(delay < 60 for delay in delays)} of {count} started within a minute: "
        f"half within {delays[len(delays) // 2]:.1f} s, the last after {delays[-1]:.1f} s. "
        f"They ended as {dict(Counter(Run.objects.values_list('status', flat=True)))}."
    )


def _make_due(count):
    now = timezone.now()
    Schedule.objects.filter(pk__in=Schedule.objects.order_by("pk")[:count]).update(next_fire_at=now)
    return now
