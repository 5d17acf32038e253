"""Pages that list, display, snooze and assign findings."""

from urllib.parse import urlsplit

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import Resolver404, resolve
from django.utils import timezone
from django.views.decorators.http import require_POST

from accounts.actions.members import get_active_member
from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from core.exceptions import UserFacingError
from core.forms import check_form_not_stale
from core.pagination import paginate_queryset
from schedules import findings
from schedules.findings import FINDING_REMINDER_INTERVAL, MAX_SNOOZE, refresh_findings_for_page
from schedules.forms import SnoozeForm
from schedules.models import Finding
from schedules.permissions import OVERSIGHT_ROLES, can_manage_finding, get_visible_findings
from schedules.scheduler import get_silence_start


@require_roles("user")
def list_findings(request: MemberRequest) -> HttpResponse:
    refresh_findings_for_page(request.org)
    visible, tab = get_visible_findings(request.member), request.GET.get("show", "")
    tabs = {
        "": visible.filter_unsnoozed(),
        "mine": visible.filter_open().filter(owner=request.member),
        "snoozed": visible.filter_open().filter(snoozed_until__gt=timezone.now()),
        "closed": visible.exclude(closed_at=None),
    }
    tab = tab if tab in tabs else ""
    kind = request.GET.get("kind", "")
    rows = tabs[tab].filter(kind=kind) if kind in Finding.Kind.values else tabs[tab]
    page = paginate_queryset(
        rows.select_related("standing_agent__schedule"),
        "-id" if tab == "closed" else "id",
        request.GET.get("after", ""),
    )
    context: dict[str, object] = {
        "page": page,
        "tabs": [(name, name.capitalize() or "Open") for name in tabs],
        "show": tab,
        "kinds": Finding.Kind.choices,
        "silent_since": get_silence_start(),
    }
    context["linked_ids"] = {finding.pk for finding in page.items if _can_open_link(request, finding)}
    return render(request, "schedules/findings.html", context)


@require_roles("user")
def show_finding(request: MemberRequest, finding_id: int) -> HttpResponse:
    refresh_findings_for_page(request.org)
    finding, today = _get_finding(request, finding_id), timezone.localdate()
    context = {
        "finding": finding,
        "can_manage": can_manage_finding(request.member, finding) and not finding.closed_at,
        "can_open_link": _can_open_link(request, finding),
        "tomorrow": today + FINDING_REMINDER_INTERVAL,
        "latest": today + MAX_SNOOZE,
        "silent_since": get_silence_start(),
    }
    return render(request, "schedules/finding.html", context)


@require_roles("user")
@require_POST
@with_organization_lock
def snooze_finding(request: MemberRequest, finding_id: int) -> HttpResponse:
    finding, form = _get_finding(request, finding_id), SnoozeForm(request.POST)
    if not form.is_valid():
        raise UserFacingError("Give the date as year-month-day.", code="snooze_date_invalid")
    until = form.cleaned_data["until"]
    check_form_not_stale(request.POST, "its snooze", finding.snoozed_until)
    findings.snooze_finding(finding, until, by=request.member)
    messages.success(request, f"Snoozed until {until:%d %B %Y}." if until else "It reminds daily again.")
    return redirect_back(request)


@require_roles("user")
@require_POST
@with_organization_lock
def assign_finding(request: MemberRequest, finding_id: int) -> HttpResponse:
    finding, name = _get_finding(request, finding_id), request.POST.get("owner", "").replace("\0", "").strip()
    check_form_not_stale(request.POST, "its owner", finding.owner_id)
    findings.assign_finding(finding, get_active_member(request.org, name) if name else None, by=request.member)
    messages.success(request, f"It now belongs to {finding.owner or 'the operators'}.")
    return redirect_back(request) if request.member.has_role(*OVERSIGHT_ROLES) else redirect("standing_agents")


def _can_open_link(request: MemberRequest, finding: Finding) -> bool:
    """Return whether the member has a role that the page at `finding.link` requires."""
    try:
        view = resolve(urlsplit(finding.link).path).func
    except Resolver404:
        return False
    return request.member.has_role(*getattr(view, "access", ("user",)))


def _get_finding(request: MemberRequest, finding_id: int) -> Finding:
    return get_object_or_404(get_visible_findings(request.member), pk=finding_id)
