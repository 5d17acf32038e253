"""JSON Schema validation whose work is bounded.

`is_valid` of jsonschema-rs memoizes references, so it is fast for any schema. `iter_errors` does not, and builds
every error of every alternative before it yields one: for a recursive schema that is exponential in the value's depth.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

import jsonschema_rs

from core.exceptions import UserFacingError

COMPILE_ERRORS = (ValueError, jsonschema_rs.ReferencingError)
MAX_ERROR_COUNT = 10
MAX_LISTING_COST = 2000  # subschema evaluations, plus one for each 1,000 characters of the values that errors copy
MAX_SEARCH_STEPS = 20_000
BACKTRACK_LIMIT_EXPONENTS = (3, 6)
# Lookarounds and backreferences. Other patterns are matched in linear time.
BACKTRACKING_SYNTAX = re.compile(r"\(\?<?[=!]|\\\\[1-9k]")
SCHEMA_URI = "urn:countersign:schema"
# A value that fails a subschema of one of these keywords may still be valid.
CONDITIONAL_KEYWORDS = ("anyOf", "oneOf", "not", "if", "then", "else")
CONDITIONAL_CHILD_KEYWORDS = ("contains", "additionalItems", "unevaluatedItems", "unevaluatedProperties")
# Keywords that have no subschema.
ASSERTION_KEYWORDS = {"type", "enum", "const", "required", "dependentRequired", "minProperties", "maxProperties"}
ASSERTION_KEYWORDS |= {"minItems", "maxItems", "uniqueItems", "minLength", "maxLength", "pattern", "multipleOf"}
ASSERTION_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}

Path = tuple[str | int, ...]


class Evaluation(NamedTuple):
    """One subschema, applied to one part of a value."""

    schema: Any
    schema_path: Path
    value: Any
    value_path: Path
    is_mandatory: bool = True  # whether its failure makes the evaluation that contains it fail


def compile_schema(schema: dict[str, Any], **options: Any) -> jsonschema_rs.Validator:
    """Return a validator that fetches nothing, and whose messages omit values, since they may be secret."""
    options |= {"offline": True, "mask": "the value"}
    try:
        return jsonschema_rs.validator_for(schema, **options)
    except COMPILE_ERRORS as error:
        if "$schema" not in schema:  # real servers still write draft 4 without saying so
            with suppress(*COMPILE_ERRORS):
                return jsonschema_rs.Draft4Validator(schema, **options)
        location = ".".join(map(str, getattr(error, "instance_path", ())))
        cause = str(error).splitlines()[0]
        if location.rpartition(".")[2] == "type" and isinstance(type_name := getattr(error, "instance", None), str):
            cause = f"{type_name[:50]!r} is not one of array, boolean, integer, null, number, object and string"
        raise UserFacingError(
            f"not a valid JSON Schema: {location and f'{location}: '}{cause}", code="invalid_json_schema"
        ) from error


class BoundedValidator:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        self._validators: dict[tuple[Path, int], jsonschema_rs.Validator] = {}

    def find_errors(self, value: Any) -> list[str]:
        """Return the first errors of `value`, each with its path, or only one if listing them would be expensive."""
        backtrack_limit = self._get_backtrack_limit(value)
        validator = self._get_validator((), backtrack_limit)
        if validator.is_valid(value):
            return []
        evaluation = Evaluation(self.schema, (), value, ())
        if not self._is_cheap_to_list(evaluation):
            evaluation = self._find_deepest_failure(evaluation, backtrack_limit)
            validator = compile_schema(_remove_subschemas(evaluation.schema), **_build_options(backtrack_limit))
        errors = [
            ((*evaluation.value_path, *error.instance_path), error.message)
            for error in islice(validator.iter_errors(evaluation.value), MAX_ERROR_COUNT)
        ] or [(evaluation.value_path, "the value does not match its schema")]
        return [f"{_format_path(path)}: {message}".removeprefix(": ")[:300] for path, message in errors]

    @cached_property
    def _may_backtrack(self) -> bool:
        return bool(BACKTRACKING_SYNTAX.search(json.dumps(self.schema)))

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(SCHEMA_URI, self.schema)], retriever=_refuse_retrieval)

    def _get_backtrack_limit(self, value: Any) -> int:
        """The library's limit applies to each match, so it is divided among the strings of `value`."""
        lowest, highest = BACKTRACK_LIMIT_EXPONENTS
        string_count = sum(1 for _ in islice(_iterate_strings(value), 10**lowest)) if self._may_backtrack else 1
        return int(10 ** max(lowest, highest + 1 - len(str(string_count))))

    def _get_validator(self, schema_path: Path, backtrack_limit: int) -> jsonschema_rs.Validator:
        if (key := (schema_path, backtrack_limit)) not in self._validators:
            options = _build_options(backtrack_limit)
            pointer = "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in schema_path)
            self._validators[key] = (
                jsonschema_rs.validator_at(SCHEMA_URI, pointer, registry=self._registry, offline=True, **options)
                if pointer
                else compile_schema(self.schema, **options)
            )
        return self._validators[key]

    def _is_cheap_to_list(self, root: Evaluation) -> bool:
        pending, cost = [root], 1
        with suppress(LookupError):
            while pending and cost <= MAX_LISTING_COST:
                evaluation = pending.pop()
                children = list(islice(self._expand_evaluation(evaluation), MAX_LISTING_COST))
                cost += len(children) + len(repr(evaluation.value)) // 1000
                pending += children
            return cost <= MAX_LISTING_COST
        return False

    def _find_deepest_failure(self, evaluation: Evaluation, backtrack_limit: int) -> Evaluation:
        """Descend from a failed evaluation through mandatory subschemas, by `is_valid` alone."""
        children, visited = self._expand_evaluation(evaluation), set()
        with suppress(LookupError, StopIteration, *COMPILE_ERRORS):
            for _ in range(MAX_SEARCH_STEPS):
                child = next(children)
                if not child.is_mandatory or not isinstance(child.schema, dict):
                    continue
                if (key := (child.schema_path, child.value_path)) in visited:
                    continue
                visited.add(key)
                if not self._get_validator(child.schema_path, backtrack_limit).is_valid(child.value):
                    evaluation, children = child, self._expand_evaluation(child)
        return evaluation

    def _expand_evaluation(self, parent: Evaluation) -> Iterator[Evaluation]:
        """Yield every evaluation that `parent` may cause. Raise `LookupError` for a reference that is not a pointer."""
        schema, schema_path, value, value_path, _ = parent
        if not isinstance(schema, dict):
            return
        if schema.keys() & {"$dynamicRef", "$recursiveRef"} or (schema_path and schema.keys() & {"$id", "id"}):
            raise LookupError(f"the base URI of {schema_path} is not the root")
        if "$ref" in schema:
            yield Evaluation(*self._resolve_pointer(schema["$ref"]), value, value_path)
        for steps, subschema in _iterate_subschemas(schema, "allOf", *CONDITIONAL_KEYWORDS):
            yield Evaluation(subschema, (*schema_path, *steps), value, value_path, steps[0] == "allOf")
        for steps, subschema in _iterate_named_subschemas(schema, "dependentSchemas", "dependencies"):
            yield Evaluation(subschema, (*schema_path, *steps), value, value_path, False)
        conditional = [
            *_iterate_subschemas(schema, *CONDITIONAL_CHILD_KEYWORDS),
            *_iterate_named_subschemas(schema, "patternProperties"),
        ]
        for key, child in value.items() if isinstance(value, dict) else enumerate(value if type(value) is list else ()):
            steps, subschema = get_child_schema(schema, key)
            is_mandatory = steps[0] != "additionalProperties" or "patternProperties" not in schema
            yield Evaluation(subschema, (*schema_path, *steps), child, (*value_path, key), is_mandatory)
            for steps, subschema in conditional:
                yield Evaluation(subschema, (*schema_path, *steps), child, (*value_path, key), False)
            if "propertyNames" in schema:
                yield Evaluation(schema["propertyNames"], (*schema_path, "propertyNames"), key, value_path, False)

    def _resolve_pointer(self, reference: Any) -> tuple[Any, Path]:
        start, *steps = unquote(str(reference)).split("/")
        path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
        if start != "#":
            raise LookupError(f"{reference} is not a JSON pointer")
        node: Any = self.schema
        try:
            for step in path:
                node = node[int(step) if isinstance(node, list) else step]
        except (TypeError, ValueError) as error:
            raise LookupError(f"{reference} cannot be resolved") from error
        return node, path


def get_child_schema(schema: dict[str, Any], key: str | int) -> tuple[Path, Any]:
    """Return the relative path and the subschema, or None, of the property or list item `key`."""
    if isinstance(key, str):
        if isinstance(properties := schema.get("properties"), dict) and key in properties:
            return ("properties", key), properties[key]
        return ("additionalProperties",), schema.get("additionalProperties")
    for keyword in ("prefixItems", "items"):
        if isinstance(subschemas := schema.get(keyword), list) and key < len(subschemas):
            return (keyword, key), subschemas[key]
    return ("items",), schema.get("items")


def _iterate_subschemas(schema: dict[str, Any], *keywords: str) -> Iterator[tuple[Path, Any]]:
    for keyword in keywords:
        if isinstance(node := schema.get(keyword), list):
            yield from (((keyword, index), subschema) for index, subschema in enumerate(node))
        elif node is not None:
            yield (keyword,), node


def _iterate_named_subschemas(schema: dict[str, Any], *keywords: str) -> Iterator[tuple[Path, Any]]:
    for keyword in keywords:
        if isinstance(node := schema.get(keyword), dict):
            yield from (((keyword, name), subschema) for name, subschema in node.items())


def _remove_subschemas(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the assertions that `schema` makes about the value itself."""
    assertions = {keyword: schema[keyword] for keyword in schema if keyword in ASSERTION_KEYWORDS}
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        assertions |= {"properties": {name: {} for name in schema.get("properties", ())}, "additionalProperties": False}
    return assertions


def _iterate_strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(node := pending.pop(), str):
            yield node
        elif isinstance(node, dict | list):
            pending += [*node, *node.values()] if isinstance(node, dict) else node


def _format_path(path: Path) -> str:
    text = ".".join(map(str, path))
    return text if len(text) <= 200 else f"{text[:100]}…{text[-100:]}"


def _build_options(backtrack_limit: int) -> dict[str, Any]:
    return {"pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit=backtrack_limit)}


def _refuse_retrieval(uri: str) -> NoReturn:
    raise ValueError(f"remote reference {uri} is not retrieved")
