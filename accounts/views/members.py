"""Views that list members, manage invitations and add service accounts."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.actions import invitations, members
from accounts.actions.invitations import InvitationResult, create_invitation, get_pending_invitations
from accounts.actions.members import search_members
from accounts.forms import InviteForm, ServiceAccountForm
from accounts.models import Role
from accounts.permissions import MemberRequest, redirect_back, require_roles
from core.forms import catch_form_errors
from core.pagination import paginate_queryset


@require_roles("admin")
def list_members(request: MemberRequest) -> HttpResponse:
    queryset = search_members(request.org, request.GET.get("q", ""), request.GET.get("role", ""))
    return _render_tab(request, "members", queryset.filter(user__isnull=False), "name")


@require_roles("admin")
def list_service_accounts(request: MemberRequest) -> HttpResponse:
    return _render_tab(request, "service_accounts", search_members(request.org).filter(user=None), "name")


@require_roles("admin")
def list_invitations(request: MemberRequest) -> HttpResponse:
    return _render_tab(request, "invitations", get_pending_invitations(request.org), "email")


def _render_tab(request: MemberRequest, tab: str, rows: Any, order: str) -> HttpResponse:
    role_names = (
        Role.objects.filter(org=request.org, active=True).values_list("name", flat=True).distinct().order_by("name")
    )
    context = {
        "tab": tab,
        "page": paginate_queryset(rows, order, request.GET.get("after", "")),
        "role_names": role_names,
    }
    return render(request, f"accounts/{tab}.html", context)


@require_roles("admin")
@never_cache
def invite_member(request: MemberRequest) -> HttpResponse:
    form = InviteForm(request.POST or None)
    if form.is_valid():
        with catch_form_errors(form):
            data = form.cleaned_data
            return _render_invitation_result(
                request, create_invitation(request.org, data["email"], data["roles"], by=request.member)
            )
    return render(request, "accounts/invite.html", {"form": form, "is_mail_configured": settings.MAIL_IS_SET})


@require_roles("admin")
@require_POST
@never_cache
def resend_invitation(request: MemberRequest, pk: int) -> HttpResponse:
    invitation = get_object_or_404(get_pending_invitations(request.org), pk=pk)
    return _render_invitation_result(
        request, create_invitation(request.org, invitation.email, invitation.roles, by=request.member)
    )


def _render_invitation_result(request: MemberRequest, result: InvitationResult) -> HttpResponse:
    if result.link:
        return render(request, "accounts/invitation_link.html", {"result": result})
    messages.success(request, f"An invitation has been mailed to {result.invitation}.")
    return redirect("invitations")


@require_roles("admin")
@require_POST
def withdraw_invitation(request: MemberRequest, pk: int) -> HttpResponse:
    invitation = get_object_or_404(get_pending_invitations(request.org), pk=pk)
    invitations.withdraw_invitation(invitation, by=request.member)
    messages.success(request, f"The link for {invitation} no longer works.")
    return redirect_back(request)


@require_roles("admin")
def add_service_account(request: MemberRequest) -> HttpResponse:
    form = ServiceAccountForm(request.POST or None)
    if form.is_valid():
        with catch_form_errors(form):
            return redirect(members.add_service_account(request.org, form.cleaned_data["name"], [], by=request.member))
    return render(request, "accounts/new_service_account.html", {"form": form})
