"""`review_context` with `compare`: the read before a call's first send."""

from django.db import transaction
from django.utils import timezone

from approvals.models import Decision
from approvals.permissions import get_valid_approvals
from calls.ledger import transition_call
from calls.models import Call, CallState
from calls.outcomes import DeliveryStatus
from core import event_loop
from core.fields import sanitize_text
from gateway.context_readings import extract_content, get_approved_digests, is_comparable
from gateway.invoke import build_context_arguments, invoke_review_context
from policies.snapshot import PolicySnapshot


async def compare_before_send(snapshot: PolicySnapshot, call: Call) -> str | None:
    """Return the running `call` to `held`, and return why, unless its context equals what its approvers saw."""
    context = snapshot.tools[call.tool].metadata.review_context
    if not (context and context.compare and call.hold_data):
        return None
    approved_digests = await event_loop.run_in_thread(_load_approved_digests, call)
    if not approved_digests:
        return None
    if unseen_ids := [pk for pk, digest in approved_digests.items() if digest is None]:
        stale_ids, cause = unseen_ids, f"it was approved without the result of {context.tool} having been shown"
    elif is_comparable(response := await invoke_review_context(snapshot, call, context, "Comparison before sending")):
        digests = extract_content(context, build_context_arguments(snapshot, call, context), response.result).digests
        stale_ids = [pk for pk, digest in approved_digests.items() if digest not in digests]
        cause = f"the result of {context.tool} changed after the reviewer saw it"
    else:
        stale_ids = list(approved_digests)
        cause = f"{context.tool} could not be read for comparison ({response.reason.rstrip('.')})"
    if not stale_ids:
        return None
    reason = sanitize_text(f"It was held again before sending: {cause}. Review it again on its page.")
    await event_loop.run_in_thread(_hold_again, call, stale_ids, reason)
    return reason


def _load_approved_digests(call: Call) -> dict[int, str | None]:
    """An advance approval precedes the call, so it has nothing to compare. Neither has a call that was already sent."""
    if call.attempts.exclude(number=call.attempt or 0).exclude(delivery=DeliveryStatus.NOT_SENT).exists():
        return {}
    latest_approvals = {item.member_id: item for item in get_valid_approvals(call) if not item.advance_id}
    return get_approved_digests(call, list(latest_approvals.values()))


def _hold_again(call: Call, stale_ids: list[int], reason: str) -> None:
    with transaction.atomic():
        hold_values = Call.build_hold_values(call.holds)
        if transition_call(call, CallState.HELD, reason=reason, first_attempt_at=None, **hold_values):
            call.attempts.filter(number=call.attempt or 0).update(delivery=DeliveryStatus.NOT_SENT, detail=reason)
            stale_members = Decision.objects.filter(pk__in=stale_ids).values("member")
            approvals = call.decisions.filter(verdict=Decision.Verdict.APPROVE, voided_at=None)
            approvals.filter(member__in=stale_members).update(voided_at=timezone.now())
