"""The operations on a client-executed call: submit, wait, claim, report and cancel."""

import json
from dataclasses import replace
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import prefetch_related_objects

from approvals.actions import UNSENT_STATES, cancel_calls, expire_if_due
from approvals.dispatcher import recheck_call
from calls.client_execution import begin_client_attempt
from calls.ledger import transition_call
from calls.models import Attempt, Call, CallState
from calls.outcomes import DeliveryStatus, Outcome, build_text_result, redact_outcome
from calls.refusals import RefusalLimitExceeded
from calls.windows.backfill import fill_window_async
from calls.windows.totals import WindowNotReady
from catalog.actions.client_tools import get_client_server
from catalog.codes import sanitize_code_segment
from catalog.coding_agents import OTHER_TOOL_NAME
from catalog.models import Server
from core.event_loop import run_in_thread
from core.exceptions import ConflictError, UserFacingError
from core.fields import sanitize_text
from core.leases import get_lease_expiry, match_active_lease
from gateway.client_calls.messages import (
    CallRequest,
    ClaimRequest,
    ReportRequest,
    SubmitRequest,
    WaitRequest,
    serialize_call,
    serialize_refusal,
)
from gateway.invoke import invoke
from gateway.polling import wait_for_decision
from policies.callers import Caller, ClientExecution
from policies.gates import Gate
from policies.snapshot import PolicySnapshot, get_snapshot

STATE_BY_OUTCOME = {"succeeded": CallState.SUCCEEDED, "failed": CallState.FAILED, "not_executed": CallState.CANCELLED}


class CallNotFoundError(UserFacingError):
    status = 404
    code = "call_not_found"


async def submit_call(snapshot: PolicySnapshot, caller: Caller, request: SubmitRequest) -> dict[str, Any]:
    code, arguments = await _resolve_tool(snapshot, request)
    execution = ClientExecution(
        timedelta(seconds=request.lease_seconds), timedelta(seconds=request.report_seconds), request.claim
    )
    client = sanitize_text(f"{caller.client} ({request.client})", 200) if request.client else caller.client
    caller = replace(caller, client=client, execution=execution)
    response = await invoke(snapshot, caller, code, arguments, step=request.tool_use_id)
    if response.admission is None:
        if response.call_id is None:
            raise RefusalLimitExceeded(response.reason, code="too_many_requests")
        return serialize_refusal(snapshot.org, response)
    call = response.admission.call
    if response.admission.joined:
        return serialize_call(await run_in_thread(_renew_lease, caller, request, request.lease_seconds))
    call.member = response.admission.snapshot.all_members[call.member_id]
    return serialize_call(call, is_claimed=call.state == CallState.RUNNING)


async def wait_for_approval(snapshot: PolicySnapshot, caller: Caller, request: WaitRequest) -> dict[str, Any]:
    call = await run_in_thread(_renew_lease, caller, request, request.wait_seconds + request.lease_seconds)
    if call.state == CallState.HELD and request.wait_seconds:
        await wait_for_decision(call.pk, request.wait_seconds)
        call = await run_in_thread(_renew_lease, caller, request, request.lease_seconds)
    return serialize_call(call)


async def claim_call(snapshot: PolicySnapshot, caller: Caller, request: ClaimRequest) -> dict[str, Any]:
    while True:
        try:
            return await run_in_thread(_claim_call, caller, request)
        except WindowNotReady as error:
            await fill_window_async(error.rule, error.member_id)


async def report_outcome(snapshot: PolicySnapshot, caller: Caller, request: ReportRequest) -> dict[str, Any]:
    return serialize_call(await run_in_thread(_record_outcome, snapshot, caller, request))


async def cancel_call(snapshot: PolicySnapshot, caller: Caller, request: CallRequest) -> dict[str, Any]:
    def cancel_own_call() -> Call:
        calls = Call.objects.filter(pk=_get_own_call(caller, request).pk)
        cancel_calls(calls, by=None, reason="The client stopped waiting, so it did not run.")
        return _get_own_call(caller, request)

    return serialize_call(await run_in_thread(cancel_own_call))


async def _resolve_tool(snapshot: PolicySnapshot, request: SubmitRequest) -> tuple[str, dict[str, Any]]:
    """Return the tool code and the arguments. A coding agent's unknown tool maps to `OTHER_TOOL_NAME`."""
    code = f"{request.server}.{sanitize_code_segment(request.tool)}"
    tool = snapshot.tools.get(code)
    if tool and tool.server.client and tool.upstream_name == request.tool:
        return code, request.arguments
    server = await run_in_thread(get_client_server, snapshot.org, request.server)
    if server.client != Server.Client.PYTHON:
        return f"{server.code}.{OTHER_TOOL_NAME}", {"tool_name": request.tool, "tool_input": request.arguments}
    if tool:
        raise ConflictError(
            f"The tool name {request.tool!r} has the same code as {tool.upstream_name!r}. Rename it.",
            code="client_mismatch",
        )
    return code, request.arguments


def _get_own_call(caller: Caller, request: CallRequest) -> Call:
    calls = Call.objects.select_related("org", "member").filter(
        run_id=None, step=request.tool_use_id, member_id=caller.member_id, connection=caller.connection
    )
    if (call := calls.filter(client_executed=True).first()) is None:
        raise CallNotFoundError(f"This token has submitted no call with the tool_use_id {request.tool_use_id}.")
    return call


def _get_current_call(caller: Caller, request: CallRequest) -> Call:
    """Return the call after applying its deadlines, which the periodic jobs may not have reached yet."""
    expire_if_due(call := _get_own_call(caller, request))
    # Applying a deadline reloads the row without its relations, which the event loop cannot query.
    prefetch_related_objects([call], "org", "member")
    return call


def _renew_lease(caller: Caller, request: CallRequest, seconds: float) -> Call:
    call = _get_current_call(caller, request)
    waiting_call = Call.objects.filter(match_active_lease(), pk=call.pk, state__in=UNSENT_STATES)
    waiting_call.update(lease_expires_at=get_lease_expiry(timedelta(seconds=seconds)))
    return call


def _claim_call(caller: Caller, request: ClaimRequest) -> dict[str, Any]:
    call = _get_current_call(caller, request)
    if call.state == CallState.APPROVED:
        if _dump_canonical(request.arguments) != _dump_canonical(call.full_arguments):
            raise ConflictError(
                f"The arguments differ from those that were approved for call {call.pk}, so it was not claimed.",
                code="arguments_not_approved",
            )
        snapshot = get_snapshot(call.org_id)
        if recheck_call(snapshot, call) and begin_client_attempt(call, timedelta(seconds=request.report_seconds)):
            return serialize_call(call, is_claimed=True)
        call = _get_own_call(caller, request)
        if call.state == CallState.APPROVED and _are_writes_stopped(snapshot, call):
            # A worker would pause the call, but a client must not block until the stop switch is released.
            reason = "Writes are stopped. An admin can let them run again."
            transition_call(call, CallState.REFUSED, gate=Gate.STOPPED, reason=reason)
    if call.attempt:
        raise ConflictError(f"Call {call.pk} has already been claimed. Do not execute it.", code="call_already_claimed")
    return serialize_call(call)


def _are_writes_stopped(snapshot: PolicySnapshot, call: Call) -> bool:
    return snapshot.org.writes_stopped or snapshot.agents[call.agent].writes_stopped


def _dump_canonical(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, sort_keys=True)  # unlike `==`, this distinguishes 1 from true


def _record_outcome(snapshot: PolicySnapshot, caller: Caller, request: ReportRequest) -> Call:
    call, state = _get_own_call(caller, request), STATE_BY_OUTCOME[request.outcome]
    if not call.attempt:
        raise ConflictError(f"Call {call.pk} is {call.state}, and was never claimed.", code="call_not_claimed")
    outcome = _build_outcome(request)
    if (tool := snapshot.tools.get(call.tool)) and not outcome.succeeded:
        outcome = redact_outcome(outcome, tool.schema.iter_secrets(call.full_arguments))
    is_read = call.side_effects == "read"
    with transaction.atomic():
        while call.state in (CallState.RUNNING, CallState.UNKNOWN):
            if transition_call(
                call,
                state,
                reason=outcome.detail,
                may_have_acted=(state == CallState.FAILED and not is_read) or None,
                result=None if is_read or state == CallState.CANCELLED else outcome.result,
            ):
                Attempt.objects.filter(call=call).update(delivery=outcome.delivery, detail=outcome.detail)
                return call
            call = _get_own_call(caller, request)
    if call.state != state:
        raise ConflictError(f"Call {call.pk} is already recorded as {call.state}.", code="outcome_already_recorded")
    return call


def _build_outcome(request: ReportRequest) -> Outcome:
    if request.outcome == "not_executed":
        return Outcome.from_failure(DeliveryStatus.NOT_SENT, "The client reported that it did not execute the call.")
    is_error = request.outcome == "failed"
    exit_code = "" if request.exit_code is None else f", with exit code {request.exit_code}"
    detail = f"The client reported {'a failure' if is_error else 'success'}{exit_code}."
    result = build_text_result(sanitize_text(request.output, len(request.output)), is_error=is_error)
    return Outcome(DeliveryStatus.ANSWERED, result, detail)
