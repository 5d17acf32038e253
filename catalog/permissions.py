"""Permission checks for viewing agents and for changing a member's opt-in."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from accounts.models import Member
from catalog.models import Agent
from core.exceptions import ForbiddenError
from core.fields import sanitize_text


def get_visible_agents(member: Member) -> QuerySet[Agent]:
    agents = Agent.objects.filter(org_id=member.org_id)
    return agents if member.has_role("admin") else agents.filter(active=True, visibility=Agent.Visibility.PLATFORM)


def get_visible_agent(member: Member, code: str) -> Agent:
    return get_object_or_404(get_visible_agents(member), code=code)


def get_target_member(viewer: Member, name: str) -> Member:
    """Return the member called `name`, or `viewer` if `name` is empty. Only an admin may name another member."""
    name = sanitize_text(name.strip().lower())
    if name in ("", viewer.name):
        return viewer
    if not viewer.has_role("admin"):
        raise ForbiddenError(
            "Only an admin can do this for another member. Leave the member out to mean yourself.",
            code="admin_required",
        )
    return get_object_or_404(Member, org_id=viewer.org_id, name=name)
