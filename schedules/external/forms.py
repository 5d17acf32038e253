from typing import Any

from django import forms
from pydantic import ValidationError

from core.validation import capitalize_message, format_error_cause
from schedules.external.definitions import ExternalScheduleDefinition
from schedules.forms import TimingForm


class ExternalScheduleForm(TimingForm):
    code = forms.CharField(max_length=50, help_text="The scheduler's entry and the job's wrapper refer to it.")
    name = forms.CharField(max_length=100, required=False)
    description = forms.CharField(max_length=2000, required=False)
    grace = forms.CharField(help_text="A run that has not checked in this long after its time is missed, such as 10m.")
    max_runtime = forms.CharField(
        label="Maximum runtime",
        required=False,
        help_text="A run that takes longer has overrun, such as 2h. Left empty, it equals the grace.",
    )

    def __init__(self, *args: Any, editing: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["code"].disabled = editing

    def clean(self) -> None:
        super().clean()
        if self.errors:
            return
        try:
            values = {name: value for name, value in self.cleaned_data.items() if value}
            self.definition = ExternalScheduleDefinition.model_validate(values)
        except ValidationError as validation_error:
            for error in validation_error.errors():
                self.add_error(str(error["loc"][0]), capitalize_message(format_error_cause(error)))
