"""Converts a function's signature to a JSON Schema, and its arguments to and from JSON."""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, create_model
from pydantic_core import to_json


def build_arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is a generator, so it has no single outcome to report")
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not is_named or name not in hints or name.startswith("_"):
            raise TypeError(
                f"{function.__name__}: parameter {name!r} must be public, annotated and usable as a keyword"
            )
        fields[name] = (hints[name], ... if parameter.default is parameter.empty else parameter.default)
    config = ConfigDict(extra="forbid", protected_namespaces=())
    return create_model(function.__name__, __config__=config, **fields)


def serialize_arguments(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON that the reviewer sees, with defaults filled in. Raise `ValueError` if `values` is invalid."""
    instance = model.model_validate(values, by_name=True)
    arguments = instance.model_dump(mode="json", by_alias=True, round_trip=True)
    # The function runs with the parsed JSON, so a value that JSON changes, such as a SecretStr, would be corrupted.
    for name, value in parse_arguments(model, arguments).items():
        if value != getattr(instance, name):
            raise ValueError(f"{model.__name__}: the value of {name!r} changes when it is converted to JSON and back")
    return arguments


def parse_arguments(model: type[BaseModel], arguments: dict[str, Any]) -> dict[str, Any]:
    return dict(model.model_validate_json(to_json(arguments)))


def format_output(result: object) -> str:
    return result if isinstance(result, str) else to_json(result, fallback=repr, bytes_mode="base64").decode()
