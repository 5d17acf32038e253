"""Profiles: the metadata of well-known servers' tools. Each is one YAML file in this directory."""

import copy
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from catalog.definitions import SideEffectsName
from catalog.metadata import FrozenModel, ToolMetadata
from catalog.metadata_validation import find_metadata_errors
from catalog.models import SideEffects, Tool
from catalog.schemas import InputSchema
from core.documents import Document
from core.exceptions import UserFacingError


class Suggestions(FrozenModel):
    """Settings that reduce approvals. Accepting the profile applies none of them: each needs its own confirmation."""

    read_when: dict[str, str] = {}  # by tool name
    auto_approvals: tuple[dict[str, Any], ...] = ()  # as in an organization file, with tool names in `tool_codes`


class Profile(FrozenModel):
    """Tools are named without their server's code, in `review_context` too."""

    name: str
    title: str
    description: str
    recognized_by: dict[str, tuple[str, ...]]  # the tools that a server must have, each with arguments it must declare
    tools: dict[str, ToolMetadata]
    # For tools that can do more than their server declares. A value applies only where it is stricter.
    side_effects: dict[str, SideEffectsName] = {}
    suggestions: Suggestions = Suggestions()

    def matches(self, tools: Mapping[str, Tool]) -> bool:
        """`tools` are one server's, as `index_by_name` returns them."""
        return all(
            name in tools
            and {*arguments} <= {field["name"] for field in InputSchema(tools[name].input_schema).arguments}
            for name, arguments in self.recognized_by.items()
        )

    def build_layers(self, server_tools: Iterable[Tool]) -> dict[str, dict[str, Any]]:
        """Return `Tool.profile_metadata` by tool code. An entry that does not fit its tool's schema is left out."""
        tools = index_by_name(server_tools)
        tools_by_code = {tool.code: tool for tool in tools.values()}
        layers = {}
        for name in self.tools.keys() & tools.keys():
            layer = self.tools[name].to_layer()
            if (context := layer.get("review_context")) and context["tool"] in tools:
                context["tool"] = tools[context["tool"]].code
            candidate = copy.copy(tools[name])
            metadata = candidate.metadata = ToolMetadata.model_validate(layer)
            if not any(find_metadata_errors(candidate, metadata, tools_by_code)):
                layers[candidate.code] = layer
        return layers


@cache
def load_profiles() -> dict[str, Profile]:
    paths = sorted(Path(__file__).parent.glob("*.yaml"))
    profiles = (Document(path.name, path.read_text(encoding="utf-8")).parse(Profile) for path in paths)
    return {profile.name: profile for profile in profiles}


def index_by_name(server_tools: Iterable[Tool]) -> dict[str, Tool]:
    return {tool.code.partition(".")[2]: tool for tool in server_tools}


def recognize_profile(server_tools: Iterable[Tool]) -> Profile | None:
    tools = index_by_name(server_tools)
    return next((profile for profile in load_profiles().values() if profile.matches(tools)), None)


def get_profile(name: str) -> Profile:
    if name not in load_profiles():
        raise UserFacingError(
            f"There is no profile {name!r}. The profiles are {', '.join(load_profiles())}.", code="profile_not_found"
        )
    return load_profiles()[name]


def build_profile_values(name: str, server_code: str, server_tools: list[Tool]) -> dict[str, dict[str, Any]]:
    """Return the `Tool` field values that accepting the profile `name` sets, by tool code."""
    profile = get_profile(name)
    if not profile.matches(index_by_name(server_tools)):
        expected = ", ".join(f"{tool}({', '.join(names)})" for tool, names in profile.recognized_by.items())
        raise UserFacingError(
            f"The profile {name} does not fit {server_code}, which must have the tools {expected}.",
            code="profile_mismatch",
        )
    layers = profile.build_layers(server_tools)
    values: dict[str, dict[str, Any]] = {
        code: {"profile": name, "profile_metadata": layer} for code, layer in layers.items()
    }
    for tool_name, tool in index_by_name(server_tools).items():
        side_effects = profile.side_effects.get(tool_name)
        if side_effects and SideEffects.is_stricter(side_effects, tool.declared_side_effects):
            values.setdefault(tool.code, {})["override_side_effects"] = side_effects
    return values
