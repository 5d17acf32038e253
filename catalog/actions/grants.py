"""Enabling an agent for an organization, and opting a member into one."""

from collections.abc import Sequence

from django.db.models import QuerySet
from pydantic import TypeAdapter

from accounts.audit import update_and_record
from accounts.models import Member
from catalog.codes import is_glob
from catalog.definitions import CodePattern
from catalog.models import Agent, OrgGrant, UserGrant
from core.exceptions import ForbiddenError, UserFacingError
from core.validation import convert_validation_errors

_PATTERNS = TypeAdapter(list[CodePattern])


def enable_agent(agent: Agent, allowed_tool_codes: Sequence[str], *, by: Member | None) -> None:
    allowed = validate_grant_patterns(agent, allowed_tool_codes)
    with agent.org.change_atomically():
        grant, _ = OrgGrant.objects.get_or_create(org=agent.org, agent=agent, defaults={"active": False})
        action = "agent.grant_changed" if grant.active else "agent.enabled"
        update_and_record(action, grant, by=by, active=True, allowed_tool_codes=allowed)


def disable_agent(agent: Agent, *, by: Member | None) -> None:
    with agent.org.change_atomically():
        for grant in OrgGrant.objects.filter(agent=agent):
            update_and_record("agent.disabled", grant, by=by, active=False)


def opt_in(
    member: Member, agent: Agent, allowed_tool_codes: Sequence[str] | None = None, *, by: Member | None
) -> UserGrant:
    """If `allowed_tool_codes` is None, the member gets every tool that the organization's grant allows at any time."""
    if by and by.pk != member.pk and not member.is_service_account:
        raise ForbiddenError(
            f"Only {member} can opt in for themselves. An admin can do it for a service account.",
            code="opt_in_for_other_member",
        )
    if agent.visibility == Agent.Visibility.PRIVATE and not member.has_role("admin"):
        raise ForbiddenError(f"{agent.name} is private, so only admins can opt into it.", code="agent_private")
    allowed = None if allowed_tool_codes is None else validate_grant_patterns(agent, allowed_tool_codes)
    with agent.org.change_atomically():
        if not OrgGrant.objects.filter(agent=agent, active=True).exists():
            raise UserFacingError(
                f"{agent.name} is not enabled yet. An admin has to enable it first.", code="agent_not_enabled"
            )
        grant, _ = UserGrant.objects.get_or_create(
            org=agent.org, member=member, agent=agent, defaults={"active": False}
        )
        update_and_record("agent.opted_in", grant, by=by, active=True, allowed_tool_codes=allowed)
    return grant


def opt_out(member: Member, agent: Agent, *, by: Member | None) -> None:
    with agent.org.change_atomically():
        for grant in UserGrant.objects.filter(member=member, agent=agent):
            update_and_record("agent.opted_out", grant, by=by, active=False)


def get_previous_tool_codes(agent: Agent, member: Member | None = None) -> list[str] | None:
    """Return the still claimed patterns of the organization's grant, or of the opt-in of `member`.

    Return None if the row does not exist or has no list of its own.
    """
    rows = OrgGrant.objects.filter(agent=agent) if member is None else agent.user_grants.filter(member=member)
    patterns = rows.values_list("allowed_tool_codes", flat=True).first()
    return (
        None if patterns is None else [pattern for pattern in patterns if is_glob(pattern) or pattern in agent.claims]
    )


def get_opt_ins(agent: Agent) -> QuerySet[UserGrant]:
    return agent.user_grants.filter(active=True, member__active=True).select_related("member")


def validate_grant_patterns(agent: Agent, patterns: Sequence[str]) -> list[str]:
    """Return `patterns` normalized and deduplicated. Raise if there are none, or an exact code is not claimed."""
    with convert_validation_errors():
        unique_patterns = list(dict.fromkeys(_PATTERNS.validate_python(patterns)))
    if not unique_patterns:
        raise UserFacingError("Pick at least one tool. An empty list would allow nothing.", code="grant_empty")
    for code in unique_patterns:
        if not is_glob(code) and code not in agent.claims:
            raise UserFacingError(
                f"{agent.code} does not claim {code}, so it cannot be allowed to use it.", code="tool_not_claimed"
            )
    return unique_patterns
