"""The identity and route of a tool call's requester."""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from uuid import UUID


class Route(StrEnum):
    MCP = "mcp"
    CHAT = "chat"
    RUN = "run"
    API = "api"
    CONSOLE = "console"


@dataclass(frozen=True, slots=True)
class ClientExecution:
    """The options of a caller that executes the call itself."""

    lease: timedelta  # a held or approved call is cancelled if the client does not renew its lease within this time
    report_timeout: timedelta
    claim: bool = True  # claim a call that needs no reviewer in the same transaction


@dataclass(frozen=True, slots=True)
class Caller:
    org_id: int
    member_id: int
    route: Route
    connection: str = ""  # e.g. "token:12" or "run:<id>"; identical writes are deduplicated per connection
    client: str = ""  # the client name that reviewers see
    agent: str | None = None  # the owner's code; None selects an owner for each tool
    declared: frozenset[str] | None = None  # if set, the only tool codes that the caller may list or call
    through: str | None = None  # the agent whose MCP address was used: its grants apply as well as the owner's
    allowed_agents: frozenset[str] | None = None  # the codes of its connection's agents; None for every opt-in
    can_prompt: bool = False
    run_id: UUID | None = None
    on_behalf_of: int | None = None  # a standing agent's creator or a token's issuer, who counts as a requester
    other_requester_ids: tuple[int, ...] = ()  # such as whoever started the run
    dry_run: bool = False  # writes are checked and reported, and neither held nor sent
    execution: ClientExecution | None = None
    allows_policies: bool = True  # if False, no auto-approval policy covers the call

    @property
    def requesters(self) -> frozenset[int]:
        return frozenset(filter(None, (self.member_id, self.on_behalf_of, *self.other_requester_ids)))
