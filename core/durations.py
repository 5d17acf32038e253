"""Durations in the notation of the organization file: 90s, 30m, 72h or 7d."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator

DURATION_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_duration(value: object) -> timedelta:
    match = re.fullmatch(r"(\d{1,5})\s*([smhd])", str(value).strip().lower())
    if not match or not int(match[1]):
        raise ValueError(f"{value!r} should be a duration such as 90s, 30m, 72h or 7d")
    return timedelta(**{DURATION_UNITS[match[2]]: int(match[1])})


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]


def format_duration(duration: timedelta) -> str:
    """Format `duration` in the largest unit that divides it exactly."""
    seconds = int(duration.total_seconds())
    unit_seconds, unit = next(
        pair for pair in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")) if seconds % pair[0] == 0
    )
    return f"{seconds // unit_seconds}{unit}"
