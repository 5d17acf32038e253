"""Server health checks, and fetching the tool listing of an MCP server."""

import asyncio
import re
import time
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import find_invalid_x_mcp_header
from pydantic import ValidationError

from accounts.audit import record_event
from accounts.models import Member
from catalog.actions.credentials import MissingCredentialError, call_with_credential
from catalog.clients.connections import McpConnection, UnauthorizedError, UnreachableError, describe_error
from catalog.codes import sanitize_code_segment
from catalog.coding_agents import build_tool_definitions
from catalog.models import Credential, Server, SideEffects
from catalog.pinning import record_tool_changes
from catalog.schema_validation import compile_schema
from catalog.schemas import check_input_schema
from core.event_loop import run_coroutine
from core.exceptions import TooLargeError, UserFacingError
from core.fields import sanitize_text
from core.http_client import get_connection_error
from core.validation import format_field_error

DOWN_RECHECK_INTERVAL = timedelta(minutes=1)
LISTING_TIMEOUT_FACTOR = 4  # all pages together get this many times the server's timeout


@dataclass
class ToolListing:
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)  # `Tool` field values by code
    set_aside: list[str] = field(default_factory=list)  # a message for each invalid tool
    invalid_tools: dict[str, str] = field(default_factory=dict)  # declared side effects by code
    protocol: str = ""


@dataclass(frozen=True)
class ServerCheckResult:
    milliseconds: int
    tool_count: int | None  # None for an HTTP app, whose tools come from its file

    def __str__(self) -> str:
        if self.tool_count is None:
            return f"accepted a connection in {self.milliseconds:,} ms"
        return f"listed {self.tool_count:,} tool{'' if self.tool_count == 1 else 's'} in {self.milliseconds:,} ms"


def check_server(server: Server, *, by: Member | None = None, sync_tools: bool = True) -> ServerCheckResult:
    """Record the health of `server` and, if `sync_tools` is true, its tool changes.

    A `UserFacingError` is recorded as the health detail and then raised again.
    """
    if not server.active or server.kind == Server.Kind.BUILT_IN:
        raise UserFacingError(
            f"{server.code} is {'built in' if server.active else 'deactivated'}, so it is not contacted.",
            code="server_not_checkable",
        )
    if server.client == Server.Client.PYTHON:
        raise UserFacingError(
            f"{server.code} is not contacted: its client registers its tools.", code="server_not_checkable"
        )
    if server.client:  # a new release may have changed the built-in definitions
        definitions = build_tool_definitions(server.code, server.client)
        if sync_tools:
            record_tool_changes(server, definitions, {}, by=by)
        return ServerCheckResult(0, len(definitions))
    if server.awaits_operator:
        raise UserFacingError(
            f"{server.code} does not start until the host's operator allows its command.", code="command_not_allowed"
        )
    listing_member = by or server.listed_by
    start_time = time.perf_counter()
    try:
        listing = run_coroutine(
            contact_server(server, listing_member.pk if listing_member and listing_member.active else None)
        )
    except UserFacingError as error:
        if by and isinstance(error, MissingCredentialError):
            raise  # a missing credential does not mean that the server is down
        _record_health(server, Server.Health.DOWN, _format_health_detail(server, error))
        raise
    result = ServerCheckResult(
        round((time.perf_counter() - start_time) * 1000), len(listing.tools) if listing else None
    )
    if listing and sync_tools:
        save_listing(server, listing, by=by)
    else:
        _record_health(server, Server.Health.UP, "")
    return result


def save_listing(server: Server, listing: ToolListing, *, by: Member | None) -> None:
    record_tool_changes(server, listing.tools, listing.invalid_tools, by=by)
    extra_values = {"listed_by": by} if by and server.member_auth else {}
    _record_health(
        server, Server.Health.UP, "", protocol=listing.protocol, set_aside=listing.set_aside[:200], **extra_values
    )


async def fetch_listing(server: Server, credential: Credential | None = None) -> ToolListing:
    """Fetch and parse every page of the tool listing. `server` may be unsaved."""
    raw_tools: list[Any] = []

    async def extract_raw_tools(message: Any, call_next: Any) -> dict[str, Any]:
        # The SDK rejects a whole page for one invalid tool, so the tools are removed before it validates the page.
        result: dict[str, Any] = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        raw_tools.extend(result["tools"])
        return result | {"tools": []}

    connection = McpConnection(server, credential, [extract_raw_tools])
    try:
        async with (
            connection.use_session() as session,
            asyncio.timeout(server.timeout_seconds * LISTING_TIMEOUT_FACTOR),
        ):
            cursor, seen_cursors = None, set[str]()
            while True:
                request = types.ListToolsRequest(params=types.PaginatedRequestParams(cursor=cursor))
                cursor = (
                    await session.send_request(request, types.ListToolsResult, server.timeout_seconds)
                ).next_cursor
                if max(len(raw_tools), len(seen_cursors)) > settings.MAX_TOOLS:
                    raise TooLargeError(
                        f"{server.code} lists more than {settings.MAX_TOOLS:,} tools.", code="too_many_tools"
                    )
                if not cursor:
                    break
                if cursor in seen_cursors:
                    raise UserFacingError(
                        f"{server.code} repeats a page of its listing, which would never end.",
                        code="listing_cursor_repeated",
                    )
                seen_cursors.add(cursor)
            protocol = f"{session.protocol_version} over {connection.transports.name}"
    except (MCPError, ValidationError, TimeoutError) as error:
        message = f"{server.code} did not list its tools: {describe_error(error)}"
        if connection.transports.status == 401:
            raise UnauthorizedError(message) from error
        raise UserFacingError(message, code="listing_failed") from error
    finally:
        connection.close()
        await asyncio.wait([connection.task], timeout=10)
    return await asyncio.to_thread(parse_listing, server, raw_tools, protocol)  # must not block the event loop


async def contact_server(server: Server, member_id: int | None = None) -> ToolListing | None:
    """Return the tool listing. If none can be fetched for this kind of server, test the connection and return None."""
    if server.is_mcp and not server.member_auth:
        return await fetch_listing(server)
    if server.is_mcp and member_id is not None:
        return await call_with_credential(server, member_id, partial(fetch_listing, server))
    if reason := await get_connection_error(server.address, opened=server.allowed_private_address):
        raise UnreachableError(f"{server.code} cannot be reached: {reason}")
    return None


def _format_health_detail(server: Server, error: UserFacingError) -> str:
    if isinstance(error, MissingCredentialError):
        return f"The tools were listed with the account of {server.listed_by}, which is no longer connected. Sync it."
    return str(error)


def _record_health(server: Server, health: str, detail: str, **field_values: Any) -> None:
    now = timezone.now()
    interval = timedelta(seconds=settings.SYNC_SECONDS)
    row = Server.objects.filter(pk=server.pk)
    with transaction.atomic():
        has_changed = row.exclude(health=health).update(health=health, health_since=now)
        if has_changed and (server.health or health == Server.Health.DOWN):
            record_event(f"server.{health}", subject=server, by=None, reason=sanitize_text(detail))
        row.update(
            health_detail=sanitize_text(detail),
            checked_at=now,
            next_check_at=now + (interval if health == Server.Health.UP else min(interval, DOWN_RECHECK_INTERVAL)),
            **field_values,
        )


def parse_listing(server: Server, raw_tools: list[Any], protocol: str = "") -> ToolListing:
    listing = ToolListing(protocol=protocol)
    named_tools = [
        (str(raw_tool.get("name", "")) if isinstance(raw_tool, dict) else "", raw_tool) for raw_tool in raw_tools
    ]
    # If two names map to one code, sorting gives it to the same tool whatever the order of the listing.
    for name, raw_tool in sorted(named_tools, key=lambda pair: (sanitize_code_segment(pair[0]) != pair[0], pair[0])):
        code = f"{server.code}.{sanitize_code_segment(name)}"
        try:
            if code in listing.tools:
                raise UserFacingError(f"another tool already has the code {code}", code="duplicate_tool_code")
            listing.tools[code] = _parse_tool_definition(raw_tool)
        except UserFacingError as error:
            listing.set_aside.append(sanitize_text(f"{server.code}/{name[:200]}: {error}", 600))
            listing.invalid_tools[code] = _read_declared_side_effects(raw_tool).value
    return listing


def _parse_tool_definition(raw_tool: Any) -> dict[str, Any]:
    try:
        tool = types.Tool.model_validate(raw_tool, by_name=False)
    except ValidationError as error:
        raise UserFacingError(format_field_error(error.errors()[0]), code="invalid_tool_definition") from error
    if not re.fullmatch(r"[^\x00-\x1f]{1,1000}", tool.name):
        raise UserFacingError("its name is empty, too long, or holds a control character", code="invalid_tool_name")
    check_input_schema(tool.input_schema)
    if reason := find_invalid_x_mcp_header(tool.input_schema):
        raise UserFacingError(reason, code="invalid_header_parameter")
    if tool.output_schema is not None:
        compile_schema(tool.output_schema)
    hints = tool.annotations or types.ToolAnnotations()
    return {
        "upstream_name": tool.name,
        "title": sanitize_text(tool.title or hints.title or ""),
        "description": sanitize_text(tool.description or "", 100_000),
        "input_schema": tool.input_schema,
        "output_schema": tool.output_schema,
        "annotations": hints.model_dump(by_alias=True, exclude_none=True),
        "declared_side_effects": _derive_side_effects(hints).value,
    }


def _read_declared_side_effects(raw_tool: Any) -> SideEffects:
    try:
        return _derive_side_effects(types.ToolAnnotations.model_validate(raw_tool["annotations"], by_name=False))
    except (KeyError, TypeError, ValidationError):
        return SideEffects.DESTRUCTIVE


def _derive_side_effects(hints: types.ToolAnnotations) -> SideEffects:
    if hints.read_only_hint:
        return SideEffects.READ
    return SideEffects.WRITE if hints.destructive_hint is False else SideEffects.DESTRUCTIVE
