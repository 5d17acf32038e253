"""The pages of one external schedule. The list and the timeline are in `schedules.views.standing_agents`."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from core.forms import catch_form_errors, check_form_not_stale
from schedules.cron import get_timezones
from schedules.external import actions
from schedules.external.check_ins import build_check_in_url
from schedules.external.definitions import serialize_external_schedule
from schedules.external.evidence import load_evidence
from schedules.external.finding_detection import get_declared_tools
from schedules.external.forms import ExternalScheduleForm
from schedules.external.overview import ExternalScheduleRow, build_external_rows
from schedules.external.permissions import MANAGER_ROLES, get_visible_external_schedule
from schedules.external.reconciliation import build_corrections, get_declarable_schedule
from schedules.findings import refresh_findings_for_page
from schedules.overview import compare_upcoming_fires
from schedules.schedule_updates import format_timing_yaml
from schedules.scheduler import get_silence_start
from schedules.views.editor import build_schedule_explanation

RECENT_RUN_COUNT = 20


@require_roles("user")
def show_external_schedule(request: MemberRequest, code: str) -> HttpResponse:
    row = _load_row(request, code)
    evidence, can_manage = row.evidence, request.member.has_role(*MANAGER_ROLES)
    return _render_page(
        request,
        "external_schedule",
        row,
        times=[] if evidence.is_stopped else evidence.effective.get_upcoming_fires(evidence.now, 3),
        check_in_url=build_check_in_url(evidence.schedule) if can_manage else "",
        definition=serialize_external_schedule(evidence.schedule),
        declared_tools=get_declared_tools(evidence),
    )


@require_roles("user")
def show_reconciliation(request: MemberRequest, code: str) -> HttpResponse:
    row = _load_row(request, code)
    evidence = row.evidence
    if not evidence.mismatch:
        return redirect(evidence.schedule)
    declarable = get_declarable_schedule(evidence)
    return _render_page(
        request,
        "reconcile_external",
        row,
        corrections=build_corrections(evidence),
        file_lines=declarable and format_timing_yaml(declarable),
        **compare_upcoming_fires(evidence.effective, evidence.declared, timezone.now()),
    )


@require_roles(*MANAGER_ROLES)
def add_external_schedule(request: MemberRequest) -> HttpResponse:
    defaults = {"code": "", "schedule": "0 2 * * *", "timezone": timezone.get_current_timezone_name(), "grace": "10m"}
    initial = {name: request.GET.get(name, value) for name, value in defaults.items()}
    form = ExternalScheduleForm(request.POST) if request.method == "POST" else ExternalScheduleForm(initial=initial)
    if form.is_valid():
        with catch_form_errors(form):
            return redirect(actions.create_external_schedule(form.definition, by=request.member))
    return _render_form(request, form)


@require_roles(*MANAGER_ROLES)
@with_organization_lock
def edit_external_schedule(request: MemberRequest, code: str) -> HttpResponse:
    schedule = get_visible_external_schedule(request.member, code)
    form = ExternalScheduleForm(request.POST or None, initial=serialize_external_schedule(schedule), editing=True)
    if form.is_valid():
        actions.update_external_schedule(schedule, form.definition, by=request.member)
        messages.success(request, f"{schedule.name} is saved.")
        return redirect(schedule)
    return _render_form(request, form, schedule=schedule)


@require_roles(*MANAGER_ROLES)
@require_POST
@with_organization_lock
def declare_effective_schedule(request: MemberRequest, code: str) -> HttpResponse:
    schedule = get_visible_external_schedule(request.member, code)
    (evidence,) = load_evidence([schedule])
    check_form_not_stale(request.POST, f"the schedule of {schedule.name}", evidence.effective, evidence.declared)
    actions.declare_effective_schedule(schedule, by=request.member)
    messages.success(request, f"{schedule.name} now declares the time that fires.")
    return redirect(schedule)


@require_roles(*MANAGER_ROLES)
@require_POST
def rotate_check_in_url(request: MemberRequest, code: str) -> HttpResponse:
    actions.rotate_check_in_url(schedule := get_visible_external_schedule(request.member, code), by=request.member)
    messages.success(request, f"{schedule.name} has a new check-in URL. The old one no longer works.")
    return redirect(schedule)


@require_roles(*MANAGER_ROLES)
@require_POST
def clear_scheduler_entries(request: MemberRequest, code: str) -> HttpResponse:
    actions.clear_scheduler_entries(schedule := get_visible_external_schedule(request.member, code), by=request.member)
    messages.success(request, f"The entries of {schedule.name} are cleared. The next scan restores those that exist.")
    return redirect(schedule)


@require_roles(*MANAGER_ROLES)
@require_POST
def remove_external_schedule(request: MemberRequest, code: str) -> HttpResponse:
    schedule = get_visible_external_schedule(request.member, code)
    actions.remove_external_schedule(schedule, by=request.member)
    messages.success(request, f"{schedule.name} is removed. Its scheduler is unchanged.")
    return redirect("standing_agents")


def _load_row(request: MemberRequest, code: str) -> ExternalScheduleRow:
    refresh_findings_for_page(request.org)
    return build_external_rows([get_visible_external_schedule(request.member, code)], RECENT_RUN_COUNT)[0]


def _render_page(request: MemberRequest, template_name: str, row: ExternalScheduleRow, **context: Any) -> HttpResponse:
    context |= {
        "row": row,
        "evidence": row.evidence,
        "schedule": row.evidence.schedule,
        "can_manage": request.member.has_role(*MANAGER_ROLES),
        "silent_since": get_silence_start(),
    }
    return render(request, f"schedules/{template_name}.html", context)


def _render_form(request: MemberRequest, form: ExternalScheduleForm, **context: Any) -> HttpResponse:
    context |= {"form": form, "zones": get_timezones().values(), **build_schedule_explanation(form)}
    return render(request, "schedules/external_form.html", context)
