"""Forms for agents, servers and tool overrides. The Pydantic models of files and REST validate their input."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, TypeVar

from django import forms
from pydantic import BaseModel, ValidationError

from catalog.actions.servers import EDITABLE_FIELDS_BY_KIND
from catalog.actions.tools import ToolOverride
from catalog.definitions import AgentDefinition, BudgetDefinition
from catalog.models import Agent, CommitMode, Server, SideEffects
from core.forms import EditForm
from core.validation import capitalize_message, format_error_cause

ModelT = TypeVar("ModelT", bound=BaseModel)

CODE_INPUT_ATTRS = {"class": "mono", "spellcheck": "false", "autocapitalize": "off", "autocomplete": "off"}
SECRET_INPUT_ATTRS = {"autocomplete": "off", "spellcheck": "false", "class": "mono"}
SECRET_FIELD_LABELS = {"headers": "headers", "env": "variables", "credential": "API key"}


def split_patterns(text: str) -> list[str]:
    """Split `text` into codes and globs at whitespace, commas and byte order marks."""
    return re.findall(r"[^\s,\ufeff]+", text)


class PatternsField(forms.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(widget=forms.Textarea(CODE_INPUT_ATTRS | {"rows": 3}), **options)

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value


def build_optional_field(label: str, help_text: str = "", widget: forms.Widget | None = None) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


def validate_form_data(form: forms.Form, model_class: type[ModelT], data: Mapping[str, Any]) -> ModelT | None:
    """Validate `data` as `model_class`. On failure, add each error to its field of `form` and return None."""
    if form.errors:
        return None
    try:
        return model_class.model_validate(data)
    except ValidationError as validation_error:
        for error in validation_error.errors()[:20]:
            field = next((str(step) for step in reversed(error["loc"]) if step in form.fields), None)
            form.add_error(field, capitalize_message(format_error_cause(error)))
        return None


def get_submitted_values(form: forms.Form) -> dict[str, Any]:
    data = {name: value for name, value in form.cleaned_data.items() if value not in ("", None)}
    return data | {"tool_codes": split_patterns(data.get("tool_codes", ""))}


class AgentForm(EditForm):
    code = forms.CharField(
        widget=forms.TextInput(CODE_INPUT_ATTRS), help_text="Such as support.assistant. It cannot be changed."
    )
    name = build_optional_field("Name")
    description = build_optional_field(
        "Description", "What members read before they opt in.", forms.Textarea({"rows": 2})
    )
    tool_codes = PatternsField(label="Tools it claims", help_text="Codes or globs such as git.*, one a line.")
    commit_mode = forms.ChoiceField(label="Writes", choices=CommitMode.choices, widget=forms.RadioSelect)
    visibility = forms.ChoiceField(label="Who may opt in", choices=Agent.Visibility.choices, widget=forms.RadioSelect)
    expose_to_mcp = forms.BooleanField(label="Offer its tools to MCP clients", required=False)
    expose_to_workflow = forms.BooleanField(label="Let the REST API start runs of it", required=False)
    gated_by_feature = build_optional_field(
        "Needs the feature", "It works only while the organization has this feature."
    )
    active = forms.BooleanField(label="Switched on", required=False)
    provider_binding = build_optional_field(
        "Provider binding", "A name from the Models page. Chat and prompts need one."
    )
    model = build_optional_field("Model")
    temperature = build_optional_field("Temperature", "From 0 to 2.")
    system_prompt = build_optional_field("System prompt", widget=forms.Textarea({"rows": 6}))
    max_tokens_per_run = build_optional_field("Maximum tokens per run")
    max_cost_usd_per_run = build_optional_field("Maximum cost per run, in US dollars")
    kind = build_optional_field("Kind", "Only a label.")
    product = build_optional_field("Product", "Only a label.")

    definition: AgentDefinition | None = None

    def __init__(self, data: Mapping[str, Any] | None, agent: Agent) -> None:
        super().__init__(data, initial={name: getattr(agent, name) for name in self.base_fields})
        self.fields["code"].disabled = agent.pk is not None
        self.fields["active"].disabled = agent.pk is None

    def clean(self) -> None:
        data = get_submitted_values(self)
        del data["active"]
        data["system_prompt"] = data.get("system_prompt", "").replace("\r\n", "\n")
        data["description"] = data.get("description", "").replace("\r\n", "\n")
        budget = {name: data.pop(name) for name in BudgetDefinition.model_fields if name in data}
        self.definition = validate_form_data(self, AgentDefinition, data | {"budget": budget})


def _build_textarea(placeholder: str) -> forms.Textarea:
    return forms.Textarea({"rows": 2, "placeholder": placeholder, **SECRET_INPUT_ATTRS})


def _parse_pairs(text: str, separator: str) -> dict[str, str]:
    pairs = {}
    for line_number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        name, has_separator, value = line.partition(separator)
        if has_separator:
            pairs[name.strip()] = value.strip()
        elif line.strip():
            raise forms.ValidationError(f"Line {line_number} should be a name, “{separator}” and a value.")
    return pairs


class ServerForm(EditForm):
    code = forms.CharField(
        help_text="A short name such as github. It starts the code of each of its tools, and never changes."
    )
    client = forms.ChoiceField(choices=Server.Client.choices, widget=forms.RadioSelect)
    address = forms.CharField(
        widget=forms.TextInput({"inputmode": "url", "placeholder": "https://mcp.example.com/mcp"})
    )
    command = forms.CharField(
        widget=forms.TextInput({"placeholder": "uvx mcp-server-time", "class": "mono"}),
        help_text="Quoted as in a shell, and not run by one: nothing in it is expanded.",
    )
    public_location = forms.BooleanField(
        label="This holds no secret, so show all of it",
        required=False,
        help_text="Otherwise pages, exports and the audit log show only the host or the program, and *** for the rest.",
    )
    cwd = forms.CharField(label="Working directory", required=False, help_text="Where it runs. Empty means /.")
    env = forms.CharField(
        label="Variables",
        required=False,
        widget=_build_textarea("API_KEY=…"),
        help_text="One on each line. It gets these and a minimal PATH, and nothing else.",
    )
    member_auth = forms.ChoiceField(
        label="Whose account it uses", choices=Server.MemberAuth.choices, required=False, widget=forms.RadioSelect
    )
    sessions = forms.ChoiceField(
        choices=Server.Sessions.choices,
        required=False,
        widget=forms.RadioSelect,
        help_text="Share one only if the server keeps no state between calls, such as a sign-in or an open page.",
    )
    headers = forms.CharField(
        required=False,
        widget=_build_textarea("Authorization: Bearer …"),
        help_text="One on each line, sent with everyone's calls. Stored encrypted and never shown again.",
    )
    credential = forms.CharField(
        label="API key",
        required=False,
        widget=forms.PasswordInput({"autocomplete": "new-password"}, render_value=True),
        help_text="For an app from an OpenAPI document: its key, bearer token or user:password.",
    )
    remove = forms.MultipleChoiceField(label="Stored secrets", required=False, widget=forms.CheckboxSelectMultiple)
    timeout_seconds = forms.FloatField(label="Timeout, in seconds", initial=30, required=False)
    oauth_client_id = forms.CharField(
        label="OAuth client ID",
        required=False,
        help_text="Only if the server does not let clients register themselves.",
    )
    oauth_client_secret = forms.CharField(
        label="OAuth client secret",
        required=False,
        widget=forms.PasswordInput({"autocomplete": "new-password"}, render_value=True),
    )
    oauth_scopes = forms.CharField(
        label="OAuth scopes", required=False, help_text="With spaces between. Empty asks for what the server suggests."
    )

    def __init__(self, data: Any, server: Server) -> None:
        """`server` is the server to edit, or an unsaved one whose `kind` selects the fields for adding."""
        initial = {name: getattr(server, name) for name in ("cwd", "member_auth", "sessions", "oauth_scopes")}
        initial |= {"address": server.displayed_address, "command": shlex.join(server.displayed_command)}
        initial["public_location"] = server.public_location
        initial["timeout_seconds"] = f"{server.timeout_seconds:g}"
        initial["oauth_client_id"] = (server.oauth_client or {}).get("client_id", "")
        super().__init__(data, initial=initial)
        secret_fields = {name: self.fields[name] for name in SECRET_FIELD_LABELS if getattr(server, name)}
        field_names = EDITABLE_FIELDS_BY_KIND[Server.Kind(server.kind)] | ({"remove"} if secret_fields else set())
        field_names |= {"client"} if server.kind == Server.Kind.CLIENT else set()
        self.fields = {
            name: field
            for name, field in self.fields.items()
            if name in field_names or (name == "code" and not server.pk)
        }
        for field in secret_fields.values():
            field.help_text = "Leave it empty to keep what is stored. What you type replaces all of that."
        self._set_choices("remove", [(name, f"Remove the {SECRET_FIELD_LABELS[name]}") for name in secret_fields])
        if server.kind == Server.Kind.HTTP:
            self._set_choices("member_auth", [choice for choice in Server.MemberAuth.choices if choice[0] != "oauth"])

    def _set_choices(self, name: str, choices: list[tuple[str, Any]]) -> None:
        if isinstance(field := self.fields.get(name), forms.ChoiceField):
            field.choices = choices

    def clean_command(self) -> list[str]:
        try:
            return shlex.split(self.cleaned_data["command"])
        except ValueError as error:
            raise forms.ValidationError(f"{error}.") from error

    def clean_headers(self) -> dict[str, str]:
        return _parse_pairs(self.cleaned_data["headers"], ":")

    def clean_env(self) -> dict[str, str]:
        return _parse_pairs(self.cleaned_data["env"], "=")

    @property
    def advanced_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field.name.startswith(("oauth_", "timeout_"))]

    @property
    def basic_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field not in self.advanced_fields]

    def to_definition(self, model_class: type[ModelT]) -> ModelT | None:
        if not self.is_valid():
            return None
        values = dict(self.cleaned_data)
        removed = values.pop("remove", ())
        optional = (*SECRET_FIELD_LABELS, "oauth_client_secret", "timeout_seconds", "sessions")
        unchanged_if_empty = [name for name in optional if name not in removed]
        submitted_values = {
            name: value for name, value in values.items() if name not in unchanged_if_empty or value or value == 0
        }
        return validate_form_data(self, model_class, submitted_values)


class OverrideForm(forms.Form):
    side_effects = forms.ChoiceField(
        required=False, choices=[("", "Leave as it is"), ("declared", "As declared"), *SideEffects.choices]
    )
    retry = forms.ChoiceField(
        label="Sent, and no answer",
        required=False,
        choices=[
            ("", "Leave as it is"),
            ("declared", "As declared"),
            ("unsafe", "A person decides"),
            ("inherent", "Send again: repeating is harmless"),
            ("header", "Send again, with a key in a header"),
            ("argument", "Send again, with a key in an argument"),
        ],
    )
    key_name = forms.CharField(
        label="The key's name", required=False, widget=forms.TextInput({"placeholder": "Idempotency-Key"})
    )

    def to_definition(self) -> ToolOverride | None:
        if not self.is_valid():
            return None
        side_effects, retry, key_name = (self.cleaned_data[name] for name in self.fields)
        values: dict[str, Any] = {}
        if side_effects:
            values["side_effects"] = None if side_effects == "declared" else side_effects
        if retry in ("header", "argument"):
            if not key_name:
                self.add_error("key_name", f"Name the {retry} that carries the key.")
                return None
            values["approval_retry"] = {"mode": "idempotency_key", "key_location": retry, "key_name": key_name}
        elif retry:
            values["approval_retry"] = None if retry == "declared" else {"mode": retry}
        return validate_form_data(self, ToolOverride, values)
