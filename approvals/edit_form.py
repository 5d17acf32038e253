"""The form in which a reviewer corrects a call's editable arguments."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from django import forms

from approvals.forms import ApprovalForm
from approvals.review import CallReview
from core.argument_paths import Location, format_location

MAX_INPUT_LENGTH = 60  # a longer value gets a text area
MAX_ROW_COUNT = 24
CHARS_PER_ROW = 70


class ArgumentField(forms.CharField):
    """Edits a string as it is, and any other value as JSON. An untouched field returns `value` itself."""

    def __init__(self, value: Any, label: str) -> None:
        self.value = value
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        row_count = sum(len(line) // CHARS_PER_ROW + 1 for line in text.splitlines()) + 1
        is_multiline = len(text) > MAX_INPUT_LENGTH or "\n" in text or "\r" in text
        super().__init__(
            label=label,
            initial=text,
            required=False,
            strip=False,
            help_text="A JSON value." if isinstance(value, dict | list) else "",
            widget=forms.Textarea({"rows": min(row_count, MAX_ROW_COUNT)}) if is_multiline else None,
        )

    def clean(self, value: Any) -> Any:
        # Browsers submit every line break as CRLF, whatever the original was.
        text = _normalize_line_breaks(super().clean(value))
        if text == _normalize_line_breaks(self.initial):
            return self.value
        if isinstance(self.value, str):
            return text.replace("\n", "\r\n") if "\r\n" in self.value else text
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            expected = "a number" if type(self.value) in (int, float) else f"a JSON value ({error})"
            raise forms.ValidationError(f"Enter {expected}.") from error


class EditCallForm(ApprovalForm):
    def __init__(self, review: CallReview, data: Mapping[str, Any] | None = None) -> None:
        super().__init__(data, initial={"revision": review.call.revision, "warnings": review.warning_codes})
        self.arguments = review.call.full_arguments
        self.locations: dict[str, Location] = {}
        for index, (location, value) in enumerate(review.editable_values.items()):
            name, path = f"argument_{index}", format_location(location)
            self.fields[name] = ArgumentField(value, review.argument_titles.get(path, path))
            self.locations[name] = location
        self.order_fields(self.locations)

    def build_arguments(self) -> dict[str, Any]:
        """Return the call's whole arguments with the submitted values."""
        arguments = copy.deepcopy(self.arguments)
        for name, (*parent_keys, last_key) in self.locations.items():
            container: Any = arguments
            for key in parent_keys:
                container = container[key]
            container[last_key] = self.cleaned_data[name]
        return arguments


def _normalize_line_breaks(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
