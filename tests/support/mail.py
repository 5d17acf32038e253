"""A mail app with a read, a write that declares its destination, and a tool that takes SQL."""

import json
from dataclasses import dataclass, field

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from harness.concurrency import wait_until
from harness.organization import Org
from harness.servers import serve_asgi

CARD_NUMBER = "4111111111111111"
MAIL_POLICY = {"name": "Mail", "tool_codes": ["mail.send"], "sample_percent": 0}
TOOLS = {"search": ("read", ["query"]), "send": ("write", ["to", "body"]), "sql": ("destructive", ["query"])}


@dataclass
class Mailbox:
    url: str = ""
    search_result: str = ""
    sent: list = field(default_factory=list)

    async def handle_request(self, scope, receive, send):
        if scope["type"] == "http":
            body = await Request(scope, receive).json()
            if scope["path"] == "/send":
                self.sent.append(body)
            await JSONResponse({"text": self.search_result})(scope, receive, send)

    def wait_for_mail(self):
        return wait_until(lambda: self.sent)[-1]

    def build_org_file(self, directory):
        schemas = {
            name: {"type": "object", "required": keys, "properties": {key: {"type": "string"} for key in keys}}
            for name, (_, keys) in TOOLS.items()
        }
        tools = [
            {
                "code": f"mail.{name}",
                "endpoint": {"method": "POST", "path": f"/{name}"},
                "input_schema_ref": f"app://mail/schemas/{name}",
                "side_effects": side_effects,
            }
            for name, (side_effects, _) in TOOLS.items()
        ]
        agents = [
            {"code": f"mail.{name}", "commit_mode": mode, "tool_codes": ["mail.*"], "expose_to_mcp": True}
            for name, mode in (("clerk", "hitl"), ("robot", "auto"))
        ]
        manifest = directory / "mail.manifest.yaml"
        spec = {"schemas": schemas, "ai": {"tools": tools, "agents": agents}}
        manifest.write_text(json.dumps({"metadata": {"name": "mail"}, "spec": spec}))
        return {
            "org": "acme",
            "servers": [{"code": "mail", "manifest": str(manifest), "address": self.url}],
            "tools": [{"code": "mail.send", "destinations": ["to"]}],
            "trusted_destinations": ["*@trusted.example"],
            "grants": [{"agent": agent["code"], "allowed_tool_codes": ["mail.*"]} for agent in agents],
            "members": [
                {"email": "admin@example.com", "roles": ["admin"]},
                {"email": "auditor@example.com", "roles": ["auditor"]},
                {"email": "reviewer@example.com", "roles": ["reviewer"], "agents": ["mail.clerk"]},
                {"email": "second@example.com", "roles": ["reviewer"]},
                {"email": "support@example.com", "agents": ["mail.clerk"]},
                {"email": "robot@example.com", "agents": ["mail.robot"]},
            ],
        }


class MailOrg(Org):
    def send(self, to, body="Hello", who="support"):
        """Request a mail, and return the call as REST shows it."""
        agent = "mail.robot" if who == "robot" else "mail.clerk"
        with self.api(who) as api:
            request = {"agent": agent, "tool": "mail.send", "arguments": {"to": to, "body": body}}
            return api.get(f"calls/{api.post('calls', json=request).json()['id']}").raise_for_status().json()

    def approve(self, call, who="reviewer"):
        self.api(who).post(f"approvals/{call['id']}/approve").raise_for_status()

    def reject(self, call, who="reviewer"):
        self.api(who).post(f"approvals/{call['id']}/reject").raise_for_status()


@pytest.fixture
def mailbox():
    server = Mailbox()

    async def app(scope, receive, send):
        await server.handle_request(scope, receive, send)

    with serve_asgi(app) as server.url:
        yield server


@pytest.fixture
def mail(site, mailbox, tmp_path):
    org = MailOrg(site, tmp_path, mailbox.build_org_file(tmp_path))
    org.apply()
    return org
