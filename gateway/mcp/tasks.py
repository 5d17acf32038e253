"""The MCP tasks extension. A task is a view of a call and has the call's ID, so any process can answer for it."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from mcp import types
from mcp.server.mcpserver import require_client_extension
from mcp.shared.exceptions import MCPError

from approvals.actions import cancel_call
from calls.models import Call, CallState
from calls.outcomes import ToolResult
from core.event_loop import run_in_thread
from core.exceptions import ConflictError
from gateway.invoke import collect_outcome, find_own_call, mark_collected
from gateway.mcp.cancellation import run_until_cancelled
from gateway.mcp.request_context import HandlerContext, McpRequestContext
from gateway.responses import adapt_for_protocol, format_open_status
from policies.callers import Caller

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
POLL_INTERVAL_MS = 2000


class TaskParams(types.RequestParams):
    task_id: str


def has_tasks_extension(context: HandlerContext) -> bool:
    capabilities = context.session.client_capabilities
    return bool(capabilities and TASKS_EXTENSION in (capabilities.extensions or ()))


def build_task_result(call: Call) -> ToolResult:
    """Return the `tools/call` result that creates a task for an open call."""
    return {"resultType": "task"} | _serialize_task(str(call.pk), call)


async def get_task(context: HandlerContext, params: TaskParams) -> dict[str, Any]:
    caller, call_id = _parse_request(context, params)
    response = await run_until_cancelled(context, collect_outcome(caller, call_id, wait=0))
    if response.call is None:
        raise _build_not_found_error()
    task = _serialize_task(params.task_id, response.call)
    if task["status"] == "completed":
        task["result"] = adapt_for_protocol({"resultType": "complete"} | response.result, modern=True)
    return task


async def cancel_task(context: HandlerContext, params: TaskParams) -> dict[str, Any]:
    """Cancel a call that has not been sent. In any other state, only acknowledge the request, as MCP specifies."""
    await run_in_thread(_cancel_own_call, *_parse_request(context, params))
    return {}


async def update_task(context: HandlerContext, params: TaskParams) -> dict[str, Any]:
    """Ignore the input responses, because a task never requests input."""
    if await run_in_thread(find_own_call, *_parse_request(context, params)) is None:
        raise _build_not_found_error()
    return {}


def _parse_request(context: HandlerContext, params: TaskParams) -> tuple[Caller, UUID]:
    require_client_extension(context, TASKS_EXTENSION)
    try:
        return McpRequestContext.from_handler_context(context).build_caller(), UUID(params.task_id)
    except ValueError:
        raise _build_not_found_error() from None


def _cancel_own_call(caller: Caller, call_id: UUID) -> None:
    if (call := find_own_call(caller, call_id)) is None:
        raise _build_not_found_error()
    call.member.route = caller.route
    with suppress(ConflictError):
        cancel_call(call, by=call.member)
        mark_collected(caller, call)  # an identical request is then a new call


def _serialize_task(task_id: str, call: Call) -> dict[str, Any]:
    # A held call is not `input_required`, because a non-interactive client cancels such a task. A rejection is
    # `completed` with an error result, because MCP reserves `failed` for protocol errors.
    status = "working" if call.is_open else "cancelled" if call.state == CallState.CANCELLED else "completed"
    return {
        "taskId": task_id,
        "status": status,
        "statusMessage": format_open_status(call) if call.is_open else call.reason or call.get_state_display(),
        "createdAt": call.created_at.isoformat(),
        "lastUpdatedAt": (call.finished_at or call.first_attempt_at or call.created_at).isoformat(),
        "ttlMs": None,  # the task exists for as long as its ledger row
        "pollIntervalMs": POLL_INTERVAL_MS,
    }


def _build_not_found_error() -> MCPError:
    return MCPError(types.INVALID_PARAMS, "taskId: you have no task with this ID.")
