from django.conf import settings
from django.http import HttpResponse
from django.shortcuts import redirect, render

from accounts.permissions import MemberRequest, require_roles
from catalog.models import Server
from console.operations.health import run_health_checks
from console.overview.attention import get_attention_items
from console.overview.charts import build_charts
from console.overview.checklist import build_checklist
from console.search import search_all


@require_roles("user")
def show_overview(request: MemberRequest) -> HttpResponse:
    steps = build_checklist(request.member)
    context = {
        "steps": steps,
        "next_step": next((step for step in steps if not step.done), None),
        "attention_items": list(get_attention_items(request.member)),
        "charts": build_charts(request.member),
    }
    return render(request, "console/overview.html", context)


@require_roles("user")
def show_counts(request: MemberRequest) -> HttpResponse:
    return render(request, "parts/counts.html")


@require_roles("user")
def show_search_results(request: MemberRequest) -> HttpResponse:
    text = request.GET.get("q", "").strip()
    results = search_all(request.member, text)
    if len(results) == 1:
        return redirect(results[0].url)
    return render(request, "console/search.html", {"text": text, "results": results})


@require_roles("admin", "operator")
def show_status(request: MemberRequest) -> HttpResponse:
    checks = list(run_health_checks(Server.objects.filter(org=request.org)))
    return render(request, "console/status.html", {"checks": checks, "version": settings.VERSION})
