"""A server whose tools the client executes, and requests of the client protocol."""

from itertools import count

from harness.clients import create_rest_client

_tool_use_ids = count()


def add_client_server(org, client, code="laptop", **sections):
    """Declare the server and an agent for it, and opt the admin and the member into that agent."""
    agent = f"{code}.assistant"
    for member in org.file["members"]:
        if member["email"] in ("admin@example.com", "member@example.com"):
            member["agents"] = [*member["agents"], agent]
    org.apply(
        servers=[*org.file["servers"], {"code": code, "client": client}],
        agents=[*org.file.get("agents", ()), {"code": agent, "tool_codes": [f"{code}.*"], "expose_to_mcp": True}],
        grants=[*org.file["grants"], {"agent": agent, "allowed_tool_codes": [f"{code}.*"]}],
        **sections,
    )


class ProtocolClient:
    def __init__(self, org, who="member", server="laptop", scope="mcp"):
        self.site, self.server = org.site, server
        self.http = create_rest_client(org.site, org.token(who, scope))
        self.tool_use_id = ""

    def post(self, operation, **body):
        return self.http.post(f"{self.site}/client/v1/{operation}", json=body)

    def submit(self, tool, arguments, **options):
        self.tool_use_id = options.pop("tool_use_id", None) or f"use-{next(_tool_use_ids)}"
        return self.send("submit", server=self.server, tool=tool, arguments=arguments, **options)

    def send(self, operation, **body):
        """Send `operation` for the last submitted call. Return the call, or the error's code."""
        document = self.post(operation, **{"tool_use_id": self.tool_use_id} | body).json()
        return document["error"]["code"] if "error" in document else document
