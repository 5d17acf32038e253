"""Synchronizing the external schedules that an organization file declares."""

from collections.abc import Sequence

from core.documents import Document
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet
from schedules.cron import resolve_timezone
from schedules.external.definitions import ExternalScheduleDefinition
from schedules.models import ExternalSchedule


def sync_external_schedules(
    changes: ChangeSet, document: Document, definitions: Sequence[ExternalScheduleDefinition]
) -> None:
    values_by_code = {}
    for index, definition in enumerate(definitions):
        with document.locate_errors("external_schedules", index, "timezone"):
            resolve_timezone(definition.timezone)
        with document.locate_errors("external_schedules", index, "schedule"):
            values_by_code[definition.code] = definition.to_field_values()
    changes.sync_rows(ExternalSchedule.objects.all(), lambda row: row.code, values_by_code, ORGANIZATION_FILE_SOURCE)
