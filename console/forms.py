"""Forms for roles and organization settings."""

from typing import Any

from django import forms
from pydantic import TypeAdapter, ValidationError

from accounts.actions.organizations import MAX_RETENTION_DAYS
from accounts.models import Member, Organization
from catalog.models import Agent, Server
from core.forms import DurationField, EditForm
from core.validation import format_error_cause
from policies.definitions import TrustedDestinations


class RoleForm(forms.Form):
    role = forms.CharField(max_length=50, widget=forms.TextInput({"list": "role-names", "autocomplete": "off"}))
    server = forms.CharField(label="Where", required=False, widget=forms.Select)

    def __init__(self, member: Member, data: Any = None) -> None:
        super().__init__(data)
        codes = Server.objects.filter(org_id=member.org_id, active=True).order_by("code").values_list("code", flat=True)
        choices = [("", "Whole organization"), *((code, f"Only on {code}") for code in codes)]
        self.fields["server"].widget = forms.Select(choices=choices)


class DestinationPatternsField(forms.CharField):
    """A list of `trusted_destinations` patterns, one on each line."""

    widget = forms.Textarea({"rows": 4, "spellcheck": "false", "autocapitalize": "none"})

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        patterns = dict.fromkeys(filter(None, map(str.strip, super().clean(value).splitlines())))
        try:
            return TypeAdapter[list[str]](TrustedDestinations).validate_python(list(patterns))
        except ValidationError as error:
            raise forms.ValidationError(f"{format_error_cause(error.errors()[0])}.") from error


class OrganizationSettingsForm(EditForm):
    name = forms.CharField(max_length=200)
    features = forms.MultipleChoiceField(
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="An agent that is gated by a feature works only while the feature is on.",
    )
    second_person = forms.BooleanField(
        required=False,
        label="Need a second person",
        help_text="Whoever asked for a call cannot approve it, even as a reviewer.",
    )
    members_confirm_own = forms.BooleanField(
        required=False,
        label="Let members confirm their own calls",
        help_text="Without being reviewers. It has no effect where a second person is needed.",
    )
    expires_after = DurationField(label="A held call expires after", help_text="Such as 30m, 72h or 7d.")
    clients_without_prompt = forms.ChoiceField(
        label="Writes that need approval, for clients that cannot prompt", choices=Organization.WithoutPrompt.choices
    )
    trusted_destinations = DestinationPatternsField(
        required=False,
        help_text="One on each line, such as *@example.com, *.example.com or https://example.com/docs/*. "
        "They never count as new, so an auto-approval policy can cover calls to them.",
    )
    require_second_factor = forms.BooleanField(
        required=False,
        label="Require a second factor",
        help_text="Members, you too, must set up an authenticator app before any page opens. Tokens keep working.",
    )
    retention_days = forms.IntegerField(
        required=False,
        label="Delete finished records after this many days",
        min_value=1,
        max_value=MAX_RETENTION_DAYS,
        help_text="Leave it empty to keep everything. Open calls are always kept. Deleting cannot be undone.",
    )

    def __init__(self, org: Organization, data: Any) -> None:
        super().__init__(data, initial={name: getattr(org, name) for name in self.base_fields})
        gating_features = (
            Agent.objects.filter(org=org, active=True).values_list("gated_by_feature", flat=True).distinct()
        )
        feature_names = sorted({*gating_features, *org.features} - {""})
        self.fields["features"].choices = [(name, name) for name in feature_names]  # type: ignore[attr-defined]


class OrganizationForm(forms.Form):
    name = forms.CharField(max_length=200)
    slug = forms.CharField(
        label="Short name", max_length=50, help_text="For commands and files, such as acme. It cannot be changed."
    )
