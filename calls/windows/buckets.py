"""The time buckets that sum a window's tallies. Pure functions of Unix times in whole seconds.

Each level's buckets are `FANOUT` times as long as those of the level below, so any range is the union of a few of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

FANOUT = 16
BUCKET_SECONDS: tuple[int, ...] = tuple(FANOUT**level for level in range(6))  # from 1 second to 12 days
LEVEL_COUNT = len(BUCKET_SECONDS)


def get_key(level: int, second: int) -> int:
    """The stored key of the bucket at `level` that contains `second`. Keys sort by the end of their bucket."""
    size = BUCKET_SECONDS[level]
    return (second // size + 1) * size * LEVEL_COUNT + level


def get_child_keys(level: int, second: int) -> list[int]:
    """The keys of the buckets one level down that make up the bucket at `level` that contains `second`."""
    size = BUCKET_SECONDS[level]
    start = second // size * size
    return [get_key(level - 1, child) for child in range(start, start + size, BUCKET_SECONDS[level - 1])]


def cover_range(start: int, end: int) -> Iterator[int]:
    """The keys of disjoint buckets that together contain exactly the seconds in `range(start, end)`."""
    while start < end:
        level = max(level for level, size in enumerate(BUCKET_SECONDS) if start % size == 0 and start + size <= end)
        yield get_key(level, start)
        start += BUCKET_SECONDS[level]


def sum_by_bucket(amounts: Iterable[tuple[int, float]]) -> dict[int, float]:
    """What pairs of a second and an amount add to each bucket, at every level."""
    sums: defaultdict[int, float] = defaultdict(float)
    for second, amount in amounts:
        for level in range(LEVEL_COUNT):
            sums[get_key(level, second)] += amount
    return sums
