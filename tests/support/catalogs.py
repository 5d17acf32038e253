"""Catalog and ledger rows inserted directly, for tests about size and history."""

import secrets
from uuid import UUID

from django.utils import timezone

from calls.models import Call
from catalog.models import Server, Tool
from core.date_ranges import get_min_uuid7


def add_tools(org, server_code, tools):
    """`tools` maps each name to the values of its row. Nothing listens at the server's address."""
    with org.change_atomically():
        server = Server.objects.create(org=org, code=server_code, kind="http", address="http://127.0.0.1:9")
        Tool.objects.bulk_create(
            Tool(org=org, server=server, code=f"{server_code}.{name}", mcp_name=f"{server_code}_{name}", **values)
            for name, values in tools.items()
        )


def create_past_call(member, at=None, **values):
    """Return an unsaved call that was created and finished at `at`."""
    at = at or timezone.now()
    row = {"tool": "helpdesk.list_tickets", "server": "helpdesk", "agent": "helpdesk.assistant", "route": "mcp"}
    row |= {"side_effects": "read", "verdict": "run", "state": "succeeded", "arguments_text": "{}"}
    call_id = UUID(int=get_min_uuid7(at).int | secrets.randbits(80))
    return Call(id=call_id, org_id=member.org_id, member=member, created_at=at, finished_at=at, **row | values)


def enable_auto_commit(org):
    """Set the `commit_mode` of helpdesk.assistant to `auto`."""
    org.api("admin").patch("agents/helpdesk.assistant", json={"commit_mode": "auto"}).raise_for_status()
