"""Request and response bodies."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from accounts.models import Organization
from calls.models import Call, CallState
from calls.outcomes import get_result_text
from core.validation import Label, Name, StrictModel, match_pattern
from gateway.responses import CallResponse, build_call_response
from gateway.review_notes import list_review_notes

MAX_WAIT_SECONDS = 25
MAX_OUTPUT_LENGTH = 1_000_000

Identifier = Annotated[str, match_pattern(r"[!-~]{1,200}", "1 to 200 printable ASCII characters, without spaces")]
LeaseSeconds = Annotated[float, Field(ge=1, le=30 * 86_400)]
ReportSeconds = Annotated[float, Field(ge=1, le=86_400)]


class CallRequest(StrictModel):
    model_config = ConfigDict(str_strip_whitespace=False)  # it would change the keys of `arguments`, and `output`

    tool_use_id: Identifier


class SubmitRequest(CallRequest):
    server: Name
    tool: Annotated[str, Field(min_length=1, max_length=1000)]
    arguments: dict[str, Any]
    client: Label = ""
    claim: bool = True
    lease_seconds: LeaseSeconds = 60
    report_seconds: ReportSeconds = 900


class WaitRequest(CallRequest):
    wait_seconds: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = MAX_WAIT_SECONDS
    lease_seconds: LeaseSeconds = 60


class ClaimRequest(CallRequest):
    arguments: dict[str, Any]
    report_seconds: ReportSeconds = 900


class ReportRequest(CallRequest):
    outcome: Literal["succeeded", "failed", "not_executed"]
    output: Annotated[str, Field(max_length=MAX_OUTPUT_LENGTH)] = ""
    exit_code: Annotated[int, Field(ge=-(2**31), lt=2**32)] | None = None


class RegisterRequest(StrictModel):
    server: Name
    tools: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=200)]


def serialize_call(call: Call, *, is_claimed: bool = False) -> dict[str, Any]:
    return {
        "id": str(call.pk),
        "url": call.link,
        "state": call.state,
        "claimed": is_claimed,
        "arguments": call.full_arguments if call.state in (CallState.APPROVED, CallState.RUNNING) else None,
        "message": _format_message(call),
        "output": get_result_text(call.result) if call.result else None,
        "notes": list_review_notes(call),
    }


def serialize_refusal(org: Organization, response: CallResponse) -> dict[str, Any]:
    """Serialize a call that the preflight refused before admission."""
    return {
        "id": str(response.call_id),
        "url": Call(id=response.call_id, org=org).link,
        "state": CallState.REFUSED,
        "claimed": False,
        "arguments": None,
        "message": get_result_text(response.result),
        "output": None,
        "notes": [],
    }


def _format_message(call: Call) -> str:
    match call.state:
        case CallState.HELD:
            return f"Waiting for approval: {call.tool} has not run yet. A person decides at {call.link}"
        case CallState.APPROVED:
            return f"{call.tool} is approved, and has not been claimed."
        case CallState.RUNNING:
            return f"{call.tool} has been claimed, and its outcome has not been reported."
        case CallState.SUCCEEDED | CallState.FAILED:
            return f"{call.tool} {call.state}. {call.reason}".strip()
    return get_result_text(build_call_response(call).result)
