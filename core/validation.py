"""Shared pydantic types and validators, name validation, and the formatting of validation errors."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from core.exceptions import UserFacingError
from core.fields import sanitize_text

NAME_PATTERN = r"[a-z0-9][a-z0-9_-]{0,49}"  # names of roles, service accounts and organizations


def format_error_cause(error: ErrorDetails) -> str:
    return "this is required" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")


def capitalize_message(cause: str) -> str:
    """Capitalize `cause`, which is worded to follow a file location, for display under a form field."""
    return re.sub(r"^[a-z]+ ", lambda match: match[0].capitalize(), cause)


def format_field_error(error: ErrorDetails) -> str:
    """Return "<field path>: <cause>", or only the cause if the location of `error` has no field name."""
    has_field_name = any(isinstance(segment, str) for segment in error["loc"])
    return (
        f"{'.'.join(map(str, error['loc']))}: {format_error_cause(error)}"
        if has_field_name
        else format_error_cause(error)
    )


@contextmanager
def convert_validation_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as validation_error:
        raise UserFacingError(
            f"{'; '.join(map(format_field_error, validation_error.errors()[:10]))}.", code="validation_failed"
        ) from validation_error


def normalize_name(text: str) -> str:
    """Return `text` in its stored form: sanitized, stripped and in lower case."""
    return sanitize_text(text).strip().lower()


def validate_name(text: str, subject: str) -> str:
    name = normalize_name(text)
    if not re.fullmatch(NAME_PATTERN, name):
        raise UserFacingError(
            f"{text.strip()[:60]!r} cannot name {subject}. Use at most 50 letters, digits, - and _.",
            code="invalid_name",
        )
    return name


def suggest_closest_match(text: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the item of `candidates` most similar to `text`, or "" if none is similar."""
    matches = difflib.get_close_matches(text.lower(), list(candidates), n=1, cutoff=0.4)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def match_pattern(pattern: str, rule: str) -> AfterValidator:
    def check_pattern(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} should be {rule}")
        return text

    return AfterValidator(check_pattern)


Lowercased = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, Lowercased, match_pattern(NAME_PATTERN, "at most 50 letters, digits, - and _")]
Text = Annotated[str, match_pattern(r"[^\0]*", "free of NUL characters")]
Label = Annotated[str, StringConstraints(max_length=100), match_pattern(r"[^\0]*", "free of NUL characters")]


def require_unique(*fields: str) -> AfterValidator:
    """Return a validator that rejects a list in which two entries have the same values in `fields`."""

    def check_unique(entries: list[Any]) -> list[Any]:
        seen_keys = set()
        for index, entry in enumerate(entries):
            key = tuple(getattr(entry, name) for name in fields)
            if key in seen_keys:
                duplicate_error = PydanticCustomError("duplicate", "{name} is listed twice", {"name": key[0]})
                raise ValidationError.from_exception_data(
                    "", [InitErrorDetails(type=duplicate_error, loc=(index,), input=key)]
                )
            seen_keys.add(key)
        return entries

    return AfterValidator(check_unique)


class StrictModel(BaseModel):
    """Rejects unknown keys, so that a misspelled constraint is never silently ignored."""

    model_config = ConfigDict(str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        known_keys = [field.alias or name for name, field in cls.model_fields.items()]
        errors = [
            InitErrorDetails(
                type=PydanticCustomError(
                    "unknown_key", "unknown key.{hint}", {"hint": suggest_closest_match(str(key), known_keys)}
                ),
                loc=(str(key),),
                input=key,
            )
            for key in islice((key for key in (data if isinstance(data, dict) else ()) if key not in known_keys), 20)
        ]
        if errors:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return data
