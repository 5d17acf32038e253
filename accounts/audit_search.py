"""Search and export of the audit log."""

from datetime import datetime
from operator import attrgetter

from django.db.models import Q
from django.http import StreamingHttpResponse

from accounts import exports
from accounts.exports import ExportFormat, build_table_download
from accounts.models import AuditEvent, Member
from core.date_ranges import DateRangeFilter, FilterText
from core.pagination import InvalidCursorError, Page, fit_limit
from core.queries import filter_by_selectivity

EXPORT_COLUMNS = ("id", "at", "action", "actor", "route", "subject_type", "subject_id", "subject", "data")


class EventFilter(DateRangeFilter):
    action: FilterText = ""
    actor: FilterText = ""
    subject_type: FilterText = ""
    subject_id: FilterText = ""


def search_events(org_id: int, filters: EventFilter, after: str, limit: int) -> Page[AuditEvent]:
    """Return a page of events, newest first. The order is (`at`, `id`), so that a date range is an index range."""
    scope_lookups = {"subject_type": filters.subject_type.lower(), "at__gte": filters.since, "at__lt": filters.until}
    scope = Q(org_id=org_id, **{name: value for name, value in scope_lookups.items() if value})
    indexed_lookups = {"action": filters.action.lower(), "actor": filters.actor.lower()}
    conditions = [Q(subject_id=filters.subject_id)] if filters.subject_id else []
    conditions += [Q(org_id=org_id, **{name: value}) for name, value in indexed_lookups.items() if value]
    if after:
        try:
            at, pk = _parse_cursor(after)
        except (ValueError, OverflowError) as error:
            raise InvalidCursorError(after) from error
        scope &= Q(Q(at__lt=at) | Q(pk__lt=pk), at__lte=at)
    events = filter_by_selectivity(AuditEvent.objects.all(), scope, conditions).order_by("-at", "-id")
    limit = fit_limit(events, limit, ["data"])
    fetched_events = list(events[: limit + 1])
    last_event = fetched_events[limit - 1] if len(fetched_events) > limit else None
    return Page(fetched_events[:limit], f"{last_event.at:%Y%m%dT%H%M%S.%fZ}-{last_event.pk}" if last_event else None)


def export_events(by: Member, filters: EventFilter, format: ExportFormat) -> StreamingHttpResponse:
    def get_page(after: str) -> Page[AuditEvent]:
        return search_events(by.org_id, filters, after, exports.EXPORT_PAGE_SIZE)

    columns = {name: attrgetter(name) for name in EXPORT_COLUMNS}
    return build_table_download("audit-log", format, get_page, columns, filters=filters, by=by)


def _parse_cursor(after: str) -> tuple[datetime, int]:
    at, pk = after.split("-")
    return datetime.strptime(at, "%Y%m%dT%H%M%S.%f%z"), int(pk)
