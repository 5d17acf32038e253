"""Groups the similar calls of a queue page, and finds what differs between them."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from calls.models import Call


class MarkedValue(NamedTuple):
    """A value, split around the part that differs from the other calls of its group."""

    prefix: str
    difference: str = ""
    suffix: str = ""


def group_similar_calls(calls: Iterable[Call]) -> list[list[Call]]:
    """Group `calls` by requester, agent, tool and argument names. Groups and their calls keep the order of `calls`."""
    groups: dict[tuple[object, ...], list[Call]] = {}
    for call in calls:
        groups.setdefault((call.member_id, call.agent, call.tool, frozenset(call.arguments)), []).append(call)
    return list(groups.values())


def mark_differences(values: Sequence[str]) -> list[MarkedValue]:
    """Split each of `values` into the leading words that all share, its own part, and the shared trailing words."""
    if len(set(values)) == 1:
        return [MarkedValue(value) for value in values]
    start = _measure_shared_words(values)
    suffix_length = _measure_shared_words([value[start:][::-1] for value in values])
    return [
        MarkedValue(value[:start], value[start:end], value[end:])
        for value in values
        for end in [len(value) - suffix_length]
    ]


def _measure_shared_words(values: Sequence[str]) -> int:
    """Return the length of the common prefix of `values`, up to its last space, line break or slash."""
    shared_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(min(values), max(values), strict=False))
    prefix = "".join(character for character, _ in shared_pairs)
    return max(map(prefix.rfind, " \n/")) + 1
