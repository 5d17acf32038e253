"""Refuses a REST request with a key that its route does not declare, since ignoring one changes what was asked for."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from django.http import HttpRequest
from ninja.operation import Operation
from pydantic import BaseModel

from core.exceptions import UserFacingError
from core.fields import sanitize_text

MAX_REPORTED_KEYS = 10


def get_declared_keys(operation: Operation, source: str) -> set[str]:
    """The names that `operation` reads from `source`, which is "query" or "form"."""
    models = (model for model in operation.models if model.__ninja_param_source__ == source)
    return {name for model in models for name in model.__ninja_flatten_map__}


def refuse_unknown_keys(request: HttpRequest, operation: Operation, arguments: dict[str, Any]) -> None:
    """Raise `UserFacingError` naming the unknown keys. `arguments` are the view function's validated arguments."""
    if unknown_keys := list(islice(_find_unknown_keys(request, operation, arguments), MAX_REPORTED_KEYS)):
        raise UserFacingError(
            "; ".join(f"{sanitize_text(key, 100)}: this route does not take that key" for key in unknown_keys),
            code="unknown_key",
        )


def _find_unknown_keys(request: HttpRequest, operation: Operation, arguments: dict[str, Any]) -> Iterator[str]:
    yield from (f"query.{key}" for key in sorted(request.GET.keys() - get_declared_keys(operation, "query")))
    models = {model.__ninja_param_source__: model for model in operation.models}
    if "body" in models:
        if request.body:
            parsed = arguments[models["body"].__read_from_single_attr__]
            yield from _find_ignored_keys(json.loads(request.body), parsed, "body")
    elif "file" in models or request.content_type == "multipart/form-data":
        yield from (f"form.{key}" for key in sorted(request.POST.keys() - get_declared_keys(operation, "form")))
    elif request.body.strip():
        # `curl -d` labels JSON as a form, so the content decides, not the content type.
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(request.body), dict | None):
                yield from (f"body.{key}" for key in body or ())
                return
        yield from [f"form.{key}" for key in request.POST] or ["body"]


def _find_ignored_keys(sent: Any, parsed: Any, location: str) -> Iterator[str]:
    """The keys of `sent` that validation dropped. A model that sets `extra` has dealt with its own."""
    if isinstance(sent, list) and isinstance(parsed, list):
        for index, (sent_item, parsed_item) in enumerate(zip(sent, parsed, strict=False)):
            yield from _find_ignored_keys(sent_item, parsed_item, f"{location}.{index}")
    elif isinstance(sent, dict) and isinstance(parsed, BaseModel):
        names = {field.validation_alias or name: name for name, field in type(parsed).model_fields.items()}
        for key, value in sent.items():
            if key in names:
                yield from _find_ignored_keys(value, getattr(parsed, names[key]), f"{location}.{key}")
            elif parsed.model_config.get("extra", "ignore") == "ignore":
                yield f"{location}.{key}"
