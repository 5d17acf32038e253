"""Load YAML and JSON documents, with line numbers."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from countersign_client.scan.report import ScanResult


def load_documents(text: str, filename: str, result: ScanResult) -> Iterator[tuple[Any, int]]:
    """Yield each document with the count of lines before it. Record invalid documents in `result.errors`."""
    with suppress(ValueError, RecursionError):
        yield json.loads(text), 0
        return
    line_offset = 0
    # A YAML parser stops at the first error, so each document is parsed separately.
    for chunk in re.split(r"(?m)^(?=---(?:\s|$))", re.sub(r"(?m)^%YAML .*", "", text)):
        try:
            document = YAML().load(chunk)
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            cause = getattr(error, "problem", None) or getattr(error, "reason", None) or error
            result.errors.append(f"{filename}:{line_offset + (mark.line if mark else 0) + 1}: invalid YAML: {cause}")
        else:
            if document is not None:
                yield document, line_offset
        line_offset += chunk.count("\n")


def get_value(document: Any, *keys: str) -> Any:
    """Return the value at the path `keys`, or None."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def get_list(document: Any, *keys: str) -> list[Any]:
    value = get_value(document, *keys)
    return value if isinstance(value, list) else []


def get_line_index(mapping: Any, key: str) -> int | None:
    """Return the zero-based line of `key` in its document. JSON and merged keys have none."""
    position = (getattr(getattr(mapping, "lc", None), "data", None) or {}).get(key)
    return int(position[0]) if position else None
