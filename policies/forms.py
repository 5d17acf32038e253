"""The forms of the editor for rules and policies, and of the tool picker."""

from typing import Any

from django import forms

from catalog.forms import (
    CODE_INPUT_ATTRS,
    PatternsField,
    build_optional_field,
    get_submitted_values,
    split_patterns,
    validate_form_data,
)
from core.forms import EditForm
from policies.definitions import AutoApprovalDefinition, LimitDefinition, RuleDefinition
from policies.models import DEFAULT_SAMPLE_PERCENT, Allowance, AutoApproval, Rule


class ConditionForm(EditForm):
    """The fields that rules and policies share. The condition builder writes to `tool_codes` and `when`."""

    name = forms.CharField(help_text="Reviewers and agents are shown it.")
    tool_codes = PatternsField(label="Tools", help_text="Tick them above, or type codes and globs such as stripe.*.")
    when = build_optional_field(
        "Condition",
        "The checks above, in CEL. You can edit it here. Leave it empty for every call.",
        forms.Textarea(CODE_INPUT_ATTRS | {"rows": 3}),
    )

    save_button = "save"

    def clean_when(self) -> str:
        return str(self.cleaned_data["when"]).replace("\r\n", "\n")


class RuleForm(ConditionForm):
    within = build_optional_field("Within", "Such as 10m, 1h or 7d.")
    sum = build_optional_field(
        "The sum of", "Such as args.amount. Empty counts calls.", forms.TextInput(CODE_INPUT_ATTRS)
    )
    over = build_optional_field("Is over", "The limit for each member.")
    effect = forms.ChoiceField(label="Then", choices=Rule.Effect.choices, widget=forms.RadioSelect, initial="hold")
    role = build_optional_field("Deciding role", "Empty means reviewer.")
    quorum = build_optional_field("Approvals needed", "Empty means 1.")
    expires_after = build_optional_field("Expires after", "Empty means the organization's time.")
    second_person = forms.ChoiceField(
        label="Whoever asked",
        choices=[
            ("", "Can approve if one approval is needed"),
            ("true", "Cannot approve"),
            ("false", "Can approve, also as one of several"),
        ],
        help_text="They never can if the rule names a role, or if the organization requires a second person.",
        required=False,
    )

    definition: RuleDefinition | None = None

    @staticmethod
    def get_initial_values(rule: Rule) -> dict[str, Any]:
        """Return the form's initial values for a saved `rule`."""
        values = RuleDefinition.from_rule(rule).model_dump(mode="json", exclude_defaults=True)
        window: dict[str, Any] = values.pop("window", {})
        over = {"over": f"{window['over']:.15g}"} if window else {}
        if "second_person" in values:
            values["second_person"] = str(values["second_person"]).lower()
        return values | window | over | {"tool_codes": "\n".join(rule.tool_codes)}

    def clean(self) -> None:
        data = get_submitted_values(self)
        window = {name: data.pop(name) for name in ("within", "sum", "over") if name in data}
        self.definition = validate_form_data(self, RuleDefinition, data | {"window": window or None})


class PolicyForm(ConditionForm):
    agents = PatternsField(label="Agents", required=False, help_text="Codes, one a line. Empty means every agent.")
    members = PatternsField(
        label="Members", required=False, help_text="Addresses or service accounts. Empty means every member."
    )
    calls = forms.CharField(
        label="Calls at most", help_text="For each member. Further calls wait for a person.", required=False
    )
    within = build_optional_field("Within", "Such as 10m, 1h or 7d.")
    sample_percent = build_optional_field("Percent sampled", "These go to a reviewer. A rejection suspends the policy.")
    expires_on = build_optional_field("Last day", "In UTC. Empty means no expiry.", forms.TextInput({"type": "date"}))
    allow = forms.MultipleChoiceField(
        label="Also approve calls with", choices=Allowance.choices, widget=forms.CheckboxSelectMultiple, required=False
    )

    definition: AutoApprovalDefinition | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        defaults = LimitDefinition().model_dump(mode="json") | {"sample_percent": DEFAULT_SAMPLE_PERCENT}
        for name, value in defaults.items():
            self.fields[name].initial = self.fields[name].widget.attrs["placeholder"] = value

    @staticmethod
    def get_initial_values(policy: AutoApproval) -> dict[str, Any]:
        """Return the form's initial values for a saved `policy`."""
        values = AutoApprovalDefinition.from_policy(policy).model_dump(mode="json")
        limit: dict[str, Any] = values.pop("limit")
        return values | limit | {"sample_percent": f"{policy.sample_percent:.15g}"}

    def clean(self) -> None:
        data = get_submitted_values(self)
        data |= {name: split_patterns(data.get(name, "")) for name in ("agents", "members")}
        limit = {name: data.pop(name) for name in ("calls", "within") if name in data}
        self.definition = validate_form_data(self, AutoApprovalDefinition, data | {"limit": limit})


class GrantForm(EditForm):
    """`allowed` is computed by `ToolPicker` from the submitted patterns and checkboxes."""

    allowed = PatternsField(label="Allowed tools", required=False)
    save_button = "save"
