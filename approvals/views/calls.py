"""A call's page and its actions."""

from uuid import UUID

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles
from approvals import actions
from approvals.edit_form import EditCallForm
from approvals.editing import edit_and_approve
from approvals.evidence import build_history, render_edits
from approvals.forms import ApprovalForm, HoursForm, ResolveUnknownForm, require_valid_form
from approvals.permissions import can_approve, get_queued_calls
from approvals.review import CallReview
from calls.models import Call
from calls.outcomes import get_result_text
from calls.permissions import get_visible_call
from calls.search import prefetch_for_listing
from core.forms import catch_form_errors
from policies.snapshot import get_snapshot

MAX_RESULT_CHARS = 100_000  # a page truncates longer results
MAX_INLINE_RAW_CHARS = 5000  # longer raw arguments are loaded on demand
MAX_NEXT_CALL_CANDIDATES = 200


@require_roles("user")
@never_cache
def show_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    """Render the call's page or, for htmx, only its review. `pane` selects the variant that the queue embeds."""
    review = get_call_review(request, call_id)
    call = review.call
    decisions = list(call.decisions.select_related("member"))
    # `expires_at` changes whenever the call is edited or held again.
    hold_id = f"{call.revision}-{call.expires_at.timestamp():.0f}" if call.expires_at else call.revision
    version = f"{call.state}-{hold_id}-{call.attempt or 0}-{len(decisions)}{'-lost' if call.session_lost_at else ''}"
    if request.htmx and request.GET.get("version") == version:
        return HttpResponse(status=204)
    is_pane = bool(request.htmx) and "pane" in request.GET
    context = {
        "call": call,
        "review": review,
        "arguments": review.render_arguments(),
        "edits": render_edits(call),
        "history": build_history(call, decisions),
        "version": version,
        "hold_id": hold_id,
        "is_pane": is_pane,
        "is_raw_inline": len(call.arguments_text) <= MAX_INLINE_RAW_CHARS,
        "hours_form": HoursForm(),
        "result": get_result_text(review.result) if review.result else None,
        "max_result_chars": MAX_RESULT_CHARS,
        "next_call": _find_next_call(review) if decisions and not is_pane else None,
    }
    return render(request, "approvals/review.html" if request.htmx else "approvals/call.html", context)


@require_roles("user")
@never_cache
def show_raw_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    return render(request, "approvals/raw.html", {"review": get_call_review(request, call_id)})


@require_roles("user")
@never_cache
def edit_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    review = get_call_review(request, call_id)
    call = review.call
    if not review.editable_values:
        messages.error(request, "Nothing was changed: this call has no argument that you can edit now.")
        return redirect(call)
    form = EditCallForm(review, request.POST if request.method == "POST" else None)
    if form.is_valid():
        with catch_form_errors(form):
            edit_and_approve(call, form.build_arguments(), by=request.member, **form.get_decision_options())
            return redirect(call)
        review = get_call_review(request, call_id)  # the action reloaded `call` in a transaction that was rolled back
    context = {"call": review.call, "review": review, "form": form, "arguments": review.render_arguments()}
    return render(request, "approvals/edit.html", context)


@require_roles("user")
@require_POST
def approve_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    call = get_visible_call(request.member, call_id)
    actions.approve_call(call, by=request.member, **ApprovalForm(request.POST).get_decision_options())
    return redirect(call)


@require_roles("user")
@require_POST
def reject_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    call = get_visible_call(request.member, call_id)
    form = ApprovalForm(request.POST)
    reason = form.get_decision_options()["reason"]
    actions.reject_call(call, by=request.member, reason=reason, revision=form.cleaned_data["revision"])
    return redirect(call)


@require_roles("user")
@require_POST
def cancel_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    call = get_visible_call(request.member, call_id)
    actions.cancel_call(call, by=request.member)
    return redirect(call)


@require_roles("user")
@require_POST
def resolve_unknown_call(request: MemberRequest, call_id: UUID) -> HttpResponse:
    call = get_visible_call(request.member, call_id)
    actions.resolve_unknown_call(call, by=request.member, **require_valid_form(ResolveUnknownForm(request.POST)))
    messages.success(request, f"{call.tool}: {call.reason}")
    return redirect_back(request)


def get_call_review(request: MemberRequest, call_id: UUID) -> CallReview:
    return CallReview(get_snapshot(request.org.pk), get_visible_call(request.member, call_id), request.member)


def _find_next_call(review: CallReview) -> Call | None:
    """Return the oldest other held call to which the viewer can still add an approval."""
    calls = prefetch_for_listing(get_queued_calls(review.viewer)).defer("arguments_text").exclude(pk=review.call.pk)
    candidates = calls.order_by("id")[:MAX_NEXT_CALL_CANDIDATES]
    return next((call for call in candidates if can_approve(review.snapshot, call, review.viewer)), None)
