"""Field-level and word-level diffs of pending tool changes."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from catalog.models import Agent, Tool, ToolChange
from catalog.pinning import diff_definition

MAX_DIFF_WORDS = 1500  # comparing is quadratic, so a longer text is shown as replaced
FIELD_LABELS = {"upstream_name": "name"}
ABSENT = object()


@dataclass(frozen=True)
class FieldDiff:
    path: str  # "description", or "input_schema.properties.owner.type"
    before: str | None  # None if the field was absent
    after: str | None

    @property
    def segments(self) -> list[tuple[str, str]]:
        """The text as (kind, text) pairs, where kind is "same", "removed" or "added"."""
        old, new = (re.findall(r"\s*\w+|\s*\S|\s+", text or "") for text in (self.before, self.after))
        opcodes: Sequence[tuple[str, int, int, int, int]] = [("replace", 0, len(old), 0, len(new))]
        if max(len(old), len(new)) <= MAX_DIFF_WORDS and (matcher := SequenceMatcher(None, old, new)).ratio() > 0.3:
            opcodes = matcher.get_opcodes()
        segments = []
        for opcode, start, end, new_start, new_end in opcodes:
            segments.append(("same" if opcode == "equal" else "removed", "".join(old[start:end])))
            segments.append(("added", "" if opcode == "equal" else "".join(new[new_start:new_end])))
        return [segment for segment in segments if segment[1]]


@dataclass(frozen=True)
class ToolDiff:
    change: ToolChange
    proposed: Tool  # an unsaved tool with the new definition
    differences: list[FieldDiff]
    agents: list[Agent]  # the active agents that claim the tool

    @property
    def is_already_applied(self) -> bool:
        """Whether the side effects became stricter, which applies without acceptance."""
        tool = self.change.tool
        return bool(
            tool and self.change.side_effects_before and tool.declared_side_effects == self.proposed.side_effects
        )


def build_tool_diffs(changes: Sequence[ToolChange], org_id: int) -> list[ToolDiff]:
    agents = list(Agent.objects.filter(org_id=org_id, active=True).order_by("code"))
    return [
        ToolDiff(
            change,
            Tool(code=change.code, **change.definition),
            _build_field_diffs(change),
            [agent for agent in agents if change.code in agent.claims],
        )
        for change in changes
    ]


def _build_field_diffs(change: ToolChange) -> list[FieldDiff]:
    if change.tool is None:
        return []
    changed = diff_definition(change.tool, change.definition)
    changed.pop("declared_side_effects", None)  # displayed separately
    return [
        field_diff for name, pair in changed.items() for field_diff in _diff_values(FIELD_LABELS.get(name, name), *pair)
    ]


def _diff_values(path: str, before: Any, after: Any) -> Iterator[FieldDiff]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _diff_values(f"{path}.{key}", before.get(key, ABSENT), after.get(key, ABSENT))
    elif before != after:
        yield FieldDiff(path, _format_value(before), _format_value(after))


def _format_value(value: Any) -> str | None:
    if value is ABSENT:
        return None
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
