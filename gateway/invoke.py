"""Single entry point for tool calls from MCP, chat, runs and REST."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from approvals.advance_approvals import apply_advance_approval
from approvals.review import CallReview
from calls.admission import (
    Admission,
    admit_call,
    build_ledger_entry,
    find_replacement,
    is_stopped_by_dry_run,
    serialize_arguments,
)
from calls.attempts import perform_attempt
from calls.history import load_history
from calls.ledger import LedgerEntry, record_entry
from calls.models import Call, CallState
from calls.outcomes import DeliveryStatus, Outcome, build_text_result
from calls.provenance import digest_result
from calls.refusals import RefusalLimitExceeded, check_rate_limit
from calls.sender import OutgoingCall, send_call
from calls.sessions.registry import SessionRequest, build_review_connection
from calls.windows.backfill import fill_window_async
from calls.windows.totals import WindowNotReady
from catalog.actions.credentials import MissingCredentialError, get_credential
from catalog.metadata import ReviewContext
from catalog.models import Tool
from core import event_loop
from core.event_loop import run_coroutine, run_shielded
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.fields import sanitize_text
from gateway.context_readings import extract_content, is_comparable, record_reading
from gateway.polling import wait_for_call
from gateway.responses import CallResponse, build_call_response, build_refusal_response
from policies.callers import Caller, Route
from policies.gates import Gate
from policies.preflight import Action, Verdict, preflight
from policies.snapshot import PolicySnapshot, get_snapshot

WAIT_SECONDS = 25
MCP_WAIT_SECONDS = 3  # some MCP clients, such as the OpenAI Agents SDK, time out after 5 s by default


async def invoke(
    snapshot: PolicySnapshot,
    caller: Caller,
    tool_name: str,
    arguments: dict[str, Any],
    *,
    step: str | None = None,
    lock_claim: Callable[[], None] | None = None,
) -> CallResponse:
    """Refuse, execute or hold one call, and record it before returning.

    `snapshot` must have been read for this call. `step` is an idempotency key, such as the call's position in its run:
    repeating it returns the first call's response, so a resumed run never repeats a write. `lock_claim` runs inside the
    admission transaction; see `admit_call`.
    """
    try:
        arguments_text = serialize_arguments(arguments)
        history = None
        if (tool := snapshot.find_tool(tool_name)) and snapshot.reads_call_variable(tool):
            history = await event_loop.run_in_thread(load_history, snapshot, caller.member_id, tool, arguments)
        verdict = preflight(snapshot, caller, tool_name, arguments, history=history)
    except UserFacingError as error:
        arguments_text, arguments = "{}", {}
        verdict = Verdict(Action.REFUSE, snapshot.find_tool(tool_name), gate=Gate.LIMIT, reason=str(error))
    tool = verdict.tool
    if tool and tool.server.client and not caller.execution and verdict.action != Action.REFUSE:
        reason = f"{tool.code} is executed by its client ({tool.server.client}), so Countersign cannot send it."
        verdict = Verdict(Action.REFUSE, tool, verdict.owner, Gate.WITHHELD, reason)
    elif tool and caller.execution and not tool.server.client:
        verdict = Verdict(Action.REFUSE, tool, gate=Gate.WITHHELD, reason=f"{tool.code} is not executed by a client.")
    if tool and tool.needs_credential and verdict.action != Action.REFUSE:
        try:  # checked before admission, so that nobody approves a call that cannot be sent
            await event_loop.run_in_thread(get_credential, tool.server, caller.member_id)
        except MissingCredentialError as error:
            verdict = Verdict(Action.REFUSE, tool, verdict.owner, Gate.CREDENTIAL, str(error))
    if verdict.action == Action.REFUSE or tool is None:
        try:
            reason = await event_loop.run_in_thread(check_rate_limit, caller, sanitize_text(verdict.reason, 1800))
        except RefusalLimitExceeded as error:
            return _refuse_without_record(error)
        entry = build_ledger_entry(caller, tool_name, replace(verdict, reason=reason), arguments, arguments_text)
        await record_entry(entry)
        return build_refusal_response(snapshot, entry)
    if is_stopped_by_dry_run(caller, tool, verdict):
        return CallResponse(
            "recorded", build_text_result(f"Dry run: {tool.code} was checked and recorded, and not sent.")
        )
    if tool.is_read and not verdict.holds and not verdict.amounts and not caller.execution:
        return await _execute_read(
            snapshot, caller, tool, arguments, build_ledger_entry(caller, tool_name, verdict, arguments, arguments_text)
        )
    try:
        return await _admit_and_execute(caller, tool.code, arguments, arguments_text, step, lock_claim)
    except RefusalLimitExceeded as error:
        return _refuse_without_record(error)


async def collect_outcome(
    caller: Caller, call_id: UUID, *, wait: float = WAIT_SECONDS, joined: bool = False
) -> CallResponse:
    """Return the state of one of the caller's own calls, after waiting up to `wait` seconds for it to finish."""
    call = await event_loop.run_in_thread(_fetch_own_call, caller, call_id)
    if call and call.is_open and wait:
        await wait_for_call(call.pk, wait)
        call = await event_loop.run_in_thread(_fetch_own_call, caller, call_id)
    if call is None:
        return CallResponse(CallState.REFUSED, build_text_result(f"You have no call {call_id}.", is_error=True))
    return build_call_response(call, joined=joined, expired_id=None if call.pk == call_id else call_id)


def resubmit_call(call: Call, *, by: Member) -> Call:
    """Invoke an expired call again, as a new call of the same member, agent and connection."""
    if by.pk not in call.requesters:
        raise ForbiddenError("Only whoever asked for a call can ask for it again.", code="not_requester")
    if call.state != CallState.EXPIRED:
        raise ConflictError(
            f"Only an expired call can be asked for again, and this one is {call.state}.", code="call_not_expired"
        )
    if call.client_executed:
        raise ConflictError("The client executes this call, so only it can ask again.", code="client_executed")
    if call.is_edited:  # a new call would not count the editor as a requester
        raise ConflictError("A reviewer edited this call, so the agent has to make a new one.", code="call_edited")
    if replacement := find_replacement(call):
        return replacement
    with transaction.atomic():
        # An uncollected call would be joined by the identical new one, which would only report the expiry.
        Call.objects.filter(pk=call.pk).update(collected_at=timezone.now())
        record_event("call.asked_again", subject=call, by=by)
    step = f"ask-again:{call.pk}"  # deduplicates concurrent requests
    response = run_coroutine(invoke(get_snapshot(call.org_id), call.caller, call.tool, call.full_arguments, step=step))
    if response.call_id is None:
        raise RefusalLimitExceeded(response.reason)
    return Call.objects.get(pk=response.call_id)


def read_review_context(review: CallReview) -> CallResponse:
    """Return the uncached response of the reviewed tool's `review_context`, which must then be shown to the viewer."""
    snapshot, call, context = review.snapshot, review.call, review.tool and review.tool.metadata.review_context
    if not context or not (review.can_reject or review.can_resolve):
        raise ForbiddenError(
            "This call has no context for you: that is read only for someone who can decide it now.",
            code="review_context_unavailable",
        )
    response = run_coroutine(invoke_review_context(snapshot, call, context, f"Review by {review.viewer}"))
    if context.compare and is_comparable(response):
        arguments = build_context_arguments(snapshot, call, context)
        record_reading(call, review.viewer, extract_content(context, arguments, response.result))
    return response


async def invoke_review_context(
    snapshot: PolicySnapshot, call: Call, context: ReviewContext, client: str
) -> CallResponse:
    """The read uses the requester's grants and MCP session. It is a dry run, so it can never write."""
    connection = build_review_connection(call)
    caller = replace(call.caller, route=Route.CONSOLE, connection=connection, client=client[:200], dry_run=True)
    response = await invoke(snapshot, caller, context.tool, build_context_arguments(snapshot, call, context))
    if response.state == "recorded":
        reason = f"{context.tool} would itself need approval, so it was not read."
        return CallResponse(CallState.REFUSED, build_text_result(reason, is_error=True), reason=reason)
    return response


def build_context_arguments(snapshot: PolicySnapshot, call: Call, context: ReviewContext) -> dict[str, Any]:
    # Secrets are masked, because the read's ledger row would store them in plain text.
    return context.build_arguments(snapshot.tools[call.tool].schema.mask_secrets(call.full_arguments))


async def _execute_read(
    snapshot: PolicySnapshot, caller: Caller, tool: Tool, arguments: dict[str, Any], entry: LedgerEntry
) -> CallResponse:
    state, reason = "failed", "The caller disconnected before the tool responded."
    digests = None
    bypass_cache = entry.route == Route.CONSOLE  # a review context must show current data
    session = SessionRequest.from_caller(caller)
    try:
        outcome = await send_call(
            OutgoingCall(snapshot, entry.member_id, entry.agent, tool, arguments, fresh=bypass_cache, session=session)
        )
        state, reason = "succeeded" if outcome.succeeded else "failed", sanitize_text(outcome.detail)
        digests = digest_result(entry.org_id, outcome.result)
    finally:
        await record_entry(
            entry._replace(state=state, reason=reason, finished_at=timezone.now(), result_digests=digests)
        )
    return _build_direct_response(outcome, entry.id)


async def _admit_and_execute(
    caller: Caller,
    tool_code: str,
    arguments: dict[str, Any],
    arguments_text: str,
    step: str | None,
    lock_claim: Callable[[], None] | None,
) -> CallResponse:
    async def admit_and_send() -> tuple[Admission, Outcome | None]:
        admission = await event_loop.run_in_thread(
            admit_call, caller, tool_code, arguments, arguments_text, step, apply_advance_approval, lock_claim
        )
        should_send = admission.call.state == CallState.RUNNING and not admission.joined and not caller.execution
        return admission, await perform_attempt(admission.snapshot, admission.call) if should_send else None

    while True:
        try:
            admission, outcome = await run_shielded(admit_and_send())
            break
        except WindowNotReady as error:
            await fill_window_async(error.rule, error.member_id)
    call = admission.call
    if caller.execution:
        return CallResponse(call.state, {}, call.pk, call.reason, admission=admission)
    if outcome and call.side_effects == "read":
        return _build_direct_response(outcome, call.pk)
    if call.state == CallState.HELD:
        return build_call_response(call, joined=admission.joined)
    # A run is suspended so that it occupies no worker. Other callers wait for an approved or running call.
    wait = 0 if caller.run_id else MCP_WAIT_SECONDS if caller.route == Route.MCP else WAIT_SECONDS
    return await collect_outcome(
        caller, call.pk, wait=wait, joined=admission.joined and (step is None or call.step != step)
    )


def _refuse_without_record(error: RefusalLimitExceeded) -> CallResponse:
    return CallResponse(CallState.REFUSED, build_text_result(f"Refused: {error}", is_error=True), reason=str(error))


def _build_direct_response(outcome: Outcome, call_id: UUID) -> CallResponse:
    state = "succeeded" if outcome.succeeded else "failed"
    return CallResponse(
        state, outcome.result, call_id, outcome.detail, unreachable=outcome.delivery != DeliveryStatus.ANSWERED
    )


def find_own_call(caller: Caller, call_id: UUID) -> Call | None:
    own_calls = Call.objects.select_related("org", "member").filter(member_id=caller.member_id)
    if caller.run_id or caller.declared is not None:  # a caller with restricted tools reads only its own calls
        own_calls = own_calls.filter(connection=caller.connection)
    elif caller.allowed_agents is not None:
        own_calls = own_calls.filter(Q(connection=caller.connection) | Q(agent__in=caller.allowed_agents))
    call = own_calls.filter(pk=call_id).first()
    if call and not caller.run_id:  # a replacement is not part of the run and would not resume it
        call = find_replacement(call) or call
    return call


def mark_collected(caller: Caller, call: Call) -> None:
    if not call.is_open and call.collected_at is None and call.connection == caller.connection:
        Call.objects.filter(pk=call.pk, state=call.state).update(collected_at=timezone.now())


def _fetch_own_call(caller: Caller, call_id: UUID) -> Call | None:
    if call := find_own_call(caller, call_id):
        mark_collected(caller, call)
    return call
