"""The fire times of a job with several scheduler entries or an offset. Every function is pure."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import product

from schedules.cron import DAY, MINUTE, MINUTES_PER_DAY, SHORTHANDS, CronSchedule

COMPARISON_PERIOD = 366 * DAY


@dataclass(frozen=True)
class CombinedTiming:
    """The union of the fires of `schedules`, each moved by `offset`, a whole number of minutes."""

    schedules: tuple[CronSchedule, ...]
    offset: timedelta = timedelta(0)

    @classmethod
    def from_schedules(cls, schedules: Iterable[CronSchedule]) -> "CombinedTiming":
        return cls(tuple(sorted(set(schedules), key=lambda schedule: (schedule.cron, schedule.timezone))))

    @property
    def timezone(self) -> str:
        return next((schedule.timezone for schedule in self.schedules if not schedule.error), "UTC")

    @property
    def description(self) -> str:
        text = "; ".join(f"{schedule.description}, {schedule.timezone}" for schedule in self.schedules)
        return f"{text}, but {format_offset(self.offset)}" if self.offset else text

    @property
    def single_schedule(self) -> CronSchedule | None:
        """The one cron schedule with these fire times, or None."""
        return self.schedules[0] if len(self.schedules) == 1 and not self.offset else None

    def add_offset(self, offset: timedelta) -> "CombinedTiming":
        """Return the moved timing, with the offset written into the expressions if cron can express it."""
        shifted = [shift_schedule(schedule, offset) for schedule in self.schedules]
        if None in shifted:
            return CombinedTiming(self.schedules, offset)
        return self.from_schedules(filter(None, shifted))

    def replace_timezone(self, timezone: str) -> "CombinedTiming":
        return self.from_schedules(CronSchedule(schedule.cron, timezone) for schedule in self.schedules)

    def get_upcoming_fires(self, after: datetime, count: int = 6) -> list[datetime]:
        fires = {
            fire for schedule in self.schedules for fire in schedule.get_upcoming_fires(after - self.offset, count)
        }
        return [fire + self.offset for fire in sorted(fires)[:count]]

    def get_next_fire(self, after: datetime) -> datetime | None:
        return next(iter(self.get_upcoming_fires(after, 1)), None)

    def get_fire_bits(self, first: datetime, last: datetime) -> int:
        """Like `CronSchedule.get_fire_bits`."""
        bits = 0
        for schedule in self.schedules:
            if not schedule.error:
                bits |= schedule.get_fire_bits(first - self.offset, last - self.offset)
        return bits

    def agrees_with(self, other: "CombinedTiming", now: datetime) -> bool:
        if self == other:
            return True
        if self.single_schedule and other.single_schedule:
            return self.single_schedule.agrees_with(other.single_schedule, now)
        end = now + COMPARISON_PERIOD
        return self.get_upcoming_fires(now) == other.get_upcoming_fires(now) and (
            self.get_fire_bits(now, end) == other.get_fire_bits(now, end)
        )


def truncate_to_minute(at: datetime) -> datetime:
    return at.astimezone(UTC).replace(second=0, microsecond=0)


def expand_shorthand(cron: str) -> str:
    return SHORTHANDS.get(cron.lower(), cron)


def format_offset(offset: timedelta) -> str:
    """Return text such as "5 minutes late" or "1 hour 30 minutes early"."""
    hours, minutes = divmod(abs(offset) // MINUTE, 60)
    parts = [f"{count} {unit}{'s' * (count != 1)}" for count, unit in ((hours, "hour"), (minutes, "minute")) if count]
    return f"{' '.join(parts)} {'late' if offset > timedelta(0) else 'early'}"


def shift_schedule(schedule: CronSchedule, offset: timedelta) -> CronSchedule | None:
    """Return the schedule that fires `offset` later, or None if changing its minute and hour fields cannot do that."""
    if schedule.error:
        return None
    minute_field, hour_field, *day_fields = expand_shorthand(schedule.cron).split()
    midnight = datetime(2000, 1, 1, tzinfo=UTC)
    bits = CronSchedule(f"{minute_field} {hour_field} * * *", "UTC").get_fire_bits(midnight, midnight + DAY - MINUTE)
    times = [minute + offset // MINUTE for minute in range(MINUTES_PER_DAY) if bits >> minute & 1]
    if day_fields != ["*"] * 3 and not all(0 <= minute < MINUTES_PER_DAY for minute in times):
        return None
    pairs = {divmod(minute % MINUTES_PER_DAY, 60) for minute in times}
    hours, minutes = ({pair[index] for pair in pairs} for index in (0, 1))
    if pairs != set(product(hours, minutes)):
        return None
    fields = [
        "*" if len(values) == value_count else ",".join(map(str, sorted(values)))
        for values, value_count in ((minutes, 60), (hours, 24))
    ]
    shifted = CronSchedule(" ".join([*fields, *day_fields]), schedule.timezone)
    return None if shifted.error else shifted
