"""The list of known destinations."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles
from core.fields import sanitize_text
from core.pagination import paginate_queryset
from policies.destinations import KNOWN_PERIOD, forget_destination, get_known_destinations, search_known_destinations


@require_roles("admin")
def list_known_destinations(request: MemberRequest) -> HttpResponse:
    query = sanitize_text(request.GET.get("q", "").strip(), 200)
    page = paginate_queryset(search_known_destinations(request.org.pk, query), "-id", request.GET.get("after", ""))
    context = {"page": page, "query": query, "known_days": KNOWN_PERIOD.days}
    return render(request, "policies/known_destinations.html", context)


@require_roles("admin")
@require_POST
def forget_known_destination(request: MemberRequest, destination_id: int) -> HttpResponse:
    if destination := get_known_destinations(request.org.pk).filter(pk=destination_id).first():
        forget_destination(destination, by=request.member)
        messages.success(request, f"{destination.value} is a new destination on {destination.server} again.")
    else:
        messages.warning(request, "Nothing was changed: that entry was forgotten, or replaced by a later approval.")
    return redirect_back(request)
