"""The external schedule definition used by the organization file, the form and REST."""

from datetime import timedelta
from typing import Any

from django.utils import timezone as clock
from pydantic import Field

from core.durations import Duration, format_duration
from core.validation import Label, Name, StrictModel, Text
from schedules.cron import CronSchedule
from schedules.models import ExternalSchedule


class ExternalScheduleDefinition(StrictModel):
    code: Name
    name: Label = ""
    description: Text = Field("", max_length=2000)
    schedule: Text
    timezone: Label = "UTC"
    grace: Duration = timedelta(minutes=10)
    max_runtime: Duration | None = None

    def to_field_values(self) -> dict[str, Any]:
        """Return `ExternalSchedule` field values. Raise `UserFacingError` if the schedule or its zone is invalid."""
        timing = CronSchedule.parse(self.schedule, self.timezone, clock.now())
        return self.model_dump(include={"code", "description", "grace", "max_runtime"}) | {
            "name": self.name or self.code,
            "declared_cron": timing.cron,
            "declared_timezone": timing.timezone,
        }


def serialize_external_schedule(schedule: ExternalSchedule) -> dict[str, Any]:
    """Return `schedule` in the format of `ExternalScheduleDefinition`."""
    return {
        "code": schedule.code,
        "name": schedule.name,
        "description": schedule.description,
        "schedule": schedule.declared_cron,
        "timezone": schedule.declared_timezone,
        "grace": format_duration(schedule.grace),
        "max_runtime": schedule.max_runtime and format_duration(schedule.max_runtime),
    }
