"""Detects a steady offset between a schedule and the times at which its job runs. Every function is pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise, takewhile

from schedules.cron import DAY, MINUTE, get_timezones
from schedules.external.timing import CombinedTiming, format_offset, truncate_to_minute

REQUIRED_FIRE_COUNT = 3
MAX_CANDIDATE_RUNS = 6  # leaves room for manual runs among the three fires
MAX_OBSERVATIONS = 40
MAX_OBSERVATION_AGE = 400 * DAY
MAX_OFFSET = 4 * DAY  # covers a wrong day of the week
MAX_CANDIDATE_FIRES = 4  # on each side of a run
EARLY_TOLERANCE = timedelta(seconds=45)
DEFAULT_LATE_TOLERANCE = timedelta(seconds=115)
MIN_SPREAD = timedelta(seconds=100)
MAX_JITTER = timedelta(minutes=30)  # a larger difference between two delays is a manual run or a new offset
CLOCK_SKEW = timedelta(seconds=5)
HOUR = timedelta(hours=1)
# Many zones share an offset, so these are tried first.
COMMON_TIMEZONES = (
    "UTC",
    "America/New_York",
    "America/Chicago",
    "America/Denver",
    "America/Los_Angeles",
    "America/Sao_Paulo",
    "Europe/London",
    "Europe/Berlin",
    "Europe/Athens",
    "Asia/Dubai",
    "Asia/Kolkata",
    "Asia/Shanghai",
    "Asia/Tokyo",
    "Australia/Sydney",
    "Pacific/Auckland",
)


@dataclass(frozen=True)
class Observation:
    at: datetime
    max_runtime: timedelta = timedelta(0)  # set if `at` is an exit, which follows the fire by the job's runtime


@dataclass(frozen=True)
class Offset:
    duration: timedelta
    timezone: str = ""  # a zone in which the same expression gives the observed times

    @property
    def description(self) -> str:
        return format_offset(self.duration) + (f", as if its time zone were {self.timezone}" if self.timezone else "")

    def apply_to(self, timing: CombinedTiming) -> CombinedTiming:
        return timing.replace_timezone(self.timezone) if self.timezone else timing.add_offset(self.duration)


class FireIndex:
    """Looks up the fires around a time between `first` and `last`."""

    def __init__(self, timing: CombinedTiming, first: datetime, last: datetime) -> None:
        self.start = truncate_to_minute(first - MAX_OFFSET)
        self.bits = timing.get_fire_bits(self.start, last + MAX_OFFSET)

    def get_delays(self, at: datetime) -> list[timedelta]:
        """Return `at - fire` for the nearest fires within `MAX_OFFSET`, the smallest magnitude first."""
        radius, window_start = MAX_OFFSET // MINUTE, truncate_to_minute(at) - MAX_OFFSET
        window = self.bits >> (window_start - self.start) // MINUTE & (1 << 2 * radius + 1) - 1
        earlier = window & (1 << radius + 1) - 1
        later, minutes = window ^ earlier, []
        for _ in range(MAX_CANDIDATE_FIRES):
            if earlier:
                minutes.append(earlier.bit_length() - 1)
                earlier ^= 1 << minutes[-1]
            if later:
                minutes.append((later & -later).bit_length() - 1)
                later ^= 1 << minutes[-1]
        return sorted((at - window_start - minute * MINUTE for minute in minutes), key=abs)

    def find_fire(self, observation: Observation, late_tolerance: timedelta) -> datetime | None:
        """Return the fire for which `observation` is on time, or None."""
        limit = max(late_tolerance, observation.max_runtime)
        delays = self.get_delays(observation.at)
        return next((observation.at - delay for delay in delays if -EARLY_TOLERANCE <= delay <= limit), None)


def detect_offset(
    timing: CombinedTiming,
    observations: Sequence[Observation],
    *,
    previous: Offset | None = None,
    scheduler_jitter: timedelta = timedelta(0),
) -> Offset | None:
    """Return the offset that three fires have shown since the last punctual run. `observations` is oldest first.

    `previous` is the result of the last call. It stands until a run is on time or another offset is found, so that a
    manual run does not clear it. `scheduler_jitter` is the delay that the scheduler is known to add at random.
    """
    runs = [run for run in observations[-MAX_OBSERVATIONS:] if observations[-1].at - run.at < MAX_OBSERVATION_AGE]
    if not runs:
        return previous
    index = FireIndex(timing, runs[0].at, runs[-1].at)
    jitter = _estimate_jitter([delays[0] for run in runs if (delays := index.get_delays(run.at))])
    # A known offset is compared with the fixed tolerance: manual runs inflate the estimate, and would clear it.
    tolerance = max(DEFAULT_LATE_TOLERANCE, scheduler_jitter, timedelta(0) if previous else 1.5 * jitter)
    newest_first = reversed(runs[-MAX_CANDIDATE_RUNS:])
    unpunctual = list(takewhile(lambda run: not index.find_fire(run, tolerance), newest_first))
    if not unpunctual:
        return None
    if len(unpunctual) < REQUIRED_FIRE_COUNT:
        return previous
    jitter = max(jitter, scheduler_jitter)
    duration = _find_steady_delay(index, unpunctual, jitter)
    if duration is None or abs(duration) >= HOUR:
        zones = COMMON_TIMEZONES if duration else (*COMMON_TIMEZONES, *get_timezones().values())
        zone_tolerance = max(DEFAULT_LATE_TOLERANCE, min(tolerance, max(scheduler_jitter, 5 * MINUTE)))
        if offset := next(_iter_timezone_offsets(timing, index, unpunctual, zones, zone_tolerance), None):
            return offset
    return Offset(duration) if duration else previous


def _estimate_jitter(delays: Sequence[timedelta]) -> timedelta:
    """Estimate the range of the random delay from consecutive differences, which an offset changes only once."""
    differences = sorted(abs(second - first) for first, second in pairwise(delays) if abs(second - first) < MAX_JITTER)
    if not differences:
        return timedelta(0)
    # The upper quartile of the differences of a uniform delay is half its range. Few samples get the median.
    return 2 * differences[(len(differences) - 1) * (3 if len(differences) > 8 else 2) // 4]


def _find_steady_delay(index: FireIndex, runs: Sequence[Observation], jitter: timedelta) -> timedelta | None:
    """Return the smallest delay of the newest run, `runs[0]`, that runs for enough different fires share."""
    delays_by_run = [(run, index.get_delays(run.at)) for run in runs]
    for candidate in delays_by_run[0][1]:
        max_spread = max(MIN_SPREAD, min(jitter, abs(candidate) / 2, MAX_JITTER))
        delay_by_fire = {
            run.at - delay: delay
            for run, delays in delays_by_run
            for delay in [delay for delay in delays if abs(delay - candidate) <= max_spread][:1]
        }
        if len(delay_by_fire) >= REQUIRED_FIRE_COUNT:
            # Jitter only adds to the offset, so round the smallest delay down to the roundest value within it.
            smallest = min(delay_by_fire.values()) + CLOCK_SKEW
            allowance = max(MINUTE, min(jitter, max_spread))
            rounded = (
                smallest - smallest % unit
                for unit in (HOUR, 15 * MINUTE, 5 * MINUTE, MINUTE)
                if smallest % unit < allowance
            )
            return next(filter(None, rounded), None)
    return None


def _iter_timezone_offsets(
    timing: CombinedTiming, index: FireIndex, runs: Sequence[Observation], zones: Sequence[str], tolerance: timedelta
) -> Iterator[Offset]:
    """Yield an offset for each of `zones` that explains `runs`. Its duration changes with daylight saving time."""
    for zone in zones:
        candidate = timing.replace_timezone(zone)
        latest = runs[0]
        fire = candidate.get_next_fire(latest.at - max(tolerance, latest.max_runtime))
        if fire is None or fire > latest.at + EARLY_TOLERANCE:
            continue
        zone_index = FireIndex(candidate, runs[-1].at, latest.at)
        fires = {zone_index.find_fire(run, tolerance) for run in runs} - {None}
        if len(fires) >= REQUIRED_FIRE_COUNT and (delays := index.get_delays(latest.at)):
            yield Offset(delays[0] - (latest.at - fire), zone)
