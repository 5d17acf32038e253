"""The access review page."""

from django.contrib import messages
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles
from console.access_review import DEFAULT_DAYS, PERIOD_CHOICES, GrantKind, build_access_review, narrow_unused_grant

HEADINGS = {
    GrantKind.TOOLS: "Tools that an agent is allowed",
    GrantKind.OPT_IN: "Opt-ins",
    GrantKind.TOKEN: "Tokens",
    GrantKind.POLICY: "Policies",
}


def _get_days(values: QueryDict) -> int:
    return next((days for days in PERIOD_CHOICES if values.get("days") == str(days)), DEFAULT_DAYS)


@require_roles("admin")
def show_access_review(request: MemberRequest) -> HttpResponse:
    review = build_access_review(request.org, days := _get_days(request.GET))
    context = {
        "review": review,
        "days": days,
        "period_choices": PERIOD_CHOICES,
        "max_count": max(1, *(interval.asked + interval.saved for interval in review.intervals)),
        "groups": [
            (heading, [item for item in review.unused if item.kind == kind]) for kind, heading in HEADINGS.items()
        ],
    }
    return render(request, "console/access_review.html", context)


@require_roles("admin")
@require_POST
def narrow_access(request: MemberRequest) -> HttpResponse:
    days = _get_days(request.POST)
    narrowed = narrow_unused_grant(request.org, request.POST.get("key", ""), days, by=request.member)
    messages.success(request, f"{narrowed.action}: done for {narrowed.name}.")
    return redirect(f"{reverse('access_review')}?days={days}")
