"""The list of runs, its export, and a run's page."""

from collections import defaultdict
from typing import Any
from uuid import UUID

from django.db.models import Count
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles
from calls.models import Call
from core.pagination import paginate_queryset
from policies.snapshot import get_snapshot
from runs import actions, search
from runs.forms import RunFilterForm
from runs.models import Run
from runs.permissions import can_read_transcript, can_stop_run, describe_transcript_readers, get_visible_run
from runs.search import RunFilter, search_runs
from runs.transcript import compute_transcript_version, get_transcript
from schedules.permissions import get_visible_standing_agents


@require_roles("user")
def list_runs(request: MemberRequest) -> HttpResponse:
    form = RunFilterForm(request.GET)
    runs = search_runs(request.member, _build_filter(form)) if form.is_valid() else Run.objects.none()
    page = paginate_queryset(runs, "-id", request.GET.get("after", ""))
    standing_agents = get_visible_standing_agents(request.member).filter(
        code__in={run.standing_agent for run in page.items}
    )
    standing_agents_by_code = {row.code: row for row in standing_agents.select_related(None).only("code", "name")}
    agents = get_snapshot(request.org.pk).agents
    rows = [(run, (standing_agents_by_code if run.standing_agent else agents).get(str(run))) for run in page.items]
    context = {"form": form, "filtered": form.has_changed(), "page": page, "rows": rows}
    return render(request, "console/runs.html", context)


@require_roles("user")
def export_runs(request: MemberRequest) -> HttpResponseBase:
    form = RunFilterForm(request.GET)
    if not form.is_valid():
        return redirect("runs")
    return search.export_runs(request.member, _build_filter(form))


@require_roles("user")
def show_run(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_visible_run(request.member, run_id)
    can_read = can_read_transcript(request.member, run)
    lines = get_transcript(run, request.member) if can_read else []
    version = compute_transcript_version(run, lines)
    if request.htmx and request.GET.get("seen") == version:
        return HttpResponse(status=204)
    agent = get_snapshot(run.org_id).agents.get(run.agent)
    standing_agent = get_visible_standing_agents(request.member).filter(code=run.standing_agent).first()
    context = {
        "run": run,
        "subject": standing_agent if run.standing_agent else agent,
        "lines": lines,
        "version": version,
        "readers": None if can_read else describe_transcript_readers(run),
        "tools": _summarize_tools(run),
        "agent": agent,
        "standing_agent": standing_agent,
        "can_stop": run.is_open and can_stop_run(request.member, run),
    }
    return render(request, "console/run.html", context)


@require_roles("user")
@require_POST
def stop_run(request: MemberRequest, run_id: UUID) -> HttpResponse:
    actions.stop_run(get_visible_run(request.member, run_id), by=request.member)
    return redirect_back(request)


def _build_filter(form: RunFilterForm) -> RunFilter:
    return RunFilter(**{name: value for name, value in form.cleaned_data.items() if value})


def _summarize_tools(run: Run) -> list[dict[str, Any]]:
    """Each tool that the run declared or tried, with how many of its calls are in each state."""
    states = defaultdict(list)
    for tool, state, count in Call.objects.filter(run_id=run.pk).values_list("tool", "state").annotate(Count("id")):
        states[tool].append((state, count))
    return [
        {
            "code": code,
            "undeclared": run.declared_tools and code not in run.declared_tools,
            "states": sorted(states[code]),
        }
        for code in sorted({*run.declared_tools, *states})
    ]
