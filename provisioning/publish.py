"""Publishing one file: a manifest, an OpenAPI document, an mcp.json or a skill folder."""

from typing import Any

from catalog.models import Server
from core.documents import Document
from core.exceptions import UserFacingError
from provisioning.drift import record_edit
from provisioning.importers.client_config import read_client_config
from provisioning.importers.file_kinds import PUBLISHABLE_KINDS, FileKind, require_file_kind
from provisioning.importers.skill import read_skill
from provisioning.importers.sources import FileSource, read_document
from provisioning.loader import record_changes, save_publication, save_standing_agents
from provisioning.merge import changes_location, merge_values
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet
from provisioning.publications import (
    Publisher,
    get_suggested_server_code,
    read_manifest,
    read_openapi,
    validate_server_code,
)
from provisioning.standing_agents import sync_standing_agent


def publish_file(
    publisher: Publisher, file_source: FileSource, name: str, *, server: str = "", address: str = ""
) -> ChangeSet:
    """Publish the file `name`. `server` overrides its suggested server code. A new server needs `address`."""
    publisher.progress(f"Reading {file_source.get_display_name(name)}")
    server, address = server.strip(), address.strip()
    document = None if name.lower().endswith(".md") else read_document(file_source, name)
    kind = require_file_kind(document, *PUBLISHABLE_KINDS) if document else FileKind.SKILL
    if document and kind != FileKind.CLIENT:
        code = validate_server_code(server or get_suggested_server_code(document, kind), document)
        return _publish_app(publisher, document, kind, file_source.get_sibling_source(name), code, address)
    if server or address:
        raise UserFacingError(
            f"{file_source.get_display_name(name)} is {kind}, which takes neither a server's code nor an address.",
            code="server_options_not_allowed",
        )
    if document:
        return _publish_client_config(publisher, document, file_source.get_sibling_source(name))
    skill = read_skill(file_source, name)
    with record_changes(publisher) as changes:
        changes.notes += skill.notes
        sync_standing_agent(changes, skill.document, skill.definition, f"skill:{skill.definition.code}")
    return changes


def _publish_app(
    publisher: Publisher, document: Document, kind: FileKind, file_source: FileSource, code: str, address: str
) -> ChangeSet:
    existing = publisher.find_server(code)
    if existing and existing.kind != Server.Kind.HTTP:
        raise UserFacingError(
            f"The code {code} is taken by a server of another kind. Give this one another (--server).",
            code="server_code_taken",
        )
    values = {"address": existing.address, "host_approved": existing.host_approved} if existing else {}
    if address:
        values = publisher.build_address_values(code, address)
    if kind == FileKind.MANIFEST:
        publication = read_manifest(publisher, document, file_source, code, values)
    else:
        publication = read_openapi(publisher, document, code, values)
    with record_changes(publisher) as changes:
        save_publication(changes, _save_app(changes, code, publication.server, publication.source), publication)
        save_standing_agents(changes, publication)
    return changes


def _save_app(changes: ChangeSet, code: str, values: dict[str, Any], source: str) -> Server:
    queryset = Server.objects.filter(org=changes.org, code=code)
    server = queryset.first()
    if server is None:
        return changes.sync_rows(queryset, lambda row: row.code, {code: {"code": code, **values}}, source)[code]
    if changes_location(server, values):
        if server.headers or server.credential:
            changes.notes.append(f"The secrets of {code} do not follow it to its new address. Give them again.")
        queryset.filter(source=ORGANIZATION_FILE_SOURCE).update(overridden=True)
        server.refresh_from_db(fields=["overridden"])
    changes.update_row(server, merge_values(server, {}, values, edited_fields=()))
    record_edit(server, values.keys())
    if not server.active:
        changes.notes.append(f"{code} is deactivated, and stays so until an admin activates it.")
    return server


def _publish_client_config(publisher: Publisher, document: Document, file_source: FileSource) -> ChangeSet:
    """Add each entry as a server pending review: by the host's operator for a command, else by an admin."""
    imported = read_client_config(document, file_source)
    if not imported.values and not imported.notes:
        raise UserFacingError(f"{document.name} lists no servers.", code="no_servers")
    with record_changes(publisher) as changes:
        changes.notes += imported.notes
        for code, values in imported.values.items():
            if add_imported_server(changes, code, values | {"active": "command" in values}):
                condition = "the host's operator allows it" if "command" in values else "an admin activates it"
                changes.notes.append(f"{code} waits for review. Nothing reaches it until {condition}, on its page.")
    return changes


def add_imported_server(changes: ChangeSet, code: str, values: dict[str, Any]) -> bool:
    """Create a server that no file manages. Return False, changing nothing, if `code` exists."""
    if existing := Server.objects.filter(org=changes.org, code=code).first():
        if changes_location(existing, values):
            changes.notes.append(f"Left out {code}: another server has that code. Rename the entry.")
        return False
    changes.add_change("added", Server.objects.create(org=changes.org, code=code, **values), values)
    return True
