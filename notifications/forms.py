"""Forms for channels, escalation, the Slack app and a member's preferences."""

from collections.abc import Iterable
from typing import Any

from django import forms

from core.forms import DurationField, EditForm
from notifications.backends import CHANNEL_BACKENDS
from notifications.models import Preference

EVENTS_HELP = "Actions of the audit log, with spaces between them. Globs such as call.* work."


class WordListField(forms.CharField):
    separator = " "

    def prepare_value(self, value: Any) -> Any:
        return self.separator.join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        return str(super().clean(value)).replace(",", " ").split()


class LineListField(WordListField):
    separator = "\n"

    def clean(self, value: Any) -> list[str]:
        return [line.strip() for line in forms.CharField.clean(self, value).splitlines() if line.strip()]


class ChannelSettingsForm(forms.Form):
    events = WordListField(required=False, help_text=EVENTS_HELP)
    tool_codes = WordListField(
        required=False, label="Only these tools", help_text="Codes or globs, such as billing.*, with spaces between."
    )
    agents = WordListField(required=False, label="Only these agents")
    rules = LineListField(
        required=False,
        label="Only calls held by these rules",
        widget=forms.Textarea({"rows": 2}),
        help_text="One name on each line. A call has to match each of these three fields that is filled in.",
    )
    show_arguments = forms.BooleanField(
        required=False,
        label="Show argument values",
        help_text="Everyone who can read the channel sees them. Secrets and sensitive data stay masked.",
    )


class ChannelForm(ChannelSettingsForm):
    name = forms.CharField(max_length=50, help_text="A standing agent can send its output to a channel by this name.")
    kind = forms.ChoiceField(choices=[(kind, backend.label) for kind, backend in CHANNEL_BACKENDS.items()])
    url = forms.CharField(
        required=False,
        label="Address",
        max_length=2000,
        help_text="For every kind except Slack. It is stored encrypted, and not shown again.",
    )
    slack_channel = forms.CharField(
        required=False,
        label="Slack channel",
        max_length=100,
        help_text="For Slack only: the channel's ID, such as C0123ABCD. Invite the app to it.",
    )
    events = WordListField(
        required=False,
        help_text=f"{EVENTS_HELP} Left empty, chat hears of what needs a person, and a webhook gets every event.",
    )

    field_order = ["name", "kind", "url", "slack_channel", "events"]


class ChannelEditForm(EditForm, ChannelSettingsForm):
    active = forms.BooleanField(required=False, label="Send to this channel")


class EscalationForm(EditForm):
    after = DurationField(label="Escalate after", help_text="A duration such as 30m, 4h or 1d.")
    role = forms.CharField(required=False, max_length=50, label="Notify the members with this role")
    channel = forms.ChoiceField(required=False, label="Notify this channel")

    def __init__(self, *args: Any, channel_names: Iterable[str], **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["channel"].choices = [("", "None"), *((name, name) for name in channel_names)]  # type: ignore[attr-defined]


class PreferencesForm(EditForm):
    medium = forms.ChoiceField(choices=Preference.Medium, label="Notify me by")
    frequency = forms.ChoiceField(
        choices=Preference.Frequency,
        label="How often",
        help_text="After a mail, further notices are collected for five minutes.",
    )
    away_until = forms.DateTimeField(
        required=False,
        widget=forms.DateTimeInput({"type": "datetime-local"}, format="%Y-%m-%dT%H:%M"),
        help_text="Until then you get no notices. You can still decide calls.",
    )


class SlackCredentialsForm(forms.Form):
    bot_token = forms.CharField(
        max_length=500,
        widget=forms.PasswordInput({"autocomplete": "off"}),
        help_text="Under OAuth & Permissions, after you install the app. It starts with xoxb-.",
    )
    app_token = forms.CharField(
        max_length=500,
        label="App-level token",
        widget=forms.PasswordInput({"autocomplete": "off"}),
        help_text="Generate one under Basic Information, with the scope connections:write. It starts with xapp-.",
    )
    signing_secret = forms.CharField(
        max_length=500, widget=forms.PasswordInput({"autocomplete": "off"}), help_text="Under Basic Information."
    )
