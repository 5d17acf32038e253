"""The baseline: the SDK's server in front of the SDK's client, with no authentication, policy or ledger."""

import os
from contextlib import asynccontextmanager

from mcp import Client
from mcp.server import Server


@asynccontextmanager
async def lifespan(server):
    async with Client(os.environ["UPSTREAM"], validate_tool_results=False, cache=None) as client:
        yield client.session


async def list_tools(context, params):
    return await context.lifespan_context.list_tools()


async def call_tool(context, params):
    return await context.lifespan_context.call_tool(params.name, params.arguments)


server = Server(
    "pass-through",
    lifespan=lifespan,
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    get_tool_input_schema=lambda name: None,
)
app = server.streamable_http_app(stateless_http=True, json_response=True)
