"""Sequence alignment in O(n log n). `difflib` alone is cubic in the worst case."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

MAX_DIFFLIB_PAIRS = 2500
MAX_ANCHORED_ITEMS = 200_000


class Change(NamedTuple):
    """`old[old_start:old_end]` is replaced by `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def count_common_prefix(old: Sequence[str], new: Sequence[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(old), len(new)))


def count_common_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix, which do not overlap."""
    prefix = count_common_prefix(old, new)
    return prefix, count_common_prefix(old[prefix:][::-1], new[prefix:][::-1])


def find_changes(old: Sequence[str], new: Sequence[str], *, max_depth: int = 2) -> Iterator[Change]:
    """Yield, in order, changes that turn `old` into `new`. They are not always minimal."""
    prefix, suffix = count_common_ends(old, new)
    old, new = old[prefix : len(old) - suffix], new[prefix : len(new) - suffix]
    if old or new:
        for change in _align_sequences(old, new, max_depth):
            yield Change(*(prefix + index for index in change))


def _align_sequences(old: Sequence[str], new: Sequence[str], max_depth: int) -> Iterator[Change]:
    if len(old) * len(new) <= MAX_DIFFLIB_PAIRS and old and new:
        opcodes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        yield from (Change(*opcode[1:]) for opcode in opcodes if opcode[0] != "equal")
        return
    anchors = _find_anchors(old, new) if max_depth and len(old) + len(new) <= MAX_ANCHORED_ITEMS else []
    if not anchors:
        yield Change(0, len(old), 0, len(new))
        return
    old_start = new_start = 0
    for old_end, new_end in [*anchors, (len(old), len(new))]:
        if old_start < old_end or new_start < new_end:
            for a, b, c, d in find_changes(old[old_start:old_end], new[new_start:new_end], max_depth=max_depth - 1):
                yield Change(old_start + a, old_start + b, new_start + c, new_start + d)
        old_start, new_start = old_end + 1, new_end + 1


def _find_anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """Return the longest increasing sequence of index pairs of the items that are unique on both sides."""
    old_counts, new_counts = Counter(old), Counter(new)
    new_indexes = {item: index for index, item in enumerate(new) if new_counts[item] == old_counts.get(item) == 1}
    pairs = [(index, new_indexes[item]) for index, item in enumerate(old) if item in new_indexes]
    tails: list[int] = []
    ranks = []
    for _, new_index in pairs:
        rank = bisect_left(tails, new_index)
        tails[rank : rank + 1] = [new_index]
        ranks.append(rank)
    anchors: list[tuple[int, int]] = []
    for pair, rank in zip(reversed(pairs), reversed(ranks), strict=True):
        if rank == len(tails) - len(anchors) - 1:
            anchors.append(pair)
    return anchors[::-1]
