"""Check-in URLs, and the runs that their requests describe."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from django.utils.crypto import constant_time_compare

from core.exceptions import UserFacingError
from core.fields import sanitize_text
from core.organization_urls import reverse_unprefixed
from schedules.external.timing import truncate_to_minute
from schedules.models import ExternalRun, ExternalSchedule

MAX_CHECK_INS_PER_MINUTE = 60
MAX_STORED_RUNS = 2000  # more than a day of a job that fires every minute
MAX_TOOL_COUNT = 1000
MAX_TOOL_NAME_LENGTH = 200
TOOL_KEYS = ("declared_tools", "called_tools")
EXIT_STATUS_BY_SUFFIX = {"": 0, "fail": 1, "start": None, "log": None}


class CheckInRateLimitError(UserFacingError):
    status = 429
    code = "check_in_rate_limited"


class InvalidCheckInError(UserFacingError):
    status = 400
    code = "invalid_check_in"


@dataclass(frozen=True)
class CheckIn:
    is_start: bool
    exit_status: int | None  # None for a start, and for a log line
    run_id: UUID | None
    tools: dict[str, list[str]]  # by the keys of `TOOL_KEYS` that the body has


def build_check_in_url(schedule: ExternalSchedule) -> str:
    return settings.URL + reverse_unprefixed("check_in", f"{schedule.pk}-{schedule.check_in_secret}")


def find_schedule_by_token(token: str) -> ExternalSchedule | None:
    match = re.fullmatch(r"([0-9]{1,18})-([0-9a-f]+)", token)
    schedule = ExternalSchedule.objects.filter(pk=match[1], active=True).first() if match else None
    return schedule if match and schedule and constant_time_compare(schedule.check_in_secret, match[2]) else None


def parse_check_in(suffix: str, run_id: str, body: bytes) -> CheckIn:
    if suffix not in EXIT_STATUS_BY_SUFFIX and not (re.fullmatch(r"[0-9]{1,3}", suffix) and int(suffix) <= 255):
        raise InvalidCheckInError(f"The suffix {suffix[:20]!r} must be start, fail, log or an exit status, 0 to 255.")
    try:
        parsed_run_id = UUID(run_id) if run_id else None
    except ValueError:
        raise InvalidCheckInError(f"rid={run_id[:40]!r} must be a UUID.") from None
    exit_status = int(suffix) if suffix.isdigit() else EXIT_STATUS_BY_SUFFIX[suffix]
    return CheckIn(suffix == "start", exit_status, parsed_run_id, _parse_tools(body))


def record_check_in(schedule: ExternalSchedule, check_in: CheckIn) -> None:
    """Add `check_in` to its run. Repeating a check-in that has a `run_id` has no effect."""
    _count_check_in(schedule, timezone.now())  # a flood is refused before it takes a lock
    if not check_in.is_start and check_in.exit_status is None:
        return
    with transaction.atomic():
        locked = ExternalSchedule.objects.select_for_update().filter(pk=schedule.pk).first()
        if locked is None:
            return
        now = timezone.now()
        locked.check_in_count, locked.last_check_in_at, locked.review_at = _count_check_in(locked, now), now, now
        locked.save(update_fields=["check_in_count", "last_check_in_at", "review_at"])
        run = _find_run(locked, check_in)
        if run and (check_in.is_start or run.finished_at):
            return
        if run is None:
            oldest_ids = locked.runs.order_by("-at").values("pk")[MAX_STORED_RUNS - 1 :]
            ExternalRun.objects.filter(pk__in=oldest_ids).delete()
            run = ExternalRun(external_schedule=locked, run_id=check_in.run_id, at=now, has_start=check_in.is_start)
        if not check_in.is_start:
            run.finished_at, run.exit_status = now, check_in.exit_status
        for key, names in check_in.tools.items():
            setattr(run, key, names)
        run.save()


def _count_check_in(schedule: ExternalSchedule, now: datetime) -> int:
    """Return the number of check-ins in this minute, including a new one. Raise if that exceeds the limit."""
    is_same_minute = schedule.last_check_in_at and truncate_to_minute(schedule.last_check_in_at) == truncate_to_minute(
        now
    )
    count = schedule.check_in_count + 1 if is_same_minute else 1
    if count > MAX_CHECK_INS_PER_MINUTE:
        raise CheckInRateLimitError(f"{schedule} accepts at most {MAX_CHECK_INS_PER_MINUTE} check-ins a minute.")
    return count


def _find_run(schedule: ExternalSchedule, check_in: CheckIn) -> ExternalRun | None:
    if check_in.run_id:
        return schedule.runs.filter(run_id=check_in.run_id).first()
    if check_in.is_start:
        return None
    latest = schedule.runs.filter(run_id=None).order_by("-at", "-id").first()
    return latest if latest and not latest.finished_at else None


def _parse_tools(body: bytes) -> dict[str, list[str]]:
    """Any body but a JSON object is ignored, because wrappers written for Healthchecks send the job's output."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    tools = {}
    for key in TOOL_KEYS:
        names = document.get(key) if isinstance(document, dict) else None
        if names is None:
            continue
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InvalidCheckInError(f"{key} must be a list of tool names.")
        tools[key] = list(dict.fromkeys(sanitize_text(name, MAX_TOOL_NAME_LENGTH) for name in names))
        if len(tools[key]) > MAX_TOOL_COUNT:
            raise InvalidCheckInError(f"{key} has {len(tools[key]):,} names. The limit is {MAX_TOOL_COUNT:,}.")
    return tools
