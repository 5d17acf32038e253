"""The admin's page for a member, and each member's own account page."""

from typing import Any

from allauth.mfa.utils import is_mfa_enabled
from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.actions import tokens
from accounts.actions.members import is_last_admin, search_members
from accounts.actions.tokens import get_manageable_tokens, get_unexpired_tokens, is_sign_in_expired, request_token
from accounts.forms import TokenForm
from accounts.models import Member
from accounts.permissions import MemberRequest, redirect_back, require_roles
from catalog.models import UserGrant
from catalog.permissions import get_visible_agents
from console.forms import RoleForm
from console.roles import get_role_suggestions, grant_scoped_role
from core.forms import catch_form_errors
from core.pagination import paginate_queryset
from core.validation import normalize_name
from policies.snapshot import get_snapshot
from provisioning.access_impact import preview_impact
from provisioning.offboarding import remove_member, restore_member, revoke_role_and_work, suspend_member


def _get_member(request: MemberRequest, pk: int) -> Member:
    return get_object_or_404(search_members(request.org), pk=pk)


def _render_member(request: MemberRequest, template: str, member: Member, **extra: Any) -> HttpResponse:
    """Render the page of `member`. A POST issues a token, whose secret appears only in the response."""
    form, secret = TokenForm(request.POST if "label" in request.POST else None), None
    if form.is_valid():
        with catch_form_errors(form):
            _, secret = request_token(member, **form.cleaned_data, by=request.member)
            form = TokenForm()
    grants = UserGrant.objects.filter(member=member, active=True, agent__active=True).select_related("agent")
    can_act_for = member == request.member or (member.active and member.is_service_account)
    available_agents = get_visible_agents(member).filter(grant__active=True).exclude(pk__in=grants.values("agent"))
    context = {
        "member": member,
        "can_act_for": can_act_for,
        "grants": grants.order_by("agent__name"),
        "available_agents": available_agents.order_by("name")[:10] if can_act_for else [],
        "enabled": get_snapshot(member.org_id).org_grants,
        "page": paginate_queryset(get_unexpired_tokens().filter(member=member), "-id", request.GET.get("after", "")),
        "token_form": form,
        "secret": secret,
        "second_factor": member.user and is_mfa_enabled(member.user),
        "is_sign_in_expired": member.user and is_sign_in_expired(member.user),
        "settings": settings,
    }
    return render(request, template, context | extra)


@require_roles("user")
@never_cache
def show_account(request: MemberRequest) -> HttpResponse:
    signed_in_at = request.user.provider_signed_in_at
    sign_in_expires_at = signed_in_at + settings.OIDC_MAX_AGE if signed_in_at else None
    return _render_member(request, "console/account.html", request.member, sign_in_expires_at=sign_in_expires_at)


@require_roles("admin")
@never_cache
def show_member(request: MemberRequest, pk: int) -> HttpResponse:
    member = _get_member(request, pk)
    form = RoleForm(member, request.POST if "role" in request.POST else None)
    if form.is_valid():
        with catch_form_errors(form):
            grant_scoped_role(member, form.cleaned_data["role"], form.cleaned_data["server"], by=request.member)
            return redirect(member)
    role_names, is_only_admin = get_role_suggestions(get_snapshot(member.org_id)), is_last_admin(member)
    return _render_member(
        request, "console/member.html", member, role_form=form, role_names=role_names, last_admin=is_only_admin
    )


@require_roles("admin")
def revoke_member_role(request: MemberRequest, pk: int) -> HttpResponse:
    """GET lists the work that depends on the role, and POST takes the role away."""
    member = _get_member(request, pk)
    if request.method != "POST":
        name, server = (normalize_name(request.GET.get(key, "")) for key in ("role", "server"))
        role = next(
            (candidate for candidate in member.active_roles if (candidate.name, candidate.server) == (name, server)),
            None,
        )
        if role is None:
            return redirect(member)
        context = {"member": member, "role": role, "impact": preview_impact(member, name, server)}
        return render(request, "accounts/revoke_role.html", context)
    revoke_role_and_work(member, request.POST.get("role", ""), request.POST.get("server", ""), by=request.member)
    return redirect("account" if member == request.member else member)


@require_roles("admin")
def offboard_member(request: MemberRequest, pk: int, is_removal: bool) -> HttpResponse:
    """GET lists the work that would end. POST suspends the member, or removes them if `is_removal`."""
    member = _get_member(request, pk)
    if request.method == "POST":
        offboard = remove_member if is_removal else suspend_member
        offboard(member, by=request.member, hand_to=request.POST.get("hand_to", ""))
        messages.success(request, f"{member} has been {member.state}.")
        return redirect("members" if is_removal else member)
    context = {
        "member": member,
        "is_removal": is_removal,
        "impact": preview_impact(member),
        "last_admin": is_last_admin(member),
        "service_accounts": Member.objects.filter(org=request.org, user=None, active=True)
        .exclude(pk=pk)
        .order_by("name"),
    }
    return render(request, "console/offboard_member.html", context)


@require_roles("admin")
@require_POST
def reinstate_member(request: MemberRequest, pk: int) -> HttpResponse:
    member = _get_member(request, pk)
    restore_member(member, by=request.member)
    messages.success(request, f"{member} is back, with the same roles and agents. What the suspension ended stays so.")
    return redirect(member)


@require_roles("user")
@require_POST
def revoke_token(request: MemberRequest, pk: int) -> HttpResponse:
    token = get_object_or_404(get_manageable_tokens(request.member), pk=pk)
    tokens.revoke_token(token, by=request.member)
    messages.success(request, f"“{token.label}” no longer works.")
    return redirect_back(request)
