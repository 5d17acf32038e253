"""References from a step's arguments to an earlier step's result, such as `{{ steps.1.tickets.0.id }}`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from core.exceptions import UserFacingError

REFERENCE = re.compile(r"\{\{\s*steps\.([0-9]{1,4})((?:\.[^.\s{}\[\]]+)*)\s*\}\}", re.IGNORECASE)
MALFORMED_REFERENCE = re.compile(r"\{\{\s*steps?\b[^}]{0,80}\}{0,2}", re.IGNORECASE)
REFERENCE_HELP = "A step can use an earlier result: {{ steps.1.tickets.0.id }}. Steps count from 1, list items from 0."


class MissingItemError(UserFacingError):
    """The referenced item is absent from this run's data. The step itself may be valid."""

    code = "step_reference_item_missing"


def check_references(steps: Sequence[Mapping[str, Any]]) -> None:
    """Raise `UserFacingError` for a reference that is malformed or does not name an earlier step."""
    for number, step in enumerate(steps, 1):
        for text in _iter_strings(step.get("arguments", {})):
            if malformed := MALFORMED_REFERENCE.search(REFERENCE.sub("", text)):
                raise UserFacingError(
                    f"Step {number}: {malformed[0]} should look like {{{{ steps.1.tickets.0.id }}}}.",
                    code="step_reference_malformed",
                )
            for match in REFERENCE.finditer(text):
                if not 1 <= int(match[1]) < number:
                    raise UserFacingError(
                        f"Step {number}: {match[0]} must name an earlier step. The first is steps.1.",
                        code="step_reference_not_earlier",
                    )


def get_referenced_steps(arguments: Any) -> set[int]:
    """Return the numbers of the steps that `arguments` references."""
    return {int(match[1]) for text in _iter_strings(arguments) for match in REFERENCE.finditer(text)}


def resolve_references(value: Any, results: Mapping[int, Any]) -> Any:
    """Return `value` with references replaced from `results`.

    A reference that is the whole string keeps its result's type. One inside other text is formatted as text.
    """
    if isinstance(value, dict):
        return {name: resolve_references(item, results) for name, item in value.items()}
    if isinstance(value, list):
        return [resolve_references(item, results) for item in value]
    if not isinstance(value, str):
        return value
    if match := REFERENCE.fullmatch(value.strip()):
        return _resolve_reference(match, results)
    return REFERENCE.sub(lambda match: _format_value(_resolve_reference(match, results)), value)


def _resolve_reference(reference: re.Match[str], results: Mapping[int, Any]) -> Any:
    value, path = results[int(reference[1])], f"steps.{reference[1]}"
    for key in reference[2].split(".")[1:]:
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key):
            if not -len(value) <= int(key) < len(value):
                raise MissingItemError(f"{path} is a list of {len(value)}, so it has no item {key}.")
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            raise UserFacingError(f"{path} has no field {key}.", code="step_reference_field_missing")
        path += f".{key}"
    return value


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _iter_strings(child)
