"""Firing due schedules, and the scheduler's heartbeat. Any number of processes may tick concurrently."""

import logging
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Exists, Max, Min, OuterRef
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from core.exceptions import ConflictError
from runs.engine import start_run
from runs.models import OPEN_RUN_STATUSES, Run
from schedules.cron import MINUTE, UTC_TIME_FORMAT
from schedules.models import Heartbeat, Schedule, Slot, StandingAgent

log = logging.getLogger(__name__)

CATCH_UP_PERIOD = timedelta(hours=1)
BATCH_SIZE = 50  # schedules per transaction: amortizes commits without blocking other writers for long
SILENCE_THRESHOLD = timedelta(minutes=3)  # host cron ticks once a minute
HEARTBEAT_INTERVAL = timedelta(seconds=10)
MAX_CLOCK_SKEW = timedelta(minutes=10)  # a slot recorded at most this far ahead is kept, so it never fires twice


def fire_due_schedules() -> None:
    if record_heartbeat():  # the first tick after a clock jump always writes the heartbeat
        _discard_future_slots()
    due = Schedule.objects.filter(next_fire_at__lte=timezone.now())
    ids = list(due.order_by("next_fire_at").values_list("pk", flat=True))
    for start in range(0, len(ids), BATCH_SIZE):
        with transaction.atomic():
            # No join here: a joined row is not locked, and could predate another transaction's commit.
            schedules = list(due.filter(pk__in=ids[start : start + BATCH_SIZE]).select_for_update(skip_locked=True))
            standing_agents = StandingAgent.objects.select_related("agent").in_bulk(
                schedule.standing_agent_id for schedule in schedules
            )
            open_run_ids = _get_open_run_ids(schedules)
            for schedule in schedules:
                try:
                    with transaction.atomic():
                        _fire_schedule(
                            schedule,
                            standing_agents[schedule.standing_agent_id],
                            has_open_run=schedule.last_run_id in open_run_ids,
                        )
                except Exception:
                    log.exception(
                        "%s did not fire; the next tick tries again", standing_agents[schedule.standing_agent_id]
                    )


def run_now(standing_agent: StandingAgent, *, by: Member) -> Run:
    with transaction.atomic():
        schedule = Schedule.objects.select_for_update().get(standing_agent=standing_agent)
        standing_agent.refresh_from_db()
        if not (standing_agent.active and standing_agent.armed):
            raise ConflictError(
                f"{standing_agent.code} is not armed. {standing_agent.unarmed_reason}", code="standing_agent_not_armed"
            )
        if _get_open_run_ids([schedule]):
            raise ConflictError(f"The last run of {standing_agent.code} has not ended yet.", code="previous_run_open")
        record_event("standing_agent.run_now", subject=standing_agent, by=by)
        run = standing_agent.build_run()
        run.starter_ids = sorted({by.pk, by.author.pk})
        start_run(run)
        schedule.last_run, schedule.missed_slots_message, schedule.review_at = run, "", timezone.now()
        schedule.clock_jump_message = ""
        schedule.save()
        return run


def record_missed_slots(schedule: Schedule, until: datetime, *, catch_up_slot: datetime | None = None) -> None:
    """Record the slots from `schedule.next_fire_at` to `until` as missed, in a single `Slot` row.

    `catch_up_slot` is the later slot for which the caller starts a run, if there is one.
    """
    first = schedule.next_fire_at
    if first is None or first > until:
        return
    slots = _get_slot_bits(schedule, first, until)
    count, last = slots.bit_count(), first + (slots.bit_length() - 1) * MINUTE
    Slot.objects.create(
        standing_agent_id=schedule.standing_agent_id, at=first, last_at=last, count=count, outcome=Slot.Outcome.MISSED
    )
    slots_phrase = "its slot of" if count == 1 else f"{count:,} slots, from {first:{UTC_TIME_FORMAT}} to"
    schedule.missed_slots_message = f"It missed {slots_phrase} {last:{UTC_TIME_FORMAT}}. " + (
        f"A catch-up run has started since, for the slot of {catch_up_slot:{UTC_TIME_FORMAT}}."
        if catch_up_slot
        else "No catch-up run has started."
    )


def record_heartbeat() -> bool:
    """Write the heartbeat if it is `HEARTBEAT_INTERVAL` from the current time, and return whether it was."""
    now, last_heartbeat = timezone.now(), get_last_heartbeat()
    if last_heartbeat is None or abs(now - last_heartbeat) >= HEARTBEAT_INTERVAL:
        Heartbeat.objects.update_or_create(pk=1, defaults={"at": now})
        return True
    return False


def get_last_heartbeat() -> datetime | None:
    return Heartbeat.objects.values_list("at", flat=True).first()


def get_silence_start() -> datetime | None:
    """Return when the scheduler stopped ticking, or None. If it never ticked, use the earliest `declared_at`."""
    since = get_last_heartbeat() or StandingAgent.objects.aggregate(first=Min("declared_at"))["first"]
    return since if since and timezone.now() - since > SILENCE_THRESHOLD else None


def _discard_future_slots() -> None:
    """Delete the slots that a tick recorded while its clock was ahead, and make them due again."""
    now = timezone.now()
    future_slots = Slot.objects.filter(last_at__gt=now + MAX_CLOCK_SKEW)
    affected = Schedule.objects.filter(Exists(future_slots.filter(standing_agent=OuterRef("standing_agent"))))
    for schedule_id in list(affected.values_list("pk", flat=True)):
        with transaction.atomic():
            for schedule in Schedule.objects.filter(pk=schedule_id).select_for_update():
                if slots := list(future_slots.filter(standing_agent=schedule.standing_agent_id).order_by("at")):
                    _rewind_schedule(schedule, slots, now)


def _rewind_schedule(schedule: Schedule, future_slots: list[Slot], now: datetime) -> None:
    Slot.objects.filter(pk__in=[slot.pk for slot in future_slots]).delete()
    Run.objects.filter(pk__in=[slot.run_id for slot in future_slots if slot.run_id]).update(scheduled_for=None)
    if schedule.last_run_id:
        Run.objects.filter(pk=schedule.last_run_id, due_at__gt=now).update(due_at=now)
    if schedule.next_fire_at:
        # The timing may have changed after the jump. It then has no slot before that change.
        after = max(min(future_slots[0].at - MINUTE, now), min(schedule.changed_at or now, now))
        last_kept_at = Slot.objects.filter(standing_agent=schedule.standing_agent_id).aggregate(at=Max("last_at"))["at"]
        schedule.next_fire_at = schedule.timing.get_next_fire(max(after, last_kept_at or after))
    early_run_count = sum(slot.outcome == Slot.Outcome.FIRED for slot in future_slots)
    schedule.clock_jump_message = (
        f"A scheduler whose clock was ahead recorded slots up to {future_slots[-1].last_at:{UTC_TIME_FORMAT}} and "
        f"started {early_run_count or 'no'} run{'' if early_run_count == 1 else 's'} early. "
        "Those slots are due again at their real times. Check the clock of each host."
    )
    schedule.missed_slots_message, schedule.review_at = "", now
    schedule.save()


def _fire_schedule(schedule: Schedule, standing_agent: StandingAgent, *, has_open_run: bool) -> None:
    assert schedule.next_fire_at is not None
    now = timezone.now()
    latest = schedule.next_fire_at + (_get_slot_bits(schedule, schedule.next_fire_at, now).bit_length() - 1) * MINUTE
    if not has_open_run:
        schedule.missed_slots_message = ""
    # A host whose clock is still ahead must not start another run each time that the schedule is rewound.
    if now - (schedule.next_fire_at if schedule.clock_jump_message else latest) >= CATCH_UP_PERIOD:
        record_missed_slots(schedule, now)
    else:
        record_missed_slots(schedule, latest - MINUTE, catch_up_slot=None if has_open_run else latest)
        slot = Slot(standing_agent=standing_agent, at=latest, last_at=latest, outcome=Slot.Outcome.SKIPPED)
        if not has_open_run:
            slot.outcome, schedule.clock_jump_message = Slot.Outcome.FIRED, ""
            slot.run = schedule.last_run = start_run(standing_agent.build_run(scheduled_for=latest))
        slot.save()
    schedule.next_fire_at, schedule.review_at = schedule.timing.get_next_fire(now), now
    schedule.save(update_fields=["next_fire_at", "last_run", "missed_slots_message", "clock_jump_message", "review_at"])


def _get_slot_bits(schedule: Schedule, first: datetime, until: datetime) -> int:
    """Return a bitset of slots, one bit per minute from `first`. Bit 0 is always set: `first` was displayed as due."""
    return 1 if until - first < MINUTE or schedule.timing.error else 1 | schedule.timing.get_fire_bits(first, until)


def _get_open_run_ids(schedules: list[Schedule]) -> set[object]:
    last = Run.objects.filter(
        pk__in=[schedule.last_run_id for schedule in schedules if schedule.last_run_id], status__in=OPEN_RUN_STATUSES
    )
    return set(last.values_list("pk", flat=True))
