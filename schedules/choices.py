"""The tools and channels that a standing agent can declare, for the form and for drafting."""

import re
from collections.abc import Callable, Iterable, Sequence

from catalog.models import Tool
from policies.callers import Caller, Route
from policies.preflight import list_allowed_tools
from policies.snapshot import PolicySnapshot

_channel_name_providers: list[Callable[[int], Iterable[str]]] = []


def register_channel_name_provider(provider: Callable[[int], Iterable[str]]) -> None:
    """Register a function from an organization id to its active channel names. Channels belong to a higher app."""
    if provider not in _channel_name_providers:
        _channel_name_providers.append(provider)


def get_declarable_tools(snapshot: PolicySnapshot, member_id: int, agent: str) -> list[Tool]:
    """Return the tools that pass verification for `member_id` and `agent`, ordered by code."""
    caller = Caller(snapshot.org.pk, member_id, Route.RUN, agent=agent)
    return [verdict.tool for verdict in list_allowed_tools(snapshot, caller) if verdict.tool]


def get_channel_names(org_id: int) -> list[str]:
    return sorted(name for provider in _channel_name_providers for name in provider(org_id))


def filter_tools(tools: Sequence[Tool], search: str) -> list[Tool]:
    words = search.lower().replace("/", ".").split()[:10]
    return [tool for tool in tools if all(word in _get_search_text(tool) for word in words)]


def rank_tools(tools: Sequence[Tool], sentence: str, count: int) -> list[Tool]:
    """Return the `count` tools that share the most word stems with `sentence`, weighting rare stems higher."""
    stems = {word[:5] for word in re.findall(r"[^\W\d_]{3,}", sentence.lower())}
    texts = {tool.code: _get_search_text(tool) for tool in tools}
    scores = dict.fromkeys(texts, 0.0)
    for stem in sorted(stems):
        matching_codes = [code for code, text in texts.items() if stem in text]
        for code in matching_codes:
            scores[code] += 1 / len(matching_codes)
    return sorted(tools, key=lambda tool: -scores[tool.code])[:count]


def _get_search_text(tool: Tool) -> str:
    return f"{tool.code} {tool.title} {tool.description[:300]}".lower()
