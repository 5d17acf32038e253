"""An MCP client built on the SDK, and a REST client."""

from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from core.event_loop import run_coroutine
from core.http_client import create_http_client


class McpClient:
    """Connects for each request and then disconnects. `mode="legacy"` uses the handshake protocols."""

    def __init__(self, site, token, path="/mcp", **options):
        self.url, self.token, self.options = site + path, token, options

    @asynccontextmanager
    async def connected(self):
        async with (
            create_http_client(opened=self.url, timeout=60, headers={"Authorization": f"Bearer {self.token}"}) as http,
            Client(streamable_http_client(self.url, http_client=http), **self.options) as client,
        ):
            yield client

    def run(self, operation):
        async def run_session():
            async with self.connected() as client:
                return await operation(client)

        return run_coroutine(run_session())

    def tools(self):
        """Return every listed tool, by name."""

        async def list_all_pages(client):
            tools, cursor = {}, None
            while True:
                page = await client.list_tools(cursor=cursor)
                tools |= {tool.name: tool for tool in page.tools}
                if not (cursor := page.next_cursor):
                    return tools

        return self.run(list_all_pages)

    def call(self, name, /, **arguments):
        return self.run(lambda client: client.call_tool(name, arguments))

    def ask(self, name, /, **arguments):
        """Call the tool `name`, assert that the call is held, and return its id."""
        result = self.call(name, **arguments)
        assert get_state(result) == "held", get_text(result)
        return result.meta["countersign/call"]["id"]


def get_text(result):
    return result.content[0].text


def get_state(result):
    return (result.meta or {}).get("countersign/call", {}).get("state")


class ConfirmLoosening(httpx2.Auth):
    """Repeats a request that loosens approvals with the digest from its 409 response."""

    def sync_auth_flow(self, request):
        request.read()
        response = yield request
        if (
            response.status_code == 409
            and response.read()
            and response.json()["error"]["code"] == "confirmation_required"
        ):
            request.headers["Countersign-Confirm"] = response.json()["error"]["digest"]
            yield request


def create_rest_client(site, token, *, confirm_loosening=True):
    return httpx2.Client(
        base_url=f"{site}/api/v1/",
        headers={"Authorization": f"Bearer {token}"},
        auth=ConfirmLoosening() if confirm_loosening else None,
        timeout=60,
        trust_env=False,
        verify=False,
    )
