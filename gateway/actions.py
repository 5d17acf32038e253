"""Actions on a member's connections: their `mcp` tokens and the OAuth clients that they authorized."""

from collections.abc import Collection

from django.db import transaction
from django.db.models import QuerySet

from accounts.actions.tokens import get_unexpired_tokens, get_usable_tokens
from accounts.audit import update_and_record
from accounts.models import Member, Token, TokenScope
from catalog.actions.grants import opt_in
from catalog.models import Agent
from core.exceptions import ForbiddenError, UserFacingError
from gateway.mcp.listing import get_available_agents
from gateway.models import Connection
from policies.snapshot import PolicySnapshot, get_snapshot


def get_connections(member: Member) -> QuerySet[Token]:
    return get_usable_tokens().filter(member=member, scope=TokenScope.MCP).select_related("connection", "member")


def can_approve_own_calls(snapshot: PolicySnapshot, member: Member) -> bool:
    """Return whether `member` can approve their own writes alone. A rule may still require other approvals."""
    if member.is_service_account or snapshot.org.second_person:
        return False
    roles = snapshot.roles.get(member.pk, ())
    return snapshot.org.members_confirm_own or any(role.name == "reviewer" for role in roles)


def set_client_approval(token: Token, is_allowed: bool, *, by: Member) -> None:
    """Set whether the client of `token` can answer approval prompts. A client can do so without asking a person."""
    if is_allowed and not can_approve_own_calls(get_snapshot(by.org_id), by):
        raise ForbiddenError(
            f"You cannot approve your own calls alone in {by.org.name}, so neither can {token.label}. "
            "Its calls wait for a reviewer in the console.",
            code="cannot_approve_own_calls",
        )
    with transaction.atomic():
        token.connection, _ = Connection.objects.get_or_create(token=token)
        update_and_record("connection.changed", token.connection, by=by, approves_in_client=is_allowed)


def set_decision_waiting(token: Token, is_enabled: bool, *, by: Member) -> None:
    """Set whether a held `tools/call` request of `token` stays open until its call has finished."""
    with transaction.atomic():
        token.connection, _ = Connection.objects.get_or_create(token=token)
        update_and_record("connection.changed", token.connection, by=by, waits_for_decision=is_enabled)


def get_selectable_agents(snapshot: PolicySnapshot, member: Member) -> list[Agent]:
    return [available.agent for available in get_available_agents(snapshot, member.pk) if available.opted_in]


def filter_allowed_agents(token: Token, agents: list[Agent]) -> list[Agent]:
    """Return those of `agents` that the connection of `token` can use."""
    connection: Connection = getattr(token, "connection", Connection())
    if connection.agents is not None:
        return [agent for agent in agents if agent.code in connection.agents]
    return [agent for agent in agents if agent.code not in (connection.excluded_agents or ())]


def set_agents(token: Token, agent_codes: Collection[str] | None, *, by: Member) -> None:
    """Limit a connection to `agent_codes` or, with None, let it follow the member's opt-ins."""
    selectable_codes = {agent.code for agent in get_selectable_agents(get_snapshot(by.org_id), by)}
    if unknown_codes := set(agent_codes or ()) - selectable_codes:
        raise UserFacingError(
            f"agents: {min(unknown_codes)!r} is not an enabled MCP agent that you have opted into.",
            code="agent_not_selectable",
        )
    with transaction.atomic():
        token.connection, _ = Connection.objects.select_for_update().get_or_create(token=token)
        agents = None if agent_codes is None else sorted(set(agent_codes))
        update_and_record("connection.changed", token.connection, by=by, agents=agents, excluded_agents=None)


def opt_in_for_new_connection(member: Member, agent_codes: Collection[str]) -> None:
    """Opt `member` into `agent_codes` without adding those agents to any existing connection."""
    with member.org.change_atomically():
        for agent in Agent.objects.filter(org=member.org, code__in=agent_codes):
            opt_in(member, agent, by=member)
        for token in get_unexpired_tokens().filter(member=member, scope=TokenScope.MCP):
            connection, _ = Connection.objects.select_for_update().get_or_create(token=token)
            if connection.agents is None:
                values = {"excluded_agents": sorted({*(connection.excluded_agents or ()), *agent_codes})}
            else:  # a code remains in the selection after an opt-out
                values = {"agents": [code for code in connection.agents if code not in agent_codes]}
            update_and_record("connection.changed", connection, by=member, **values)
