"""Cron expressions in a time zone. The functions are pure: they take the current time, and return UTC times."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cache, lru_cache
from itertools import islice, takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from core.exceptions import UserFacingError

SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
FIELD_RANGES = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31, L or LW",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or MON-SUN",
}
MAX_EXPRESSION_LENGTH = 200
UTC_TIME_FORMAT = "%d %b %Y %H:%M UTC"  # pages convert times in this format to the viewer's zone
MINUTE, DAY, MINUTES_PER_DAY = timedelta(minutes=1), timedelta(days=1), 1440
COMPARISON_DAYS = 4 * 366  # always includes a 29 February
MAX_CLOCK_CHANGE = timedelta(hours=3)  # the largest offset change of any zone
REFERENCE_TIME = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class CronSchedule:
    cron: str
    timezone: str

    @classmethod
    def parse(cls, cron: str, timezone: str, now: datetime) -> "CronSchedule":
        """Normalize and validate user input. Raise `UserFacingError` naming the invalid part."""
        timing = cls(" ".join(cron.replace("\ufeff", "").split()), resolve_timezone(timezone))
        if timing.error:
            raise UserFacingError(timing.error, code="schedule_invalid")
        if timing.get_next_fire(now) is None:
            raise UserFacingError(f"{timing.cron!r} would never fire.", code="schedule_never_fires")
        return timing

    @property
    def error(self) -> str:
        """Why the schedule is invalid, or "". A stored schedule becomes invalid if tzdata drops its zone."""
        return _get_expression_error(self)

    @property
    def _expression(self) -> str:
        """The expression in cronsim's syntax."""
        expression = SHORTHANDS.get(self.cron.lower(), self.cron).upper().replace("?", "*")
        return re.sub(r"(?<!SUN)-SUN\b", "-7", expression)

    @property
    def description(self) -> str:
        return self.cron if self.error else CronSim(self._expression, REFERENCE_TIME).explain()

    def iter_fires(self, after: datetime) -> Iterator[datetime]:
        if self.error:
            return
        for local in CronSim(self._expression, after.astimezone(ZoneInfo(self.timezone))):
            # When started in the hour repeated at the end of DST, cronsim can return a past time.
            if (fire := local.astimezone(UTC)) > after:
                yield (after := fire)

    def get_next_fire(self, after: datetime) -> datetime | None:
        return next(self.iter_fires(after), None)

    def get_upcoming_fires(self, after: datetime, count: int = 6) -> list[datetime]:
        return list(islice(self.iter_fires(after), count))

    def get_fire_bits(self, first: datetime, last: datetime) -> int:
        """Return a bitset of the fires from `first` to `last` inclusive. Bit n is n minutes after `first`."""
        first, last = (bound.astimezone(UTC).replace(second=0, microsecond=0) for bound in (first, last))
        days = islice(self._iter_day_bits(first.date()), max((last.date() - first.date()).days + 1, 0))
        bits = int.from_bytes(b"".join(day.to_bytes(MINUTES_PER_DAY // 8, "little") for day in days), "little")
        return bits >> (first.hour * 60 + first.minute) & ((1 << max((last - first) // MINUTE + 1, 0)) - 1)

    def agrees_with(self, other: "CronSchedule", now: datetime) -> bool:
        """Return whether both schedules fire at the same times, even if their expressions differ."""
        return self == other or _have_same_fires(self, other, now.astimezone(UTC).date())

    def _iter_day_bits(self, day: date) -> Iterator[int]:
        """Yield a bitset for each UTC day from `day`, one bit per minute.

        Only days with a clock change are iterated.
        """
        zone, parsed = ZoneInfo(self.timezone), CronSim(self._expression, REFERENCE_TIME)
        times = sum(1 << (hour * 60 + minute) for hour in parsed.hours for minute in parsed.minutes)

        def get_local_day_bits(local: date) -> int:
            return times if local.month in parsed.months and parsed.match_day(local) else 0

        start = datetime.combine(day, time(), UTC)
        while True:
            end, before = start + DAY, (start - MAX_CLOCK_CHANGE).astimezone(zone)
            if before.utcoffset() == (end + MAX_CLOCK_CHANGE).astimezone(zone).utcoffset():
                local = start.astimezone(zone)
                two_day_bits = (
                    get_local_day_bits(local.date()) | get_local_day_bits(local.date() + DAY) << MINUTES_PER_DAY
                )
                yield two_day_bits >> (local.hour * 60 + local.minute) & ((1 << MINUTES_PER_DAY) - 1)
            else:
                fires = takewhile(end.__gt__, self.iter_fires(start - MAX_CLOCK_CHANGE))
                yield sum(1 << (fire - start) // MINUTE for fire in fires if fire >= start)
            start = end


def resolve_timezone(name: str) -> str:
    zone = get_timezones().get(name.replace("\ufeff", "").strip().lower().replace(" ", "_"))
    if zone is None:
        raise UserFacingError(
            f"{name[:100]!r} is not a time zone. Use a name such as Europe/Berlin or UTC.", code="timezone_unknown"
        )
    return zone


@cache
def get_timezones() -> dict[str, str]:
    """Map lowercase zone names to canonical ones. "localtime" is excluded because it differs between hosts."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime", "Factory"})}


@lru_cache(maxsize=4096)
def _get_expression_error(timing: CronSchedule) -> str:
    if timing.timezone.lower() not in get_timezones():
        return f"This host does not know the time zone {timing.timezone}."
    if len(timing.cron) > MAX_EXPRESSION_LENGTH:
        return f"A schedule can be at most {MAX_EXPRESSION_LENGTH} characters long."
    parts = timing._expression.split()
    if len(parts) != len(FIELD_RANGES):
        return (
            f"{timing.cron!r} needs five fields: minute, hour, day of month, month and day of week. "
            "A schedule fires at most once a minute."
        )
    for index, (name, values) in enumerate(FIELD_RANGES.items()):
        if not _is_valid_expression(
            " ".join(part if part_index == index else "*" for part_index, part in enumerate(parts))
        ):
            return f"{timing.cron!r} has a bad {name} field, {parts[index]!r}. Use {values}, the lower one first."
    if not _is_valid_expression(timing._expression):
        return f"{timing.cron!r} would never fire: none of its months has that day-of-month."
    return ""


def _is_valid_expression(expression: str) -> bool:
    try:
        CronSim(expression, REFERENCE_TIME).explain()
    except (CronSimError, AssertionError, LookupError, TypeError, ValueError):  # cronsim raises these on some bad input
        return False
    return True


@lru_cache(maxsize=16384)
def _have_same_fires(schedule: CronSchedule, other: CronSchedule, today: date) -> bool:
    # Comparing the next fires rejects most pairs quickly, and covers rare schedules beyond `COMPARISON_DAYS`.
    start = datetime.combine(today, time(), UTC)
    if schedule.error or other.error or schedule.get_upcoming_fires(start) != other.get_upcoming_fires(start):
        return False
    return all(
        a == b
        for a, b in islice(
            zip(schedule._iter_day_bits(today), other._iter_day_bits(today), strict=True), COMPARISON_DAYS
        )
    )
