from typing import Any, Literal
from uuid import UUID

from ninja import Field, Query, Router, Schema

from accounts.permissions import RoleTokenAuth, TokenRequest
from approvals import actions
from approvals.actions import MAX_BULK_DECISIONS, decide_calls
from approvals.editing import edit_and_approve
from approvals.forms import QueueFilterForm
from approvals.permissions import get_queued_calls
from approvals.review import CallReview
from calls.api.calls import CallOut
from calls.models import Call
from calls.permissions import get_visible_call, get_visible_calls
from calls.search import LARGE_FIELDS, prefetch_for_listing
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from policies.snapshot import get_snapshot

router = Router(tags=["approvals"])


class QueueParams(PaginationParams):
    tool: str = ""
    agent: str = ""
    member: str = ""
    side_effects: str = ""


class DecisionIn(Schema):
    reason: str = Field("", max_length=2000)


class RejectionIn(DecisionIn):
    revision: int | None = Field(None, description="The call's `revision` that was reviewed. Another one gives 409.")


class ApprovalIn(RejectionIn):
    arguments: dict[str, Any] | None = Field(None, description="The whole corrected arguments, to edit and approve.")
    warnings: list[str] | None = Field(
        None, max_length=100, description="The codes of the warnings that were reviewed. Any other warning gives 409."
    )


class DecisionsIn(DecisionIn):
    verdict: Literal["approve", "reject"]
    ids: list[UUID] = Field(min_length=1, max_length=MAX_BULK_DECISIONS)


class DecisionResultOut(Schema):
    id: UUID
    state: str | None
    problem: str | None = Field(description="The error that prevented a decision on this call.")


class DecisionsOut(Schema):
    items: list[DecisionResultOut]


class HoldStatusOut(Schema):
    rule: str = Field(validation_alias="hold.rule")
    role: str = Field(validation_alias="hold.role")
    quorum: int = Field(validation_alias="hold.quorum")
    second_person: bool = Field(validation_alias="hold.second_person")
    approved: list[str]
    awaited: list[str]
    more_awaited: int


class SimilarOut(Schema):
    id: UUID = Field(validation_alias="call.id")
    state: str = Field(validation_alias="call.state")
    identical: bool
    shared: list[str]


class WarningOut(Schema):
    code: str
    message: str


class ReviewOut(Schema):
    call: CallOut
    summary: str
    warnings: list[WarningOut] = Field(description="A call that has one cannot be approved in bulk.")
    editable: list[str] = Field(validation_alias="metadata.editable")
    new_destinations: list[str]
    sensitive_data: list[str]
    may_approve: bool = Field(validation_alias="can_approve")
    holds: list[HoldStatusOut] = Field(validation_alias="hold_statuses")
    request: str = Field(validation_alias="request_text")
    similar: list[SimilarOut] = Field(validation_alias="similar_calls")
    unknown_duplicate_id: UUID | None = Field(description="An identical call that was sent and has no known outcome.")
    replacement_id: UUID | None = Field(description="For an expired call, the call that asked for it again.")
    result: dict[str, Any] | None

    @staticmethod
    def resolve_new_destinations(review: CallReview) -> list[str]:
        return review.call.new_destinations or []

    @staticmethod
    def resolve_sensitive_data(review: CallReview) -> list[str]:
        return review.call.sensitive_data or []


PLAIN_APPROVAL = ApprovalIn(reason="", revision=None, arguments=None, warnings=None)
PLAIN_REJECTION = RejectionIn(reason="", revision=None)


@router.get("approvals", auth=RoleTokenAuth("user"), response=PageOut[CallOut])
def list_approvals(request: TokenRequest, query: Query[QueueParams]) -> Page[Call]:
    calls = QueueFilterForm(query.dict()).filter_calls(get_queued_calls(request.member))
    return paginate_queryset(prefetch_for_listing(calls), "id", query.after, query.limit, large_fields=LARGE_FIELDS)


@router.post("approvals", auth=RoleTokenAuth("user"), response=DecisionsOut)
def decide_in_bulk(request: TokenRequest, body: DecisionsIn) -> DecisionsOut:
    """Decide several calls. One member's calls that are approved together execute in request order."""
    calls = {call.pk: call for call in get_visible_calls(request.member).filter(pk__in=body.ids).order_by("id")}
    errors = decide_calls(calls.values(), body.verdict, by=request.member, reason=body.reason)
    return DecisionsOut(
        items=[
            DecisionResultOut(id=call_id, state=calls[call_id].state, problem=errors.get(call_id))
            if call_id in calls
            else DecisionResultOut(id=call_id, state=None, problem="There is no such call in this organization.")
            for call_id in body.ids
        ]
    )


@router.get("approvals/{uuid:call_id}", auth=RoleTokenAuth("user"), response=ReviewOut)
def get_review(request: TokenRequest, call_id: UUID) -> CallReview:
    """Return the review data that the call's page shows."""
    return CallReview(get_snapshot(request.org.pk), get_visible_call(request.member, call_id), request.member)


@router.post("approvals/{uuid:call_id}/approve", auth=RoleTokenAuth("user"), response=CallOut)
def approve_call(request: TokenRequest, call_id: UUID, body: ApprovalIn = PLAIN_APPROVAL) -> Call:
    """Approve a call. The agent receives `reason` as a note. An edit that needs a second person leaves it `held`."""
    call = get_visible_call(request.member, call_id)
    shown: dict[str, Any] = {"revision": body.revision, "shown_warnings": body.warnings}
    shown["expects_session"] = "session_lost" not in (body.warnings or ())
    if body.arguments is None:
        actions.approve_call(call, by=request.member, reason=body.reason, **shown)
    else:
        edit_and_approve(call, body.arguments, by=request.member, reason=body.reason, **shown)
    return call


@router.post("approvals/{uuid:call_id}/reject", auth=RoleTokenAuth("user"), response=CallOut)
def reject_call(request: TokenRequest, call_id: UUID, body: RejectionIn = PLAIN_REJECTION) -> Call:
    call = get_visible_call(request.member, call_id)
    actions.reject_call(call, by=request.member, reason=body.reason, revision=body.revision)
    return call
