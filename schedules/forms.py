"""Forms for standing agents, their schedules, and snoozing findings."""

from typing import Any

from django import forms
from django.utils.timezone import now
from pydantic import ValidationError

from accounts.models import Member
from core.exceptions import UserFacingError
from core.forms import EditForm
from core.validation import capitalize_message, format_error_cause
from policies.snapshot import get_snapshot
from runs.references import REFERENCE_HELP
from runs.verification import get_usable_agents
from schedules.choices import get_channel_names
from schedules.cron import MAX_EXPRESSION_LENGTH, CronSchedule, resolve_timezone
from schedules.definitions import MAX_HISTORY, StandingAgentDefinition, derive_code
from schedules.step_builder import parse_steps

STEPS_EXAMPLE = "- tool: helpdesk.list_tickets\n  arguments: {status: open}"


class SnoozeForm(forms.Form):
    until = forms.DateField(required=False)


class TimingForm(EditForm):
    schedule = forms.CharField(
        max_length=MAX_EXPRESSION_LENGTH,
        help_text="Cron: minute, hour, day of month, month, day of week. @daily and MON-FRI work too.",
        widget=forms.TextInput({"class": "mono", "autocomplete": "off", "spellcheck": "false"}),
    )
    timezone = forms.CharField(label="Time zone", max_length=100, widget=forms.TextInput({"list": "zones"}))

    def clean(self) -> None:
        values, field = self.cleaned_data, "timezone"
        try:
            if "timezone" in values and "schedule" in values:
                zone, field = resolve_timezone(values["timezone"]), "schedule"
                self.timing = CronSchedule.parse(values["schedule"], zone, now())
        except UserFacingError as error:
            self.add_error(field, str(error))


class ToolsField(forms.MultipleChoiceField):
    def valid_value(self, value: str) -> bool:
        return True  # `check_declaration` validates the tools and names the rejected ones


class StandingAgentForm(TimingForm):
    name = forms.CharField(max_length=100)
    code = forms.CharField(required=False, help_text="For scripts. Left empty, it comes from the name.")
    description = forms.CharField(required=False)
    agent = forms.ChoiceField(help_text="Its grants, rules, model and budget apply.")
    run_as = forms.ChoiceField(label="Runs as", required=False)
    required_tools = ToolsField(error_messages={"required": "Tick each tool that it may use: it gets no others."})
    prompt = forms.CharField(
        required=False, widget=forms.Textarea({"rows": 5}), help_text="What a model is to do in each run."
    )
    steps = forms.CharField(
        label="The fixed steps as text",
        required=False,
        max_length=100_000,
        widget=forms.Textarea({"rows": 8, "class": "mono", "placeholder": STEPS_EXAMPLE, "spellcheck": "false"}),
        help_text=REFERENCE_HELP,
    )
    history = forms.IntegerField(
        label="Earlier outputs that the model sees", required=False, initial=0, min_value=0, max_value=MAX_HISTORY
    )
    on_hold = forms.ChoiceField(
        label="When a write is held",
        required=False,
        choices=[("wait", "Wait for the decision"), ("continue", "Leave it in the queue and go on")],
    )
    channel = forms.ChoiceField(label="Send its output to", required=False)

    def __init__(self, *args: Any, by: Member, editing: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        snapshot = get_snapshot(by.org_id)
        service_accounts = [
            member for member in snapshot.members.values() if member.is_service_account and by.has_role("admin")
        ]
        self.principals = {member.name: member for member in (by, *sorted(service_accounts, key=str))}
        agents = {
            code: agent
            for member in self.principals.values()
            for code, agent in get_usable_agents(snapshot, member.pk).items()
        }
        names = {code: agent.name for code, agent in agents.items()}
        if initial_agent := self.initial.get("agent"):
            names.setdefault(initial_agent, initial_agent)
        self._set_choices("agent", list(names.items()))
        self._set_choices("run_as", [(name, name) for name in self.principals])
        self._set_choices(
            "channel", [("", "The console only"), *((name, name) for name in get_channel_names(by.org_id))]
        )
        if editing:
            self.fields["code"].disabled, self.fields["code"].help_text = True, "For scripts. It cannot be changed."
        self.selected_agent = self["agent"].value() or next(iter(names), "")
        self.principal = self.principals.get(self["run_as"].value(), by)

    def _set_choices(self, name: str, choices: list[tuple[str, str]]) -> None:
        field = self.fields[name]
        assert isinstance(field, forms.ChoiceField)
        field.choices = choices

    def clean_steps(self) -> Any:
        try:
            return self.cleaned_data["steps"] and parse_steps(self.cleaned_data["steps"])
        except UserFacingError as error:
            raise forms.ValidationError(str(error)) from error

    def clean(self) -> None:
        super().clean()
        if self.errors:
            return
        values = {name: value for name, value in self.cleaned_data.items() if value}
        try:
            self.definition = StandingAgentDefinition.model_validate({"code": derive_code(values["name"])} | values)
        except ValidationError as validation_error:
            for error in validation_error.errors()[:10]:
                field, *path = error["loc"] or ("prompt",)
                item = "Step" if field == "steps" else "Item"
                location = ", ".join(f"{item} {step + 1}" if isinstance(step, int) else step for step in path)
                cause = format_error_cause(error)
                self.add_error(str(field), f"{location}: {cause}" if location else capitalize_message(cause))
