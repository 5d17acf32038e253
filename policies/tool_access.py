"""Lists the members who can call a tool, according to the preflight."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from accounts.models import Member
from catalog.models import Tool
from policies.callers import Caller, Route
from policies.preflight import Action, preflight
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class AccessPath:
    agent: str
    held: bool  # held for all arguments; if False, a rule may still hold or deny some calls


@dataclass(frozen=True)
class MemberAccess:
    member: Member
    ways: list[AccessPath]


def get_access_paths(snapshot: PolicySnapshot, member_id: int, tool: Tool) -> list[AccessPath]:
    opted_in = snapshot.user_grants.get(member_id, {})
    agents = [agent.code for agent in snapshot.get_claiming_agents(tool) if agent.pk in opted_in]
    # The chat route withholds no tool, so it reveals every access path.
    verdicts = {
        code: preflight(snapshot, Caller(snapshot.org.pk, member_id, Route.CHAT, agent=code), tool.code)
        for code in agents
    }
    return [
        AccessPath(code, verdict.action == Action.HOLD)
        for code, verdict in verdicts.items()
        if verdict.action != Action.REFUSE
    ]


def list_members_with_access(
    snapshot: PolicySnapshot, tool: Tool, after: str, limit: int
) -> tuple[list[MemberAccess], str | None]:
    """Return up to `limit` members sorted by name, and the `after` cursor of the next page."""

    def iter_access() -> Iterator[MemberAccess]:
        for member in sorted(snapshot.members.values(), key=lambda member: member.name):
            if member.name > after and (paths := get_access_paths(snapshot, member.pk, tool)):
                yield MemberAccess(member, paths)

    items = list(islice(iter_access(), limit + 1))
    return items[:limit], items[limit - 1].member.name if len(items) > limit else None
