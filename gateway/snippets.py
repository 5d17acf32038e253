"""Configuration snippets and setup instructions for each MCP client."""

import json
import shlex
from base64 import b64encode
from dataclasses import dataclass
from string import Template
from urllib.parse import quote, urlencode

OPENAI_AGENTS_SCRIPT = Template("""\
import asyncio, os
from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp

async def main():
    headers = {"Authorization": "Bearer " + os.environ["COUNTERSIGN_TOKEN"]}
    params = {"url": $address, "headers": headers}
    async with MCPServerStreamableHttp(params) as server:
        agent = Agent(name="Assistant", mcp_servers=[server])
        print((await Runner.run(agent, "Which tools do you have?")).final_output)

asyncio.run(main())""")


@dataclass(frozen=True)
class Snippet:
    key: str
    client: str
    steps: str
    text: str
    install_link: str = ""
    is_hosted: bool = False  # the client connects from its vendor's servers, not from the member's computer


def build_snippets(address: str, name: str) -> list[Snippet]:
    cursor_config, vscode_config = {"url": address}, {"type": "http", "url": address}
    cursor_query = urlencode({"name": name, "config": b64encode(json.dumps(cursor_config).encode())})
    return [
        Snippet(
            "claude",
            "Claude",
            "Open Customize, then Connectors, and choose Add custom connector under +. Paste this address and connect. "
            "On a Team or Enterprise plan, an owner adds it first.",
            address,
            is_hosted=True,
        ),
        Snippet(
            "claude-code",
            "Claude Code",
            "Run this in a terminal. Then type /mcp in Claude Code, and sign in.",
            shlex.join(["claude", "mcp", "add", "--transport", "http", "--scope", "user", name, address]),
        ),
        Snippet(
            "chatgpt",
            "ChatGPT",
            "On the web, open Plugins and choose Add custom MCP server under +. Give this address, and pick OAuth.",
            address,
            is_hosted=True,
        ),
        Snippet(
            "cursor",
            "Cursor",
            "Add this to ~/.cursor/mcp.json. Then turn it on under Customize, and sign in.",
            json.dumps({"mcpServers": {name: cursor_config}}, indent=2),
            f"cursor://anysphere.cursor-deeplink/mcp/install?{cursor_query}",
        ),
        Snippet(
            "vscode",
            "VS Code",
            "Add this to .vscode/mcp.json. Then start the server from that file, and sign in.",
            json.dumps({"servers": {name: vscode_config}}, indent=2),
            f"vscode:mcp/install?{quote(json.dumps({'name': name, **vscode_config}))}",
        ),
        Snippet(
            "openai-agents",
            "OpenAI Agents",
            "Make a token at the bottom of this page, put it in COUNTERSIGN_TOKEN, and run this with Python.",
            OPENAI_AGENTS_SCRIPT.substitute(address=json.dumps(address)),
        ),
    ]
