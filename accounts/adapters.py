"""Adapters that customize django-allauth's sign-in and second-factor behaviour."""

import logging
import time
from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from allauth.account.authentication import get_authentication_records
from allauth.mfa.adapter import DefaultMFAAdapter
from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from accounts.models import User
from core.crypto import get_cipher

log = logging.getLogger(__name__)

FRESH_SIGN_IN_SECONDS = 300


def reject_sign_in(request: HttpRequest, reason: str) -> HttpResponse:
    messages.error(request, reason)
    return redirect("account_login")


class AccountAdapter(DefaultAccountAdapter):  # type: ignore[misc]
    error_messages = DefaultAccountAdapter.error_messages | {
        "email_password_mismatch": "That email address and password do not match.",
        "enter_current_password": "That is not your current password.",
        "too_many_login_attempts": "Too many failed attempts. Wait five minutes, and try again.",
    }

    def is_open_for_signup(self, request: HttpRequest) -> bool:
        return False

    def is_safe_url(self, url: str) -> bool:
        # allauth's implementation raises on a URL that cannot be parsed.
        return url_has_allowed_host_and_scheme(url, {self.request.get_host()})

    def pre_login(self, request: HttpRequest, user: User, **kwargs: Any) -> HttpResponse | None:
        # A password would still admit a user whom the identity provider has deactivated.
        if user.uses_provider and "sociallogin" not in (kwargs["signal_kwargs"] or {}):
            return reject_sign_in(request, f"This account has no password. Sign in with {settings.OIDC_NAME}.")
        return None

    def is_reauthentication_required(self, *, app: str, **kwargs: Any) -> bool:
        """Require reauthentication to change a second factor, unless the sign-in is recent or no method exists."""
        records = get_authentication_records(self.request, self.request.user)
        is_recent = records and time.time() - records[-1]["at"] < FRESH_SIGN_IN_SECONDS
        return app == "allauth.mfa" and not is_recent and bool(self.get_reauthentication_methods(self.request.user))

    def get_password_change_redirect_url(self, request: HttpRequest) -> str:
        return reverse("account")

    def get_reset_password_from_key_url(self, key: str) -> str:
        # Use `settings.URL`, because the client controls the Host header.
        return settings.URL + reverse("account_reset_password_from_key", args=key.split("-", 1))

    def send_password_reset_mail(self, user: User, email: str, context: dict[str, Any]) -> None:
        if user.uses_provider or not settings.MAIL_IS_SET:
            return
        try:
            self.send_mail("accounts/mail/reset", user.email, context)
        except OSError as error:  # an error page would reveal that the account exists
            log.error("Could not mail a password reset: %s", error)

    def add_message(
        self, request: HttpRequest, level: int, message_template: str = "", *args: Any, **kwargs: Any
    ) -> None:
        if message_template not in ("account/messages/logged_in.txt", "mfa/messages/recovery_codes_generated.txt"):
            super().add_message(request, level, message_template, *args, **kwargs)


class SecondFactorAdapter(DefaultMFAAdapter):  # type: ignore[misc]
    def encrypt(self, text: str) -> str:
        return get_cipher().encrypt(text.encode()).decode()

    def decrypt(self, encrypted_text: str) -> str:
        return get_cipher().decrypt(encrypted_text).decode()
