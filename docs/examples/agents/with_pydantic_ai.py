"""The first run pauses and saves its state. The next run waits for the decision and resumes."""

import asyncio
from pathlib import Path

from countersign_client.adapters.pydantic_ai import create_tool, wait_for_decisions
from pydantic import TypeAdapter
from pydantic_ai import Agent, DeferredToolRequests, ModelMessagesTypeAdapter
from shop import countersign, refund_order

MESSAGES_PATH, REQUESTS_PATH = Path("messages.json"), Path("requests.json")
requests_adapter = TypeAdapter(DeferredToolRequests)
agent = Agent("openai-responses:gpt-5.5", tools=[create_tool(refund_order)], output_type=[str, DeferredToolRequests])


async def main():
    if REQUESTS_PATH.exists():
        results = await wait_for_decisions(countersign, requests_adapter.validate_json(REQUESTS_PATH.read_bytes()))
        messages = ModelMessagesTypeAdapter.validate_json(MESSAGES_PATH.read_bytes())
        result = await agent.run(message_history=messages, deferred_tool_results=results)
    else:
        result = await agent.run("Refund orders 7 and 8.")
    if is_paused := isinstance(result.output, DeferredToolRequests):
        MESSAGES_PATH.write_bytes(result.all_messages_json())
        REQUESTS_PATH.write_bytes(requests_adapter.dump_json(result.output))
    print("Paused." if is_paused else result.output)


asyncio.run(main())
