"""Builds the text and the recipients of an audit event's notice, and applies the filters of channels."""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from django.utils.text import Truncator

from accounts.models import AuditEvent
from approvals.permissions import get_deciders, get_effective_holds, get_hold_progress
from calls.models import Call, CallState
from catalog.codes import CodeMatcher
from core.organization_urls import build_organization_url
from notifications.models import Channel, Escalation
from policies.models import Rule
from policies.snapshot import PolicySnapshot
from schedules.models import Finding

WAITING_MESSAGES = {
    "call.held": "is waiting for approval",
    "call.reminder": "is still waiting for approval",
    "call.escalated": "is escalated, because nobody has decided it",
    "call.reviewers_away": "is waiting for people who are away",
}
ENDED_MESSAGES = {
    "call.rejected": "was rejected",
    "call.expired": "expired before anyone decided",
    "call.failed": "failed",
    "call.refused": "was refused just before it was to be sent",
    "call.unknown": "may or may not have taken effect, and needs a person to settle it",
}
FINDING_MESSAGES = {
    "finding.opened": "New finding",
    "finding.reminder": "Still open",
    "finding.assigned": "Handed to {owner}",
}
# The details of other kinds can quote a run's failure or a file's values, which a notice must not contain.
KINDS_WITH_PUBLIC_DETAIL = (
    Finding.Kind.UNRESOLVABLE_TOOL,
    Finding.Kind.UNUSABLE_MODEL,
    Finding.Kind.SKIPPED_SLOTS,
    Finding.Kind.CLOCK_JUMP,
)
MAX_DETAIL_CHARS = 300
NOTIFIED_ACTIONS = (*WAITING_MESSAGES, *ENDED_MESSAGES, *FINDING_MESSAGES, "channel.disabled")
MAX_NAMED_MEMBERS = 5


@dataclass(frozen=True)
class Notice:
    line: str  # contains no argument value
    link: str
    member_ids: Collection[int]
    held_call_id: UUID | None = None
    channel_name: str = ""  # a channel that receives the notice regardless of its events and filters


def build_notice(snapshot: PolicySnapshot, event: AuditEvent, call: Call | None) -> Notice | None:
    """`call` is the subject of `event`, if that is a call."""
    if event.action in FINDING_MESSAGES:
        finding = Finding.objects.filter(pk=event.subject_id, closed_at=None).first()
        return _build_finding_notice(snapshot, event.action, finding) if finding else None
    if event.action == "channel.disabled":
        channel = Channel.objects.filter(pk=event.subject_id, active=False).first()
        return _build_channel_notice(snapshot, channel) if channel else None
    if call and event.action in WAITING_MESSAGES:
        return _build_waiting_notice(snapshot, event.action, call) if call.state == CallState.HELD else None
    return _build_ended_notice(snapshot, event.action, call) if call and event.action in ENDED_MESSAGES else None


def build_link(snapshot: PolicySnapshot, path: str) -> str:
    return build_organization_url(snapshot.org.slug, path)


def matches_filters(channel: Channel, call: Call | None) -> bool:
    """Return whether an event about `call`, or about something else if it is None, passes the channel's filters."""
    if call is None:
        return not channel.filters
    return (
        (not channel.tool_codes or call.tool in CodeMatcher(channel.tool_codes))
        and (not channel.agents or call.agent in CodeMatcher(channel.agents))
        and (not channel.rules or any(hold.rule in channel.rules for hold in call.holds))
    )


def list_unmatched_filters(snapshot: PolicySnapshot, channel: Channel) -> list[str]:
    """Return the filter values that match nothing now. They are valid, because their subject can be added later."""
    agent_codes = sorted(snapshot.agents)
    rule_names = set(Rule.objects.filter(org=snapshot.org, active=True).values_list("name", flat=True))
    return [
        *(pattern for pattern in channel.tool_codes if not snapshot.match_tools([pattern])),
        *(pattern for pattern in channel.agents if not CodeMatcher([pattern]).select_matches(agent_codes)),
        *(name for name in channel.rules if name not in rule_names),
    ]


def _format_subject(call: Call) -> str:
    return f"{call.tool}, which {call.member} asked for,"


def _build_waiting_notice(snapshot: PolicySnapshot, action: str, call: Call) -> Notice:
    line, url = f"{_format_subject(call)} {WAITING_MESSAGES[action]}.", build_link(snapshot, call.get_absolute_url())
    unmet = (progress for progress in get_hold_progress(snapshot, call, call.holds) if progress.missing_count)
    awaited_ids = {member_id for progress in unmet for member_id in progress.awaited}
    if action in ("call.held", "call.reminder"):
        return Notice(line, url, awaited_ids, call.pk)
    # These recipients may have no access to the call's page, so the line says who can decide.
    names = sorted(snapshot.members[member_id].name_with_absence for member_id in awaited_ids)
    omitted = f" and {len(names) - MAX_NAMED_MEMBERS} more" if len(names) > MAX_NAMED_MEMBERS else ""
    line += f" It waits for {', '.join(names[:MAX_NAMED_MEMBERS])}{omitted}." if names else " Nobody can decide it."
    if action == "call.reviewers_away":
        return Notice(line, url, snapshot.get_role_holders("admin", ""), call.pk)
    escalation = Escalation.objects.filter(org=snapshot.org, active=True).first() or Escalation()
    role_holder_ids = snapshot.get_role_holders(escalation.role, call.server) if escalation.role else ()
    return Notice(line, url, role_holder_ids, call.pk, escalation.channel)


def _build_ended_notice(snapshot: PolicySnapshot, action: str, call: Call) -> Notice | None:
    line, url = f"{_format_subject(call)} {ENDED_MESSAGES[action]}.", build_link(snapshot, call.get_absolute_url())
    if action == "call.unknown":
        deciders = {
            member_id
            for hold in get_effective_holds(snapshot, call)
            for member_id in get_deciders(snapshot, call, hold)
        }
        return Notice(line, url, call.principal_ids | deciders)
    if not call.holds and (call.attempt or 0) <= 1:
        return None  # the caller received the outcome in the response
    return Notice(line, url, call.principal_ids)


def _build_finding_notice(snapshot: PolicySnapshot, action: str, finding: Finding) -> Notice:
    owners = (
        {finding.owner_id}
        if finding.owner_id and finding.owner_id in snapshot.members
        else snapshot.get_role_holders("operator", "")
    )
    line = f"{FINDING_MESSAGES[action].format(owner=finding.owner or 'the operators')}: {finding}."
    if finding.kind in KINDS_WITH_PUBLIC_DETAIL:
        line += " " + Truncator(" ".join(finding.detail.split())).chars(MAX_DETAIL_CHARS)
    elif finding.standing_agent and finding.kind in (Finding.Kind.FAILING_RUNS, Finding.Kind.NOT_ARMED):
        servers = sorted({tool.server.code for tool in snapshot.match_tools(finding.standing_agent.required_tools)})
        line += f" Its tools are on {', '.join(servers)}." if servers else ""
    return Notice(line, build_link(snapshot, finding.get_absolute_url()), owners)


def _build_channel_notice(snapshot: PolicySnapshot, channel: Channel) -> Notice:
    return Notice(
        f"The channel {channel} was switched off: {channel.disabled_reason}",
        build_link(snapshot, channel.get_absolute_url()),
        snapshot.get_role_holders("admin", ""),
    )
