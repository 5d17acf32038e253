"""Every change to a `Schedule` row other than firing it."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from core.exceptions import ConflictError
from runs.engine import abort_run
from schedules.cron import CronSchedule
from schedules.findings import refresh_findings
from schedules.models import Schedule, StandingAgent
from schedules.scheduler import record_missed_slots


def update_next_fire(
    standing_agent: StandingAgent, timing: CronSchedule | None = None, *, by: Member | None = None, **values: bool
) -> None:
    """Set `values` and `timing` on the `Schedule` row, and update `next_fire_at`.

    An existing `next_fire_at` is kept if the timing is unchanged. If the standing agent was removed, its open run is
    aborted.
    """
    schedule, now = _lock_schedule(standing_agent), timezone.now()
    for name, value in values.items():
        setattr(schedule, name, value)
    is_enabled = standing_agent.active and standing_agent.armed and not schedule.paused
    timing = timing or schedule.timing
    if not is_enabled or timing != schedule.timing:
        record_missed_slots(schedule, now)  # slots due under the old timing that no tick has processed
        schedule.next_fire_at = None
    if timing != schedule.timing:
        schedule.cron, schedule.timezone, schedule.changed_by, schedule.changed_at = (
            timing.cron,
            timing.timezone,
            _get_actor_name(by),
            now,
        )
    if is_enabled and schedule.next_fire_at is None:
        # Start after the last recorded slot: another host's clock may be ahead, and slots are unique.
        last_slot_at = standing_agent.slots.order_by("-at").values_list("last_at", flat=True).first()
        schedule.next_fire_at = timing.get_next_fire(max(now, last_slot_at or now))
    schedule.review_at = now
    schedule.save()
    if not standing_agent.active:
        _clear_run_state(standing_agent, by)


def declare_schedule(standing_agent: StandingAgent, timing: CronSchedule, *, by: Member | None) -> None:
    standing_agent.declared_cron, standing_agent.declared_timezone = timing.cron, timing.timezone
    standing_agent.declared_by, standing_agent.declared_at = _get_actor_name(by), timezone.now()
    standing_agent.save(update_fields=["declared_cron", "declared_timezone", "declared_by", "declared_at"])


def apply_declared_schedule(standing_agent: StandingAgent, *, by: Member | None) -> None:
    """Copy the declared schedule to the `Schedule` row, unless an operator has overridden it with a different one."""
    defaults = vars(standing_agent.declared) | {"changed_by": _get_actor_name(by), "changed_at": timezone.now()}
    Schedule.objects.get_or_create(standing_agent=standing_agent, defaults=defaults)
    keep_override = _lock_schedule(standing_agent).overridden and standing_agent.mismatch
    update_next_fire(
        standing_agent, None if keep_override else standing_agent.declared, by=by, overridden=keep_override
    )


def change_schedule(standing_agent: StandingAgent, cron: str, zone: str | None, *, by: Member) -> None:
    with _update_schedule_atomically(standing_agent):
        timing = CronSchedule.parse(cron, zone or standing_agent.schedule.timezone, timezone.now())
        if standing_agent.member_id == by.pk and not standing_agent.source:
            declare_schedule(standing_agent, timing, by=by)  # the author's change also updates the declaration
        _set_timing(standing_agent, timing, "schedule.changed", by)


def reconcile_to_declared(standing_agent: StandingAgent, *, by: Member) -> None:
    with _update_schedule_atomically(standing_agent):
        _require_mismatch(standing_agent)
        _set_timing(standing_agent, standing_agent.declared, "schedule.reconciled", by)


def reconcile_to_scheduled(standing_agent: StandingAgent, *, by: Member) -> None:
    """Declare the effective schedule. `overridden` stays set until a matching file is published."""
    with _update_schedule_atomically(standing_agent):
        _require_mismatch(standing_agent)
        changes = {
            "declared": (
                f"{standing_agent.declared_cron} {standing_agent.declared_timezone}",
                str(standing_agent.schedule),
            )
        }
        declare_schedule(standing_agent, standing_agent.schedule.timing, by=by)
        update_next_fire(standing_agent, overridden=bool(standing_agent.source))
        record_event("schedule.reconciled", subject=standing_agent, by=by, changes=changes)


def set_paused(standing_agent: StandingAgent, paused: bool, *, by: Member) -> None:
    """Pause or resume. A paused schedule has no slots, so resuming neither records misses nor catches up."""
    with _update_schedule_atomically(standing_agent):
        if not paused and not standing_agent.member.active:
            raise ConflictError(
                f"{standing_agent.code} runs as {standing_agent.member}, who is suspended or removed. "
                "An admin can reinstate them, or hand it to a service account.",
                code="standing_agent_member_inactive",
            )
        if standing_agent.schedule.paused != paused:
            update_next_fire(standing_agent, paused=paused)
            record_event("schedule.paused" if paused else "schedule.resumed", subject=standing_agent, by=by)


def format_schedule_yaml(standing_agent: StandingAgent) -> str:
    """Return the YAML lines with which a file matches the effective schedule."""
    return format_timing_yaml(standing_agent.schedule.timing)


def format_timing_yaml(timing: CronSchedule) -> str:
    return f'schedule: "{timing.cron}"\ntimezone: {timing.timezone}'


@contextmanager
def _update_schedule_atomically(standing_agent: StandingAgent) -> Iterator[None]:
    with transaction.atomic():
        standing_agent.lock_row()
        _lock_schedule(standing_agent)
        yield
    refresh_findings(standing_agent.org)


def _clear_run_state(standing_agent: StandingAgent, by: Member | None) -> None:
    """Abort the open run of a removed standing agent, and leave nothing for the next one with its code to inherit."""
    schedule = standing_agent.schedule
    if schedule.last_run:
        abort_run(schedule.last_run, f"The standing agent {standing_agent.code} was removed.", by=by)
    schedule.last_run, schedule.missed_slots_message, schedule.clock_jump_message = None, "", ""
    schedule.save()
    standing_agent.runs_since = timezone.now()
    standing_agent.save(update_fields=["runs_since"])


def _lock_schedule(standing_agent: StandingAgent) -> Schedule:
    standing_agent.schedule = Schedule.objects.select_for_update().get(standing_agent=standing_agent)
    return standing_agent.schedule


def _set_timing(standing_agent: StandingAgent, timing: CronSchedule, action: str, by: Member) -> None:
    before = str(standing_agent.schedule)
    update_next_fire(
        standing_agent, timing, by=by, overridden=not standing_agent.declared.agrees_with(timing, timezone.now())
    )
    record_event(action, subject=standing_agent, by=by, changes={"schedule": (before, str(standing_agent.schedule))})


def _require_mismatch(standing_agent: StandingAgent) -> None:
    if not standing_agent.mismatch:
        raise ConflictError(
            f"Nothing was changed: {standing_agent.code} already fires when it is declared to.",
            code="schedule_already_matches",
        )


def _get_actor_name(by: Member | None) -> str:
    return by.name if by else ""
