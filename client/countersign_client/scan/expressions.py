"""Translate each scheduler's cron dialect to five fields with cronsim's semantics."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from countersign_client.scan.report import ScanError

MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
TERM_PATTERN = re.compile(r"(?:\*|(?P<start>\w{1,9})(?:-(?P<end>\w{1,9}))?)(?:/(?P<step>\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class Dialect:
    name: str
    has_macros: bool
    has_question_mark: bool
    has_open_steps: bool  # 5/15 means 5-59/15.
    max_weekday: int
    # Both day fields must match if one is a wildcard, and either may match otherwise. Schedulers disagree on */2.
    stepped_star_is_wildcard: bool


CRON = Dialect(
    "cron", has_macros=True, has_question_mark=False, has_open_steps=False, max_weekday=7, stepped_star_is_wildcard=True
)
KUBERNETES = Dialect(
    "Kubernetes",
    has_macros=True,
    has_question_mark=True,
    has_open_steps=True,
    max_weekday=6,
    stepped_star_is_wildcard=False,
)
GITHUB_ACTIONS = Dialect(
    "GitHub Actions",
    has_macros=False,
    has_question_mark=False,
    has_open_steps=True,
    max_weekday=6,
    stepped_star_is_wildcard=False,
)


@dataclass(frozen=True)
class CronField:
    name: str
    minimum: int
    maximum: int
    value_names: str = ""


def normalize_expression(expression: str, dialect: Dialect) -> str:
    parts = expression.split()
    if parts and parts[0].startswith("@"):
        if not dialect.has_macros:
            raise ScanError(f"{dialect.name} does not support macros such as {parts[0]}")
        if len(parts) > 1 or parts[0] not in MACROS:
            raise ScanError(f"{parts[0]} has no five-field equivalent; supported macros: {', '.join(MACROS)}")
        return MACROS[parts[0]]
    if len(parts) != 5:
        raise ScanError(f"the schedule has {len(parts)} fields, expected 5")
    fields = (
        CronField("minute", 0, 59),
        CronField("hour", 0, 23),
        CronField("day-of-month", 1, 31),
        CronField("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
        CronField("day-of-week", 0, dialect.max_weekday, "sun mon tue wed thu fri sat"),
    )
    minute, hour, day, month, weekday = (
        _normalize_field(part, field, dialect) for part, field in zip(parts, fields, strict=True)
    )
    if not dialect.stepped_star_is_wildcard and "*" not in (day, weekday):
        day, weekday = day.replace("*", "1-31"), weekday.replace("*", "0-6")
    schedule = f"{minute} {hour} {day} {month} {weekday}"
    try:
        CronSim(schedule, datetime.now(UTC))
    except CronSimError:
        raise ScanError(f"day-of-month {day} never occurs in month {month}") from None
    return schedule


def _normalize_field(text: str, field: CronField, dialect: Dialect) -> str:
    terms = [_normalize_term(term, field, dialect) for term in text.split(",")]
    if not dialect.stepped_star_is_wildcard and {"*", "*/1"} & set(terms):
        return "*"
    return ",".join(terms)


def _normalize_term(term: str, field: CronField, dialect: Dialect) -> str:
    if "~" in term and dialect is CRON:
        raise ScanError(f"{field.name} {term!r} is random, so it has no five-field equivalent")
    match = TERM_PATTERN.fullmatch(term.replace("?", "*") if dialect.has_question_mark else term)
    if not match:
        raise ScanError(f"{field.name} {term[:20]!r} is not valid in {dialect.name}")
    step = f"/{int(match['step'])}" if match["step"] else ""
    if step == "/0":
        raise ScanError(f"{field.name} {term!r} has a step of 0")
    if not match["start"]:
        return f"*{step}"
    start = _parse_value(match["start"], field)
    if not match["end"] and not step:
        return str(start)
    if not match["end"] and not dialect.has_open_steps:
        raise ScanError(f"{field.name} {term!r} needs a range in {dialect.name}: {start}-{field.maximum}{step}")
    end = _parse_value(match["end"], field) if match["end"] else field.maximum
    if end < start:
        raise ScanError(f"{field.name} range {term!r} ends before it starts")
    return f"{start}-{end}{step}"


def _parse_value(text: str, field: CronField) -> int:
    if text.lower() in (names := field.value_names.split()):
        return names.index(text.lower()) + field.minimum
    if not text.isdigit() or not field.minimum <= int(text) <= field.maximum:
        alternative = " or a three-letter name" if names else ""
        raise ScanError(f"{field.name} {text!r} must be {field.minimum}-{field.maximum}{alternative}")
    return int(text)
