"""The state of the form in which an admin or a member picks an agent's tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from django.http import QueryDict

from catalog.codes import CodeMatcher, normalize_code
from catalog.forms import split_patterns
from catalog.models import Tool
from catalog.tool_search import ToolGroup, filter_tools_by_name, group_tools, update_patterns

# Each checkbox is a form field that is sent with every change. Above these limits, a search narrows the list.
MAX_GROUPS = 150
MAX_TOOLS_PER_GROUP = 200
MAX_TOOLS_EXPANDED = 40


@dataclass(frozen=True)
class ToolPicker:
    offered: Sequence[Tool]  # by code
    patterns: list[str]
    query: str = ""
    opened: str = ""  # the group whose tools are shown
    rewritten: bool = False  # checkboxes changed `patterns`, so the textarea has to be rendered again

    @classmethod
    def from_form(cls, offered: Sequence[Tool], form: QueryDict) -> Self:
        """Parse the submitted patterns, and apply each checkbox that differs from its rendered state."""
        typed_patterns = [normalize_code(pattern) for pattern in split_patterns(form.get("allowed", ""))]
        rendered = cls(offered, typed_patterns, form.get("drawn_query", ""))
        groups = {group.key: {tool.code for tool in group.tools} for group in rendered.groups}
        checked_before, checked_now = set(form.get("drawn_ticks", "").split()), set(form.getlist("tick"))
        add = {code for key in checked_now - checked_before for code in groups.get(key, {key})}
        drop = {code for key in checked_before - checked_now for code in groups.get(key, {key})}
        patterns = update_patterns(typed_patterns, rendered.codes, add=add.intersection(rendered.codes), drop=drop)
        if "pin" in form:
            patterns = sorted(CodeMatcher(patterns).select_matches(rendered.codes))
        return cls(
            offered, patterns, form.get("q", ""), form.get("open", form.get("opened", "")), patterns != typed_patterns
        )

    @cached_property
    def codes(self) -> list[str]:
        return [tool.code for tool in self.offered]

    @cached_property
    def groups(self) -> list[ToolGroup]:
        return group_tools(filter_tools_by_name(self.offered, self.query))

    @cached_property
    def display_state(self) -> dict[str, Any]:
        selected = CodeMatcher(self.patterns).select_matches(self.codes)
        match_count = sum(len(group.tools) for group in self.groups)
        rows, checked = [], []
        for group in self.groups[:MAX_GROUPS]:
            count = sum(tool.code in selected for tool in group.tools)
            visible_tools = (
                group.tools[:MAX_TOOLS_PER_GROUP]
                if match_count <= MAX_TOOLS_EXPANDED or group.key == self.opened
                else []
            )
            rows.append(
                {
                    "group": group,
                    "selected_count": count,
                    "tools": visible_tools,
                    "omitted_count": len(group.tools) - len(visible_tools),
                }
            )
            checked += [tool.code for tool in visible_tools if tool.code in selected] + [group.key] * (
                count == len(group.tools)
            )
        return {
            "rows": rows,
            "checked": set(checked),
            "is_collapsible": match_count > MAX_TOOLS_EXPANDED,
            "omitted_group_count": len(self.groups) - len(rows),
        }
