"""Views that list, create and end advance approvals."""

from uuid import UUID

from django.contrib import messages
from django.db import transaction
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from accounts.actions.members import get_active_member
from accounts.permissions import MemberRequest, require_roles
from approvals import advance_approvals
from approvals.actions import approve_call
from approvals.advance_approvals import can_end_advance_approval, create_advance_approval, get_visible_advance_approvals
from approvals.forms import AdvanceApprovalForm, ApprovalForm, HoursForm, require_valid_form
from approvals.models import AdvanceApproval, Decision
from approvals.review import describe_arguments
from approvals.views.queue import build_tab_context
from calls.permissions import get_visible_call
from core.forms import catch_form_errors
from core.pagination import paginate_queryset
from policies.snapshot import get_snapshot


@require_roles("user")
def list_advance_approvals(request: MemberRequest) -> HttpResponse:
    form = AdvanceApprovalForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        values = form.cleaned_data
        with catch_form_errors(form):
            member = get_active_member(request.org, values["member"])
            advance = create_advance_approval(
                member, values["tool"], values["hours"], values["arguments"], by=request.member
            )
            messages.success(request, f"Approved ahead: {advance}.")
            return redirect("advance_approvals")
    page = paginate_queryset(get_visible_advance_approvals(request.member), "-id", request.GET.get("after", ""))
    snapshot = get_snapshot(request.org.pk)
    call_counts = dict(Decision.objects.filter(advance__in=page.items).values_list("advance").annotate(Count("id")))
    rows = [
        {
            "advance": advance,
            "fixed_arguments": describe_arguments(advance.arguments, None),
            "call_count": call_counts.get(advance.pk, 0),
            "is_tool_changed": advance.tool not in snapshot.tools
            or snapshot.tools[advance.tool].definition_digest != advance.definition_digest,
            "can_end": advance.in_force and can_end_advance_approval(snapshot, advance, request.member),
        }
        for advance in page.items
    ]
    is_reviewer = any(role.name == "reviewer" for role in snapshot.roles.get(request.member.pk, ()))
    context = {"page": page, "rows": rows, "form": form if is_reviewer else None}
    return render(request, "approvals/advance_approvals.html", context | build_tab_context(request))


@require_roles("user")
@require_POST
def approve_in_advance(request: MemberRequest, call_id: UUID) -> HttpResponse:
    call = get_visible_call(request.member, call_id)
    duration = require_valid_form(HoursForm(request.POST))["hours"]
    fixed_arguments = {
        name: value for name, value in call.full_arguments.items() if name in request.POST.getlist("fixed")
    }
    with transaction.atomic():
        advance = create_advance_approval(call.member, call.tool, duration, fixed_arguments, by=request.member)
        approve_call(call, by=request.member, **ApprovalForm(request.POST).get_decision_options())
    messages.success(request, f"Approved ahead: {advance}. You can end that under Approvals, Approved ahead.")
    return redirect(call)


@require_roles("user")
@require_POST
def end_advance_approval(request: MemberRequest, advance_id: int) -> HttpResponse:
    advance = get_object_or_404(get_visible_advance_approvals(request.member), pk=advance_id)
    advance_approvals.end_advance_approval(advance, by=request.member)
    other_approvals = AdvanceApproval.objects.filter(
        member=advance.member, tool=advance.tool, ends_at__gt=timezone.now()
    )
    if other_approvals.exists():
        messages.warning(request, f"Ended: {advance}. Another approval for this member and tool is still in force.")
    else:
        messages.success(request, f"Ended: {advance}. Such calls wait in the queue again.")
    return redirect("advance_approvals")
