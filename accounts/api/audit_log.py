from datetime import datetime
from typing import Any

from django.http import StreamingHttpResponse
from ninja import Query, Router, Schema

from accounts.audit_search import EventFilter, export_events, search_events
from accounts.exports import DOWNLOAD_OPENAPI_SCHEMA, ExportFormat
from accounts.models import AuditEvent
from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams

router = Router(tags=["audit log"])


class EventOut(Schema):
    id: int
    at: datetime
    action: str
    actor: str
    route: str
    subject_type: str
    subject_id: str
    subject: str
    data: dict[str, Any]


@router.get("audit-log", auth=RoleTokenAuth("admin", "auditor"), response=PageOut[EventOut])
def list_events(
    request: TokenRequest, paging: Query[PaginationParams], filters: Query[EventFilter]
) -> Page[AuditEvent]:
    return search_events(request.org.pk, filters, paging.after, paging.limit)


@router.get("exports/audit-log", auth=RoleTokenAuth("admin", "auditor"), openapi_extra=DOWNLOAD_OPENAPI_SCHEMA)
def export_audit_log(
    request: TokenRequest, filters: Query[EventFilter], format: ExportFormat = "jsonl"
) -> StreamingHttpResponse:
    return export_events(request.member, filters, format)
