"""Views for signing in, accepting an invitation, changing a password and creating the first account."""

from typing import Any, cast

from allauth.account import views as account
from allauth.account.utils import perform_login
from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache

from accounts.actions import invitations
from accounts.actions.invitations import can_set_password, find_invitation
from accounts.actions.organizations import create_first_account, get_first_account_secret, needs_first_account
from accounts.forms import AcceptInvitationForm, FirstAccountForm, PasswordChangeForm
from accounts.identity_tokens import build_jwks
from accounts.models import User
from accounts.permissions import MemberRequest, allow_anonymous, require_roles
from core.forms import catch_form_errors
from core.organization_urls import build_organization_path


@allow_anonymous
@never_cache
def show_invitation(request: HttpRequest, secret: str) -> HttpResponse:
    invitation = find_invitation(secret)
    if invitation is None:
        return render(request, "accounts/invitation_closed.html", status=404)
    user = User.objects.filter(email=invitation.email).first()
    owner = user if user == request.user else None
    form = AcceptInvitationForm(request.POST if request.method == "POST" else None)
    if owner and not owner.unproven:
        del form.fields["password"]
    if form.is_valid():
        with catch_form_errors(form):
            member = invitations.accept_invitation(
                invitation, signed_in_user=owner, password=form.cleaned_data.get("password")
            )
            overview_path = build_organization_path(invitation.org.slug, reverse("overview"))
            if "password" not in form.fields:
                return redirect(overview_path)
            # allauth's `perform_login` asks for the second factor if the account has one.
            return cast(HttpResponse, perform_login(request, member.user, redirect_url=overview_path))
    context = {
        "invitation": invitation,
        "form": form,
        "owner": owner,
        "is_claimed": user and user.is_claimed,
        "can_accept": owner or can_set_password(invitation, user),
        "settings": settings,
    }
    return render(request, "accounts/invitation.html", context)


@allow_anonymous
def set_up_first_account(request: HttpRequest, secret: str) -> HttpResponse:
    if not constant_time_compare(secret, get_first_account_secret()) or not needs_first_account():
        raise Http404
    form = FirstAccountForm(request.POST or None)
    if form.is_valid():
        data = form.cleaned_data
        user = create_first_account(data["email"], data["password"], data.get("organization", ""))
        return cast(HttpResponse, perform_login(request, user))
    return render(request, "accounts/first_account.html", {"form": form})


_change_password = account.PasswordChangeView.as_view(
    template_name="accounts/change_password.html", form_class=PasswordChangeForm
)


@require_roles("user")
def change_password(request: MemberRequest) -> HttpResponse:
    return cast(HttpResponse, _change_password(request)) if request.user.has_usable_password() else redirect("account")


def build_allauth_view(view: Any, template: str, **options: Any) -> Any:
    """Return the allauth class-based `view` as a public view that renders `template`."""
    context = {"settings": settings}
    return allow_anonymous(view.as_view(template_name=f"accounts/{template}.html", extra_context=context, **options))


@allow_anonymous
def get_jwks(request: HttpRequest) -> JsonResponse:
    return JsonResponse(build_jwks())
