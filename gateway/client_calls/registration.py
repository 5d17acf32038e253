"""Registers the functions of a `python` server as pending tool changes."""

from typing import Any

from django.urls import reverse

from catalog.actions.client_tools import get_client_server
from catalog.models import Server
from catalog.pinning import diff_definition, record_tool_changes
from catalog.sync import parse_listing
from core.event_loop import run_in_thread
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.organization_urls import build_organization_url
from gateway.client_calls.messages import RegisterRequest
from policies.callers import Caller
from policies.gates import can_own_call
from policies.snapshot import PolicySnapshot


async def register_tools(snapshot: PolicySnapshot, caller: Caller, request: RegisterRequest) -> dict[str, Any]:
    return await run_in_thread(_register_tools, snapshot, caller.member_id, request)


def _register_tools(snapshot: PolicySnapshot, member_id: int, request: RegisterRequest) -> dict[str, Any]:
    server = get_client_server(snapshot.org, request.server)
    if server.client != Server.Client.PYTHON:
        raise ConflictError(
            f"{server.code} has client: {server.client}. Only a server with client: python registers tools.",
            code="client_mismatch",
        )
    listing = parse_listing(server, request.tools)
    if listing.set_aside:
        raise UserFacingError("\n".join(listing.set_aside[:10]), code="invalid_tool_definition")
    changed = {}
    for code, definition in listing.tools.items():
        tool = snapshot.tools.get(code)
        if tool and not diff_definition(tool, definition):
            continue
        # A stricter side effect applies without acceptance, so not every member may propose a change.
        if tool and not (
            "admin" in snapshot.get_roles(member_id)
            or any(can_own_call(snapshot, member_id, agent, tool) for agent in snapshot.get_claiming_agents(tool))
        ):
            raise ForbiddenError(
                f"The definition of {code} differs from the accepted one, and this member may not call that tool.",
                code="tool_change_forbidden",
            )
        changed[code] = definition
    if changed:
        record_tool_changes(server, changed, {}, by=snapshot.all_members[member_id], is_complete=False)
    return {
        "accepted": [tool["upstream_name"] for code, tool in listing.tools.items() if code not in changed],
        "pending": [tool["upstream_name"] for tool in changed.values()],
        "url": build_organization_url(snapshot.org.slug, reverse("server_changes", args=[server.code])),
    }
