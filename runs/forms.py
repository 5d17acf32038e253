"""Forms for the run filter, provider bindings and model prices."""

from typing import Any

from django import forms
from django.core.validators import RegexValidator

from accounts.models import Member
from core.forms import EditForm
from runs.bindings import BindingUpdate
from runs.budget import MIN_OUTPUT_TOKENS
from runs.models import Binding, RunOrigin, RunStatus

validate_ascii_word = RegexValidator(
    r"^[!-~]*\Z", "This has a space or a character that is not ASCII. Check what was pasted."
)


class RunFilterForm(forms.Form):
    status = forms.ChoiceField(choices=[("", "Any"), *RunStatus.choices], required=False)
    kind = forms.ChoiceField(choices=[("", "Any but dry runs"), *RunOrigin.choices, ("dry", "Dry run")], required=False)
    standing_agent = forms.CharField(label="Standing agent's code", max_length=64, required=False)
    agent = forms.CharField(label="Agent's code", max_length=200, required=False)


class BindingForm(EditForm):
    code = forms.RegexField(
        r"^[A-Za-z0-9][A-Za-z0-9_-]{0,49}\Z",
        strip=True,
        label="Name",
        help_text="What an agent gives as its provider_binding.",
        error_messages={"invalid": "Use at most 50 letters, digits, - and _."},
    )
    provider = forms.ChoiceField(choices=Binding.Provider.choices)
    address = forms.CharField(
        max_length=2000,
        required=False,
        validators=[validate_ascii_word],
        help_text="Leave it empty for Anthropic and OpenAI. For Ollama it is like http://127.0.0.1:11434/v1.",
    )
    host_approved = forms.BooleanField(
        required=False,
        label="This address may be on the host or its private network",
        help_text="Only you, as the host's operator, can allow that. It holds for this host and port.",
    )
    key = forms.CharField(
        max_length=4000,
        required=False,
        validators=[validate_ascii_word],
        label="API key",
        widget=forms.PasswordInput({"autocomplete": "new-password"}),
        help_text="Stored encrypted, and never shown again. A local server may need none.",
    )
    model = forms.CharField(
        max_length=200, validators=[validate_ascii_word], help_text="For agents that name no model."
    )
    max_output_tokens = forms.IntegerField(
        min_value=MIN_OUTPUT_TOKENS, max_value=128_000, initial=8192, label="Most tokens in one answer"
    )

    def __init__(self, data: Any, *, by: Member, binding: Binding | None = None) -> None:
        initial_fields = ("provider", "address", "host_approved", "model", "max_output_tokens")
        super().__init__(data, initial={name: getattr(binding, name) for name in initial_fields} if binding else {})
        if not by.is_host_operator:
            del self.fields["host_approved"]
        if binding:
            del self.fields["code"]
        if binding and binding.has_key:
            self.fields["key"].help_text = "Leave it empty to keep the stored key. A new address needs it again."

    @property
    def change(self) -> BindingUpdate:
        values = {name: value for name, value in self.cleaned_data.items() if name != "code"}
        return BindingUpdate(**values | {"key": values["key"] or None})


class PriceForm(forms.Form):
    priced = forms.CharField(max_length=200, validators=[validate_ascii_word], label="Model")
    input = forms.DecimalField(min_value=0, max_value=100_000, decimal_places=6, label="Input, $")
    output = forms.DecimalField(min_value=0, max_value=100_000, decimal_places=6, label="Output, $")
