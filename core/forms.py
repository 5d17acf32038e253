"""Shared form fields, the form renderer, and optimistic concurrency checks for edit forms."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib.auth.password_validation import validate_password
from django.forms.renderers import TemplatesSetting
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import Truncator

from core.durations import format_duration, parse_duration
from core.exceptions import ConflictError, UserFacingError


class NewPasswordField(forms.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            strip=False,
            max_length=1000,
            validators=[validate_password],
            help_text="At least 10 characters.",
            widget=forms.PasswordInput({"autocomplete": "new-password"}),
            **options,
        )


def render_version_field(*values: object) -> SafeString:
    """Render the hidden field `seen`, a fingerprint of the saved `values`. Template tag: `{% version_field a b %}`."""
    return _render_hidden_input(" ".join(map(_compute_fingerprint, enumerate(values))))


def check_form_not_stale(data: Mapping[str, Any], subject: str, *values: object) -> None:
    """Raise `ConflictError` if `values` differ from those that the form which posted `data` was rendered with.

    Call this under the lock that the save takes. `EditForm` makes the same check for each of its fields.
    """
    if any(_has_changed(data, value) for value in enumerate(values)):
        raise ConflictError(
            f"Nothing was saved, because {subject} was changed after you opened the page. Review it again.",
            code="stale_form",
        )


class EditForm(forms.Form):
    """A form that edits the saved values in `initial`, and refuses to overwrite changes made since it was rendered.

    The template puts `{{ form.version_field }}` inside the form. A conflict renews it, so a second save succeeds.
    """

    save_button = ""  # name of the submit button, for a form that is also posted for previews
    has_conflict = False

    @property
    def version_field(self) -> SafeString:
        submitted_fingerprints = "" if self.has_conflict else self.data.get("seen")
        return _render_hidden_input(
            submitted_fingerprints or " ".join(_compute_fingerprint((field.name, field.initial)) for field in self)
        )

    def full_clean(self) -> None:
        super().full_clean()
        if not self.initial or (self.save_button and self.save_button not in self.data):
            return
        changed_fields = (field for field in self if _has_changed(self.data, (field.name, field.initial)))
        if conflicting_fields := [
            field
            for field in changed_fields
            if _format_field_value(field, field.initial) != _format_field_value(field, field.data)
        ]:
            self.has_conflict = True
            descriptions = (
                f"“{field.label}” is now “{Truncator(_format_field_value(field, field.initial)).chars(200)}”."
                for field in conflicting_fields
            )
            self.add_error(
                None,
                "Nothing was saved, because this was changed after you opened it. "
                f"{' '.join(descriptions)} The form still has your values: save again to apply them.",
            )


def _render_hidden_input(fingerprints: str) -> SafeString:
    return format_html('<input type="hidden" name="seen" value="{}">', fingerprints)


def _compute_fingerprint(keyed_value: tuple[object, object]) -> str:
    return hashlib.sha256(repr(keyed_value).encode()).hexdigest()[:16]


def _has_changed(data: Mapping[str, Any], keyed_value: tuple[object, object]) -> bool:
    fingerprints = data.get("seen", "").split()
    return bool(fingerprints) and _compute_fingerprint(keyed_value) not in fingerprints


def _format_field_value(field: forms.BoundField, value: Any) -> str:
    if isinstance(field.field, forms.BooleanField):
        return "on" if value else "off"
    value = field.field.prepare_value(value)
    text = " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return text.replace("\r\n", "\n").strip() or "(empty)"


@contextmanager
def catch_form_errors(form: forms.BaseForm) -> Iterator[None]:
    """Add a `UserFacingError` raised in this block to the errors of `form`, which keeps the submitted values."""
    try:
        yield
    except UserFacingError as error:
        form.add_error(None, str(error))


class FormRenderer(TemplatesSetting):
    """Renders `{{ form }}` and `{{ form.name.as_field_group }}` with the shared markup."""

    form_template_name = "parts/form.html"
    field_template_name = "parts/field.html"


class DurationField(forms.CharField):
    """A duration in the notation of the organization file, such as 72h."""

    def prepare_value(self, value: Any) -> Any:
        return format_duration(value) if isinstance(value, timedelta) else value

    def clean(self, value: Any) -> timedelta:
        try:
            return parse_duration(super().clean(value))
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error
