"""The MCP methods: `tools/list` and `tools/call`."""

import math
from functools import partial
from typing import Any
from uuid import UUID

from django.db import InterfaceError, OperationalError
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from calls.models import CallState
from calls.outcomes import ToolResult, build_text_result
from calls.sender import progress_listener
from gateway.invoke import MCP_WAIT_SECONDS, collect_outcome, invoke
from gateway.mcp.cancellation import run_until_cancelled
from gateway.mcp.listing import MAX_WAIT_SECONDS, encode_tool_page
from gateway.mcp.long_requests import wait_with_progress
from gateway.mcp.prompts import build_prompt, get_prompt_modes, handle_prompt_response
from gateway.mcp.request_context import HandlerContext, McpRequestContext, current_request_context
from gateway.mcp.tasks import build_task_result, has_tasks_extension
from gateway.responses import GET_CALL_TOOL_NAME, adapt_for_protocol
from policies.callers import Caller
from policies.preflight import Action, preflight

# Followed by a tool code, so that a catalog change between pages neither repeats nor skips other tools.
CURSOR_PREFIX = "after:"


async def list_tools(context: HandlerContext, params: types.PaginatedRequestParams | None) -> ToolResult:
    request_context, cursor = (
        McpRequestContext.from_handler_context(context),
        (params.cursor if params else None) or CURSOR_PREFIX,
    )
    if not cursor.startswith(CURSOR_PREFIX):
        raise MCPError(types.INVALID_PARAMS, "cursor: this server did not issue this value. List again without it.")
    caller = request_context.build_caller(can_prompt=bool(get_prompt_modes(context)))
    after = cursor.removeprefix(CURSOR_PREFIX)
    request_context.writer.encoded_tools, last_code = encode_tool_page(
        request_context.snapshot, caller, after, modern=_is_modern_protocol(context)
    )
    result: ToolResult = {"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    return result | {"nextCursor": CURSOR_PREFIX + last_code} if last_code else result


async def call_tool(context: HandlerContext, params: types.CallToolRequestParams) -> ToolResult:
    request_context = McpRequestContext.from_handler_context(context)
    # Always set, because a request can inherit the contextvars of the previous one on its connection.
    progress_token = (context.meta or {}).get("progress_token")
    progress_listener.set(
        None if progress_token is None else partial(request_context.writer.send_progress, progress_token)
    )
    tool, coroutine = (
        request_context.snapshot.find_tool(params.name),
        _handle_call(context, params),
    )
    # A read without rules has no outcome to collect, so it skips the cost of disconnect detection.
    is_plain_read = tool and tool.is_read and not request_context.snapshot.get_rules(tool)
    try:
        result = await (coroutine if is_plain_read else run_until_cancelled(context, coroutine))
    except (OperationalError, InterfaceError) as error:
        request_context.writer.is_unavailable = True
        raise MCPError(types.INTERNAL_ERROR, "The database is not answering. Repeat the same call shortly.") from error
    return adapt_for_protocol({"resultType": "complete"} | result, modern=_is_modern_protocol(context))


def get_header_routing_schema(name: str) -> dict[str, Any] | None:
    """Return the input schema of a tool with header parameters, which the SDK checks against the headers."""
    request_context = current_request_context.get()
    tool = request_context.snapshot.find_tool(name)
    if tool is None or not tool.header_parameters:
        return None
    verdict = preflight(request_context.snapshot, request_context.build_caller(can_prompt=True), name)
    return None if verdict.action == Action.REFUSE else tool.schema.public_schema


async def _handle_call(context: HandlerContext, params: types.CallToolRequestParams) -> ToolResult:
    request_context, modes = McpRequestContext.from_handler_context(context), get_prompt_modes(context)
    caller, arguments = request_context.build_caller(can_prompt=bool(modes)), params.arguments or {}
    supports_tasks = has_tasks_extension(context)
    if params.request_state is not None:
        responses = params.input_responses or {}
        response = await handle_prompt_response(request_context, caller, params.request_state, responses)
    elif params.name == GET_CALL_TOOL_NAME:
        return await _handle_get_call(context, caller, arguments)
    else:
        response = await invoke(request_context.snapshot, caller, params.name, arguments)
        if modes and response.call_id and response.state == CallState.HELD:
            usable_modes = modes - {"url"} if supports_tasks else modes  # a task's status message has the link
            if prompt := await build_prompt(request_context.snapshot, response.call_id, usable_modes):
                return prompt
    if response.call and response.is_open:
        if supports_tasks:
            return build_task_result(response.call)
        if request_context.token.waits_for_decision:
            response = await wait_with_progress(context, response, math.inf)
    return response.result


async def _handle_get_call(context: HandlerContext, caller: Caller, arguments: dict[str, Any]) -> ToolResult:
    try:
        call_id = UUID(str(arguments.get("id")).strip())
    except ValueError:
        return build_text_result("id: give the id that the waiting call answered with.", is_error=True)
    if (timeout := arguments.get("wait_seconds")) is None:
        return (await collect_outcome(caller, call_id, wait=MCP_WAIT_SECONDS)).result
    if type(timeout) not in (int, float) or not 0 <= timeout <= MAX_WAIT_SECONDS:
        return build_text_result(f"wait_seconds: give a number from 0 to {MAX_WAIT_SECONDS}.", is_error=True)
    return (await wait_with_progress(context, await collect_outcome(caller, call_id, wait=0), timeout)).result


def _is_modern_protocol(context: HandlerContext) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS
