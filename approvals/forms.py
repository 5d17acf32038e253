from datetime import timedelta
from typing import Any

from django import forms
from django.db.models import QuerySet

from approvals.actions import MAX_BULK_DECISIONS
from calls.models import Call
from catalog.codes import normalize_code
from catalog.models import SideEffects
from core.exceptions import UserFacingError
from core.validation import normalize_name

MAX_CALLS_FOR_CHOICES = 5000  # filter choices come from at most this many of the oldest held calls
HOUR_CHOICES = [(hours, f"{hours} hour{'s' if hours > 1 else ''}") for hours in (1, 2, 4, 8)]


class QueueFilterForm(forms.Form):
    tool = forms.CharField(required=False, widget=forms.Select)
    agent = forms.CharField(required=False, widget=forms.Select)
    member = forms.CharField(required=False, widget=forms.Select, label="Asked by")
    side_effects = forms.CharField(required=False, widget=forms.Select, label="Side effects")

    COLUMNS = {"tool": "tool", "agent": "agent", "member": "member__name", "side_effects": "side_effects"}

    def clean_tool(self) -> str:
        return normalize_code(self.cleaned_data["tool"])

    def clean_member(self) -> str:
        return normalize_name(self.cleaned_data["member"])

    def filter_calls(self, calls: QuerySet[Call]) -> QuerySet[Call]:
        if not self.is_valid():
            return calls.none()
        return calls.filter(**{self.COLUMNS[name]: value for name, value in self.cleaned_data.items() if value})

    def set_choices(self, calls: QuerySet[Call]) -> None:
        """Set each field's choices to the values that occur in `calls`, plus the selected value."""
        # With DISTINCT, SQLite would scan the whole table in tool order.
        rows = list(calls.order_by("id").values(*self.COLUMNS.values())[:MAX_CALLS_FOR_CHOICES])
        for name, column in self.COLUMNS.items():
            values = sorted({self.data.get(name, ""), *(row[column] for row in rows)} - {""})
            labels = dict(SideEffects.choices) if name == "side_effects" else {}
            widget = self.fields[name].widget
            widget.choices = [("", "Any"), *((value, labels.get(value, value)) for value in values)]
            widget.attrs["data-auto-submit"] = True


class ApprovalForm(forms.Form):
    """The note of an approval, with the revision and the warning codes that were on screen."""

    reason = forms.CharField(
        required=False, max_length=2000, label="Note for the agent", widget=forms.Textarea({"rows": 2})
    )
    revision = forms.IntegerField(required=False, min_value=1, widget=forms.HiddenInput)
    warnings = forms.CharField(required=False, widget=forms.HiddenInput)

    def get_decision_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `approve_call`. Raise `UserFacingError` if the form is invalid."""
        values = require_valid_form(self)
        return {
            "reason": values["reason"].replace("\r\n", "\n"),
            "revision": values["revision"] or 1,
            "shown_warnings": values["warnings"].split(),
        }


class QueueDecisionForm(ApprovalForm):
    """A decision on selected rows, or on the one call that is open beside the list, which sets `revision`."""

    verdict = forms.ChoiceField(choices=[("approve", "Approve"), ("reject", "Reject")])
    ids = forms.Field(widget=forms.MultipleHiddenInput)

    def clean_ids(self) -> list[Any]:
        if len(self.cleaned_data["ids"]) > MAX_BULK_DECISIONS:
            raise forms.ValidationError(f"At most {MAX_BULK_DECISIONS} calls can be decided at once.")
        return [forms.UUIDField().clean(call_id) for call_id in self.cleaned_data["ids"]]


class ResolveUnknownForm(forms.Form):
    verdict = forms.ChoiceField(choices=[(name, name) for name in ("happened", "did_not_happen", "send_again")])
    reason = forms.CharField(required=False, max_length=2000)
    attempt = forms.IntegerField(required=False)


class HoursForm(forms.Form):
    hours = forms.TypedChoiceField(choices=HOUR_CHOICES, coerce=lambda hours: timedelta(hours=int(hours)), label="For")


class AdvanceApprovalForm(HoursForm):
    field_order = ["member", "tool", "hours", "arguments"]

    member = forms.CharField(max_length=254, help_text="An email address, or a service account's name.")
    tool = forms.CharField(
        max_length=200, help_text="A write tool's code. A destructive tool cannot be approved ahead."
    )
    arguments = forms.JSONField(
        required=False,
        initial=dict,
        label="Only with these arguments",
        help_text='JSON, such as {"ticket_id": 1041}. With none, any arguments are covered.',
        widget=forms.Textarea({"rows": 2, "class": "mono"}),
    )

    def clean_arguments(self) -> dict[str, Any]:
        arguments = self.cleaned_data["arguments"]
        if not isinstance(arguments, dict | None):
            raise forms.ValidationError("Give a JSON object, with an argument's name before each value.")
        return arguments or {}


def require_valid_form(form: forms.Form) -> dict[str, Any]:
    """Return `form.cleaned_data` or raise `UserFacingError`, for forms that are not re-rendered with errors."""
    if not form.is_valid():
        raise UserFacingError(
            "Nothing was changed. " + " ".join(f"{name}: {errors[0]!s}" for name, errors in form.errors.items()),
            code="invalid_form",
        )
    return form.cleaned_data
