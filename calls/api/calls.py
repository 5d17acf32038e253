from datetime import datetime
from typing import Any
from uuid import UUID

from django.http import StreamingHttpResponse
from ninja import Field, Query, Router, Schema

from accounts.exports import DOWNLOAD_OPENAPI_SCHEMA, ExportFormat
from accounts.permissions import RoleTokenAuth, TokenRequest
from calls import exports
from calls.exports import get_duration_ms
from calls.models import Call
from calls.permissions import get_visible_call
from calls.search import CallFilter

router = Router(tags=["calls"])


class DecisionOut(Schema):
    member: str = Field(validation_alias="member.name")
    verdict: str
    role: str
    route: str
    reason: str
    rules: list[dict[str, str]]
    revision: int
    at: datetime
    voided_at: datetime | None = Field(description="When an edit, a changed context or lost access voided it.")


class CoveringPolicyOut(Schema):
    name: str
    text: str
    sampled: bool


class EditOut(Schema):
    revision: int = Field(description="The revision that the edit created.")
    member: str
    at: datetime
    changed_paths: list[str]
    previous_arguments: dict[str, Any]
    note: str


class CallOut(Schema):
    id: UUID
    tool: str
    server: str
    agent: str
    member: str = Field(validation_alias="member.name")
    side_effects: str
    route: str
    client: str
    run_id: UUID | None
    verdict: str
    state: str
    may_have_acted: bool = Field(description="A write that failed after it reached an MCP tool.")
    gate: str
    reason: str
    arguments: dict[str, Any]
    new_destinations: list[str] = Field(description="The destinations that were neither trusted nor known.")
    sensitive_data: list[str] = Field(description="The kinds in the arguments: card_number, private_key, api_key.")
    policy: CoveringPolicyOut | None = Field(description="The auto-approval policy that covered or sampled the call.")
    repeated_call_id: UUID | None = Field(description="The earlier call with the same `effect_key` values.")
    revision: int = Field(description="The version of `arguments`: 1, plus one for each edit.")
    edits: list[EditOut]
    decisions: list[DecisionOut]
    created_at: datetime
    expires_at: datetime | None
    finished_at: datetime | None
    duration_ms: int | None

    @staticmethod
    def resolve_may_have_acted(call: Call) -> bool:
        return bool(call.may_have_acted)

    @staticmethod
    def resolve_new_destinations(call: Call) -> list[str]:
        return call.new_destinations or []

    @staticmethod
    def resolve_sensitive_data(call: Call) -> list[str]:
        return call.sensitive_data or []

    @staticmethod
    def resolve_policy(call: Call) -> dict[str, Any] | None:
        if not (call.is_approved_by_policy or call.is_sampled):
            return None
        return {"name": call.policy_name, "text": call.policy_text, "sampled": bool(call.is_sampled)}

    @staticmethod
    def resolve_duration_ms(call: Call) -> int | None:
        return get_duration_ms(call)


class CallSummaryOut(Schema):
    id: UUID
    tool: str
    state: str


# `GET calls` is in gateway/api/calls.py, with `POST calls`: all methods of a path must be on one router.
@router.get("exports/calls", auth=RoleTokenAuth("user"), openapi_extra=DOWNLOAD_OPENAPI_SCHEMA)
def export_calls(
    request: TokenRequest, filters: Query[CallFilter], format: ExportFormat = "jsonl"
) -> StreamingHttpResponse:
    return exports.export_calls(request.member, filters, format)


@router.get("exports/writes", auth=RoleTokenAuth("admin", "auditor"), openapi_extra=DOWNLOAD_OPENAPI_SCHEMA)
def export_writes(
    request: TokenRequest, filters: Query[CallFilter], format: ExportFormat = "jsonl"
) -> StreamingHttpResponse:
    """Every write, with who decided it, in which role, by which route and under which rules, or that no person did."""
    return exports.export_writes(request.member, filters, format)


@router.get("calls/{uuid:call_id}", auth=RoleTokenAuth("user"), response=CallOut)
def get_call(request: TokenRequest, call_id: UUID) -> Call:
    return get_visible_call(request.member, call_id)
