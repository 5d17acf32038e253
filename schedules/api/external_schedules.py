from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from schedules.external import actions
from schedules.external.check_ins import build_check_in_url
from schedules.external.definitions import ExternalScheduleDefinition, serialize_external_schedule
from schedules.external.evidence import load_evidence
from schedules.external.permissions import (
    MANAGER_ROLES,
    get_visible_external_schedule,
    get_visible_external_schedules,
)
from schedules.external.reconciliation import build_corrections
from schedules.external.scans import ScanOutcome, ScanReport, record_scan
from schedules.findings import refresh_findings_for_page
from schedules.models import ExternalRun, ExternalSchedule

router = Router(tags=["external schedules"])

MAX_PAGE_SIZE = 200  # each item adds a condition to the query for recent runs


class SchedulerEntryOut(Schema):
    source: str
    scheduler: str
    cron: str
    timezone: str
    suspended: bool
    location: str
    scanned_at: datetime
    removed_at: datetime | None


class CorrectionOut(Schema):
    location: str
    current: str
    replacement: str = Field(description="Empty if the entry is to be deleted.")
    note: str


class ExternalScheduleOut(Schema):
    code: str
    name: str
    description: str
    schedule: str = Field(description="The declared cron expression.")
    timezone: str
    grace: str
    max_runtime: str | None
    source: str
    check_in_url: str | None = Field(description="null unless the token's member is an operator or an admin.")
    last_check_in_at: datetime | None
    next_fire_at: datetime | None = Field(description="By the observed, the scheduled or else the declared time.")
    mismatch: bool
    entries: list[SchedulerEntryOut]
    observed_offset_seconds: int | None = Field(description="From the scheduled time, or else the declared one.")
    observed_timezone: str | None
    corrections: list[CorrectionOut] = Field(description="Edits after which the scheduler fires as declared.")


class ExternalRunOut(Schema):
    run_id: UUID | None
    started_at: datetime | None
    finished_at: datetime | None
    exit_status: int | None
    declared_tools: list[str] | None
    called_tools: list[str] | None

    @staticmethod
    def resolve_started_at(run: ExternalRun) -> datetime | None:
        return run.at if run.has_start else None


class ScanOut(Schema):
    matched: list[str]
    undeclared: list[str] = Field(description="Codes that no external schedule has. Their entries are stored too.")
    errors: list[str] = Field(description="One for each entry that was skipped.")


class ExternalReconcileIn(Schema):
    keep: Literal["scheduler"] = Field(description="To keep the declared time, apply `corrections` and scan again.")


@router.get("external-schedules", auth=RoleTokenAuth("user"), response=PageOut[ExternalScheduleOut])
def list_external_schedules(request: TokenRequest, paging: Query[PaginationParams]) -> dict[str, Any]:
    refresh_findings_for_page(request.org)
    schedules = get_visible_external_schedules(request.member)
    page = paginate_queryset(schedules, "code", paging.after, min(paging.limit, MAX_PAGE_SIZE))
    return {"items": _serialize_schedules(request, page.items), "next": page.next}


@router.post("external-schedules", auth=RoleTokenAuth(*MANAGER_ROLES), response={201: ExternalScheduleOut})
def create_external_schedule(request: TokenRequest, body: ExternalScheduleDefinition) -> Status[dict[str, Any]]:
    return Status(201, _serialize_schedules(request, [actions.create_external_schedule(body, by=request.member)])[0])


@router.post("external-schedules/scans", auth=RoleTokenAuth(*MANAGER_ROLES), response=ScanOut)
def report_scan(request: TokenRequest, body: ScanReport) -> ScanOutcome:
    return record_scan(body, by=request.member)


@router.get("external-schedules/{code}", auth=RoleTokenAuth("user"), response=ExternalScheduleOut)
def get_external_schedule(request: TokenRequest, code: str) -> dict[str, Any]:
    refresh_findings_for_page(request.org)
    return _serialize_schedules(request, [get_visible_external_schedule(request.member, code)])[0]


@router.put("external-schedules/{code}", auth=RoleTokenAuth(*MANAGER_ROLES), response=ExternalScheduleOut)
def edit_external_schedule(request: TokenRequest, code: str, body: ExternalScheduleDefinition) -> dict[str, Any]:
    schedule = get_visible_external_schedule(request.member, code)
    actions.update_external_schedule(schedule, body, by=request.member)
    return _serialize_schedules(request, [schedule])[0]


@router.delete("external-schedules/{code}", auth=RoleTokenAuth(*MANAGER_ROLES), response={204: None})
def remove_external_schedule(request: TokenRequest, code: str) -> Status[None]:
    actions.remove_external_schedule(get_visible_external_schedule(request.member, code), by=request.member)
    return Status(204, None)


@router.post("external-schedules/{code}/reconcile", auth=RoleTokenAuth(*MANAGER_ROLES), response=ExternalScheduleOut)
def reconcile_external_schedule(request: TokenRequest, code: str, body: ExternalReconcileIn) -> dict[str, Any]:
    refresh_findings_for_page(request.org)
    schedule = get_visible_external_schedule(request.member, code)
    actions.declare_effective_schedule(schedule, by=request.member)
    return _serialize_schedules(request, [schedule])[0]


@router.post("external-schedules/{code}/rotate-url", auth=RoleTokenAuth(*MANAGER_ROLES), response=ExternalScheduleOut)
def rotate_check_in_url(request: TokenRequest, code: str) -> dict[str, Any]:
    actions.rotate_check_in_url(schedule := get_visible_external_schedule(request.member, code), by=request.member)
    return _serialize_schedules(request, [schedule])[0]


@router.delete("external-schedules/{code}/entries", auth=RoleTokenAuth(*MANAGER_ROLES), response={204: None})
def clear_scheduler_entries(request: TokenRequest, code: str) -> Status[None]:
    actions.clear_scheduler_entries(get_visible_external_schedule(request.member, code), by=request.member)
    return Status(204, None)


@router.get("external-schedules/{code}/runs", auth=RoleTokenAuth("user"), response=PageOut[ExternalRunOut])
def list_external_runs(request: TokenRequest, code: str, paging: Query[PaginationParams]) -> Page[ExternalRun]:
    runs = get_visible_external_schedule(request.member, code).runs.all()
    return paginate_queryset(runs, "-id", paging.after, paging.limit)


def _serialize_schedules(request: TokenRequest, schedules: Sequence[ExternalSchedule]) -> list[dict[str, Any]]:
    can_manage = request.member.has_role(*MANAGER_ROLES)
    return [
        serialize_external_schedule(evidence.schedule)
        | {
            "source": evidence.schedule.source,
            "check_in_url": build_check_in_url(evidence.schedule) if can_manage else None,
            "last_check_in_at": evidence.schedule.last_check_in_at,
            "next_fire_at": evidence.next_fire_at,
            "mismatch": evidence.mismatch,
            "entries": evidence.entries,
            "observed_offset_seconds": evidence.offset and int(evidence.offset.duration.total_seconds()),
            "observed_timezone": evidence.schedule.observed_timezone or None,
            "corrections": build_corrections(evidence),
        }
        for evidence in load_evidence(schedules, 1)
    ]
