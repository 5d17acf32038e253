"""The audit log, and its export."""

import json
from typing import Any

from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render

from accounts.audit_search import EventFilter, export_events, search_events
from accounts.exports import ExportFormat
from accounts.models import AuditEvent
from accounts.permissions import MemberRequest, require_roles
from core.exceptions import UserFacingError
from core.queries import get_distinct_values


@require_roles("admin", "auditor")
def show_audit_log(request: MemberRequest) -> HttpResponse:
    context: dict[str, Any] = {"actions": get_distinct_values(AuditEvent, "action", request.org.pk)}
    try:
        page = search_events(request.org.pk, EventFilter.from_query(request.GET), request.GET.get("after", ""), 50)
        context |= {"page": page, "rows": [(event, _build_event_details(event)) for event in page.items]}
    except UserFacingError as error:
        context["error"] = error
    return render(request, "accounts/audit_log.html", context)


@require_roles("admin", "auditor")
def export_audit_log(request: MemberRequest, format: ExportFormat) -> HttpResponseBase:
    return export_events(request.member, EventFilter.from_query(request.GET), format)


def _build_event_details(event: AuditEvent) -> list[dict[str, str]]:
    data = dict(event.data)
    changes = data.pop("changes") if isinstance(data.get("changes"), dict) else {}
    return [
        *(
            {"name": name, "before": _truncate_value(before), "after": _truncate_value(after)}
            for name, (before, after) in changes.items()
        ),
        *(
            {"name": name, "value": _truncate_value(value)}
            for name, value in data.items()
            if value not in ("", None, [], {})
        ),
    ]


def _truncate_value(value: Any) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return (text if len(text) <= 300 else f"{text[:300]}…").encode(errors="replace").decode()
