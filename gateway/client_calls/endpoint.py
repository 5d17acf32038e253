"""The `/client/v1/` ASGI application. It skips Django's middleware, because a hook calls it for every tool use."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from django.db import InterfaceError, OperationalError
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from core.event_loop import run_in_thread
from core.exceptions import TooLargeError, UserFacingError
from core.fields import sanitize_text
from core.validation import format_field_error
from gateway.client_calls import messages, operations
from gateway.client_calls.registration import register_tools
from gateway.mcp.authentication import AuthenticatedToken, authenticate_bearer
from gateway.mcp.endpoint import MAX_BODY_BYTES
from gateway.mcp.request_context import McpRequestContext, ResponseWriter
from policies.callers import Caller
from policies.snapshot import PolicySnapshot, get_cached_snapshot, get_snapshot

PATH_PREFIX = "/client/v1/"

Operation = Callable[[PolicySnapshot, Caller, Any], Awaitable[dict[str, Any]]]
OPERATIONS: dict[str, tuple[type[BaseModel], Operation]] = {
    "submit": (messages.SubmitRequest, operations.submit_call),
    "wait": (messages.WaitRequest, operations.wait_for_approval),
    "claim": (messages.ClaimRequest, operations.claim_call),
    "report": (messages.ReportRequest, operations.report_outcome),
    "cancel": (messages.CallRequest, operations.cancel_call),
    "register": (messages.RegisterRequest, register_tools),
}


class InvalidTokenError(UserFacingError):
    status = 401
    code = "invalid_token"


async def handle_client_request(scope: Scope, receive: Receive, send: Send) -> None:
    try:
        response = await _run_operation(Request(scope, receive), send)
    except ClientDisconnect:
        return
    except UserFacingError as error:
        response = _build_error_response(error.status, error.code, str(error))
    except (OperationalError, InterfaceError):
        response = _build_error_response(503, "temporarily_unavailable", "The database is not answering.")
    await response(scope, receive, send)


async def _run_operation(request: Request, send: Send) -> Response:
    name = request.scope["path"].removeprefix(PATH_PREFIX)
    if name not in OPERATIONS or request.method != "POST":
        return _build_error_response(404, "not_found", f"Send a POST to {PATH_PREFIX}<{'|'.join(OPERATIONS)}>.")
    model, operation = OPERATIONS[name]
    token, body = await _read_authenticated_body(request)
    try:
        message = model.model_validate(json.loads(body))
    except ValidationError as error:
        causes = "; ".join(map(format_field_error, error.errors()[:10]))
        raise UserFacingError(f"{causes}.", code="invalid_request") from error
    except (ValueError, RecursionError) as error:
        raise UserFacingError(f"The body is not valid JSON: {error}", code="invalid_request") from error
    snapshot = get_cached_snapshot(token.org_id, token.revision) or await run_in_thread(get_snapshot, token.org_id)
    context = McpRequestContext(snapshot, token, None, request.receive, ResponseWriter(send))
    # The client blocks on a held call and shows its link, so `clients_without_prompt` does not apply.
    return JSONResponse(await operation(snapshot, context.build_caller(can_prompt=True), message))


async def _read_authenticated_body(request: Request) -> tuple[AuthenticatedToken, bytearray]:
    """Authenticate after the last chunk, so that a slow upload cannot outlast the token's revocation."""
    body, chunk_count = bytearray(), 0
    async for chunk in request.stream():
        body += chunk
        chunk_count += bool(chunk)
        if chunk and chunk_count == 2:  # the body of an unauthenticated request is not buffered any further
            await _authenticate_request(request)
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError(f"The request is over the limit of {MAX_BODY_BYTES:,} bytes.", code="request_too_large")
    return await _authenticate_request(request), body


async def _authenticate_request(request: Request) -> AuthenticatedToken:
    if token := await authenticate_bearer(request.headers.get("authorization", ""), None):
        return token
    raise InvalidTokenError("The token is not a valid mcp token. It may have expired or been revoked.")


def _build_error_response(status: int, code: str, message: str) -> Response:
    return JSONResponse({"error": {"code": code, "message": sanitize_text(message)}}, status)
