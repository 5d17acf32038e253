"""Pydantic types shared by manifests, organization files and the REST API."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from catalog.codes import normalize_code
from core.validation import Label, Lowercased, Name, StrictModel, Text, match_pattern

FORM_MEDIA_TYPE, MULTIPART_MEDIA_TYPE = "application/x-www-form-urlencoded", "multipart/form-data"

Code = Annotated[
    str,
    AfterValidator(normalize_code),
    match_pattern(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", "letters, digits, dots, - and _"),
]
CodePattern = Annotated[
    str,
    AfterValidator(normalize_code),
    match_pattern(r"[A-Za-z0-9_.*?-]{1,200}", "a tool's code, or a glob such as git.*"),
]
SideEffectsName = Annotated[Literal["read", "write", "destructive"], Lowercased]


def slugify_server_code(name: str) -> str:
    """Convert an external `name`, such as a document's title, to a server code."""
    return re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_")[:50].rstrip("-")


class RetryDefinition(StrictModel):
    mode: Annotated[Literal["unsafe", "inherent", "idempotency_key"], Lowercased]
    key_location: Annotated[Literal["header", "argument"], Lowercased] | None = None
    key_name: Annotated[str, match_pattern(r"[A-Za-z0-9_.-]{1,100}", "the name of a header or an argument")] | None = (
        None
    )

    @model_validator(mode="after")
    def _check_key_options(self) -> Self:
        requires_key = self.mode == "idempotency_key"
        if (self.key_location is not None, self.key_name is not None) != (requires_key, requires_key):
            raise ValueError("key_location and key_name are required with mode idempotency_key, and only with it")
        return self


class BudgetDefinition(StrictModel):
    max_tokens_per_run: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    max_cost_usd_per_run: Annotated[Decimal, Field(gt=0, max_digits=12, decimal_places=6)] | None = None


class AgentDefinition(StrictModel):
    code: Code
    name: Label = ""
    description: Text = ""
    kind: Label = ""
    product: Label = ""
    commit_mode: Annotated[Literal["hitl", "auto"], Lowercased] = "hitl"
    tool_codes: list[CodePattern]
    visibility: Annotated[Literal["platform", "private"], Lowercased] = "platform"
    gated_by_feature: Label = ""
    expose_to_mcp: bool = False
    expose_to_workflow: bool = False
    provider_binding: Name = ""
    model: Label = ""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    system_prompt: Text = ""
    budget: BudgetDefinition = BudgetDefinition()

    def to_field_values(self) -> dict[str, Any]:
        """Return the field values for the `Agent` row."""
        values = self.model_dump(exclude={"code", "budget"})
        return values | self.budget.model_dump() | {"name": self.name or self.code}
