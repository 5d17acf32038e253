"""Reading and validating a server's catalog. All network access happens here, before the transaction opens."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

import httpx2
from django.conf import settings

from accounts.models import Member
from catalog.actions.servers import is_host_operator
from catalog.clients.connections import describe_error
from catalog.definitions import slugify_server_code
from catalog.locations import check_base_url
from catalog.models import Server
from catalog.sync import fetch_listing
from core.documents import Document, check_file_size, decode_file
from core.event_loop import run_coroutine
from core.exceptions import ForbiddenError, TooLargeError, UserFacingError
from core.http_client import create_http_client, is_public_address, parse_origin
from core.validation import validate_name
from provisioning.importers.file_kinds import FileKind, require_file_kind
from provisioning.importers.manifest import Manifest, SchemaResolver, build_manifest_tools
from provisioning.importers.openapi import OpenApiImporter
from provisioning.importers.openapi_objects import OpenApiRoot
from provisioning.importers.sources import FileSource
from provisioning.merge import SECRET_FIELDS, changes_location
from provisioning.plan import UNLISTED_SUFFIX


@dataclass(frozen=True)
class Publisher:
    """The target organization, the acting member and the options of a publish or an apply."""

    org: str
    by: Member | None = None  # None on the command line
    dry_run: bool = False
    expect: str = ""  # the digest of the diff that was shown; any other is refused
    progress: Callable[[str], object] = lambda step: None
    allowed_commands: Collection[str] = ()  # the codes of the servers whose new commands a dry run may start

    @property
    def is_operator(self) -> bool:
        return is_host_operator(self.by)

    def find_server(self, code: str) -> Server | None:
        return Server.objects.filter(org__slug=self.org, code=code).first()

    def can_start_command(self, code: str, values: dict[str, Any]) -> bool:
        """Whether the local command in `values` may start so that its tools are listed.

        A dry run starts only an allowed command, and so does the apply that is to match that dry run's digest.
        """
        if code in self.allowed_commands or not (self.dry_run or self.expect.endswith(UNLISTED_SUFFIX)):
            return True
        existing = self.find_server(code)
        if existing is None or existing.awaits_operator or changes_location(existing, values):
            return False
        return bool(existing.env == values.get("env", existing.env))

    def build_unsaved_server(self, code: str, values: dict[str, Any]) -> Server:
        """Return an unsaved `Server` with `values`, and with the stored secrets if its location is unchanged."""
        existing = self.find_server(code)
        keeps_location = existing and not changes_location(existing, values)
        return Server(
            code=code,
            **{name: getattr(existing, name) for name in (*SECRET_FIELDS, "as_written") if keeps_location} | values,
        )

    def build_address_values(self, code: str, address: str) -> dict[str, Any]:
        """Return the `Server` field values for `address`. A private address needs the host operator's approval."""
        host, _ = parse_origin(address)
        if len(address) > 2000:
            raise UserFacingError("The address is longer than 2,000 characters.", code="address_too_long")
        existing = self.find_server(code)
        is_approved = self.is_operator or bool(existing and existing.host_approved and existing.address == address)
        is_private = host == "localhost"  # the HTTP client checks other host names on each request
        with suppress(ValueError):
            is_private = not is_public_address(ip_address(host))
        if is_private and not is_approved:
            raise ForbiddenError(
                f"{host} is a private address, which only the host's operator can open.", code="private_address"
            )
        return {"address": address, "command": [], "cwd": "", "host_approved": is_approved}


@dataclass(frozen=True)
class Publication:
    """A validated, unsaved server with its tools."""

    code: str
    server: dict[str, Any]
    tools: dict[str, dict[str, Any]] | None  # None keeps the stored tools
    notes: list[str] = field(default_factory=list)
    file: dict[str, Any] | None = None  # the values of its PublishedFile
    document: Document | None = None
    manifest: Manifest | None = None
    is_unlisted: bool = False  # its command was not started, so its tools are unknown

    @property
    def source(self) -> str:
        return f"server:{self.code}"


def validate_server_code(code: str | None, document: Document) -> str:
    if not code:
        raise UserFacingError(
            f"{document.name} does not name its server. Give the server a code (--server).", code="server_code_required"
        )
    return validate_name(code, "a server")


def get_suggested_server_code(document: Document, kind: FileKind) -> str | None:
    """The server's code that a manifest or an OpenAPI document suggests."""
    if kind == FileKind.MANIFEST:
        return document.parse(Manifest).server
    return slugify_server_code(document.parse(OpenApiRoot).info.title)


def read_manifest(
    publisher: Publisher, document: Document, file_source: FileSource, code: str, server: dict[str, Any]
) -> Publication:
    require_file_kind(document, FileKind.MANIFEST)
    manifest = document.parse(Manifest)
    check_tool_count(len(manifest.spec.ai.tools))
    if "address" not in server:
        raise _build_missing_address_error(code)
    check_base_url(server["address"])
    resolver = SchemaResolver(
        manifest,
        file_source,
        lambda: run_coroutine(_fetch_openapi_document(publisher.build_unsaved_server(code, server))),
    )
    tools = build_manifest_tools(document, manifest, resolver)
    notes = [f"Skipped {block} in {document.name}: it is not for Countersign." for block in manifest.skipped_keys]
    bundled_data = document.data | {"spec": document.data["spec"] | {"schemas": resolver.used_schemas}}
    file = {"key": "manifest", "data": bundled_data}
    return Publication(code, server | {"kind": Server.Kind.HTTP.value}, tools, notes, file, document, manifest)


def read_openapi(publisher: Publisher, document: Document, code: str, server: dict[str, Any]) -> Publication:
    require_file_kind(document, FileKind.OPENAPI)
    importer = OpenApiImporter(document)
    check_tool_count(len(importer.operations))
    tools = dict(importer.build_tools(code))
    if not tools:
        raise UserFacingError(
            "\n".join([f"{document.name} has no operation that can be a tool.", *importer.skip_notes[:20]]),
            code="no_usable_operations",
        )
    if "address" not in server:
        if not importer.address.startswith(("https://", "http://")):
            raise _build_missing_address_error(code)
        # The document named this address, not the host's operator, so it has to be a public one.
        server = (
            server
            | publisher.build_address_values(code, importer.address)
            | {"host_approved": False, "public_location": True}
        )
    check_base_url(server["address"])
    file = {"key": "openapi", "data": document.data}
    return Publication(code, server | {"kind": Server.Kind.HTTP.value}, tools, importer.skip_notes, file)


def read_mcp_server(publisher: Publisher, code: str, server: dict[str, Any]) -> Publication:
    """List the tools of a new MCP server. A server that already has accepted tools keeps them."""
    existing = publisher.find_server(code)
    # A server that the file dropped and restores has only inactive tools, so it is listed again.
    if (
        existing
        and existing.is_mcp
        and (existing.tools if existing.active else existing.tools.filter(active=True)).exists()
    ):
        return Publication(code, server, None)
    if server.get("member_auth") or not server.get("active", True):
        return Publication(code, server, {}, [f"{code} has no tools until an admin syncs it, on its page."])
    if server.get("command") and not server["host_approved"]:
        return Publication(code, server, {}, [f"{code} does not start until the host's operator allows it."])
    if server.get("command") and not publisher.can_start_command(code, server):
        note = (
            f"The command of {code} was not started, because it has not been allowed yet, so its tools are not in "
            "this diff. Applying the file allows it, and the tools are listed by the next dry run or apply. "
            f"To list them now, read the command in the file and run `countersign apply` with --allow-command {code}."
        )
        return Publication(code, server, {}, [note], is_unlisted=True)
    publisher.progress(f"Listing the tools of {code}")
    listing = run_coroutine(fetch_listing(publisher.build_unsaved_server(code, server)))
    return Publication(code, server, listing.tools, [f"Set aside {reason}" for reason in listing.set_aside])


def check_tool_count(tool_count: int) -> None:
    if tool_count > settings.MAX_TOOLS:
        raise TooLargeError(
            f"That would pass the limit of {settings.MAX_TOOLS:,} tools for an organization.", code="too_many_tools"
        )


def _build_missing_address_error(code: str) -> UserFacingError:
    return UserFacingError(f"{code} needs an address (--address): where the app listens.", code="address_required")


async def _fetch_openapi_document(app: Server) -> Document:
    request_url, url = (f"{address.rstrip('/')}/openapi.json" for address in (app.address, app.displayed_address))
    content = bytearray()
    try:
        async with (
            asyncio.timeout(app.timeout_seconds),
            create_http_client(opened=app.allowed_private_address) as client,
            client.stream("GET", request_url, headers=app.headers) as response,
        ):
            if not response.is_success:
                raise UserFacingError(f"{url} answered HTTP {response.status_code}", code="openapi_fetch_failed")
            async for chunk in response.aiter_bytes():
                content += chunk
                check_file_size(url, len(content))
    except (httpx2.HTTPError, TimeoutError) as error:
        raise UserFacingError(f"{url} cannot be read: {describe_error(error)}", code="openapi_fetch_failed") from error
    return await asyncio.to_thread(lambda: Document(url, decode_file(url, bytes(content))))
