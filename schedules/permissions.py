"""Access checks and scoped querysets for standing agents and findings."""

from django.db.models import Q, QuerySet
from django.shortcuts import get_object_or_404

from accounts.models import Member
from core.exceptions import ForbiddenError
from schedules.models import Finding, FindingQuerySet, StandingAgent

OVERSIGHT_ROLES = ("operator", "admin", "auditor")


def get_visible_standing_agents(member: Member) -> QuerySet[StandingAgent]:
    queryset = StandingAgent.objects.filter(org_id=member.org_id, active=True)
    queryset = queryset.select_related("schedule", "agent", "member")
    if member.has_role(*OVERSIGHT_ROLES):
        return queryset
    owned_findings = Finding.objects.filter_open().filter(owner=member)
    return queryset.filter(Q(member=member) | Q(created_by=member) | Q(pk__in=owned_findings.values("standing_agent")))


def get_visible_standing_agent(member: Member, code: str) -> StandingAgent:
    return get_object_or_404(get_visible_standing_agents(member), code=code)


def can_edit(member: Member, standing_agent: StandingAgent) -> bool:
    """Return whether `member` can change the standing agent's definition."""
    return (
        member.has_role("admin") if standing_agent.member.is_service_account else standing_agent.member_id == member.pk
    )


def get_editable_standing_agent(member: Member, code: str) -> StandingAgent:
    standing_agent = get_visible_standing_agent(member, code)
    if not can_edit(member, standing_agent):
        editor = "an admin" if standing_agent.member.is_service_account else standing_agent.member
        raise ForbiddenError(
            f"{code} runs as {standing_agent.member}, so only {editor} can change what it does.",
            code="standing_agent_edit_forbidden",
        )
    return standing_agent


def can_remove(member: Member, standing_agent: StandingAgent) -> bool:
    return member.has_role("admin") or can_edit(member, standing_agent)


def can_operate(member: Member, standing_agent: StandingAgent) -> bool:
    """Return whether `member` can reschedule, pause or run the standing agent."""
    return member.has_role("operator") or (standing_agent.member_id == member.pk and not member.is_service_account)


def get_operable_standing_agent(member: Member, code: str) -> StandingAgent:
    standing_agent = get_visible_standing_agent(member, code)
    if not can_operate(member, standing_agent):
        raise ForbiddenError("This needs the operator role. An admin can give it to you.", code="operator_required")
    return standing_agent


def get_armable_standing_agent(member: Member, code: str) -> StandingAgent:
    """Retrying to arm changes neither behavior nor schedule, so both editors and operators may do it."""
    standing_agent = get_visible_standing_agent(member, code)
    return standing_agent if can_edit(member, standing_agent) else get_operable_standing_agent(member, code)


def get_visible_findings(member: Member) -> FindingQuerySet:
    findings = Finding.objects.filter(org_id=member.org_id).select_related(
        "standing_agent", "external_schedule", "owner"
    )
    return findings if member.has_role(*OVERSIGHT_ROLES) else findings.filter(owner=member)


def can_manage_finding(member: Member, finding: Finding) -> bool:
    """Return whether `member` can snooze or reassign `finding`."""
    return member.has_role("operator", "admin") or finding.owner_id == member.pk
