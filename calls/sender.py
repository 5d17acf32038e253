"""Sends calls to tools. No other module does, and this one never retries a request that may have had an effect."""

import asyncio
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, cast
from uuid import UUID

import httpx2
from django.conf import settings
from mcp import types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import MCPError, RequestTimeoutError
from pydantic import ValidationError

from accounts.identity_tokens import issue_identity_token
from calls.outcomes import DeliveryStatus, Outcome, build_http_outcome, build_mcp_outcome, redact_outcome
from calls.read_cache import build_cache_key, cache_outcome, get_cached_outcome, invalidate_server_cache
from calls.sessions.pool import SessionCall, SessionPool
from calls.sessions.registry import SessionRequest
from calls.signals import built_in_tool_called
from catalog.actions.credentials import call_with_credential
from catalog.clients.connections import (
    McpConnection,
    SessionExpired,
    UnauthorizedError,
    UnreachableError,
    describe_error,
    find_shared,
    get_http_client,
    is_unknown_session,
)
from catalog.clients.encoding import CallSecrets, IdempotencyKey, encode_http_request, encode_mcp_request
from catalog.clients.stdio_limits import RESULT_TOO_LARGE_CODE
from catalog.clients.transports import HttpExchange, ResultTooLargeError, current_exchange
from catalog.models import Credential, Server, Tool
from core import event_loop
from core.exceptions import UserFacingError
from policies.snapshot import PolicySnapshot, get_snapshot

CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
PROTOCOL_REFUSAL_CODES = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)

# Receives an MCP server's progress notifications. Set only while a client that requested them waits; None in a worker.
progress_listener: ContextVar[ProgressFnT | None] = ContextVar("progress", default=None)


@dataclass(frozen=True, slots=True)
class OutgoingCall:
    snapshot: PolicySnapshot
    member_id: int
    agent: str
    tool: Tool
    arguments: dict[str, Any]
    key: IdempotencyKey | None = None
    fresh: bool = False  # bypass the read cache
    on_behalf_of: int | None = None
    session: SessionRequest = field(default_factory=SessionRequest)
    connection_id: UUID | None = None  # set if another process forwarded the call to this connection


async def send_call(call: OutgoingCall) -> Outcome:
    tool, server = call.tool, call.tool.server
    try:
        if tool.needs_credential:
            outcome = await call_with_credential(server, call.member_id, partial(_send_with_cache, call))
        else:
            outcome = await _send_with_cache(call, None)
    except UnreachableError as error:
        outcome = Outcome.from_failure(DeliveryStatus.NOT_SENT, str(error))
    except UserFacingError as error:
        outcome = Outcome.from_failure(DeliveryStatus.ANSWERED, str(error))
    except ValidationError:  # its message quotes the response, so it is not passed on
        outcome = Outcome.from_failure(
            DeliveryStatus.UNANSWERED, f"{server.code} gave an answer that is not a tool's result."
        )
    except (httpx2.HTTPError, MCPError, TimeoutError) as error:
        outcome = Outcome.from_failure(
            DeliveryStatus.UNANSWERED, f"{server.code} gave no answer: {describe_error(error)}"
        )
    finally:
        if not tool.is_read and server.pk in call.snapshot.caching_server_ids:
            await invalidate_server_cache(server)
    if outcome.succeeded or not tool.schema.secret_names:
        return outcome
    return redact_outcome(outcome, tool.schema.iter_secrets(call.arguments))


async def _send_with_cache(call: OutgoingCall, credential: Credential | None) -> Outcome:
    tool = call.tool
    if not tool.cache_seconds or not tool.is_read or call.fresh:
        return await _send_to_server(call, credential)
    # The response may depend on the roles and agent in the identity token. `revision` changes when roles do.
    caller_identity = (call.snapshot.org.revision, call.member_id, credential and credential.pk, call.agent)
    key = await build_cache_key(tool.server, caller_identity, tool.code, call.arguments)
    if (outcome := get_cached_outcome(key)) is None:
        cache_outcome(key, outcome := await _send_to_server(call, credential), tool.cache_seconds)
    return outcome


async def _send_to_server(call: OutgoingCall, credential: Credential | None) -> Outcome:
    kind = call.tool.server.kind
    if kind == Server.Kind.HTTP:
        return await _send_over_http(call, credential)
    if kind == Server.Kind.BUILT_IN:
        [(_, execution)] = built_in_tool_called.send(None, call=call)
        return await cast(Awaitable[Outcome], execution)
    try:
        return await _route_mcp_call(call, credential)
    except SessionExpired:  # a shared session holds no state, so its replacement is equivalent
        return await _route_mcp_call(call, credential)


async def _route_mcp_call(call: OutgoingCall, credential: Credential | None) -> Outcome:
    tool = call.tool
    if not call.connection_id and (connection := await find_shared(tool.server, credential)):
        return await _send_over_mcp(call, connection)
    send_over, serialize = partial(_send_over_mcp, call), partial(_serialize_call, call)
    session_call = SessionCall(
        tool.server, call.member_id, credential, call.session, tool.is_read, send_over, serialize
    )
    if call.connection_id:
        return await _session_pool.send_locally(call.connection_id, session_call)
    return await _session_pool.route_call(session_call)


def _serialize_call(call: OutgoingCall) -> dict[str, Any]:
    return {
        "org_id": call.snapshot.org.pk,
        "member_id": call.member_id,
        "agent": call.agent,
        "tool": call.tool.code,
        "binding": call.tool.definition_digest,
        "arguments": call.arguments,
        "key": call.key and asdict(call.key),
        "session": asdict(call.session),
    }


async def _send_forwarded_call(connection_id: UUID, data: dict[str, Any]) -> Outcome:
    snapshot = await event_loop.run_in_thread(get_snapshot, data["org_id"])
    tool = snapshot.tools.get(data["tool"])
    if tool is None or tool.definition_digest != data["binding"]:
        return Outcome.from_failure(
            DeliveryStatus.NOT_SENT, f"The definition of {data['tool']} changed before it was sent."
        )
    key, session = data["key"] and IdempotencyKey(**data["key"]), SessionRequest(**data["session"])
    call = OutgoingCall(snapshot, data["member_id"], data["agent"], tool, data["arguments"], key, fresh=True)
    return await send_call(replace(call, session=session, connection_id=connection_id))


_session_pool = SessionPool(_send_forwarded_call)


async def _send_over_http(call: OutgoingCall, credential: Credential | None) -> Outcome:
    server = call.tool.server
    client = get_http_client(server)
    request, body = _build_http_request(client, call, credential), bytearray()
    async with asyncio.timeout(server.timeout_seconds):
        try:
            response = await client.send(request, stream=True)
        except CONNECT_ERRORS as error:
            raise UnreachableError(f"{server.code} cannot be reached: {describe_error(error)}") from error
        try:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > settings.MAX_RESULT_BYTES:
                    raise ResultTooLargeError
        finally:
            await response.aclose()
    if credential and response.status_code == 401:
        raise UnauthorizedError(server.code)
    return build_http_outcome(call.tool, response, bytes(body))


def _build_http_request(
    client: httpx2.AsyncClient, call: OutgoingCall, credential: Credential | None
) -> httpx2.Request:
    tool = call.tool
    access_token = (
        credential.access_token if credential else _issue_caller_token(call) if tool.auth == "portal_bearer" else None
    )
    request = encode_http_request(tool, call.arguments, CallSecrets(access_token, call.key))
    try:
        return client.build_request(request.method, request.url, headers=request.headers, content=request.body)
    except (httpx2.InvalidURL, UnicodeError) as error:  # their messages may quote a credential
        raise UserFacingError(
            f"{tool.code} was not called: its address or a header is too long, or is not ASCII.",
            code="request_not_encodable",
        ) from error


def _issue_caller_token(call: OutgoingCall) -> str:
    server = call.tool.server
    return issue_identity_token(
        call.snapshot.members[call.member_id],
        org=call.snapshot.org.slug,
        roles=call.snapshot.get_roles(call.member_id, server.code),
        agent=call.agent,
        audience=server.code,
    )


async def _send_over_mcp(call: OutgoingCall, connection: McpConnection) -> Outcome:
    tool, server = call.tool, call.tool.server
    request = encode_mcp_request(tool, call.arguments, CallSecrets(key=call.key))
    exchange = HttpExchange(request.headers)
    async with connection.use_session() as session:
        context_token = current_exchange.set(exchange)
        try:
            response = await session.call_tool(
                request.name,
                request.arguments,
                server.timeout_seconds,
                progress_listener.get(),
                allow_input_required=True,
            )
        except MCPError as error:
            return _classify_mcp_error(error, exchange, connection)
        finally:
            current_exchange.reset(context_token)
    if not isinstance(response, types.CallToolResult):
        detail = f"{server.code} asked for more input, which cannot be passed on."
        return replace(Outcome.from_failure(DeliveryStatus.ANSWERED, detail), tool_error=True)
    return replace(build_mcp_outcome(tool, response), tool_error=bool(response.is_error))


def _classify_mcp_error(error: MCPError, exchange: HttpExchange, connection: McpConnection) -> Outcome:
    """Map `error` to an outcome or an exception. It is `UNANSWERED` unless it proves that the server responded."""
    code, status, cause = connection.server.code, exchange.status or 0, describe_error(error)
    if error.code == RESULT_TOO_LARGE_CODE and connection.server.kind == Server.Kind.LOCAL:
        raise ResultTooLargeError
    # With an HTTP status the request arrived, and the failed connection was an attempt to resume the response.
    if not status and isinstance(error.__cause__, CONNECT_ERRORS):
        raise UnreachableError(f"{code} cannot be reached: {cause}")
    if status == 401 and connection.transports.token:
        raise UnauthorizedError(code)
    in_session = exchange.request is not None and "mcp-session-id" in exchange.request.headers
    if in_session and status in (400, 404):  # whatever the error message, the next call opens a new session
        connection.retire()
        if is_unknown_session(error):
            raise SessionExpired(f"{code} keeps forgetting its session.")
    if 400 <= status < 500:
        return _build_error_outcome(
            error, DeliveryStatus.ANSWERED, f"{code} refused the call with HTTP {status}", status
        )
    if error.code in PROTOCOL_REFUSAL_CODES and status < 300:
        # Servers also send INVALID_PARAMS when a tool has run and its result fails the output schema.
        outcome = _build_error_outcome(error, DeliveryStatus.ANSWERED, f"{code} refused the call", None)
        return replace(outcome, tool_error=error.code == types.INVALID_PARAMS)
    if isinstance(error, RequestTimeoutError):
        connection.schedule_ping()
    if status >= 300:
        return _build_error_outcome(error, DeliveryStatus.UNANSWERED, f"{code} answered HTTP {status}", status)
    return _build_error_outcome(error, DeliveryStatus.UNANSWERED, f"{code} gave no answer", None)


def _build_error_outcome(error: MCPError, delivery: DeliveryStatus, summary: str, status: int | None) -> Outcome:
    """Keep the server's message out of `detail`: more members can read a call's reason than its result."""
    outcome = Outcome.from_failure(delivery, f"{summary}: {describe_error(error)}", status)
    if type(error) is not MCPError or error.__cause__:
        return outcome
    # For an HTTP error, `error.code` may have been generated by the SDK.
    return replace(outcome, detail=f"{summary}." if status else f"{summary}: it sent the MCP error {error.code}.")
