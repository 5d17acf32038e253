"""OpenAI Agents SDK: a held call is an interruption of the run."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

import agents
from agents.tool_context import ToolContext

from countersign_client.adapters.resumable import complete_call_async, get_function_tool, submit_resumable_call
from countersign_client.functions import Countersign
from countersign_client.protocol import PAUSED_LEASE_SECONDS, CallNotExecutedError, CountersignError


def create_tool(function: Callable[..., Any]) -> agents.FunctionTool:
    tool = get_function_tool(function)

    async def needs_approval(context: agents.RunContextWrapper[Any], values: dict[str, Any], call_id: str) -> bool:
        try:
            return (await asyncio.to_thread(submit_resumable_call, tool, call_id, values)).state == "held"
        except ValueError:
            return False  # `invoke_tool` gives the model the validation error

    async def invoke_tool(context: ToolContext[Any], arguments_json: str) -> str:
        try:
            values = json.loads(arguments_json or "{}")
            call = await asyncio.to_thread(submit_resumable_call, tool, context.tool_call_id, values)
            return await complete_call_async(tool, call)
        except CallNotExecutedError as error:
            return str(error)
        except CountersignError:
            raise  # fails the run, so that the application can resume the saved state again
        except Exception as error:
            return agents.default_tool_error_function(context, error)

    return agents.FunctionTool(
        name=tool.name,
        description=tool.description,
        params_json_schema=tool.model.model_json_schema(),
        on_invoke_tool=invoke_tool,
        strict_json_schema=False,
        needs_approval=needs_approval,
    )


async def wait_for_decisions(countersign: Countersign, state: agents.RunState[Any, Any]) -> None:
    """Wait until each held call in `state` is decided, and resolve its interruption. Others stay unresolved."""
    for item in state.get_interruptions():
        if (tool := countersign.tools.get(item.name or "")) is None or item.call_id is None:
            continue
        try:
            values = json.loads(item.arguments or "{}")
            call = await asyncio.to_thread(submit_resumable_call, tool, item.call_id, values)
        except ValueError as error:
            state.reject(item, rejection_message=str(error))
            continue
        if call.state == "held":
            call = await countersign.client.wait_for_decision_async(call.tool_use_id, PAUSED_LEASE_SECONDS)
        if call.state in ("approved", "succeeded"):
            state.approve(item)
        else:
            state.reject(item, rejection_message=call.message)
