"""Access checks and scoped querysets for external schedules."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from accounts.models import Member
from schedules.models import ExternalSchedule, Finding
from schedules.permissions import OVERSIGHT_ROLES

MANAGER_ROLES = ("operator", "admin")


def get_visible_external_schedules(member: Member) -> QuerySet[ExternalSchedule]:
    """A member without an oversight role sees the schedules whose open findings they own."""
    schedules = ExternalSchedule.objects.filter(org_id=member.org_id, active=True)
    if member.has_role(*OVERSIGHT_ROLES):
        return schedules
    return schedules.filter(pk__in=Finding.objects.filter_open().filter(owner=member).values("external_schedule"))


def get_visible_external_schedule(member: Member, code: str) -> ExternalSchedule:
    return get_object_or_404(get_visible_external_schedules(member), code=code.lower())
