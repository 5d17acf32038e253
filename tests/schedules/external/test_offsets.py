"""The offset detector, on simulated months of check-ins that span daylight-saving changes."""

import random
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import pytest

from schedules.cron import MINUTE, CronSchedule
from schedules.external.offsets import Observation, Offset, detect_offset
from schedules.external.timing import CombinedTiming, shift_schedule

pytestmark = pytest.mark.unit

START, END = datetime(2031, 2, 20, tzinfo=UTC), datetime(2031, 11, 20, tzinfo=UTC)
SCHEDULES = [
    CronSchedule("0 13 * * *", "UTC"),
    CronSchedule("30 2 * * *", "Europe/Berlin"),  # skipped in March, repeated in October
    CronSchedule("0 9 * * MON-FRI", "America/New_York"),
    CronSchedule("15 6,18 * * *", "Australia/Sydney"),
    CronSchedule("30 8 * * MON", "Europe/London"),
]


def list_fires(schedule, end=END):
    return list(takewhile(end.__gt__, schedule.iter_fires(START)))


def drop_outages(fires, generator):
    """Remove a few consecutive fires now and then."""
    dropped = {index + step for index in range(len(fires)) if generator.random() < 0.03 for step in range(4)}
    return [fire for index, fire in enumerate(fires) if index not in dropped]


def add_jitter(times, generator, max_seconds):
    return [at + timedelta(seconds=generator.uniform(0, max_seconds)) for at in times]


def replay_check_ins(schedule, times, max_runtime=timedelta(0), **options):
    """Return the detector's result after each check-in."""
    observations, results = [], [None]
    for at in sorted(times):
        observations.append(Observation(at, max_runtime))
        results.append(detect_offset(CombinedTiming((schedule,)), observations, previous=results[-1], **options))
    return results[1:]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize(("jitter_seconds", "scheduler_jitter"), [(3, 0), (90, 0), (1500, 1800)])
def test_jitter_outages_and_manual_runs_open_no_mismatch(schedule, jitter_seconds, scheduler_jitter):
    generator = random.Random(f"{schedule} {jitter_seconds}")
    times = add_jitter(drop_outages(list_fires(schedule), generator), generator, jitter_seconds)
    manual_runs = [START + (END - START) * generator.random() for _ in range(8)]
    retries = [manual_runs[0] + index * 20 * timedelta(seconds=1) for index in range(4)]

    results = replay_check_ins(
        schedule, times + manual_runs + retries, scheduler_jitter=timedelta(seconds=scheduler_jitter)
    )

    assert set(results) == {None}


@pytest.mark.parametrize("schedule", SCHEDULES[:3], ids=str)
def test_wide_jitter_of_an_unscanned_scheduler_is_learned(schedule):
    times = add_jitter(list_fires(schedule), random.Random(str(schedule)), 900)

    assert set(replay_check_ins(schedule, times)[15:]) == {None}


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("minutes", [5, -5, 17, -30, 60, 180])
def test_planted_offset_is_found_on_its_third_fire_and_closes_when_corrected(schedule, minutes):
    generator = random.Random(f"{schedule} {minutes}")
    fires = drop_outages(list_fires(schedule), generator)
    first = generator.randrange(len(fires) - 14)
    fires, first = fires[max(first - 20, 0) : first + 14], min(first, 20)
    times = [fire + minutes * MINUTE * (first <= index < first + 12) for index, fire in enumerate(fires)]

    results = replay_check_ins(schedule, add_jitter(times, generator, 55))

    assert set(results[: first + 2] + results[first + 12 :]) == {None}
    assert {offset and offset.duration for offset in results[first + 2 : first + 12]} == {minutes * MINUTE}


@pytest.mark.parametrize(
    ("declared", "actual_zone"),
    [(SCHEDULES[1], "UTC"), (SCHEDULES[2], "UTC"), (SCHEDULES[0], "America/New_York"), (SCHEDULES[0], "Asia/Kolkata")],
)
def test_wrong_time_zone_is_found_within_three_fires_and_stays_found_across_clock_changes(declared, actual_zone):
    generator = random.Random(actual_zone)
    fires = drop_outages(list_fires(CronSchedule(declared.cron, actual_zone), START + timedelta(days=70)), generator)

    results = replay_check_ins(declared, add_jitter(fires, generator, 55))

    assert None not in results[2:]
    assert (results[2].timezone, results[-1].timezone) == (actual_zone, actual_zone)


def test_wrong_time_zone_is_found_when_its_first_three_fires_span_a_clock_change():
    times = [datetime(2031, 3, day, 13, 0, 2, tzinfo=UTC) for day in (28, 29, 30)]

    results = replay_check_ins(CronSchedule("0 13 * * *", "Europe/Berlin"), times)

    assert results[-1] == Offset(timedelta(hours=2), "UTC")


@pytest.mark.parametrize(("cron", "minutes"), [("*/15 * * * *", 5), ("0 * * * *", 20), ("0 0 1 * *", 5)])
def test_offset_is_found_at_any_frequency(cron, minutes):
    schedule = CronSchedule(cron, "Europe/Berlin")
    times = [fire + minutes * MINUTE for fire in schedule.get_upcoming_fires(START, 3)]

    assert replay_check_ins(schedule, times) == [None, None, Offset(minutes * MINUTE)]


def test_manual_run_neither_hides_nor_clears_an_offset():
    times = [fire + 5 * MINUTE for fire in SCHEDULES[0].get_upcoming_fires(START, 4)]

    results = replay_check_ins(SCHEDULES[0], [*times, times[0] + 217 * MINUTE, times[2] + 93 * MINUTE])

    assert results == [None] * 3 + [Offset(5 * MINUTE)] * 3


def test_runtime_of_a_job_that_reports_only_its_exit_is_not_an_offset():
    exits = [fire + 4 * MINUTE for fire in SCHEDULES[0].get_upcoming_fires(START, 5)]

    assert set(replay_check_ins(SCHEDULES[0], exits, max_runtime=10 * MINUTE)) == {None}


@pytest.mark.parametrize(
    ("cron", "minutes", "expected"),
    [
        ("0 13 * * MON-FRI", 5, "5 13 * * MON-FRI"),
        ("@daily", -30, "30 23 * * *"),
        ("*/20 * * * *", 5, "5,25,45 * * * *"),
        ("0 0 * * MON", -30, None),
        ("0,50 9 * * *", 15, None),
    ],
)
def test_shifted_expression(cron, minutes, expected):
    shifted = shift_schedule(CronSchedule(cron, "UTC"), minutes * MINUTE)

    assert (shifted and shifted.cron) == expected
