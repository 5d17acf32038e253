"""The standing agent list, timeline and detail pages, and operator actions."""

import json
from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.db.models import Q, QuerySet
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from core.exceptions import UserFacingError
from core.forms import check_form_not_stale
from core.pagination import Page
from runs.models import FAILED_RUN_STATUSES
from runs.permissions import get_visible_runs
from schedules import schedule_updates, scheduler
from schedules.activation import arm_standing_agent
from schedules.cron import DAY, MINUTE, get_timezones
from schedules.external.overview import build_external_rows, build_external_tracks
from schedules.external.permissions import get_visible_external_schedules
from schedules.external.scans import get_undeclared_entries
from schedules.findings import refresh_findings_for_page
from schedules.forms import TimingForm
from schedules.models import ExternalSchedule, Finding, StandingAgent
from schedules.overview import (
    LARGE_RUN_FIELDS,
    build_past_tracks,
    build_rows,
    build_upcoming_tracks,
    compare_upcoming_fires,
)
from schedules.permissions import (
    OVERSIGHT_ROLES,
    can_edit,
    can_operate,
    can_remove,
    get_armable_standing_agent,
    get_operable_standing_agent,
    get_visible_standing_agent,
    get_visible_standing_agents,
)
from schedules.schedule_updates import (
    change_schedule,
    format_schedule_yaml,
    reconcile_to_declared,
    reconcile_to_scheduled,
)
from schedules.scheduler import get_last_heartbeat, get_silence_start
from schedules.views.editor import build_schedule_explanation

MAX_UNDECLARED_ENTRIES = 20


@require_roles("user")
def list_standing_agents(request: MemberRequest) -> HttpResponse:
    refresh_findings_for_page(request.org)
    page, standing_agents, external_schedules = _paginate_jobs(request, limit=50)
    jobs = [*standing_agents, *external_schedules]
    rows_by_job = dict(zip(jobs, [*build_rows(standing_agents), *build_external_rows(external_schedules)], strict=True))
    undeclared = get_undeclared_entries(request.org.pk).filter(code__icontains=_get_search_text(request))
    if not request.member.has_role(*OVERSIGHT_ROLES) or page.next or request.GET.get("only"):
        undeclared = undeclared.none()
    return _render_page(
        request,
        "standing_agents",
        page=page,
        rows=[rows_by_job[job] for job in page.items],
        undeclared_entries=undeclared.order_by("code", "id")[:MAX_UNDECLARED_ENTRIES],
        undeclared_count=undeclared.count,
    )


@require_roles("user")
def show_timeline(request: MemberRequest) -> HttpResponse:
    page, standing_agents, external_schedules = _paginate_jobs(request, limit=100)
    past = request.GET.get("day") == "last"
    start = timezone.now().replace(second=0, microsecond=0) + MINUTE - (DAY if past else timedelta(0))
    tracks = (build_past_tracks if past else build_upcoming_tracks)(standing_agents, start)
    tracks += build_external_tracks(external_schedules, start, past=past)
    tracks.sort(key=lambda track: page.items.index(track.job))
    local = ((minute, timezone.localtime(start + minute * MINUTE)) for minute in range(30, 1410))
    hours = [(minute / 14.4, f"{at:%H:%M}") for minute, at in local if not at.minute and not at.hour % 3]
    return _render_page(request, "timeline", page=page, tracks=tracks, hours=hours, past=past)


@require_roles("user")
def show_standing_agent(request: MemberRequest, code: str) -> HttpResponse:
    refresh_findings_for_page(request.org)
    standing_agent = get_visible_standing_agent(request.member, code)
    runs = get_visible_runs(request.member).filter(org=request.org, standing_agent=code).defer(*LARGE_RUN_FIELDS)
    schedule = standing_agent.schedule
    return _render_page(
        request,
        "standing_agent",
        standing_agent,
        row=build_rows([standing_agent], slot_count=30)[0],
        times=[schedule.next_fire_at, *schedule.timing.get_upcoming_fires(schedule.next_fire_at, 2)]
        if schedule.next_fire_at and not schedule.timing.error
        else [],
        steps=[(step["tool"], json.dumps(step["arguments"], ensure_ascii=False)) for step in standing_agent.steps],
        runs=runs.order_by("-id")[:10],
    )


@require_roles("user")
def show_reconciliation(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent, now = get_visible_standing_agent(request.member, code), timezone.now()
    if not standing_agent.mismatch:
        return redirect(standing_agent)
    compared_times = compare_upcoming_fires(standing_agent.schedule.timing, standing_agent.declared, now)
    return _render_page(request, "reconcile", standing_agent, **compared_times)


@require_roles("user")
@with_organization_lock
def edit_schedule(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = get_operable_standing_agent(request.member, code)
    initial = {"schedule": standing_agent.schedule.cron, "timezone": standing_agent.schedule.timezone}
    form = TimingForm(request.POST or None, initial=initial)
    if form.is_valid():
        change_schedule(standing_agent, form.timing.cron, form.timing.timezone, by=request.member)
        messages.success(request, f"{standing_agent.name} has its new schedule.")
        return redirect(standing_agent)
    return _render_page(
        request,
        "reschedule",
        standing_agent,
        form=form,
        zones=get_timezones().values(),
        **build_schedule_explanation(form),
    )


@require_roles("user")
@require_POST
@with_organization_lock
def use_declared_schedule(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = _lock_for_reconciling(request, code)
    reconcile_to_declared(standing_agent, by=request.member)
    messages.success(request, f"{standing_agent.name} now fires when it is declared to.")
    return redirect(standing_agent)


@require_roles("user")
@require_POST
@with_organization_lock
def keep_current_schedule(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = _lock_for_reconciling(request, code)
    reconcile_to_scheduled(standing_agent, by=request.member)
    messages.success(request, f"{standing_agent.name} keeps the time that fires.")
    return redirect(standing_agent)


@require_roles("user")
@require_POST
def set_paused(request: MemberRequest, code: str, paused: bool) -> HttpResponse:
    standing_agent = get_operable_standing_agent(request.member, code)
    schedule_updates.set_paused(standing_agent, paused, by=request.member)
    messages.success(request, f"{standing_agent.name} {'is paused' if paused else 'fires again from its next slot'}.")
    return redirect_back(request)


@require_roles("user")
@require_POST
def run_now(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = get_operable_standing_agent(request.member, code)
    run = scheduler.run_now(standing_agent, by=request.member)
    if "stay" not in request.POST:
        return redirect(run)
    messages.success(request, f"A run of {standing_agent.name} has started.")
    return redirect_back(request)


@require_roles("user")
@require_POST
def retry_standing_agent_arming(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = get_armable_standing_agent(request.member, code)
    if not arm_standing_agent(standing_agent, by=request.member):
        raise UserFacingError(f"{standing_agent.name} is still not armed.", code="standing_agent_not_armed")
    messages.success(request, f"{standing_agent.name} is armed.")
    return redirect(standing_agent)


def _lock_for_reconciling(request: MemberRequest, code: str) -> StandingAgent:
    """Lock the standing agent, and refuse the request unless both schedules are those that its page showed."""
    standing_agent = get_operable_standing_agent(request.member, code)
    standing_agent.lock_row()
    standing_agent.schedule.refresh_from_db()
    check_form_not_stale(
        request.POST, f"the schedule of {standing_agent.name}", standing_agent.schedule.timing, standing_agent.declared
    )
    return standing_agent


def _paginate_jobs(request: MemberRequest, limit: int) -> tuple[Page[Any], list[StandingAgent], list[ExternalSchedule]]:
    """Return one page of the standing agents and external schedules together, and the items of each kind."""
    search, after = _get_search_text(request), request.GET.get("after", "").replace("\0", "")
    matches = Q(code__gt=after) & (Q(name__icontains=search) | Q(code__icontains=search))
    standing_agents = _filter_standing_agents(request).filter(matches)
    external_schedules = _filter_external_schedules(request).filter(matches)
    # The database orders the codes, because its collation also compares them with the cursor.
    all_codes = standing_agents.values_list("code").union(external_schedules.values_list("code")).order_by("code")
    codes = [code for (code,) in all_codes[: limit + 1]]
    page_agents = list(standing_agents.filter(code__in=codes[:limit]))
    page_schedules = list(external_schedules.filter(code__in=codes[:limit]))
    jobs: list[StandingAgent | ExternalSchedule] = [*page_agents, *page_schedules]
    jobs.sort(key=lambda job: codes.index(job.code))
    return Page(jobs, codes[limit - 1] if len(codes) > limit else None), page_agents, page_schedules


def _get_search_text(request: MemberRequest) -> str:
    return request.GET.get("q", "").replace("\0", "").strip()[:100]


def _filter_external_schedules(request: MemberRequest) -> QuerySet[ExternalSchedule]:
    open_findings = Finding.objects.filter_open().filter(org=request.org)
    findings_by_filter = {
        "attention": open_findings,
        "paused": open_findings.filter(kind=Finding.Kind.SUSPENDED_ENTRY),
        "mine": open_findings.filter(owner=request.member),
    }
    queryset, findings = (
        get_visible_external_schedules(request.member),
        findings_by_filter.get(request.GET.get("only", "")),
    )
    return queryset if findings is None else queryset.filter(pk__in=findings.values("external_schedule"))


def _filter_standing_agents(request: MemberRequest) -> QuerySet[StandingAgent]:
    queryset = get_visible_standing_agents(request.member)
    with_findings = Finding.objects.filter_open().filter(org=request.org).values("standing_agent")
    filters = {
        "attention": Q(pk__in=with_findings) | Q(armed=False) | Q(schedule__last_run__status__in=FAILED_RUN_STATUSES),
        "paused": Q(schedule__paused=True),
        "mine": Q(member=request.member) | Q(created_by=request.member),
    }
    return queryset.filter(filters.get(request.GET.get("only", ""), Q()))


def _render_page(
    request: MemberRequest, template_name: str, standing_agent: StandingAgent | None = None, **context: Any
) -> HttpResponse:
    context |= {"silent_since": get_silence_start(), "last_tick": get_last_heartbeat()}
    if standing_agent:
        context |= {
            "standing_agent": standing_agent,
            "file_lines": format_schedule_yaml(standing_agent),
            "can_edit": can_edit(request.member, standing_agent),
            "can_remove": can_remove(request.member, standing_agent),
            "can_operate": can_operate(request.member, standing_agent),
        }
    return render(request, f"schedules/{template_name}.html", context)
