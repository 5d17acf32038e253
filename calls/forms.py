"""The form of the "Why?" page."""

import json
from typing import Any

from django import forms

from catalog.forms import CODE_INPUT_ATTRS


class ExplanationForm(forms.Form):
    member = forms.CharField(required=False, widget=forms.TextInput({"list": "members", "autocomplete": "off"}))
    tool = forms.CharField(required=False, max_length=300, widget=forms.TextInput(CODE_INPUT_ATTRS | {"list": "tools"}))
    can_prompt = forms.BooleanField(label="The client can show approval prompts", required=False)
    arguments = forms.CharField(
        required=False,
        widget=forms.Textarea(CODE_INPUT_ATTRS | {"rows": 3}),
        help_text="A JSON object. With it, the schema and every rule are checked too. Nothing is sent.",
    )
    call = forms.UUIDField(required=False)

    def clean_arguments(self) -> Any:
        try:
            arguments = json.loads(self.cleaned_data["arguments"] or "null")
        except (ValueError, RecursionError) as error:
            raise forms.ValidationError(f"This is not JSON: {error}.") from error
        if not isinstance(arguments, dict | None):
            raise forms.ValidationError('Give an object, such as {"amount": 20}.')
        return arguments
