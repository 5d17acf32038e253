"""Reading one entry under `servers` in an organization's file."""

from pathlib import PurePath
from typing import Any

from catalog.clients.connections import UnreachableError, resolve_program
from catalog.coding_agents import build_tool_definitions
from catalog.locations import check_not_redacted
from catalog.models import Server
from core.documents import Document
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from provisioning.importers.sources import FileSource, get_display_values, read_document
from provisioning.merge import changes_location
from provisioning.organization_file import ServerEntry
from provisioning.publications import Publication, Publisher, read_manifest, read_mcp_server, read_openapi


def read_server_entry(
    publisher: Publisher, document: Document, index: int, entry: ServerEntry, file_source: FileSource
) -> Publication:
    with document.locate_errors("servers", index):
        existing = publisher.find_server(entry.code)
        if existing and existing.kind == Server.Kind.BUILT_IN:
            raise ForbiddenError(
                f"{entry.code} is built into Countersign, so a file cannot declare it", code="built_in_server"
            )
        if existing and existing.client != (entry.client or ""):
            raise ConflictError(
                f"the client of {entry.code} cannot be changed, added or removed. Declare a server with another code",
                code="client_changed",
            )
        if entry.client:
            return _build_client_publication(entry, entry.client, existing)
        values: dict[str, Any] = {"timeout_seconds": entry.timeout.total_seconds(), "active": entry.active}
        if entry.command:
            values |= _build_command_values(publisher, entry, file_source, existing)
        elif address := entry.address or entry.url:
            (address,), values["as_written"] = _resolve_location(entry, [address], file_source, existing)
            values |= publisher.build_address_values(entry.code, address)
        if entry.public_location:
            values["public_location"] = True
        if not entry.host_approved and "host_approved" in values:
            values["host_approved"] = bool(
                existing and existing.host_approved and not changes_location(existing, values)
            )
        unmoved_server = existing if existing and not changes_location(existing, values) else None
        secrets, missing = _resolve_secrets(entry, file_source, unmoved_server)
        values |= secrets | ({"member_auth": entry.member_auth} if entry.member_auth else {})
        if "sessions" in entry.model_fields_set:
            values["sessions"] = entry.sessions
        if entry.command and not publisher.is_operator:
            _check_command_unchanged(unmoved_server, values)
        publication = _build_publication(publisher, document, index, entry, file_source, values)
    publication.notes.extend(
        f"{entry.code} has no {name} yet. Give it in the file, or on its page." for name in missing
    )
    return publication


def _build_client_publication(entry: ServerEntry, client: str, existing: Server | None) -> Publication:
    """A server that has accepted tools keeps them, as an MCP server does."""
    values = {"kind": Server.Kind.CLIENT.value, "client": client, "active": entry.active}
    has_tools = existing and (existing.tools.filter(active=True) if not existing.active else existing.tools).exists()
    tools = None if has_tools or client == Server.Client.PYTHON else build_tool_definitions(entry.code, client)
    return Publication(entry.code, values, tools)


def _build_publication(
    publisher: Publisher,
    document: Document,
    index: int,
    entry: ServerEntry,
    file_source: FileSource,
    values: dict[str, Any],
) -> Publication:
    if path_or_content := entry.manifest or entry.openapi:
        if isinstance(path_or_content, str):
            path = file_source.expand_variables(path_or_content)
            publisher.progress(f"Reading {file_source.get_display_name(path)}")
            app_document, file_source = read_document(file_source, path), file_source.get_sibling_source(path)
        else:
            app_document = document.create_subdocument(
                path_or_content, "servers", index, "manifest" if entry.manifest else "openapi"
            )
        if entry.manifest:
            return read_manifest(publisher, app_document, file_source, entry.code, values)
        return read_openapi(publisher, app_document, entry.code, values)
    values["kind"] = (Server.Kind.LOCAL if entry.command else Server.Kind.REMOTE).value
    try:
        return read_mcp_server(publisher, entry.code, values)
    except UnreachableError as error:
        if entry.command:
            raise
        # The rest of the file may revoke something, which must not wait for this server.
        return Publication(entry.code, values, {}, [f"{error} It is saved without tools: apply again once it is up."])


def _build_command_values(
    publisher: Publisher, entry: ServerEntry, file_source: FileSource, existing: Server | None
) -> dict[str, Any]:
    program, *raw_values = entry.command or [""]
    args, as_written = _resolve_location(entry, raw_values, file_source, existing)
    cwd = entry.cwd or ""
    if entry.host_approved:
        program, cwd = (
            file_source.resolve_program(file_source.expand_variables(program)),
            file_source.resolve_directory(file_source.expand_variables(cwd or ".")),
        )
    if existing and existing.command and program in (existing.command[0], PurePath(existing.command[0]).name):
        program, cwd = existing.command[0], cwd or existing.cwd  # an upload names the stored program by its base name
    elif publisher.is_operator and entry.host_approved:
        program = resolve_program(program)
    location = {"command": [program, *args], "as_written": as_written, "cwd": cwd, "address": ""}
    return {"kind": Server.Kind.LOCAL.value, **location, "host_approved": True}


def _resolve_location(
    entry: ServerEntry, raw_values: list[str], file_source: FileSource, existing: Server | None
) -> tuple[list[str], list[str]]:
    """Return the values and the `as_written` of `raw_values`, which is one address or a command's arguments.

    If `raw_values` equals the export of `existing`, `existing` supplies the values that the file lacks.
    """
    as_written = get_display_values(raw_values, is_address=not entry.command, is_public=entry.public_location)
    if existing is None or raw_values != (
        existing.displayed_command[1:] if entry.command else [existing.displayed_address]
    ):
        check_not_redacted(raw_values)
        return [file_source.expand_variables(value) for value in raw_values], as_written
    stored = existing.command[1:] if entry.command else [existing.address]
    if entry.public_location and not existing.public_location:
        check_not_redacted(raw_values)  # or a file could reveal a stored key
    if not entry.host_approved or raw_values == stored:
        return (
            stored,
            existing.as_written,
        )  # an admin may have typed ${NAME}, which must not read the host's environment
    try:
        check_not_redacted(raw_values)
        return [file_source.expand_variables(value) for value in raw_values], as_written
    except UserFacingError:
        if existing.awaits_operator:  # this file would allow arguments that the operator has not seen
            raise
        return stored, existing.as_written


def _check_command_unchanged(unmoved_server: Server | None, values: dict[str, Any]) -> None:
    if not (unmoved_server and unmoved_server.env == values.get("env", {})):
        raise ForbiddenError(
            "only the host's operator can register a local command, or change one or its env",
            code="host_operator_required",
        )


def _resolve_secrets(
    entry: ServerEntry, file_source: FileSource, unmoved_server: Server | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the secret values of `entry`, and the names of null secrets that have no stored value."""
    values: dict[str, Any] = {}
    missing = []
    for field in sorted(entry.model_fields_set & {"headers", "env"}):
        stored, values[field] = getattr(unmoved_server, field, {}), {}
        for name, value in getattr(entry, field).items():
            if value is None and name not in stored:
                missing.append(name)
            else:
                values[field][name] = stored[name] if value is None else file_source.expand_variables(value)
    if "credential" in entry.model_fields_set:
        stored_credential = unmoved_server.credential if unmoved_server else ""
        values["credential"] = (
            stored_credential if entry.credential is None else file_source.expand_variables(entry.credential)
        )
        missing += [] if values["credential"] else ["credential"]
    return values, missing
