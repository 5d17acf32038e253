"""The commands that connect a coding agent's own tools, for the Connect page."""

import shlex
from dataclasses import dataclass

from django.conf import settings

from catalog.models import Server
from policies.gates import can_own_call
from policies.snapshot import PolicySnapshot

AUTHORIZATION_HEADER = "Authorization: Bearer ${COUNTERSIGN_TOKEN}"  # the client expands it each time it connects


@dataclass(frozen=True)
class HookRecipe:
    client: str
    server: str
    site_url: str
    install_command: str
    mcp_command: str

    @property
    def client_name(self) -> str:
        return Server.Client(self.client).label

    @property
    def text(self) -> str:
        variables = f"export COUNTERSIGN_URL={shlex.quote(self.site_url)}\nexport COUNTERSIGN_TOKEN=YOUR_TOKEN"
        return f"{variables}\n{self.install_command}\n{self.mcp_command}"


def build_hook_recipe(client: str, server: str, site_url: str) -> HookRecipe:
    url = f"{site_url}/mcp"
    options = ["--transport", "http", "--scope", "user", "countersign", url, "--header", AUTHORIZATION_HEADER]
    mcp_command = {
        "claude-code": ["claude", "mcp", "add", *options],
        "codex": ["codex", "mcp", "add", "countersign", "--url", url, "--bearer-token-env-var", "COUNTERSIGN_TOKEN"],
        "gemini": ["gemini", "mcp", "add", *options],
    }[client]
    install_command = shlex.join(["countersign-hook", "install", client, "--server", server])
    return HookRecipe(client, server, site_url, install_command, shlex.join(mcp_command))


def list_hook_recipes(snapshot: PolicySnapshot, member_id: int) -> list[HookRecipe]:
    """Return a recipe for each coding agent's server that has a tool which the member may call."""
    clients_by_server = {
        tool.server.code: tool.server.client
        for tool in snapshot.tools.values()
        if tool.server.client not in ("", Server.Client.PYTHON)
        and tool.server.active
        and any(can_own_call(snapshot, member_id, agent, tool) for agent in snapshot.get_claiming_agents(tool))
    }
    return [build_hook_recipe(client, code, settings.URL) for code, client in sorted(clients_by_server.items())]
