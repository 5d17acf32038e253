"""The outcome of sending a call: the response as an MCP tool result, checked against the tool's output schema."""

import json
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice
from typing import Any
from urllib.parse import quote

import httpx2
import pydantic_core
from mcp import types

from catalog.models import Tool
from catalog.schemas import SECRET_PLACEHOLDER
from core.exceptions import UserFacingError

ToolResult = dict[str, Any]  # an MCP tool result in wire format

NO_JSON = object()
# Removed from a server's `_meta`, so that it cannot impersonate Countersign or send protocol fields to clients.
RESERVED_META_PREFIXES = ("countersign/", "io.modelcontextprotocol/")
PROTOCOL_KEYS = ("type", "mimeType", "data", "blob")
MIN_SECRET_LENGTH = 3  # a shorter value would match unrelated text
MAX_REDACTED_SECRETS = 50  # each costs a pass over the result


class DeliveryStatus(StrEnum):
    ANSWERED = "answered"
    NOT_SENT = "not_sent"  # provably: the tool cannot have acted
    UNANSWERED = "unanswered"  # a timeout, dropped connection, 5xx or dead worker: the tool may have acted


@dataclass(frozen=True, slots=True)
class Outcome:
    delivery: DeliveryStatus
    result: ToolResult
    # The failure reason or, on success, an output schema violation. Stored in the ledger, so it never quotes `result`.
    detail: str = ""
    status: int | None = None  # the HTTP status of an answer that was not a success
    session_lost: bool = False  # it was not sent, because the MCP session that it belongs to has ended
    tool_error: bool = False  # the tool itself may have run before the error was reported

    @property
    def succeeded(self) -> bool:
        return self.delivery == DeliveryStatus.ANSWERED and not self.result.get("isError")

    @classmethod
    def from_failure(cls, delivery: DeliveryStatus, detail: str, status: int | None = None) -> "Outcome":
        return cls(delivery, build_text_result(detail, is_error=True), detail, status)


def build_text_result(text: str, *, is_error: bool = False) -> ToolResult:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def get_result_text(result: ToolResult) -> str:
    return "\n".join(block.get("text", f"[{block['type']}]") for block in result.get("content", ()))


def build_mcp_outcome(tool: Tool, response: types.CallToolResult) -> Outcome:
    result = response.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"result_type", "meta"})
    if meta := {
        key: value for key, value in (response.meta or {}).items() if not key.startswith(RESERVED_META_PREFIXES)
    }:
        result["_meta"] = meta
    if response.is_error:
        return Outcome(DeliveryStatus.ANSWERED, result, "The tool reported an error.")
    return Outcome(
        DeliveryStatus.ANSWERED, result, _check_output_schema(tool, result.get("structuredContent", NO_JSON))
    )


def build_http_outcome(tool: Tool, response: httpx2.Response, body: bytes) -> Outcome:
    if not response.is_success:
        detail = f"{tool.server.code} answered HTTP {response.status_code}"
        delivery = DeliveryStatus.ANSWERED if response.is_client_error else DeliveryStatus.UNANSWERED
        result = build_text_result(f"{detail}: {_decode_body(response, body) or ''}", is_error=True)
        return Outcome(delivery, result, f"{detail}.", response.status_code)
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    text = None if media_type.startswith(("image/", "audio/", "application/pdf")) else _decode_body(response, body)
    if text is None:
        return Outcome(
            DeliveryStatus.ANSWERED, _build_binary_result(tool, media_type, body), _check_output_schema(tool, NO_JSON)
        )
    result = build_text_result(text)
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        value = NO_JSON
    if isinstance(value, dict):
        result["structuredContent"] = value
    return Outcome(DeliveryStatus.ANSWERED, result, _check_output_schema(tool, value))


def redact_outcome(outcome: Outcome, secrets: Iterable[str]) -> Outcome:
    """Mask `secrets` in `outcome`. Servers quote rejected values, and errors are stored unencrypted and shown to
    others.
    """
    encodings = {
        encoded
        for secret in islice((secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH), MAX_REDACTED_SECRETS)
        for encoded in (secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1], quote(secret))
    }

    def redact_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: item if name in PROTOCOL_KEYS else redact_value(item) for name, item in value.items()}
        if isinstance(value, str):
            for encoded in sorted(encodings, key=len, reverse=True):
                value = value.replace(encoded, SECRET_PLACEHOLDER)
        return [redact_value(item) for item in value] if isinstance(value, list) else value

    return replace(outcome, result=redact_value(outcome.result), detail=redact_value(outcome.detail))


def _decode_body(response: httpx2.Response, body: bytes) -> str | None:
    """None for a body that is not text."""
    is_text_type = response.headers.get("Content-Type", "").lower().startswith(("text/", "application/json"))
    try:
        text = body.decode(response.encoding or "utf-8", errors="replace" if is_text_type else "strict")
    except (UnicodeError, LookupError):
        return None
    return text.removeprefix("\ufeff")


def _build_binary_result(tool: Tool, media_type: str, body: bytes) -> ToolResult:
    data, kind = b64encode(body).decode(), media_type.partition("/")[0]
    block: dict[str, Any] = {"type": kind, "data": data, "mimeType": media_type}
    if kind not in ("image", "audio"):
        resource = {"uri": f"countersign://results/{tool.code}", "mimeType": media_type, "blob": data}
        block = {"type": "resource", "resource": resource}
    return {"content": [block], "isError": False}


def _check_output_schema(tool: Tool, value: Any) -> str:
    """Describe how `value` violates the output schema, or return "". The result is delivered in either case."""
    if not tool.output_schema:
        return ""
    try:
        errors = ["it is not structured"] if value is NO_JSON else tool.output_validator.find_errors(value)
    except UserFacingError as error:
        errors = [f"that is {error}"]
    return f"The result does not fit the output schema of {tool.code}: {'; '.join(errors)}." if errors else ""
