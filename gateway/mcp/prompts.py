"""Approval prompts (MCP elicitation) in the client. A prompt decides the same held call that the queue shows."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.conf import settings
from mcp import types
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity

from accounts.models import Member
from approvals.actions import approve_call, reject_call
from approvals.permissions import can_decide_alone
from approvals.warnings import list_warnings
from calls.models import Call, CallState
from calls.outcomes import ToolResult
from core import event_loop
from core.crypto import derive_keys
from core.exceptions import UserFacingError
from gateway.invoke import WAIT_SECONDS, collect_outcome
from gateway.mcp.request_context import HandlerContext, McpRequestContext
from gateway.responses import CallResponse
from policies.callers import Caller
from policies.snapshot import PolicySnapshot, get_snapshot

INPUT_REQUEST_KEY = "approval"
SESSION_WARNING_SUFFIX = " warned"  # appended to `requestState` if the prompt showed the lost-session warning
MAX_PROMPT_CHARS = 2000  # clients may truncate longer arguments, so those get a URL prompt
PROMPT_TTL_SECONDS = 86400


def create_state_boundary() -> RequestStateBoundary:
    """Create the middleware that binds `requestState` to its connection, tool and arguments, and rejects others."""
    security = RequestStateSecurity(
        keys=derive_keys("prompts"),
        ttl=PROMPT_TTL_SECONDS,
        bind_principal=lambda context: McpRequestContext.from_handler_context(context).build_caller().connection,
    )
    return RequestStateBoundary(security, default_audience=settings.URL)


def get_prompt_modes(context: HandlerContext) -> set[str]:
    """Return the client's usable elicitation modes. A handshake-era request has no capabilities, and so none."""
    capabilities = context.session.client_capabilities
    elicitation = capabilities.elicitation if capabilities else None
    if elicitation is None:
        return set()
    modes = set() if elicitation.url is None else {"url"}
    if McpRequestContext.from_handler_context(context).token.approves_in_client and (
        elicitation.form is not None or elicitation.url is None
    ):
        modes.add("form")
    return modes


async def build_prompt(snapshot: PolicySnapshot, call_id: UUID, modes: Collection[str]) -> ToolResult | None:
    """Return the `input_required` result for a held call, or None if none of `modes` is suitable."""
    call = await event_loop.run_in_thread(Call.objects.select_related("org").get, pk=call_id)
    tool, arguments_text = snapshot.tools[call.tool], _format_arguments(call.arguments)
    params: dict[str, Any]
    fits_form = "form" in modes and len(arguments_text) <= MAX_PROMPT_CHARS and not call.encrypted_arguments
    if fits_form and await event_loop.run_in_thread(can_decide_alone, snapshot, call, call.member_id):
        notes = "".join(f"\nHeld by the rule “{hold.rule}”." for hold in call.holds if hold.rule)
        warnings = await event_loop.run_in_thread(list_warnings, snapshot, call)
        notes += "".join(f"\n{_escape_line(warning.message)}" for warning in warnings)
        field = {"type": "boolean", "title": f"Approve and run {tool.code}", "default": False}
        params = {
            "mode": "form",
            "message": f"Approve {tool.code} ({call.side_effects}) in {call.org.name}?{notes}\n\n{arguments_text}",
            "requestedSchema": {"type": "object", "properties": {"approve": field}, "required": ["approve"]},
        }
    elif "url" in modes:
        message = f"{tool.code} needs approval in {call.org.name}, and has not run. Open its page to see who decides."
        params = {"mode": "url", "message": message, "url": call.link}
    else:
        return None
    return {
        "resultType": "input_required",
        "inputRequests": {INPUT_REQUEST_KEY: {"method": "elicitation/create", "params": params}},
        "requestState": f"{params['mode']} {call.pk}{SESSION_WARNING_SUFFIX if call.session_lost_at else ''}",
    }


async def handle_prompt_response(
    request_context: McpRequestContext, caller: Caller, state: str, responses: Mapping[str, Any]
) -> CallResponse:
    """Apply a prompt's response. The call stays held unless an accepted form has a boolean `approve`."""
    mode, _, call_id_text = state.removesuffix(SESSION_WARNING_SUFFIX).partition(" ")
    call_id, response = UUID(call_id_text), responses.get(INPUT_REQUEST_KEY)
    is_accepted = isinstance(response, types.ElicitResult) and response.action == "accept"
    should_wait = is_accepted and mode == "url"
    if is_accepted and mode == "form" and request_context.token.approves_in_client:
        assert response is not None
        is_approved = (response.content or {}).get("approve")
        should_wait = isinstance(is_approved, bool) and await event_loop.run_in_thread(
            _apply_decision, call_id, is_approved, state.endswith(SESSION_WARNING_SUFFIX)
        )
    return await collect_outcome(caller, call_id, wait=WAIT_SECONDS if should_wait else 0)


def _apply_decision(call_id: UUID, is_approved: bool, was_warned: bool) -> bool:
    """Approve or reject the call. Return whether it is no longer held, by this decision or an earlier one."""
    call = Call.objects.get(pk=call_id)
    if can_decide_alone(get_snapshot(call.org_id), call, call.member_id):
        member = Member.objects.get(pk=call.member_id)
        member.route = "prompt"
        with suppress(UserFacingError):  # already decided; the caller's response reports the state
            if is_approved:
                approve_call(call, by=member, expects_session=not was_warned)
            else:
                reject_call(call, by=member, reason="Not approved in the client's prompt.")
    return call.state != CallState.HELD


def _format_arguments(arguments: Mapping[str, Any]) -> str:
    """Return `arguments` as JSON, with non-printable and bidirectional control characters escaped."""
    text = json.dumps(arguments, indent=2, ensure_ascii=False)
    return "\n".join(_escape_line(line) for line in text.split("\n"))


def _escape_line(text: str) -> str:
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
