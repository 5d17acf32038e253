"""The response to a tool call, with status text that tells a model what to do next."""

import json
from dataclasses import dataclass
from uuid import UUID

from calls.admission import Admission
from calls.ledger import LedgerEntry
from calls.models import OPEN_CALL_STATES, Call, CallState
from calls.outcomes import ToolResult, build_text_result, get_result_text
from gateway.review_notes import list_review_notes
from policies.explanations import build_explanation_url
from policies.snapshot import PolicySnapshot

GET_CALL_TOOL_NAME = "countersign_get_call"
META_KEY = "countersign/call"


@dataclass(frozen=True, slots=True)
class CallResponse:
    state: str  # a CallState; in a dry run, "recorded" for a write that was only checked
    result: ToolResult
    call_id: UUID | None = None
    reason: str = ""
    unreachable: bool = False  # the tool's server did not respond, which may be transient
    admission: Admission | None = None  # set for an admitted call that the client executes
    call: Call | None = None  # set if the response was built from a stored call
    joined: bool = False  # the request was identical to that call, and created no other
    note_count: int = 0  # how many of the last content items of `result` are notes by Countersign

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_CALL_STATES


def build_call_response(call: Call, *, joined: bool = False, expired_id: UUID | None = None) -> CallResponse:
    result = dict(call.result) if call.state in (CallState.SUCCEEDED, CallState.FAILED) and call.result else None
    result = result or build_text_result(
        _format_status(call), is_error=not call.is_open and call.state != CallState.SUCCEEDED
    )
    notes = list_review_notes(call)
    if call.may_have_acted:
        notes.append(f"{call.tool} may have taken effect despite this error. Check before you call it again.")
    if joined:
        notes.append(f"This is call {call.pk}, which was identical. It was not requested a second time.")
    if expired_id:
        notes.append(f"Call {expired_id} expired and was asked for again. This answer is about that call, {call.pk}.")
    if notes:
        adapt_for_protocol(result, modern=True)  # otherwise a note would be the only text of a structured result
        result["content"] = [*result["content"], *({"type": "text", "text": note} for note in notes)]
    result["_meta"] = {META_KEY: {"id": str(call.pk), "state": call.state, "url": call.link}}
    return CallResponse(call.state, result, call.pk, call.reason, note_count=len(notes), call=call, joined=joined)


def build_refusal_response(snapshot: PolicySnapshot, entry: LedgerEntry) -> CallResponse:
    member = snapshot.members.get(entry.member_id)
    text = _format_refusal(
        entry.reason, build_explanation_url(snapshot.org, member.name if member else "", entry.tool, entry.id)
    )
    return CallResponse(entry.state, build_text_result(text, is_error=True), entry.id, entry.reason)


def adapt_for_protocol(result: ToolResult, *, modern: bool) -> ToolResult:
    if (structured := result.get("structuredContent")) is None:
        return result
    if not result.get("content"):  # many clients show a model only the text
        result["content"] = [{"type": "text", "text": json.dumps(structured, ensure_ascii=False)}]
    if not modern and not isinstance(structured, dict):  # handshake-era protocols allow only an object
        del result["structuredContent"]
    return result


def format_open_status(call: Call) -> str:
    if call.state != CallState.HELD:
        return f"{call.tool} is being carried out and has not finished. Do not ask for it again."
    warning = f"{call.reason} " if call.session_lost_at else ""
    return (
        f"Waiting for approval: {call.tool} has not run yet. {warning}A person decides at {call.link} "
        "and, once approved, it runs whether or not you come back."
    )


def _format_refusal(reason: str, link: str) -> str:
    return f"Refused: {reason} See why: {link}"


def _format_status(call: Call) -> str:
    if call.is_open:
        return f'{format_open_status(call)} To get the outcome, call {GET_CALL_TOOL_NAME} with {{"id": "{call.pk}"}}.'
    match call.state:
        case CallState.UNKNOWN:
            return (
                f"It is not known whether {call.tool} took effect. {get_result_text(call.result or {}) or call.reason} "
                f"Do not try again: a person will settle it at {call.link}"
            )
        case CallState.REJECTED:
            return f"A reviewer rejected {call.tool}, so it did not run. Reason: {call.reason or 'none was given.'}"
        case CallState.REFUSED:
            return _format_refusal(call.reason, build_explanation_url(call.org, call.member.name, call.tool, call.pk))
        case CallState.EXPIRED:
            return f"Nobody decided in time, so {call.tool} did not run. Call it again if it is still wanted."
    return f"{call.get_state_display()}: {call.reason or call.tool}"
