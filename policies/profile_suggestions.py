"""The `read_when` conditions and policies that a server's profile suggests. An admin confirms each one separately."""

from dataclasses import dataclass

from accounts.models import Member
from catalog.actions.tools import ToolOverride, override_tools
from catalog.models import Server, Tool
from catalog.profiles import index_by_name, recognize_profile
from core.exceptions import ConflictError
from policies.actions import save_policy
from policies.auto_approvals import find_tool_mismatch, is_coverable
from policies.definitions import AutoApprovalDefinition
from policies.models import AutoApproval
from policies.snapshot import get_snapshot


@dataclass(frozen=True)
class ProfileSuggestion:
    key: str
    tools: list[Tool]
    read_when: str = ""
    definition: AutoApprovalDefinition | None = None  # set if `read_when` is not

    @property
    def text(self) -> str:
        return AutoApproval(**self.definition.to_field_values()).text if self.definition else self.read_when


def list_profile_suggestions(server: Server) -> list[ProfileSuggestion]:
    """Return the suggestions of the profile that fits `server`, except those that are applied or would do nothing."""
    snapshot = get_snapshot(server.org_id)
    server_tools = [tool for tool in snapshot.tools.values() if tool.server_id == server.pk and tool.active]
    if not server.active or (profile := recognize_profile(server_tools)) is None:
        return []
    writes = index_by_name(filter(is_coverable, server_tools))
    suggestions = [
        ProfileSuggestion(f"read_when:{name}", [writes[name]], condition)
        for name, condition in profile.suggestions.read_when.items()
        if name in writes and not writes[name].metadata.read_when
    ]
    used_names = {
        name.casefold() for name in AutoApproval.objects.filter(org=snapshot.org).values_list("name", flat=True)
    }
    for values in profile.suggestions.auto_approvals:
        if tools := [writes[name] for name in values["tool_codes"] if name in writes]:
            definition = AutoApprovalDefinition.model_validate(
                values | {"name": f"{values['name']} on {server.code}", "tool_codes": [tool.code for tool in tools]}
            )
            policy = AutoApproval(**definition.to_field_values())
            if definition.name.casefold() not in used_names and not all(find_tool_mismatch(policy, t) for t in tools):
                suggestions.append(ProfileSuggestion(f"policy:{values['name']}", tools, definition=definition))
    return suggestions


def accept_profile_suggestion(server: Server, key: str, *, by: Member) -> ProfileSuggestion:
    with server.org.change_atomically():
        suggestion = next((item for item in list_profile_suggestions(server) if item.key == key), None)
        if suggestion is None:
            raise ConflictError(
                f"Nothing was changed: {server.code} has no suggestion {key[:200]!r}. It may be applied already.",
                code="suggestion_not_found",
            )
        if suggestion.definition:
            save_policy(server.org, suggestion.definition, by=by)
        else:
            (tool,) = suggestion.tools
            metadata = tool.override_metadata | {"read_when": suggestion.read_when}
            override_tools(server.org, [tool.code], ToolOverride.model_validate({"metadata": metadata}), by=by)
    return suggestion
