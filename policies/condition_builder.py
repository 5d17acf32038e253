"""The fields and operators that the condition builder offers. `static/condition_builder.js` fills in the templates."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from catalog.models import SideEffects, Tool
from policies.rule_validation import JSONSchema, collect_properties, expand_schemas

MAX_FIELD_COUNT = 100
MAX_FIELD_DEPTH = 3
MAX_CHOICE_COUNT = 50
MAX_INSPECTED_TOOLS = 200
KINDS_BY_JSON_TYPE = {"string": "text", "integer": "number", "number": "number", "boolean": "boolean", "array": "list"}
_FIELD_NAME = re.compile(r"(?!(in|true|false|null)$)[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Operator:
    label: str
    field_kinds: tuple[str, ...]
    template: str  # CEL, with the placeholders {field} and {value}
    value_kind: str = ""  # "text", "number", "texts", "numbers", or "" if the template has no value
    example: str = ""

    def format_clause(self, field: str, value: Any = None) -> str:
        return self.template.format(field=field, value=json.dumps(value, ensure_ascii=False))


_TEXT, _NUMBER, _LIST = ("text",), ("number",), ("list",)
_ARGUMENT = ("text", "number", "boolean", "list", "other")
OPERATORS = {
    "equals": Operator("is", _TEXT, "{field} == {value}", "text"),
    "differs": Operator("is not", _TEXT, "{field} != {value}", "text"),
    "one_of": Operator("is one of", _TEXT, "{field} in {value}", "texts", "open, closed"),
    "starts_with": Operator("starts with", _TEXT, "{field}.startsWith({value})", "text"),
    "ends_with": Operator("ends with", _TEXT, "{field}.endsWith({value})", "text"),
    "contains": Operator("contains", _TEXT, "{field}.contains({value})", "text"),
    "at_most": Operator("is at most", _NUMBER, "{field} <= {value}", "number"),
    "below": Operator("is less than", _NUMBER, "{field} < {value}", "number"),
    "above": Operator("is more than", _NUMBER, "{field} > {value}", "number"),
    "at_least": Operator("is at least", _NUMBER, "{field} >= {value}", "number"),
    "number_equals": Operator("is", _NUMBER, "{field} == {value}", "number"),
    "number_one_of": Operator("is one of", _NUMBER, "{field} in {value}", "numbers", "1, 2, 3"),
    "is_true": Operator("is true", ("boolean",), "{field} == true"),
    "is_false": Operator("is false", ("boolean",), "{field} == false"),
    "not_empty": Operator("is not empty", _LIST, "size({field}) > 0"),
    "empty": Operator("is empty", _LIST, "size({field}) == 0"),
    "includes": Operator("includes", _LIST, "{value} in {field}", "text"),
    "max_size": Operator("has a length of at most", _TEXT + _LIST, "size({field}) <= {value}", "number"),
    "read_only": Operator("is SQL that only reads", _TEXT, "sql.isReadOnly({field})"),
    "not_read_only": Operator("is SQL that may write", _TEXT, "!sql.isReadOnly({field})"),
    "within": Operator("is a path inside", _TEXT, "path.within({field}, {value})", "text", "/srv/docs"),
    "not_within": Operator("is not a path inside", _TEXT, "!path.within({field}, {value})", "text", "/srv/docs"),
    "commands": Operator("runs only the commands", _TEXT, "shell.matches({field}, {value})", "texts", "git diff, ls *"),
    "domains": Operator("has only addresses at", _TEXT + _LIST, "email.inDomains({field}, {value})", "texts", "a.com"),
    "not_domains": Operator(
        "has an address outside", _TEXT + _LIST, "!email.inDomains({field}, {value})", "texts", "a.com"
    ),
    "hosts": Operator("has only URLs on", _TEXT + _LIST, "url.inHosts({field}, {value})", "texts", "*.a.com"),
    "not_hosts": Operator("has a URL outside", _TEXT + _LIST, "!url.inHosts({field}, {value})", "texts", "*.a.com"),
    "given": Operator("is given", _ARGUMENT, "has({field})"),
    "omitted": Operator("is left out", _ARGUMENT, "!has({field})"),
}


@dataclass(frozen=True)
class ConditionField:
    expression: str
    label: str
    kind: str  # a value of `KINDS_BY_JSON_TYPE`, or "other"
    group: str = "Arguments"
    choices: tuple[str, ...] = ()
    guard: str = ""  # the presence test that a clause needs, because some of the tools lack the argument


CONTEXT_FIELDS = (
    ConditionField("call.new_destinations", "New destinations", "list", "The call"),
    ConditionField("call.sensitive_data", "Sensitive data", "list", "The call"),
    ConditionField("tool.code", "Tool", "text", "The call"),
    ConditionField("tool.server", "Server", "text", "The call"),
    ConditionField("tool.side_effects", "Side effects", "text", "The call", tuple(SideEffects.values)),
    ConditionField("member.name", "Member", "text", "The caller"),
    ConditionField("member.roles", "Roles", "list", "The caller"),
    ConditionField("member.service_account", "Service account", "boolean", "The caller"),
    ConditionField("agent.code", "Agent", "text", "The caller"),
)


def list_argument_fields(tools: Sequence[Tool]) -> list[ConditionField]:
    """Return the arguments of `tools` that are not secret, those that all of them declare first."""
    declarations: dict[str, list[ConditionField]] = {}
    for tool in tools[:MAX_INSPECTED_TOOLS]:
        for field in _iterate_fields(tool, [tool.schema.public_schema], ()):
            declarations.setdefault(field.expression, []).append(field)
    fields = [
        replace(
            variants[0],
            kind=variants[0].kind if len({variant.kind for variant in variants}) == 1 else "other",
            guard="" if len(variants) == len(tools) else f"has({'.'.join(expression.split('.')[:2])})",
        )
        for expression, variants in declarations.items()
    ]
    return sorted(fields, key=lambda field: bool(field.guard))[:MAX_FIELD_COUNT]


def _iterate_fields(tool: Tool, schemas: list[JSONSchema], parent: tuple[str, ...]) -> Iterator[ConditionField]:
    root = tool.schema.public_schema
    # The limit shrinks with depth, because a recursive schema multiplies its properties at each level.
    for name, children in list(collect_properties(root, schemas).items())[: MAX_FIELD_COUNT // 4 ** len(parent)]:
        if name in tool.schema.secret_names or not _FIELD_NAME.fullmatch(name):
            continue
        path, alternatives = (*parent, name), expand_schemas(root, children)
        declared_types = (alternative.get("type") for alternative in alternatives)
        json_types = {item for value in declared_types for item in (value if isinstance(value, list) else [value])}
        kinds = {KINDS_BY_JSON_TYPE.get(str(json_type), "other") for json_type in json_types - {None, "null"}}
        choices = [value for item in alternatives for value in item.get("enum", ()) if isinstance(value, str)]
        kind = kinds.pop() if len(kinds) == 1 else "text" if choices and not kinds else "other"
        yield ConditionField(".".join(("args", *path)), ".".join(path), kind, choices=tuple(choices[:MAX_CHOICE_COUNT]))
        if len(path) < MAX_FIELD_DEPTH:
            yield from _iterate_fields(tool, children, path)
