"""Views for TOTP and recovery codes. They need no membership, because `require_roles` redirects to them."""

from typing import Any, cast

from allauth.mfa.base.views import AuthenticateView
from allauth.mfa.recovery_codes.views import ViewRecoveryCodesView
from allauth.mfa.totp.views import ActivateTOTPView, DeactivateTOTPView
from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse, reverse_lazy
from django.utils.http import url_has_allowed_host_and_scheme, urlencode
from django.views.decorators.cache import never_cache

from accounts.audit import record_event
from accounts.models import User
from accounts.permissions import allow_anonymous
from core.compat import record_second_factor_authentication


def _record_for_memberships(action: str, user: User) -> None:
    for member in user.get_memberships():
        member.route = "console"
        record_event(action, subject=member, by=member)


class ActivateView(ActivateTOTPView):  # type: ignore[misc]
    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        context: dict[str, Any] = super().get_context_data(**kwargs)
        organizations = [
            member.org for member in self.request.user.get_memberships().select_related("org").order_by("org__name")
        ]
        return context | {
            "requiring_organizations": [org.name for org in organizations if org.require_second_factor],
            "accessible_organizations": [org for org in organizations if not org.require_second_factor],
        }

    def get_success_url(self) -> str:
        return f"{reverse('mfa_view_recovery_codes')}?{urlencode({'next': self.request.GET.get('next', '')})}"

    @transaction.atomic
    def form_valid(self, form: Any) -> Any:
        _record_for_memberships("second_factor.added", self.request.user)
        # The user has just entered a code, so the recovery codes page must not require reauthentication.
        record_second_factor_authentication(self.request)
        return super().form_valid(form)


class DeactivateView(DeactivateTOTPView):  # type: ignore[misc]
    success_url = reverse_lazy("account")

    @transaction.atomic
    def form_valid(self, form: Any) -> Any:
        _record_for_memberships("second_factor.removed", self.request.user)
        return super().form_valid(form)


class RecoveryCodesView(ViewRecoveryCodesView):  # type: ignore[misc]
    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        next_url = self.request.GET.get("next", "")
        context: dict[str, Any] = super().get_context_data(**kwargs)
        return context | {
            "next_url": next_url if url_has_allowed_host_and_scheme(next_url, None) else reverse("account")
        }


_authenticate = AuthenticateView.as_view(template_name="accounts/second_factor/code.html")


@allow_anonymous
def verify_second_factor(request: HttpRequest) -> HttpResponse:
    # allauth treats a POST without `code` as a WebAuthn attempt, which is not enabled.
    if request.method not in ("GET", "HEAD") and "code" not in request.POST:
        return redirect("mfa_authenticate")
    return cast(HttpResponse, _authenticate(request))


def build_signed_in_view(view: Any, template: str) -> Any:
    wrapped_view: Any = login_required(
        never_cache(view.as_view(template_name=f"accounts/second_factor/{template}.html"))
    )
    wrapped_view.access = "signed_in"
    return wrapped_view
