"""Actions that add, update, activate and allow servers."""

import re
from typing import Annotated, Any, Literal

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils import timezone
from pydantic import AfterValidator, Field

from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization
from catalog.actions.agents import create_agent
from catalog.actions.grants import enable_agent, opt_in
from catalog.clients.connections import UnauthorizedError, close_server_connections, resolve_program
from catalog.clients.oauth import discover_issuer
from catalog.coding_agents import ClientName, build_tool_definitions
from catalog.definitions import AgentDefinition
from catalog.locations import check_base_url, check_not_redacted
from catalog.models import Agent, Credential, Server, Tool, ToolChange
from catalog.pinning import record_tool_changes
from catalog.sync import contact_server, save_listing
from core.event_loop import run_coroutine
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.http_client import parse_origin, resolves_to_private_address
from core.validation import Name, StrictModel


def _match_without_echo(pattern: str, message: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)  # omits `text`, which may be secret
        return text

    return AfterValidator(validate_text)


PlainText = Annotated[str, _match_without_echo(r"[^\0]{0,8000}", "A value takes at most 8,000 characters, and no NUL.")]
AsciiText = Annotated[
    str, _match_without_echo(r"[ -~]{0,8000}", "A value takes at most 8,000 ASCII characters, on one line.")
]
HeaderName = Annotated[
    str, _match_without_echo(r"[A-Za-z0-9_-]{1,100}", "A header's name takes letters, digits, - and _.")
]
VariableName = Annotated[
    str, _match_without_echo(r"[A-Za-z_][A-Za-z0-9_]{0,199}", "A variable's name takes letters, digits and _.")
]

OAUTH_FIELDS = {"oauth_scopes", "oauth_client_id", "oauth_client_secret"}
EDITABLE_FIELDS_BY_KIND = {
    Server.Kind.HTTP: {"address", "public_location", "headers", "credential", "timeout_seconds", "member_auth"},
    Server.Kind.REMOTE: {
        "address",
        "public_location",
        "headers",
        "timeout_seconds",
        "member_auth",
        "sessions",
        *OAUTH_FIELDS,
    },
    Server.Kind.LOCAL: {"command", "public_location", "cwd", "env", "timeout_seconds", "sessions"},
    Server.Kind.BUILT_IN: set(),
    Server.Kind.CLIENT: set(),
}
CLEARED_SECRETS: dict[str, Any] = {"headers": {}, "env": {}, "credential": "", "oauth_client": None, "as_written": []}


class ServerUpdate(StrictModel):
    """Omitted fields keep their values, except that a new `address` or `command` clears the stored secrets."""

    address: Annotated[
        str, _match_without_echo(r"[^\0- ]{0,2000}", "An address takes at most 2,000 characters, and no spaces.")
    ] = ""
    command: Annotated[list[PlainText], Field(max_length=200)] = []
    public_location: bool = Field(False, description="The address or command holds no secret, so all of it is shown.")
    cwd: Annotated[str, _match_without_echo(r"(/[^\0]{0,999})?", "The working directory must be an absolute path.")] = (
        ""
    )
    headers: Annotated[dict[HeaderName, AsciiText], Field(max_length=50)] = {}
    env: Annotated[dict[VariableName, PlainText], Field(max_length=200)] = {}
    credential: AsciiText = ""
    timeout_seconds: Annotated[float, Field(ge=1, le=3600)] = 30
    member_auth: Literal["", "oauth", "token"] = ""
    sessions: Literal["per_member", "shared"] = "per_member"
    oauth_scopes: Annotated[
        str, _match_without_echo(r"[ !#-\[\]-~]{0,2000}", "A scope takes ASCII characters, and no quotes.")
    ] = ""
    oauth_client_id: AsciiText = ""
    oauth_client_secret: AsciiText = ""


class ServerCreate(ServerUpdate):
    code: Name
    client: ClientName | None = Field(None, description="Instead of an address: the client that executes its tools.")


def get_servers_with_counts(org: Organization) -> QuerySet[Server]:
    """Return the servers of `org`, annotated with `tool_count` and `pending_change_count`."""

    def build_count(rows: QuerySet[Any], condition: Q | None = None) -> Coalesce:
        server_rows = rows.filter(server=OuterRef("pk")).values("server")
        return Coalesce(Subquery(server_rows.annotate(count=Count("pk", filter=condition)).values("count")), 0)

    tools, changes = build_count(Tool.objects.all(), Q(active=True)), build_count(ToolChange.objects.all())
    return Server.objects.filter(org=org).annotate(tool_count=tools, pending_change_count=changes)


def is_host_operator(by: Member | None) -> bool:
    """Return whether `by` is a superuser, or None, which denotes the command line."""
    return by is None or by.is_host_operator


def add_server(org: Organization, definition: ServerCreate, *, by: Member) -> Server:
    """Add a reachable MCP server, or a command that awaits the host operator. Its tools become pending changes."""
    if definition.client:
        return _add_client_server(org, definition, by)
    if bool(definition.address) == bool(definition.command):
        raise UserFacingError(
            "Give the server's address or its command, and not both.", code="address_or_command_required"
        )
    _check_code_available(org, definition.code)
    server = Server(org=org, code=definition.code, kind=Server.Kind.LOCAL if definition.command else Server.Kind.REMOTE)
    for name, value in _build_field_values(server, definition, by).items():
        setattr(server, name, value)
    try:
        listing = None if server.awaits_operator else run_coroutine(contact_server(server))
    except UnauthorizedError as error:
        raise UserFacingError(
            f"{error}. Give it a header, or let each member sign in to it.", code=error.code
        ) from error
    with org.change_atomically():
        _check_code_available(org, definition.code)
        server.save()
        record_event(
            "server.added", subject=server, by=by, location=server.displayed_location, allowed=server.host_approved
        )
        if listing:
            save_listing(server, listing, by=by)
    return server


def update_server(server: Server, settings: ServerUpdate, *, by: Member) -> None:
    previous_key, previous_auth = server.connection_key, (server.address, server.member_auth)
    values = _build_field_values(server, settings, by)  # may use the network, so it precedes the transaction
    with server.org.change_atomically():
        if Server.objects.get(pk=server.pk).connection_key != previous_key:
            raise ConflictError(
                f"The server {server.code} was changed concurrently. Reload it and try again.", code="server_changed"
            )
        if update_and_record("server.changed", server, by=by, **values):
            if (server.address, server.member_auth) != previous_auth:
                Credential.objects.filter(server=server).delete()
            Server.objects.filter(pk=server.pk).update(next_check_at=timezone.now())
    del server.connection_key
    if server.connection_key != previous_key:
        run_coroutine(close_server_connections(server.pk))


def set_server_active(server: Server, active: bool, *, by: Member) -> None:
    with server.org.change_atomically():
        update_and_record("server.activated" if active else "server.deactivated", server, by=by, active=active)
    if not active:
        run_coroutine(close_server_connections(server.pk))


def allow_server(server: Server, *, by: Member | None, seen: str | None = None) -> None:
    """Allow a command or a private address. `seen` is the `Server.fingerprint` that the operator reviewed."""
    if not is_host_operator(by):
        raise ForbiddenError(f"Only the host's operator can allow {server.code}.", code="host_operator_required")
    with server.org.change_atomically():
        server.refresh_from_db()
        if seen is not None and seen != server.fingerprint:
            raise ConflictError(
                f"{server.code} was changed after you loaded it. Reload it and review it again.",
                code="server_fingerprint_mismatch",
            )
        command = [resolve_program(server.command[0]), *server.command[1:]] if server.command else []
        update_and_record(
            "server.allowed", server, by=by, host_approved=True, command=command, overridden=server.overridden
        )
    vars(server).pop("connection_key", None)


def create_server_agent(server: Server, *, by: Member) -> Agent:
    """Create and enable an agent that claims all tools of `server` and holds its writes, and opt `by` into it."""
    with server.org.change_atomically():
        codes = server.tools.filter(active=True).values_list("code", flat=True)
        globs = sorted({f"{code.partition('.')[0]}.*" if "." in code else code for code in codes})
        if not globs:
            raise UserFacingError(
                f"{server.code} has no accepted tools yet, so an agent would have nothing to call.",
                code="server_has_no_tools",
            )
        definition = AgentDefinition(
            code=f"{server.code}.assistant",
            name=f"{server.code} assistant",
            description=f"Uses the tools of {server.code}. Its writes wait for approval.",
            tool_codes=globs,
            expose_to_mcp=True,
        )
        agent = create_agent(server.org, definition, by=by)
        enable_agent(agent, globs, by=by)
        opt_in(by, agent, by=by)
    return agent


def _add_client_server(org: Organization, definition: ServerCreate, by: Member) -> Server:
    server = Server(org=org, code=definition.code, kind=Server.Kind.CLIENT, client=definition.client or "")
    _build_field_values(server, definition, by)  # raises for any other field
    with org.change_atomically():
        _check_code_available(org, server.code)
        server.save()
        record_event("server.added", subject=server, by=by, client=server.client)
        record_tool_changes(server, build_tool_definitions(server.code, server.client), {}, by=by)
    return server


def _check_code_available(org: Organization, code: str) -> None:
    if code == "countersign" or Server.objects.filter(org=org, code=code).exists():
        raise ConflictError(f"There is already a server {code}. Pick another code.", code="server_code_taken")
    if conflicting_tool := Tool.objects.filter(org=org, code__startswith=f"{code}.").select_related("server").first():
        raise ConflictError(
            f"Tool codes that start with {code} belong to the server {conflicting_tool.server}. Pick another code.",
            code="tool_prefix_taken",
        )


def _build_field_values(server: Server, settings: ServerUpdate, by: Member) -> dict[str, Any]:
    """Return the `Server` field values for `settings`, with derived ones such as `host_approved`."""
    values = settings.model_dump(exclude_unset=True, include=set(ServerUpdate.model_fields))
    if unsupported_fields := sorted(values.keys() - EDITABLE_FIELDS_BY_KIND[Server.Kind(server.kind)]):
        raise UserFacingError(
            f"{', '.join(unsupported_fields)} cannot be set on this kind of server ({server.get_kind_display()}).",
            code="field_not_supported",
        )
    if server.kind == Server.Kind.HTTP and settings.member_auth == "oauth":
        raise UserFacingError(
            "Members can sign in only to a remote MCP server. For an HTTP app they can paste a token.",
            code="oauth_not_supported",
        )
    if settings.public_location and not server.public_location:  # otherwise any admin could reveal a stored key
        check_not_redacted([values.get("address", server.displayed_address)])
        check_not_redacted(values.get("command", server.displayed_command))
    for name, displayed_value in (("address", server.displayed_address), ("command", server.displayed_command)):
        if values.get(name, displayed_value) in (displayed_value, getattr(server, name)):
            values.pop(name, None)
        else:
            parts = values[name] if name == "command" else [values[name]]
            check_not_redacted(parts)
            if any("${" in part and part in server.as_written for part in parts):
                raise UserFacingError(
                    "${NAME} is expanded on the command line only. Replace it with its value.",
                    code="variable_not_expanded",
                )
            values = CLEARED_SECRETS | {"public_location": False} | values
    values |= (_build_command_values if server.kind == Server.Kind.LOCAL else _build_address_values)(server, values, by)
    client_id, secret = values.pop("oauth_client_id", None), values.pop("oauth_client_secret", None)
    stored_client = values.get("oauth_client", server.oauth_client) or {}
    if client_id == "" and not secret:
        values["oauth_client"] = None
    elif secret or (client_id and client_id != stored_client.get("client_id")):
        if not (client_id := client_id or stored_client.get("client_id")):
            raise UserFacingError("Give the OAuth client's ID with its secret.", code="oauth_client_id_required")
        address = values.get("address", server.address)
        probe = Server(
            code=server.code, address=address, host_approved=values.get("host_approved", server.host_approved)
        )
        client = {"client_id": client_id, "client_secret": secret or None}
        values["oauth_client"] = client | {"address": address, "issuer": run_coroutine(discover_issuer(probe))}
    return values


def _build_command_values(server: Server, values: dict[str, Any], by: Member) -> dict[str, Any]:
    """Recompute `host_approved` if `command`, `cwd` or `env` changes: each affects what the process does."""
    if all(values.get(name, getattr(server, name)) == getattr(server, name) for name in ("command", "cwd", "env")):
        return {}
    command = values.get("command", server.command)
    if not command or not command[0]:
        raise UserFacingError("The command is empty.", code="command_empty")
    if is_host_operator(by) and (server.host_approved or server.pk is None):
        return {"host_approved": True, "command": [resolve_program(command[0]), *command[1:]]}
    return {"host_approved": False}


def _build_address_values(server: Server, values: dict[str, Any], by: Member) -> dict[str, Any]:
    if (address := values.get("address", server.address)) == server.address:
        return {}
    origin = parse_origin(address)
    if server.kind == Server.Kind.HTTP:
        check_base_url(address)
    if server.host_approved and server.address and origin == parse_origin(server.address):
        return {}
    # A public host name is not approved, because its owner could later resolve it to a private address.
    return {"host_approved": is_host_operator(by) and resolves_to_private_address(address)}
