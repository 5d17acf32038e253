"""Forms for invitations, service accounts, passwords and tokens."""

from typing import Any

from allauth.account.forms import ChangePasswordForm, ResetPasswordKeyForm
from django import forms

from accounts.models import Organization, TokenScope
from core.forms import NewPasswordField

ROLE_CHOICES = [
    ("admin", "admin: manages members, servers, agents and rules"),
    ("reviewer", "reviewer: approves and rejects held writes"),
    ("operator", "operator: looks after standing agents and findings"),
    ("auditor", "auditor: reads and exports the logs"),
]


class InviteForm(forms.Form):
    email = forms.EmailField(max_length=254, widget=forms.EmailInput({"autofocus": True}))
    roles = forms.MultipleChoiceField(
        choices=ROLE_CHOICES,
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="Other roles are given on their page, once they have joined.",
    )


class ServiceAccountForm(forms.Form):
    name = forms.CharField(
        max_length=50,
        help_text="Letters, digits, - and _, such as nightly-reports.",
        widget=forms.TextInput({"autofocus": True}),
    )


class AcceptInvitationForm(forms.Form):
    password = NewPasswordField(label="Choose a password")


class FirstAccountForm(forms.Form):
    organization = forms.CharField(max_length=200)
    email = forms.EmailField(
        max_length=254, label="Your email address", widget=forms.EmailInput({"autocomplete": "username"})
    )
    password = NewPasswordField()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if Organization.objects.exists():
            del self.fields["organization"]


class PasswordResetForm(ResetPasswordKeyForm):  # type: ignore[misc]
    password1 = NewPasswordField(label="New password")
    password2 = None

    def save(self) -> None:
        self.user.unproven = False  # the mailed reset link verifies the email address
        super().save()


class PasswordChangeForm(ChangePasswordForm):  # type: ignore[misc]
    oldpassword = forms.CharField(
        label="Current password", strip=False, widget=forms.PasswordInput({"autocomplete": "current-password"})
    )
    password1 = NewPasswordField(label="New password")
    password2 = None


class TokenForm(forms.Form):
    label = forms.CharField(label="What it is for", max_length=100)
    scope = forms.ChoiceField(label="Works with", choices=TokenScope.choices)
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[(7, "In 7 days"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), (0, "Never")],
        coerce=int,
        initial=90,
    )
