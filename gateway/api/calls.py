"""REST endpoints that list, create, poll, cancel, resubmit and resolve calls."""

from typing import Annotated, Any, Literal
from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from ninja import Field, Header, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from approvals import actions
from approvals.api.approvals import DecisionIn, get_review
from approvals.permissions import get_unknown_calls
from calls.api.calls import CallOut
from calls.models import Call, CallState
from calls.permissions import get_visible_call
from calls.refusals import WINDOW_SECONDS, RefusalLimitExceeded
from calls.search import LARGE_FIELDS, CallFilter, prefetch_for_listing, search_calls
from core.exceptions import ForbiddenError, UserFacingError
from core.fields import sanitize_text
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from gateway import invoke as gateway_invoke
from gateway.invoke import WAIT_SECONDS, collect_outcome, invoke, read_review_context
from gateway.mcp.cancellation import run_while_connected
from gateway.responses import CallResponse
from policies.callers import Caller, Route
from policies.gates import Gate
from policies.snapshot import get_snapshot

router = Router(tags=["calls"])


class ContextOut(Schema):
    state: str
    result: dict[str, Any]


class CallIn(Schema):
    model_config = {"extra": "forbid"}

    agent: str = Field(min_length=1, max_length=200)
    tool: str = Field(min_length=1, max_length=200)
    arguments: dict[str, Any] = {}


class CallResponseOut(Schema):
    id: UUID = Field(validation_alias="call_id")
    state: str
    reason: str
    result: dict[str, Any] = Field(description="An MCP tool result. For a call that has not run, it says why.")


class RateLimitOut(Schema):
    error: dict[str, str] = Field(description="The `code`, `reason` and `message` of a refusal that was not recorded.")


class ResolveUnknownIn(DecisionIn):
    verdict: Literal["happened", "did_not_happen", "send_again"]
    attempt: int | None = Field(None, description="If given, nothing is changed once a later attempt has been made.")


# Defined here and not in the calls app because all methods of a path must be on one router.
@router.get("calls", auth=RoleTokenAuth("user"), response=PageOut[CallOut])
def list_calls(request: TokenRequest, paging: Query[PaginationParams], filters: Query[CallFilter]) -> Page[Call]:
    return search_calls(request.member, filters, prefetch_for_listing(Call.objects.all()), paging.after, paging.limit)


@router.post(
    "calls", auth=RoleTokenAuth("user"), response={200: CallResponseOut, 202: CallResponseOut, 429: RateLimitOut}
)
def create_call(
    request: TokenRequest,
    response: HttpResponse,
    body: CallIn,
    idempotency_key: Annotated[str, Header(alias="Idempotency-Key", max_length=200)] = "",
) -> Status[CallResponse] | Status[RateLimitOut]:
    """Call a tool through the named agent. Status 202 means that the call is held or has not finished."""
    caller, step = _build_caller(request, body.agent), sanitize_text(idempotency_key) or None
    call_response = run_while_connected(
        invoke(get_snapshot(request.org.pk), caller, body.tool, body.arguments, step=step)
    )
    if call_response.state == CallState.REFUSED and call_response.call_id is None:
        response["Retry-After"] = WINDOW_SECONDS
        error = {"code": "too_many_requests", "reason": RefusalLimitExceeded.code, "message": call_response.reason}
        return Status(429, RateLimitOut(error=error))
    if call_response.state == CallState.REFUSED:
        has_invalid_arguments = Call.objects.filter(
            pk=str(call_response.call_id), gate__in=[Gate.ARGUMENTS, Gate.LIMIT]
        ).exists()
        if has_invalid_arguments:
            raise UserFacingError(call_response.reason, code="invalid_arguments")
        raise ForbiddenError(call_response.reason, code="call_refused")
    return Status(202 if call_response.is_open else 200, call_response)


@router.get(
    "calls/{uuid:call_id}/outcome", auth=RoleTokenAuth("user"), response={200: CallResponseOut, 202: CallResponseOut}
)
def get_outcome(
    request: TokenRequest, call_id: UUID, wait: Annotated[float, Query(ge=0, le=WAIT_SECONDS)] = 0
) -> Status[CallResponse]:
    """Return the outcome of one of your own calls, after waiting up to `wait` seconds for it to finish."""
    get_object_or_404(Call.objects.only("id"), pk=call_id, member=request.member)
    call_response = run_while_connected(collect_outcome(_build_caller(request), call_id, wait=wait))
    return Status(202 if call_response.is_open else 200, call_response)


@router.post("calls/{uuid:call_id}/cancel", auth=RoleTokenAuth("user"), response=CallOut)
def cancel_call(request: TokenRequest, call_id: UUID) -> Call:
    call = get_visible_call(request.member, call_id)
    actions.cancel_call(call, by=request.member)
    return call


@router.post("calls/{uuid:call_id}/ask-again", auth=RoleTokenAuth("user"), response=CallOut)
def resubmit_call(request: TokenRequest, call_id: UUID) -> Call:
    """Create a new call from an expired one."""
    return gateway_invoke.resubmit_call(get_visible_call(request.member, call_id), by=request.member)


@router.get("unknown-calls", auth=RoleTokenAuth("user"), response=PageOut[CallOut])
def list_unknown_calls(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Call]:
    return paginate_queryset(
        prefetch_for_listing(get_unknown_calls(request.member)),
        "id",
        paging.after,
        paging.limit,
        large_fields=LARGE_FIELDS,
    )


@router.post("calls/{uuid:call_id}/settle", auth=RoleTokenAuth("user"), response=CallOut)
def resolve_unknown_call(request: TokenRequest, call_id: UUID, body: ResolveUnknownIn) -> Call:
    """Record the outcome of a call in state `unknown`, or send it again."""
    call = get_visible_call(request.member, call_id)
    actions.resolve_unknown_call(call, body.verdict, by=request.member, reason=body.reason, attempt=body.attempt)
    return call


@router.get("approvals/{uuid:call_id}/context", auth=RoleTokenAuth("user"), response=ContextOut, tags=["approvals"])
def get_review_context(request: TokenRequest, call_id: UUID) -> CallResponse:
    """Call the read tool that is configured as `review_context`, and return its uncached result."""
    return read_review_context(get_review(request, call_id))


def _build_caller(request: TokenRequest, agent_code: str | None = None) -> Caller:
    token = request.auth
    return Caller(
        request.org.pk,
        token.member_id,
        Route.API,
        f"token:{token.pk}",
        token.label,
        agent_code,
        on_behalf_of=token.issuer_id,
    )
