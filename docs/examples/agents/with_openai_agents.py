"""The first run pauses and saves its state. The next run waits for the decision and resumes."""

import asyncio
from pathlib import Path

from agents import Agent, Runner, RunState
from countersign_client.adapters.openai_agents import create_tool, wait_for_decisions
from shop import countersign, refund_order

STATE_PATH = Path("state.json")
agent = Agent(name="Support", tools=[create_tool(refund_order)])


async def main():
    if STATE_PATH.exists():
        state = await RunState.from_string(agent, STATE_PATH.read_text())
        await wait_for_decisions(countersign, state)
        result = await Runner.run(agent, state)
    else:
        result = await Runner.run(agent, "Refund orders 7 and 8.")
    if result.interruptions:
        STATE_PATH.write_text(result.to_state().to_string())
    print("Paused." if result.interruptions else result.final_output)


asyncio.run(main())
