"""The schemas of rules and auto-approval policies in organization files and the REST API."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from catalog.definitions import Code, CodePattern
from core.durations import Duration, format_duration
from core.exceptions import UserFacingError
from core.validation import Label, Lowercased, Name, StrictModel, Text
from policies.conditions import check_return_type
from policies.identifiers import validate_pattern
from policies.models import DEFAULT_LIMIT_CALLS, DEFAULT_LIMIT_WINDOW, DEFAULT_SAMPLE_PERCENT, AutoApproval, Rule


def _require_return_type(*, number: bool) -> AfterValidator:
    def validate_source(source: str) -> str:
        try:
            if source:
                check_return_type(source, number=number)
        except UserFacingError as error:
            raise ValueError(str(error)) from error
        return source

    return AfterValidator(validate_source)


def _check_destination_pattern(pattern: str) -> str:
    validate_pattern(pattern)
    return pattern


DestinationPattern = Annotated[Text, Field(min_length=1, max_length=2048), AfterValidator(_check_destination_pattern)]
TrustedDestinations = Annotated[list[DestinationPattern], Field(max_length=500)]
Expression = Annotated[Text, Field(max_length=4000)]
SerializedDuration = Annotated[Duration, PlainSerializer(format_duration, when_used="json")]


class WindowDefinition(StrictModel):
    within: SerializedDuration
    over: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    sum: Annotated[Expression, _require_return_type(number=True)] = ""


class RuleDefinition(StrictModel):
    name: Annotated[Label, Field(min_length=1)]
    tool_codes: Annotated[list[CodePattern], Field(min_length=1)]
    when: Annotated[Expression, _require_return_type(number=False)] = ""
    window: WindowDefinition | None = None
    effect: Annotated[Literal["hold", "deny"], Lowercased]
    role: Name = ""
    quorum: Annotated[int, Field(ge=1, le=100)] = 1
    second_person: bool | None = None
    expires_after: SerializedDuration | None = None

    @model_validator(mode="after")
    def _check_hold_options(self) -> Self:
        if self.effect == "deny" and (self.role or self.quorum > 1 or self.second_person or self.expires_after):
            raise ValueError("role, quorum, second_person and expires_after go with effect: hold")
        return self

    @classmethod
    def from_rule(cls, rule: Rule) -> Self:
        window = rule.window and {
            "within": format_duration(rule.window),
            "over": rule.window_limit,
            "sum": rule.window_sum,
        }
        values = {name: getattr(rule, name) for name in cls.model_fields if getattr(rule, name)}
        values["second_person"] = rule.second_person  # false is not the default
        return cls.model_validate(
            values | {"window": window, "expires_after": rule.expires_after and format_duration(rule.expires_after)}
        )

    def to_field_values(self) -> dict[str, Any]:
        """Return the field values of the `Rule` row."""
        return self.model_dump(exclude={"window"}) | {
            "window": self.window and self.window.within,
            "window_limit": self.window and self.window.over,
            "window_sum": self.window.sum if self.window else "",
        }


class LimitDefinition(StrictModel):
    within: SerializedDuration = DEFAULT_LIMIT_WINDOW
    calls: Annotated[int, Field(ge=1, le=100_000)] = DEFAULT_LIMIT_CALLS


class AutoApprovalDefinition(StrictModel):
    name: Annotated[Label, Field(min_length=1)]
    tool_codes: Annotated[list[CodePattern], Field(min_length=1)]
    when: Annotated[Expression, _require_return_type(number=False)] = ""
    agents: list[Code] = []
    members: list[Annotated[Text, Lowercased, Field(min_length=1, max_length=254)]] = []
    allow: list[Annotated[Literal["destructive", "new_destinations", "sensitive_data"], Lowercased]] = []
    limit: LimitDefinition = LimitDefinition()
    sample_percent: Annotated[float, Field(ge=0, le=100, allow_inf_nan=False)] = DEFAULT_SAMPLE_PERCENT
    expires_on: date | None = None

    @classmethod
    def from_policy(cls, policy: AutoApproval) -> Self:
        values = {name: getattr(policy, name) for name in cls.model_fields if name != "limit"}
        limit = {"within": format_duration(policy.limit_window), "calls": policy.limit_calls}
        return cls.model_validate(values | {"limit": limit})

    def to_field_values(self) -> dict[str, Any]:
        """Return the field values of the `AutoApproval` row."""
        values = self.model_dump(exclude={"limit"}) | {"allow": sorted(set(self.allow))}
        return values | {"limit_calls": self.limit.calls, "limit_window": self.limit.within}
