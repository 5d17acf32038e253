"""Calls that another process can resume: the tool-use id is derived from values that the framework saves."""

import asyncio
import hashlib
import json
from collections.abc import Callable
from typing import Any

from countersign_client.functions import FunctionTool
from countersign_client.protocol import PAUSED_LEASE_SECONDS, CallStatus
from countersign_client.signatures import format_output, serialize_arguments

METADATA_KEY = "countersign"


def get_function_tool(function: Callable[..., Any]) -> FunctionTool:
    tool = getattr(function, "countersign_tool", None)
    if not isinstance(tool, FunctionTool):
        raise TypeError(f"{function!r} is not decorated with Countersign.tool()")
    return tool


def submit_resumable_call(tool: FunctionTool, call_id: str, values: dict[str, Any]) -> CallStatus:
    """Submit the call that the framework identifies by `call_id`, or return its current state."""
    arguments = serialize_arguments(tool.model, values)
    # `values` and not `arguments`: a default such as the current time would differ in the resuming process.
    key = json.dumps([tool.owner.server, tool.name, call_id, json.loads(format_output(values))], sort_keys=True)
    while True:
        key = hashlib.sha256(key.encode()).hexdigest()
        call = tool.submit_call(key, arguments, PAUSED_LEASE_SECONDS)
        # The server stores no output of a read, so a repeated read is a new call.
        if not (tool.is_read and call.state == "succeeded" and call.output is None):
            return call


def build_pause_metadata(call: CallStatus) -> dict[str, Any]:
    return {METADATA_KEY: {"tool_use_id": call.tool_use_id, "id": call.id, "url": call.url}}


def complete_call(tool: FunctionTool, call: CallStatus) -> str:
    """Execute `call` and return its output, or its recorded output if it has succeeded, with the reviewers' notes."""
    if tool.is_async:
        return asyncio.run(complete_call_async(tool, call))
    if call.state == "succeeded" and call.output is not None:
        return _append_notes(call.output, call)
    call = tool.wait_and_claim(call, PAUSED_LEASE_SECONDS)
    return _append_notes(format_output(tool.execute_call(call)), call)


async def complete_call_async(tool: FunctionTool, call: CallStatus) -> str:
    if call.state == "succeeded" and call.output is not None:
        return _append_notes(call.output, call)
    call = await tool.wait_and_claim_async(call, PAUSED_LEASE_SECONDS)
    return _append_notes(format_output(await tool.execute_call_async(call)), call)


def _append_notes(output: str, call: CallStatus) -> str:
    return "\n\n".join([output, *call.notes])
