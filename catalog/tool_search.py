"""Searching and grouping tools, and editing a list of codes and globs from a selection."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Literal

from ninja import Schema
from pydantic import Field

from catalog.codes import CodeMatcher, is_glob, normalize_code
from catalog.models import SideEffects, Tool
from core.pagination import Page, build_page


class ToolFilter(Schema):
    q: str = Field("", description="Words that must all be in the code, the MCP name, the title or the description.")
    server: str = ""
    side_effects: Literal["", "read", "write", "destructive"] = ""
    only: Literal["", "overridden", "unstated", "inactive"] = Field(
        "", description="`unstated`: destructive only because the server does not say. `inactive`: no longer offered."
    )


def search_tools(sorted_tools: Sequence[Tool], tool_filter: ToolFilter, after: str, limit: int) -> Page[Tool]:
    """Return a page of matches from `sorted_tools`. Searching in memory is ten times faster than in the database."""
    matches = iter(sorted_tools[bisect_right(sorted_tools, after, key=attrgetter("code")) :])
    for term in tool_filter.q.casefold().split()[:8]:
        matches = _filter_by_term(term, matches)
    server, only = tool_filter.server.strip().lower(), tool_filter.only
    filtered = (
        tool
        for tool in matches
        if tool.active == (only != "inactive")
        and server in ("", tool.server.code)
        and tool_filter.side_effects in ("", tool.side_effects)
        and (only != "overridden" or tool.override_side_effects or tool.override_retry)
        and (only != "unstated" or tool.is_unstated)
    )
    return build_page(list(islice(filtered, limit + 1)), "code", limit)


def _filter_by_term(term: str, tools: Iterator[Tool]) -> Iterator[Tool]:
    return (tool for tool in tools if term in tool.searchable_text)


@dataclass(frozen=True)
class ToolGroup:
    server: str
    side_effects: str
    tools: list[Tool]

    @property
    def key(self) -> str:
        return f"{self.server}:{self.side_effects}"  # no tool's code has a colon


def group_tools(tools: Iterable[Tool]) -> list[ToolGroup]:
    """Group `tools` by server and side effects, ordered by server code and then by strictness."""
    groups = defaultdict(list)
    for tool in tools:
        groups[tool.server.code, tool.side_effects].append(tool)
    order = SideEffects.values
    return [ToolGroup(*key, groups[key]) for key in sorted(groups, key=lambda key: (key[0], order.index(key[1])))]


def filter_tools_by_name(tools: Iterable[Tool], query: str) -> Iterator[Tool]:
    """Return the tools whose names or side effects match every term of `query`. A term may be a glob."""
    matches = iter(tools)
    for term in query.casefold().split()[:10]:
        matches = filter(_build_term_matcher(term), matches)
    return matches


def _build_term_matcher(term: str) -> Callable[[Tool], bool]:
    if is_glob(term):
        glob = CodeMatcher([normalize_code(term)])
        return lambda tool: tool.code.lower() in glob
    if term in SideEffects.values:
        return lambda tool: term == tool.side_effects or term in tool.searchable_names
    return lambda tool: term in tool.searchable_names


def update_patterns(
    patterns: Sequence[str], available_codes: Sequence[str], *, add: Collection[str], drop: Collection[str]
) -> list[str]:
    """Return `patterns` with the codes in `add` included and those in `drop` excluded.

    A glob that matches a dropped code is replaced by its other matches in `available_codes`, which must be sorted.
    """
    new_patterns: list[str] = []
    for pattern in patterns:
        covered = CodeMatcher([pattern]).select_matches(available_codes) if is_glob(pattern) else {pattern}
        new_patterns += [pattern] if covered.isdisjoint(drop) else sorted(covered.difference(drop))
    return list(
        dict.fromkeys([*new_patterns, *sorted(set(add) - CodeMatcher(new_patterns).select_matches(available_codes))])
    )
