"""URL patterns for sign-in, members and the audit log."""

from allauth.account import views as account
from allauth.mfa.base.views import ReauthenticateView
from allauth.mfa.recovery_codes.views import GenerateRecoveryCodesView
from allauth.socialaccount.providers.openid_connect import views as oidc
from django.urls import path, re_path, reverse_lazy
from django.views.decorators.http import require_POST

from accounts.forms import PasswordResetForm
from accounts.permissions import allow_anonymous
from accounts.views import audit_log, members, second_factor, sign_in

urlpatterns = [
    path("audit-log/", audit_log.show_audit_log, name="audit_log"),
    re_path(r"^exports/audit-log\.(?P<format>csv|jsonl)$", audit_log.export_audit_log, name="export_events"),
    path("members/", members.list_members, name="members"),
    path("members/invite/", members.invite_member, name="invite"),
    path("members/invitations/", members.list_invitations, name="invitations"),
    path("members/invitations/<int:pk>/again/", members.resend_invitation, name="invite_again"),
    path("members/invitations/<int:pk>/withdraw/", members.withdraw_invitation, name="withdraw_invitation"),
    path("members/service-accounts/", members.list_service_accounts, name="service_accounts"),
    path("members/service-accounts/new/", members.add_service_account, name="new_service_account"),
    path("invitations/<str:secret>/", sign_in.show_invitation, name="invitation"),
    path("accounts/login/", sign_in.build_allauth_view(account.LoginView, "sign_in"), name="account_login"),
    path("accounts/logout/", allow_anonymous(require_POST(account.logout)), name="account_logout"),
    path("accounts/oidc/<slug:provider_id>/login/", allow_anonymous(oidc.login), name="openid_connect_login"),
    path(
        "accounts/oidc/<slug:provider_id>/login/callback/",
        allow_anonymous(oidc.callback),
        name="openid_connect_callback",
    ),
    path("accounts/password/", sign_in.change_password, name="account_change_password"),
    path(
        "accounts/password/reset/",
        sign_in.build_allauth_view(account.PasswordResetView, "reset"),
        name="account_reset_password",
    ),
    path(
        "accounts/password/reset/sent/",
        sign_in.build_allauth_view(account.PasswordResetDoneView, "reset_sent"),
        name="account_reset_password_done",
    ),
    path(
        "accounts/password/reset/<slug:uidb36>/<slug:key>/",
        sign_in.build_allauth_view(
            account.PasswordResetFromKeyView,
            "reset_password",
            form_class=PasswordResetForm,
            success_url=reverse_lazy("account_login"),
        ),
        name="account_reset_password_from_key",
    ),
    path("welcome/<str:secret>/", sign_in.set_up_first_account, name="first_account"),
    path(".well-known/jwks.json", sign_in.get_jwks, name="jwks"),
    path("accounts/2fa/", second_factor.verify_second_factor, name="mfa_authenticate"),
    path(
        "accounts/2fa/on/",
        second_factor.build_signed_in_view(second_factor.ActivateView, "activate"),
        name="mfa_activate_totp",
    ),
    path(
        "accounts/2fa/off/",
        second_factor.build_signed_in_view(second_factor.DeactivateView, "deactivate"),
        name="mfa_deactivate_totp",
    ),
    path(
        "accounts/2fa/codes/",
        second_factor.build_signed_in_view(second_factor.RecoveryCodesView, "recovery_codes"),
        name="mfa_view_recovery_codes",
    ),
    path(
        "accounts/2fa/codes/new/",
        second_factor.build_signed_in_view(GenerateRecoveryCodesView, "new_codes"),
        name="mfa_generate_recovery_codes",
    ),
    path(
        "accounts/confirm/",
        second_factor.build_signed_in_view(account.ReauthenticateView, "confirm"),
        name="account_reauthenticate",
    ),
    path(
        "accounts/confirm/code/",
        second_factor.build_signed_in_view(ReauthenticateView, "confirm"),
        name="mfa_reauthenticate",
    ),
]
