"""Offers of auto-approval policies, for the pages of servers and calls."""

from typing import Any

from django import template

from accounts.models import Member
from approvals.models import PolicyProposal
from approvals.policy_suggestions import MAX_NOTE_LENGTH, get_proposal_error
from calls.models import Call, CallState
from catalog.models import Server
from policies.profile_suggestions import list_profile_suggestions
from policies.snapshot import get_snapshot

register = template.Library()


@register.inclusion_tag("approvals/profile_suggestions.html")
def render_profile_suggestions(server: Server) -> dict[str, Any]:
    return {"server": server, "suggestions": list_profile_suggestions(server)}


@register.inclusion_tag("approvals/policy_proposal.html")
def render_policy_proposal(call: Call, member: Member) -> dict[str, Any]:
    if (
        not call.holds
        or call.state == CallState.REJECTED
        or get_proposal_error(get_snapshot(call.org_id), call, member)
    ):
        return {}
    is_proposed = PolicyProposal.objects.filter(call=call).exists()
    return {"call": call, "is_proposed": is_proposed, "max_note_length": MAX_NOTE_LENGTH}
