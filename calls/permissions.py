"""Visibility of calls and their results."""

from uuid import UUID

from django.db.models import Q, QuerySet
from django.shortcuts import get_object_or_404

from accounts.models import Member
from calls.models import Call


def build_decidable_filter(member: Member) -> Q:
    """Calls that were held for a role which this member has, organization-wide or on the tool's server."""
    empty_filter = Q(pk__in=[])
    if member.is_service_account:
        return empty_filter
    condition = empty_filter | Q(deciding_roles__contains="|user|")
    for role in member.roles.all():
        if role.active:
            condition |= Q(
                deciding_roles__contains=f"|{role.name}|", **({"server": role.server} if role.server else {})
            )
    return condition


def get_visible_calls(member: Member) -> QuerySet[Call]:
    """The calls whose arguments this member may read: their own, those they may decide, or all."""
    calls = Call.objects.filter(org_id=member.org_id)
    if member.has_role("admin", "auditor"):
        return calls
    return calls.filter(Q(member=member) | Q(on_behalf_of=member) | build_decidable_filter(member))


def get_visible_call(member: Member, call_id: UUID) -> Call:
    return get_object_or_404(get_visible_calls(member).select_related("member", "org"), pk=call_id)


def can_see_result(member: Member, call: Call) -> bool:
    return member.pk in call.principal_ids or Call.objects.filter(build_decidable_filter(member), pk=call.pk).exists()
