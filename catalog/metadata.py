"""Tool metadata: how a tool's calls are summarized, rendered, checked and corrected.

A tool has three layers of it: its manifest's, an accepted profile's and an admin's. To add a key, add a field to
`ToolMetadata`. Manifests, organization files, the REST API and the tool's page all derive their keys from that class.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    model_validator,
)

from catalog.definitions import Code
from core.argument_paths import find_values, parse_path
from core.validation import Label, StrictModel, Text

MAX_PATH_COUNT = 50
MAX_SUMMARY_VALUE_LENGTH = 80
# A placeholder, or a doubled brace, which stands for a literal one.
SUMMARY_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")

KeyPath = tuple[str | int, ...]  # a location within the metadata, for error messages
DisplayKind = Literal[
    "text", "json", "code", "shell", "sql", "diff", "unified_diff", "markdown", "html", "table", "amount"
]
OPTIONS_BY_KIND = {
    "diff": {"against", "against_context", "old_key", "new_key", "context_lines", "file_name_from"},
    "code": {"language", "file_name_from"},
    "sql": {"dialect"},
    "amount": {"currency", "currency_from", "minor_units", "currency_exponent"},
}


def _validate_path(path: str) -> str:
    parse_path(path)
    return path


def _validate_summary(template: str) -> str:
    if len(template.splitlines()) > 1:
        raise ValueError("a summary must be one line")
    if re.search("[{}]", SUMMARY_TOKEN.sub("", template)):
        raise ValueError("a brace is not matched. Write a placeholder as {path}, and a literal brace as {{ or }}")
    for path in list_summary_paths(template):
        parse_path(path)
    return template


ArgumentPath = Annotated[Text, StringConstraints(max_length=200), AfterValidator(_validate_path)]
ArgumentPaths = Annotated[tuple[ArgumentPath, ...], Field(max_length=MAX_PATH_COUNT)]


class FrozenModel(StrictModel):
    model_config = ConfigDict(frozen=True)


class Display(FrozenModel):
    """A renderer and its options. `against` and the `_from` options are paths of other arguments of the call."""

    kind: DisplayKind
    against: ArgumentPath | None = None  # the argument that has the old text
    against_context: bool = False  # the old text is the result of `review_context`
    old_key: Label = "oldText"  # the keys of each item in a list of edits
    new_key: Label = "newText"
    context_lines: Annotated[int, Field(ge=0, le=100)] = 3
    language: Label = ""
    file_name_from: ArgumentPath | None = None
    dialect: Literal[
        "postgres", "mysql", "sqlite", "tsql", "oracle", "bigquery", "snowflake", "redshift", "duckdb", "clickhouse"
    ] = "postgres"
    currency: Annotated[str, StringConstraints(pattern="^([A-Za-z]{3})?$")] = ""
    currency_from: ArgumentPath | None = None
    minor_units: bool = False
    currency_exponent: Annotated[int, Field(ge=0, le=18)] | None = None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if unsupported := self.model_fields_set - {"kind"} - OPTIONS_BY_KIND.get(self.kind, set()):
            raise ValueError(f"the kind {self.kind} has no option {min(unsupported)}")
        if self.against and self.against_context:
            raise ValueError("set either against or against_context, not both")
        if self.minor_units and not (self.currency or self.currency_from) and self.currency_exponent is None:
            raise ValueError("minor_units requires currency, currency_from or currency_exponent")
        return self

    def resolve_options(self, arguments: Mapping[str, Any], context_text: str | None = None) -> dict[str, Any]:
        """Return the keyword arguments of `RenderOptions` for a call with `arguments`."""
        copied = {"old_key", "new_key", "context_lines", "language", "dialect", "minor_units", "currency_exponent"}
        return self.model_dump(include=copied) | {
            "old_text": context_text if self.against_context else _find_string(arguments, self.against),
            "file_name": _find_string(arguments, self.file_name_from) or "",
            "currency": _find_string(arguments, self.currency_from) or self.currency,
        }


# `sql` is short for `{kind: sql}`.
DisplayOrKind = Annotated[Display, BeforeValidator(lambda value: {"kind": value} if isinstance(value, str) else value)]


class Constant(FrozenModel):
    value: JsonValue


class ReviewContext(FrozenModel):
    """A read whose result the reviewer sees beside the call."""

    tool: Code
    # For each argument of `tool`, the path of an argument of the reviewed call, or `{value: <constant>}`.
    arguments: Annotated[dict[Label, ArgumentPath | Constant], Field(max_length=MAX_PATH_COUNT)] = {}
    compare: bool | ArgumentPaths = False  # true for the whole result, or paths into the result
    display: DisplayOrKind | None = None  # the renderer for the result

    def build_arguments(self, call_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of the read. A path that selects nothing is omitted, and one with `*` gives a list."""
        arguments: dict[str, Any] = {}
        for name, source in self.arguments.items():
            if isinstance(source, Constant):
                arguments[name] = source.value
            elif source in call_arguments:  # a top-level name may contain a dot
                arguments[name] = call_arguments[source]
            elif values := [value for _, value in find_values(call_arguments, source)]:
                arguments[name] = values if "*" in parse_path(source) else values[0]
        return arguments


class ToolMetadata(FrozenModel):
    summary: Annotated[Text, StringConstraints(max_length=200), AfterValidator(_validate_summary)] = Field(
        "", description="One line for the queue, with a placeholder such as {path} for each argument value."
    )
    display: dict[ArgumentPath, DisplayOrKind] = Field(
        {}, max_length=MAX_PATH_COUNT, description="The renderer for each argument, such as content: diff."
    )
    review_context: ReviewContext | None = Field(
        None, description="A read whose result reviewers see. With compare, it is read again before the call is sent."
    )
    editable: ArgumentPaths = Field((), description="The arguments that a reviewer may correct.")
    secret: ArgumentPaths = Field((), description="The arguments that are masked and encrypted.")
    # None means that nobody has said. An empty tuple means that the tool sends nothing anywhere.
    destinations: ArgumentPaths | None = Field(
        None, description="The arguments that say where data or money goes. [] states that there are none."
    )
    read_when: Annotated[Text, StringConstraints(max_length=2000)] = Field(
        "", description="A CEL condition under which a call counts as a read and needs no approval."
    )
    effect_key: ArgumentPaths = Field(
        (), description="The arguments that identify the effect. A second call with the same values is held."
    )

    def to_layer(self) -> dict[str, Any]:
        """Return the metadata keys that were set, in their stored form. A subclass's other fields are left out."""
        return self.model_dump(mode="json", include=set(ToolMetadata.model_fields), exclude_unset=True)

    def iterate_argument_paths(self) -> Iterator[tuple[KeyPath, str]]:
        """Yield each path into the call's arguments that this metadata names, after its location in the metadata."""
        for path in list_summary_paths(self.summary):
            yield ("summary",), path
        for path, display in self.display.items():
            yield ("display", path), path
            for option in ("against", "file_name_from", "currency_from"):
                if other_path := getattr(display, option):
                    yield ("display", path, option), other_path
        for name, source in (self.review_context.arguments if self.review_context else {}).items():
            if isinstance(source, str):
                yield ("review_context", "arguments", name), source
        for key in ("editable", "secret", "destinations", "effect_key"):
            for index, path in enumerate(getattr(self, key) or ()):
                yield (key, index), path


NO_METADATA = ToolMetadata()


def merge_layers(*layers: Mapping[str, Any]) -> ToolMetadata:
    """Merge stored layers. A later layer's key replaces an earlier one's, except that `secret` accumulates."""
    merged = {key: value for layer in layers for key, value in layer.items()}
    if not merged:
        return NO_METADATA
    metadata = ToolMetadata.model_validate(merged)
    secret_paths = tuple(dict.fromkeys(path for layer in layers for path in layer.get("secret", ())))
    return metadata.model_copy(update={"secret": secret_paths}) if secret_paths else metadata


def list_summary_paths(template: str) -> list[str]:
    return [match[1].strip() for match in SUMMARY_TOKEN.finditer(template) if match[1] is not None]


def fill_summary(template: str, arguments: Mapping[str, Any] | None) -> str:
    """Return `template` as one line of plain text, filled from `arguments`, whose secrets must already be masked.

    With `arguments=None`, each placeholder becomes its path in angle brackets, so the result contains no value.
    """

    def format_placeholder(path: str) -> str:
        if arguments is None:
            return f"<{path}>"
        return _format_summary_values([value for _, value in find_values(arguments, path)])

    return _substitute_placeholders(template, format_placeholder)


def _substitute_placeholders(template: str, format_placeholder: Callable[[str], str]) -> str:
    return SUMMARY_TOKEN.sub(
        lambda match: match[0][0] if match[1] is None else format_placeholder(match[1].strip()), template
    )


def _format_summary_values(values: list[Any]) -> str:
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    texts = (
        item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
        for item in items[:MAX_SUMMARY_VALUE_LENGTH]
    )
    text = " ".join(", ".join(texts).split(maxsplit=MAX_SUMMARY_VALUE_LENGTH))
    if len(text) > MAX_SUMMARY_VALUE_LENGTH:
        text = text[: MAX_SUMMARY_VALUE_LENGTH - 1] + "…"
    # A direction override in one value could otherwise reorder the rest of the line.
    return "".join(character if character.isprintable() else "\ufffd" for character in text) or "(none)"


def _find_string(arguments: Mapping[str, Any], path: str | None) -> str | None:
    values = find_values(arguments, path) if path else []
    return values[0][1] if values and isinstance(values[0][1], str) else None
