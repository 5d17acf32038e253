"""LangGraph: a held call is an `interrupt`. The graph needs a checkpointer."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from langchain_core.tools import InjectedToolCallId, StructuredTool, ToolException
from langgraph.config import get_config
from langgraph.types import Command, Interrupt, interrupt
from pydantic import create_model

from countersign_client.adapters.resumable import (
    METADATA_KEY,
    build_pause_metadata,
    complete_call,
    complete_call_async,
    get_function_tool,
    submit_resumable_call,
)
from countersign_client.functions import Countersign
from countersign_client.protocol import PAUSED_LEASE_SECONDS, CallNotExecutedError, CallStatus


def create_tool(function: Callable[..., Any]) -> StructuredTool:
    tool = get_function_tool(function)

    def submit_or_interrupt(tool_call_id: str, values: dict[str, Any]) -> CallStatus:
        scope = get_config()["configurable"]  # `checkpoint_ns` identifies the node's task, also after a resume
        call_id = f"{scope.get('thread_id')}:{scope.get('checkpoint_ns')}:{tool_call_id}"
        # The resume value is ignored: only the server's state releases the call.
        while (call := submit_resumable_call(tool, call_id, values)).state == "held":
            interrupt(build_pause_metadata(call))
        return call

    def invoke_tool(tool_call_id: str, **values: Any) -> str:
        try:
            return complete_call(tool, submit_or_interrupt(tool_call_id, values))
        except CallNotExecutedError as error:
            raise ToolException(str(error)) from error

    async def invoke_tool_async(tool_call_id: str, **values: Any) -> str:
        try:
            return await complete_call_async(tool, await asyncio.to_thread(submit_or_interrupt, tool_call_id, values))
        except CallNotExecutedError as error:
            raise ToolException(str(error)) from error

    return StructuredTool(
        name=tool.name,
        description=tool.description,
        args_schema=create_model(tool.name, __base__=tool.model, tool_call_id=Annotated[str, InjectedToolCallId]),
        func=invoke_tool,
        coroutine=invoke_tool_async,
        handle_tool_error=True,
    )


def wait_for_decisions(countersign: Countersign, interrupts: Iterable[Interrupt]) -> Command[Any]:
    """Wait until each held call in `interrupts` is decided. Return the command that resumes those interrupts."""
    states = {
        interrupt_id: countersign.client.wait_for_decision(tool_use_id, PAUSED_LEASE_SECONDS).state
        for interrupt_id, tool_use_id in _get_tool_use_ids(interrupts).items()
    }
    return Command(resume=states)


async def wait_for_decisions_async(countersign: Countersign, interrupts: Iterable[Interrupt]) -> Command[Any]:
    states = {
        interrupt_id: (await countersign.client.wait_for_decision_async(tool_use_id, PAUSED_LEASE_SECONDS)).state
        for interrupt_id, tool_use_id in _get_tool_use_ids(interrupts).items()
    }
    return Command(resume=states)


def _get_tool_use_ids(interrupts: Iterable[Interrupt]) -> dict[str, str]:
    return {
        item.id: item.value[METADATA_KEY]["tool_use_id"]
        for item in interrupts
        if isinstance(item.value, dict) and METADATA_KEY in item.value
    }
