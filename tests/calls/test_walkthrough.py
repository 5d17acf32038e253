"""One allowed read and one refusal, on an app that two organizations each have a copy of."""

import json

import pytest

from harness.clients import get_text
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi

MANIFEST = {
    "spec": {
        "permissions": [{"code": "example.read", "roles": ["admin", "staff"]}],
        "ai": {
            "tools": [
                {
                    "code": "helpdesk.list_examples",
                    "endpoint": {"method": "GET", "path": "/tickets"},
                    "auth": "portal_bearer",
                    "side_effects": "read",
                    "requires_permissions": ["example.read"],
                },
                {"code": "helpdesk.add_example", "endpoint": {"method": "POST", "path": "/x"}, "side_effects": "write"},
            ],
            "agents": [{"code": "assistant", "tool_codes": ["helpdesk.*"], "expose_to_mcp": True}],
        },
    }
}
MEMBERS = [
    {"email": "owner@example.com", "roles": ["admin", "reviewer"]},
    {"email": "member@example.com"},
    {"email": "here@example.com", "roles": [{"role": "staff", "server": "helpdesk"}]},
    {"email": "elsewhere@example.com", "roles": [{"role": "staff", "server": "other"}]},
]


@pytest.fixture
def organizations(site, tmp_path):
    """Each organization, with the requests that its copy of the app has received."""
    (tmp_path / "app.yaml").write_text(json.dumps(MANIFEST))
    (tmp_path / "other.yaml").write_text(json.dumps({"spec": {"ai": {}}}))

    def copy(log):
        app = create_helpdesk(site).app

        async def logged(scope, receive, send):
            log.extend([f"{scope['method']} {scope['path']}"] if scope["type"] == "http" else [])
            await app(scope, receive, send)

        return serve_asgi(logged)

    def organization(slug, address):
        servers = [
            {"code": "helpdesk", "manifest": "app.yaml", "address": address},
            {"code": "other", "manifest": "other.yaml", "address": address},
        ]
        org = Org(site, tmp_path, {"org": slug, "name": slug, "servers": servers, "members": MEMBERS})
        org.apply(approval_policy={"clients_without_prompt": "withhold"})
        return org

    logs = [], []
    with copy(logs[0]) as first, copy(logs[1]) as second:
        yield (organization("acme", first), logs[0]), (organization("globex", second), logs[1])


def test_the_two_organization_walkthrough(organizations):
    for (org, app_log), own_row in zip(organizations, (1, 2), strict=True):
        owner = org.mcp("owner", mode="legacy")
        assert owner.tools() == {}

        org.api("owner").put("agents/assistant/grant", json={"allowed_tool_codes": ["helpdesk.*"]}).raise_for_status()
        assert owner.tools() == {}
        for who in ("owner", "member", "here", "elsewhere"):
            org.api(who).put("agents/assistant/opt-in", json={}).raise_for_status()
        assert owner.tools().keys() == {"helpdesk_list_examples"}  # this client cannot prompt, so the write is withheld

        for who in ("member", "elsewhere"):
            refusal = org.mcp(who).call("helpdesk_list_examples")
            assert refusal.is_error
            assert "grants example.read" in get_text(refusal)
        assert app_log == []

        for client in (owner, org.mcp("here")):
            rows = client.call("helpdesk_list_examples").structured_content["tickets"]
            assert [row["id"] for row in rows] == [own_row]
        assert app_log == ["GET /tickets"] * 2
