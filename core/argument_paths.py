"""Dotted paths into a call's arguments, such as `messages.*.to`. `*` selects every list item, and a number one item."""

from collections.abc import Callable, Iterator
from typing import Any

Location = tuple[str | int, ...]  # the keys and list indexes that lead to one value


def parse_path(path: str) -> tuple[str, ...]:
    """Split `path` into segments. Raise `ValueError` if one is empty."""
    segments = tuple(path.split("."))
    if not all(segments):
        raise ValueError(f"argument path {path!r} has an empty segment")
    return segments


def format_location(location: Location) -> str:
    return ".".join(map(str, location))


def find_values(arguments: Any, path: str) -> list[tuple[Location, Any]]:
    """Return the location and value of everything that `path` selects. A missing key selects nothing."""
    selected: list[tuple[Location, Any]] = [((), arguments)]
    for segment in parse_path(path):
        selected = [
            ((*location, key), value[key]) for location, value in selected for key in _select_keys(value, segment)
        ]
    return selected


def replace_values(arguments: Any, path: str, replace: Callable[[Any], Any]) -> Any:
    """Return `arguments` with `replace(value)` for each value that `path` selects. The original is not modified."""
    return _replace_segments(arguments, parse_path(path), replace)


def is_covered(location: Location, path: str) -> bool:
    """Return whether `path` selects `location` or a container of it."""
    segments = parse_path(path)
    return len(segments) <= len(location) and all(
        segment == str(key) or (segment == "*" and isinstance(key, int))
        for segment, key in zip(segments, location, strict=False)
    )


def iterate_scalars(arguments: Any) -> Iterator[tuple[Location, Any, bool]]:
    """Yield `(location, value, is_key)` for every scalar and every object key, in document order."""
    stack: list[tuple[Location, Any, bool]] = [((), arguments, False)]
    while stack:
        location, value, is_key = stack.pop()
        if isinstance(value, dict):
            for key, child in reversed(value.items()):
                stack += [((*location, key), child, False), ((*location, key), key, True)]
        elif isinstance(value, list):
            stack += [((*location, index), value[index], False) for index in reversed(range(len(value)))]
        else:
            yield location, value, is_key


def _select_keys(container: Any, segment: str) -> list[Any]:
    if isinstance(container, dict):
        return [segment] if segment in container else []
    if isinstance(container, list):
        return [index for index in range(len(container)) if segment in ("*", str(index))]
    return []


def _replace_segments(value: Any, segments: tuple[str, ...], replace: Callable[[Any], Any]) -> Any:
    if not segments:
        return replace(value)
    keys = _select_keys(value, segments[0])
    result = value.copy() if keys else value
    for key in keys:
        result[key] = _replace_segments(value[key], segments[1:], replace)
    return result
