"""OpenAPI parameter styles. A value that a style would drop, or confuse with another value, is an error."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from django.conf import settings

from catalog.schemas import InputSchema
from core.exceptions import UserFacingError

DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
MAX_EXPANSION_FACTOR = 4  # of MAX_ARGUMENT_BYTES: a form repeats a name for every item below it


class EncodingError(UserFacingError):
    code = "argument_not_encodable"

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name[:200]}: {reason}")


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str  # in the request
    location: str
    value: Any
    path: tuple[str | int, ...]  # in the arguments
    schema: InputSchema
    style: str | None = None
    explode: bool | None = None

    def get_child(self, key: str | int, name: str) -> "Parameter":
        return replace(self, name=name, value=self.value[key], path=(*self.path, key))


def encode_path_segment(parameter: Parameter) -> str:
    text = _join_value(parameter)
    # Servers and proxies decode %2F and resolve dots in their own ways, so such a value is not sent at all.
    if not text or {".", ".."} & set(re.split(r"[/\\;]", text)):
        raise EncodingError(parameter.name, "an empty value, or one with a dot segment, cannot go into the path")
    return quote(text, safe="")


def encode_headers(parameters: list[Parameter]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for parameter in parameters:
        text = _join_value(parameter)
        if not HEADER_NAME.fullmatch(parameter.name) or parameter.name.lower() in map(str.lower, headers):
            raise EncodingError(parameter.name, "the header name is invalid or is used by another argument")
        if not (text.isascii() and text.isprintable()) or text != text.strip():
            raise EncodingError(
                parameter.name, "a header holds only printable ASCII, on one line, with no outer spaces"
            )
        headers[parameter.name] = text
    return headers


def encode_fields(parameters: list[Parameter], object_style: str, declared: Collection[str]) -> list[tuple[str, str]]:
    """Return the fields of a query or a form. `object_style` applies to an object that declares no style."""
    fields: list[tuple[str, str]] = []
    reserved_names = {*declared, *(parameter.name for parameter in parameters)}
    owners: dict[str, Parameter] = {}
    remaining_size = settings.MAX_ARGUMENT_BYTES * MAX_EXPANSION_FACTOR
    for parameter in parameters:
        style = parameter.style or (object_style if isinstance(parameter.value, dict) else "form")
        for name, text in _expand_field(replace(parameter, style=style)):
            # An object's keys become field names. A key must not collide with a parameter that rules inspect.
            is_foreign = any(
                candidate in reserved_names
                and candidate != parameter.name.partition("[")[0]
                and candidate != parameter.name
                for candidate in (name, name.partition("[")[0])
            )
            if is_foreign or owners.setdefault(name, parameter) is not parameter:
                raise EncodingError(
                    parameter.name, f"{name[:100]} is a parameter of its own, so it cannot be a key here"
                )
            if (remaining_size := remaining_size - len(name) - len(text)) < 0:
                raise EncodingError(parameter.name, "the encoded fields exceed the size limit of a request")
            fields.append((name, text))
    return fields


def _expand_field(parameter: Parameter) -> Iterator[tuple[str, str]]:
    name, value, style = parameter.name, parameter.value, parameter.style
    is_exploded = style == "form" if parameter.explode is None else parameter.explode
    if style == "json":
        yield name, _join_value(parameter)
    elif value in (None, [], {}):
        yield name, _encode_empty_value(parameter)
    elif style == "deepObject" and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if isinstance(key, str) and (not key or "[" in key or "]" in key):
                raise EncodingError(name, "a key that is empty or contains a bracket cannot be encoded")
            yield from _expand_field(parameter.get_child(key, f"{name}[{key}]"))
    elif not is_exploded or not isinstance(value, dict | list):
        yield name, _join_value(parameter)
    elif isinstance(value, dict):
        yield from ((key, _format_item(parameter, item)) for key, item in value.items())
    else:
        yield from ((name, _format_item(parameter, item)) for item in value)


def _encode_empty_value(parameter: Parameter) -> str:
    """A form has no notation for null or an empty container, but an API may declare that `name=` clears a field."""
    is_clearable = parameter.schema.declares_empty_string(parameter.path)
    # For a map, `name=` removes every key (Stripe's `metadata`), whereas an empty object changes none.
    if is_clearable and parameter.value != {}:
        return ""
    location = "query" if parameter.location == "query" else "form"
    advice = 'Pass "" to clear it, or leave it out' if is_clearable else "Pass another value, or leave it out"
    raise EncodingError(parameter.name, f"{json.dumps(parameter.value)} cannot be encoded in a {location}. {advice}")


def _join_value(parameter: Parameter) -> str:
    value, delimiter = parameter.value, DELIMITERS.get(parameter.style or "", ",")
    if parameter.style == "json":
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list):
        return _format_item(parameter, value)
    if isinstance(value, list):
        items = [_format_item(parameter, item) for item in value]
    elif not parameter.explode:
        items = [text for key, item in value.items() for text in (key, _format_item(parameter, item))]
    elif any("=" in key for key in value):
        raise EncodingError(parameter.name, "a key that contains '=' cannot be encoded")
    else:
        items = [f"{key}={_format_item(parameter, item)}" for key, item in value.items()]
    if any(delimiter in item for item in items):
        raise EncodingError(parameter.name, f"an item contains {delimiter!r}, which is the delimiter between items")
    if not (text := delimiter.join(items)):
        raise EncodingError(
            parameter.name, f"{json.dumps(value)} cannot be encoded. Pass another value, or leave it out"
        )
    return text


def _format_item(parameter: Parameter, value: Any) -> str:
    if value is None:
        raise EncodingError(parameter.name, "null cannot be encoded here. Pass another value, or leave it out")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # JSON Schema accepts 7.0 as an integer, and a route does not
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
