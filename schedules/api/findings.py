from datetime import date, datetime

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema

from accounts.actions.members import get_active_member
from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from schedules import findings
from schedules.findings import refresh_findings
from schedules.models import Finding
from schedules.permissions import OVERSIGHT_ROLES, get_visible_findings

router = Router(tags=["standing agents"])


class FindingOut(Schema):
    id: int
    kind: str
    subject: str
    standing_agent: str | None = Field(None, validation_alias="standing_agent.code")
    external_schedule: str | None = Field(None, validation_alias="external_schedule.code")
    detail: str
    owner: str | None = Field(None, validation_alias="owner.name")
    opened_at: datetime
    snoozed_until: datetime | None


class SnoozeIn(Schema):
    until: date | None = Field(description="null ends the snooze.")


class OwnerIn(Schema):
    owner: str | None = Field(pattern=r"^[^\x00]*$", description="An email address, or null for the operators.")


@router.get("findings", auth=RoleTokenAuth(*OVERSIGHT_ROLES), response=PageOut[FindingOut])
def list_findings(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Finding]:
    refresh_findings(request.org)
    return paginate_queryset(get_visible_findings(request.member).filter_open(), "id", paging.after, paging.limit)


@router.get("findings/{int:finding_id}", auth=RoleTokenAuth("user"), response=FindingOut)
def get_finding(request: TokenRequest, finding_id: int) -> Finding:
    return get_object_or_404(get_visible_findings(request.member), pk=finding_id)


@router.post("findings/{int:finding_id}/snooze", auth=RoleTokenAuth("user"), response=FindingOut)
def snooze_finding(request: TokenRequest, finding_id: int, body: SnoozeIn) -> Finding:
    finding = get_object_or_404(get_visible_findings(request.member), pk=finding_id)
    findings.snooze_finding(finding, body.until, by=request.member)
    return finding


@router.put("findings/{int:finding_id}/owner", auth=RoleTokenAuth("user"), response=FindingOut)
def assign_finding(request: TokenRequest, finding_id: int, body: OwnerIn) -> Finding:
    finding = get_object_or_404(get_visible_findings(request.member), pk=finding_id)
    findings.assign_finding(
        finding, get_active_member(request.org, body.owner) if body.owner else None, by=request.member
    )
    return finding
