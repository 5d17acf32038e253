"""Accepting and removing a server's profile."""

from dataclasses import dataclass

from accounts.audit import update_and_record
from accounts.models import Member
from catalog.models import Server, Tool
from catalog.profiles import Profile, build_profile_values, load_profiles, recognize_profile

NO_PROFILE_VALUES = {"profile": "", "profile_metadata": {}}


@dataclass(frozen=True)
class ProfileStatus:
    accepted: str  # the name of the accepted profile, or ""
    profile: Profile | None  # the accepted profile, or else the one that fits the server's tools
    is_offered: bool  # accepting `profile` would change a tool


def get_profile_status(server: Server) -> ProfileStatus:
    tools = list(server.tools.filter(active=True))
    accepted = next((tool.profile for tool in tools if tool.profile), "")
    recognized = recognize_profile(tools)
    stored_layers = {tool.code: tool.profile_metadata for tool in tools if tool.profile}
    is_offered = recognized is not None and recognized.build_layers(tools) != stored_layers
    return ProfileStatus(accepted, recognized or load_profiles().get(accepted), is_offered)


def recognize_pending_profile(server: Server) -> Profile | None:
    """Return the profile that fits the tools of a new server, which all await acceptance."""
    names = {name for profile in load_profiles().values() for name in profile.recognized_by}
    changes = server.changes.filter(code__in=[f"{server.code}.{name}" for name in names])
    return recognize_profile(Tool(code=change.code, **change.definition) for change in changes)


def set_server_profile(server: Server, name: str, *, by: Member) -> int:
    """Copy the profile `name` to the tools of `server`, or remove it if `name` is "". Return how many changed."""
    with server.org.change_atomically():
        tools = list(server.tools.order_by("code"))
        values = build_profile_values(name, server.code, [tool for tool in tools if tool.active]) if name else {}
        action = "tool.profile_accepted" if name else "tool.profile_removed"
        return sum(
            update_and_record(
                action, tool, by=by, overridden=tool.overridden, **values.get(tool.code, NO_PROFILE_VALUES)
            )
            for tool in tools
            if tool.active or not name
        )
