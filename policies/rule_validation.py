"""Validates a rule's expressions against the input schema of every tool that it matches."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from catalog.models import Agent, Tool
from core.exceptions import UserFacingError
from core.validation import capitalize_message, suggest_closest_match
from policies.conditions import (
    EvaluationContext,
    FieldPath,
    build_call_variable,
    build_variables,
    get_referenced_fields,
)
from policies.models import Rule

JSONSchema = dict[str, Any]

SAMPLE_VALUES: dict[str, list[Any]] = {
    "string": ["1"],
    "integer": [1],
    "number": [1, 1.5],
    "boolean": [True],
    "array": [[]],
}
MAX_ALTERNATIVES = 50
MAX_COMPARED_FIELDS = 2000
MAX_FIELD_DEPTH = 8


class RuleExpressionError(UserFacingError):
    """An expression is incompatible with a tool's schema. `key` is "when" or "sum"."""

    def __init__(self, key: str, message: str, *, code: str) -> None:
        super().__init__(f"{key}: {message}", code=code)
        self.key, self.message = key, message


def validate_rule(rule: Rule, tools: Iterable[Tool], *, noun: str = "rule") -> list[str]:
    """Raise `RuleExpressionError` if `rule` would fail on a matching active tool in `tools`. Return warnings.

    `noun` is "policy" if `rule` stands for the condition of an auto-approval policy.
    """
    matched = [tool for tool in tools if tool.active and tool.code in rule.tools]
    if not matched:
        return [f"The {noun} “{rule.name}” matches no {'tool' if noun == 'rule' else 'write'} yet."]
    tested = get_referenced_fields(rule.when).tested | get_referenced_fields(rule.window_sum).tested
    warnings: list[str] = []
    for key, source in (("when", rule.when), ("sum", rule.window_sum)):
        fields = get_referenced_fields(source)
        for path in sorted(path for path in fields.read | fields.tested if len(path) > 1):
            if path[0] == "args":
                is_guarded = path not in fields.read or any(
                    path[: len(tested_path)] == tested_path for tested_path in tested
                )
                warnings += _check_argument(key, path, matched, noun, is_guarded=is_guarded)
            elif path[1] not in (variable := _build_sample_variables(matched[0])[path[0]]):
                raise RuleExpressionError(
                    key,
                    f"there is no {path[0]}.{path[1]}. {path[0]} has {', '.join(variable)}.",
                    code="rule_variable_unknown",
                )
        if source:
            _check_types(key, source, matched)
    return list(dict.fromkeys(warnings))


def count_argument_names(tools: Iterable[Tool]) -> dict[str, int]:
    """Count the tools that declare each top-level argument name, most frequent first."""
    counts: defaultdict[str, int] = defaultdict(int)
    for tool in tools:
        for name in collect_properties(tool.schema.public_schema, [tool.schema.public_schema]):
            counts[name] += 1
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def has_changed_fields(rule: Rule, old: Tool, new: Tool) -> bool:
    """Whether an argument that the rule reads changes so that the same action may no longer match the rule."""
    new_fields = _get_read_fields(rule, new)
    for path, (types, is_required) in _get_read_fields(rule, old).items():
        # Reading an absent field is an error, which counts as a match, unless the rule tests for the field first.
        is_guarded = _has_presence_test(rule, path[-1]) or ("args",) in get_referenced_fields(rule.when).read
        if path not in new_fields:
            if is_guarded:
                return True
        elif new_fields[path][0] != types or (is_guarded and is_required and not new_fields[path][1]):
            return True
    return False


def find_removed_tested_field(rule: Rule, old: Tool, new: Tool) -> str | None:
    """An argument that the rule tests for and that `new` drops, unless the rule also reads one that `new` adds."""
    old_paths, new_paths = _get_read_fields(rule, old).keys(), _get_read_fields(rule, new).keys()
    dropped = sorted(path for path in old_paths - new_paths if _has_presence_test(rule, path[-1]))
    return ".".join(("args", *dropped[0])) if dropped and not new_paths - old_paths else None


def _has_presence_test(rule: Rule, name: str) -> bool:
    name = re.escape(name)
    pattern = rf"""\bhas\s*\([^)]*\b{name}\b|["']{name}["']\s*in\b|[.\[]\?\s*["']?{name}\b"""
    return re.search(pattern, f"{rule.when} {rule.window_sum}") is not None


def _get_read_fields(rule: Rule, tool: Tool) -> dict[FieldPath, tuple[frozenset[str], bool]]:
    """The types of each declared argument that the rule reads, and whether it is required. `*` is any list item."""
    source, root = f"{rule.when}\n{rule.window_sum}", tool.input_schema
    references = get_referenced_fields(source)
    paths = [path[1:] for path in references.read | references.tested if path[0] == "args"]
    fields: dict[FieldPath, tuple[frozenset[str], bool]] = {}
    pending: list[tuple[FieldPath, list[JSONSchema]]] = [((), [root])]
    while pending and len(fields) < MAX_COMPARED_FIELDS:
        parent, schemas = pending.pop()
        alternatives = expand_schemas(root, schemas)
        children = {name: child for name, child in collect_properties(root, schemas).items() if name in source}
        if items := [
            alternative["items"] for alternative in alternatives if isinstance(alternative.get("items"), dict)
        ]:
            children["*"] = items
        for name, child in children.items():
            path = (*parent, name)
            if len(path) <= MAX_FIELD_DEPTH and any(other[: len(path)] == path[: len(other)] for other in paths):
                types = frozenset(
                    str(alternative["type"]) for alternative in expand_schemas(root, child) if "type" in alternative
                )
                is_required = any(
                    name in alternative["required"]
                    for alternative in alternatives
                    if isinstance(alternative.get("required"), list)
                )
                fields[path] = types, is_required
                pending.append((path, child))
    return fields


def _check_argument(key: str, path: FieldPath, tools: Sequence[Tool], noun: str, *, is_guarded: bool) -> Iterator[str]:
    name, missing_tools, optional_tools = ".".join(path), [], []
    for tool in tools:
        schemas, required = _find_field_schemas(tool.schema.public_schema, path[1:])
        if schemas is None:
            missing_tools.append(tool)
        elif not required:
            optional_tools.append(tool)
    if len(missing_tools) == len(tools):
        message = (
            f"no tool that the {noun} matches has {name}.{suggest_closest_match(path[-1], count_argument_names(tools))}"
        )
        if not is_guarded:
            raise RuleExpressionError(key, message, code="rule_argument_unknown")
        yield capitalize_message(message)
    elif missing_tools and not is_guarded:
        raise RuleExpressionError(
            key,
            f"{name} is missing from {_format_tool_codes(missing_tools)}. "
            f"Put has({name}) && before it, or match fewer tools.",
            code="rule_argument_missing",
        )
    elif optional_tools and not is_guarded and noun != "rule":
        yield f"{name} is optional in {_format_tool_codes(optional_tools)}. A call that leaves it out is not covered."
    elif optional_tools and not is_guarded:
        yield (
            f"{name} is optional in {_format_tool_codes(optional_tools)}. A call that leaves it out counts as matched, "
            f"unless you put has({name}) && before it."
        )


def _check_types(key: str, source: str, tools: Sequence[Tool]) -> None:
    """Evaluate `source` on sample arguments for each schema. Only type and regular expression errors raise."""
    paths = sorted(path[1:] for path in get_referenced_fields(source).read if path[0] == "args" and len(path) > 1)
    checked_signatures = set()
    for tool in tools:
        samples = {
            path: _get_sample_values(_find_field_schemas(tool.schema.public_schema, path)[0] or []) for path in paths
        }
        if (signature := json.dumps(list(samples.values()))) in checked_signatures:
            continue
        checked_signatures.add(signature)
        for sample_index in (0, -1):
            arguments = _nest_values({path: values[sample_index] for path, values in samples.items() if values})
            value = EvaluationContext(_build_sample_variables(tool), arguments).evaluate_expression(source)
            if isinstance(value, str) and ("No matching overloads" in value or "regular expression" in value):
                advice = " A number may be whole or not: write double(args.x) and 2.0." if sample_index else ""
                raise RuleExpressionError(
                    key,
                    f"it fails on the arguments of {tool.code}: {value.partition(': ')[2]}.{advice}",
                    code="rule_evaluation_failed",
                )
            if value == "1" or (not isinstance(value, str) and isinstance(value, bool) != (key == "when")):
                expected_type = "true or false" if key == "when" else "a number"
                raise RuleExpressionError(
                    key,
                    f"it does not give {expected_type} on the arguments of {tool.code}.",
                    code="expression_type_mismatch",
                )


def _build_sample_variables(tool: Tool) -> dict[str, Any]:
    variables = build_variables(tool, Agent(code="agent"), "member", {"user"}, service_account=False)
    return variables | build_call_variable((), ())


def _nest_values(values: dict[FieldPath, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in values.items():
        if not any(other[: len(path)] == path != other for other in values):
            parent = nested
            for segment in path[:-1]:
                parent = parent.setdefault(segment, {})
            parent[path[-1]] = value
    return nested


def _get_sample_values(schemas: Iterable[JSONSchema]) -> list[Any]:
    """Return sample values of a field's type. Empty if it has several types, which the expression may distinguish."""
    declared_types = (schema.get("type") for schema in schemas)
    types = {
        name for declared in declared_types for name in (declared if isinstance(declared, list) else [declared])
    } - {None, "null"}
    return SAMPLE_VALUES.get(str(types.pop()), []) if len(types) == 1 else []


def _find_field_schemas(root: JSONSchema, path: FieldPath) -> tuple[list[JSONSchema] | None, bool]:
    """Return the schemas at `path` (None if undeclared, empty if unconstrained) and whether the field is required."""
    schemas, required = [root], True
    for segment in path:
        alternatives, properties = expand_schemas(root, schemas), collect_properties(root, schemas)
        if segment not in properties:
            allows_extra = any(
                alternative.get("additionalProperties") or alternative.get("patternProperties")
                for alternative in alternatives
            )
            has_properties = any(
                "properties" in alternative or "additionalProperties" in alternative for alternative in alternatives
            )
            return (None if has_properties and not allows_extra else []), False
        required = required and any(
            segment in alternative["required"]
            for alternative in alternatives
            if isinstance(alternative.get("required"), list)
        )
        schemas = properties[segment]
    return expand_schemas(root, schemas), required


def collect_properties(root: JSONSchema, schemas: list[JSONSchema]) -> dict[str, list[JSONSchema]]:
    properties = defaultdict(list)
    for alternative in expand_schemas(root, schemas):
        for name, schema in alternative.get("properties", {}).items():
            properties[name].append(schema)
    return properties


def expand_schemas(root: JSONSchema, schemas: list[JSONSchema]) -> list[JSONSchema]:
    """Return `schemas` and those that they reference or combine. `MAX_ALTERNATIVES` bounds recursive schemas."""
    expanded: list[JSONSchema] = []
    pending: list[Any] = list(schemas)
    while pending and len(expanded) < MAX_ALTERNATIVES:
        if isinstance(schema := pending.pop(), dict):
            expanded.append(schema)
            pending += [subschema for keyword in ("allOf", "anyOf", "oneOf") for subschema in schema.get(keyword, ())]
            if str(schema.get("$ref")).startswith("#"):
                pending.append(_resolve_pointer(root, schema["$ref"]))
    return expanded


def _resolve_pointer(node: Any, reference: str) -> Any:
    for segment in reference.split("/")[1:]:
        node = node.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _format_tool_codes(tools: Sequence[Tool]) -> str:
    suffix = f" and {len(tools) - 3:,} more" if len(tools) > 3 else ""
    return ", ".join(tool.code for tool in tools[:3]) + suffix
