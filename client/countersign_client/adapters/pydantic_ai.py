"""pydantic-ai: a held call is a deferred approval. The agent's `output_type` must include `DeferredToolRequests`."""

import asyncio
from collections.abc import Callable
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
    ToolDenied,
)
from pydantic_ai.exceptions import ToolFailed

from countersign_client.adapters.resumable import (
    METADATA_KEY,
    build_pause_metadata,
    complete_call_async,
    get_function_tool,
    submit_resumable_call,
)
from countersign_client.functions import Countersign
from countersign_client.protocol import PAUSED_LEASE_SECONDS, CallNotExecutedError


def create_tool(function: Callable[..., Any]) -> Tool[Any]:
    tool = get_function_tool(function)

    async def invoke_tool(context: RunContext[Any], /, **values: Any) -> str:
        call_id = f"{context.conversation_id}:{context.tool_call_id}"
        try:
            call = await asyncio.to_thread(submit_resumable_call, tool, call_id, values)
        except ValueError as error:
            raise ModelRetry(str(error)) from error
        if call.state == "held":
            raise ApprovalRequired(build_pause_metadata(call))
        try:
            return await complete_call_async(tool, call)
        except CallNotExecutedError as error:
            raise ToolFailed(str(error)) from error

    return Tool.from_schema(invoke_tool, tool.name, tool.description, tool.model.model_json_schema(), takes_ctx=True)


async def wait_for_decisions(countersign: Countersign, requests: DeferredToolRequests) -> DeferredToolResults:
    """Wait until each held call in `requests` is decided. The results have no entry for other deferred calls."""
    results = DeferredToolResults()
    for part in requests.approvals:
        if metadata := requests.metadata.get(part.tool_call_id, {}).get(METADATA_KEY):
            call = await countersign.client.wait_for_decision_async(metadata["tool_use_id"], PAUSED_LEASE_SECONDS)
            is_approved = call.state in ("approved", "succeeded")
            results.approvals[part.tool_call_id] = True if is_approved else ToolDenied(call.message)
    return results
