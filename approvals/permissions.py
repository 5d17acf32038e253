"""Which members can decide a call, and the approval progress of its holds."""

from collections.abc import Collection
from dataclasses import dataclass

from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts.models import Member
from approvals.models import Decision
from calls.models import Call, CallState
from calls.outcomes import DeliveryStatus
from calls.permissions import build_decidable_filter
from policies.holds import Hold
from policies.snapshot import PolicySnapshot


@dataclass(frozen=True)
class HoldProgress:
    """The IDs of the members who have approved `hold`, and of the deciders who have not."""

    hold: Hold
    approved: set[int]
    awaited: set[int]

    @property
    def missing_count(self) -> int:
        return max(self.hold.quorum - len(self.approved), 0)


def get_queued_calls(member: Member) -> QuerySet[Call]:
    """Return the held calls that `member` requested or has a deciding role for."""
    return _get_relevant_calls(member).filter(state=CallState.HELD)


def get_unknown_calls(member: Member) -> QuerySet[Call]:
    """Return the calls in state `unknown` that `member` requested or has a deciding role for."""
    return _get_relevant_calls(member).filter(state=CallState.UNKNOWN)


def get_deciders(snapshot: PolicySnapshot, call: Call, hold: Hold) -> set[int]:
    return snapshot.get_deciders(hold, call.server, call.member_id, call.requesters)


def get_effective_holds(snapshot: PolicySnapshot, call: Call) -> tuple[Hold, ...]:
    """Return the holds that determine who can decide `call`. One that was never held needs a reviewer."""
    if call.holds or not call.deciding_roles:
        return call.holds
    return (Hold(0, second_person=snapshot.org.second_person),)


def get_deciding_roles(snapshot: PolicySnapshot, call: Call, member: Member) -> list[str]:
    """Return the roles in which `member` can decide `call`, or an empty list."""
    member_roles = snapshot.get_roles(member.pk, call.server)
    decidable_holds = (
        hold for hold in get_effective_holds(snapshot, call) if member.pk in get_deciders(snapshot, call, hold)
    )
    return sorted({hold.role if hold.role in member_roles else "requester" for hold in decidable_holds})


def can_decide_alone(snapshot: PolicySnapshot, call: Call, member_id: int) -> bool:
    """Return whether one approval by `member_id` satisfies every hold of `call`."""
    return bool(call.holds) and all(
        hold.quorum == 1 and member_id in get_deciders(snapshot, call, hold) for hold in call.holds
    )


def get_hold_progress(snapshot: PolicySnapshot, call: Call, holds: Collection[Hold]) -> list[HoldProgress]:
    """Return the progress of each of `holds`.

    An approval counts until it expires, and only while its member is still a decider. An advance approval does not
    count for a rule's hold.
    """
    approvals, progress = get_valid_approvals(call), []
    expired_approvals = _filter_expired(call, approvals, holds)
    approvals = [approval for approval in approvals if approval not in expired_approvals]
    for hold in holds:
        deciders = get_deciders(snapshot, call, hold)
        approved = deciders.intersection(
            approval.member_id for approval in approvals if not (approval.advance_id and hold.rule)
        )
        progress.append(HoldProgress(hold, approved, deciders - approved))
    return progress


def are_holds_satisfied(snapshot: PolicySnapshot, call: Call, holds: Collection[Hold]) -> bool:
    return not any(item.missing_count for item in get_hold_progress(snapshot, call, holds))


def can_approve(snapshot: PolicySnapshot, call: Call, member: Member) -> bool:
    """Return whether an approval by `member` would count towards an unsatisfied hold, or release `call`."""
    progress = get_hold_progress(snapshot, call, call.holds)
    if unsatisfied := [item for item in progress if item.missing_count]:
        return any(member.pk in item.awaited for item in unsatisfied)
    # After a role change, the existing approvals satisfy every hold. Any decider can release the call.
    return any(member.pk in item.approved | item.awaited for item in progress)


def was_sent(call: Call) -> bool:
    """Return whether any attempt of `call` may have reached the tool."""
    return bool(call.attempt) and call.attempts.exclude(delivery=DeliveryStatus.NOT_SENT).exists()


def find_expired_approvals(call: Call, holds: Collection[Hold]) -> list[Decision]:
    return _filter_expired(call, get_valid_approvals(call), holds)


def is_resend_expired(snapshot: PolicySnapshot, call: Call) -> bool:
    """Return whether the latest `send_again` decision is older than the call's expiry and is still unsent."""
    if not call.has_unanswered_attempt or call.first_attempt_at:
        return False
    decision = call.decisions.filter(verdict=Decision.Verdict.SEND_AGAIN).last()
    lifetime = min((hold.duration for hold in call.holds), default=snapshot.org.expires_after)
    return decision is not None and decision.at < timezone.now() - lifetime


def _filter_expired(call: Call, approvals: list[Decision], holds: Collection[Hold]) -> list[Decision]:
    """Return the `approvals` that are older than the shortest hold duration. None expire once `call` was sent."""
    if not holds or call.state not in (CallState.HELD, CallState.APPROVED):
        return []
    cutoff = timezone.now() - min(hold.duration for hold in holds)
    expired_approvals = [approval for approval in approvals if approval.at < cutoff]
    return expired_approvals if expired_approvals and not was_sent(call) else []


def get_valid_approvals(call: Call) -> list[Decision]:
    """Return the approvals of `call` that are not voided and follow its last rejection and MCP session loss."""
    approvals: list[Decision] = []
    for decision in call.decisions.all():
        if decision.verdict == Decision.Verdict.REJECT:
            approvals.clear()
        elif decision.verdict == Decision.Verdict.APPROVE and not decision.voided_at:
            approvals.append(decision)
    return [approval for approval in approvals if not call.session_lost_at or approval.at > call.session_lost_at]


def _get_relevant_calls(member: Member) -> QuerySet[Call]:
    return Call.objects.filter(
        build_decidable_filter(member) | Q(member=member) | Q(on_behalf_of=member), org_id=member.org_id
    )
