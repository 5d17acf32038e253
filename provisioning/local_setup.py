"""`init`: importing the servers of a client's mcp.json behind approvals, for a single user."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.conf import settings

from accounts.actions.members import add_member
from accounts.actions.organizations import FOUNDER_ROLES
from accounts.actions.tokens import issue_token
from accounts.models import Member, Organization, TokenScope, User
from catalog.actions.agents import create_agent, update_agent
from catalog.actions.grants import enable_agent, opt_in
from catalog.definitions import AgentDefinition
from catalog.models import Agent, CommitMode, Server
from core.documents import Document
from core.exceptions import UserFacingError
from provisioning.importers.client_config import ImportedServers, get_config_entries
from provisioning.importers.file_kinds import find_client_entries_path
from provisioning.loader import record_changes, save_publication
from provisioning.merge import changes_location, merge_values
from provisioning.plan import ChangeSet
from provisioning.publications import Publication, Publisher, read_mcp_server
from provisioning.publish import add_imported_server

AGENT_CODE = "assistant"
CONFIG_ENTRY_NAME = "countersign"


@dataclass(frozen=True)
class LocalSetupResult:
    changes: ChangeSet
    member: Member
    configuration: dict[str, Any]  # the new content of the client's file


def get_default_org_slug() -> str:
    slugs = list(Organization.objects.values_list("slug", flat=True)[:2])
    if len(slugs) > 1:
        raise UserFacingError("There are several organizations. Name one with --org.", code="organization_required")
    return slugs[0] if slugs else "personal"


def get_host_operator_email() -> str | None:
    return User.objects.filter(is_superuser=True).order_by("pk").values_list("email", flat=True).first()


def set_up_local_servers(
    document: Document, imported_servers: ImportedServers, *, org: str, email: str, progress: Callable[[str], object]
) -> LocalSetupResult:
    publisher = Publisher(org, progress=progress)
    publications, notes = [], list(imported_servers.notes)
    for code, values in imported_servers.values.items():
        try:
            publications.append(_list_server_tools(publisher, code, values))
        except UserFacingError as error:
            notes.append(f"Left out {imported_servers.names[code]}: {error}")
    if not publications:
        raise UserFacingError(
            "\n".join([f"No entry of {document.name} could be imported, so nothing was changed.", *notes]),
            code="nothing_imported",
        )
    with record_changes(publisher) as changes:
        changes.notes += notes
        for publication in publications:
            add_imported_server(changes, publication.code, publication.server)
            server = Server.objects.get(org=changes.org, code=publication.code)
            # The server may be inactive, pending review.
            changes.update_row(
                server, merge_values(server, {}, publication.server | {"active": True}, edited_fields=())
            )
            save_publication(changes, server, publication)
        member = add_member(changes.org, User.objects.get_or_create_by_email(email), FOUNDER_ROLES, by=None)
        _grant_tools(member, [f"{publication.code}.*" for publication in publications])
        token = issue_token(member, TokenScope.MCP, label=f"From {document.name}"[-100:], by=None)
    return LocalSetupResult(
        changes,
        member,
        _build_client_config(
            document, {imported_servers.names[publication.code] for publication in publications}, token
        ),
    )


def _list_server_tools(publisher: Publisher, code: str, values: dict[str, Any]) -> Publication:
    existing = publisher.find_server(code)
    if code == CONFIG_ENTRY_NAME:
        raise UserFacingError("it is Countersign itself.", code="self_reference")
    if existing and changes_location(existing, values):
        raise UserFacingError("another server has that code. Rename the entry.", code="server_code_taken")
    if values.get("member_auth"):
        raise UserFacingError(
            "it needs you to sign in. Add it on the Servers page, and connect there.", code="sign_in_required"
        )
    return read_mcp_server(publisher, code, values | {"host_approved": True})


def _grant_tools(member: Member, patterns: list[str]) -> None:
    agent = Agent.objects.filter(org=member.org, code=AGENT_CODE).first()
    if agent is None:
        definition = AgentDefinition(code=AGENT_CODE, name="Assistant", tool_codes=patterns, expose_to_mcp=True)
        agent = create_agent(member.org, definition, by=None)
    elif agent.source or agent.commit_mode != CommitMode.HITL:
        raise UserFacingError(
            f"{member.org.slug} has an agent called {AGENT_CODE} that `init` did not make. Use another --org.",
            code="agent_code_taken",
        )
    else:
        update_agent(agent, {"tool_codes": list(dict.fromkeys([*agent.tool_codes, *patterns]))}, by=None)
    enable_agent(agent, agent.tool_codes, by=None)
    opt_in(member, agent, by=None)


def _build_client_config(document: Document, imported_names: set[str], token: str) -> dict[str, Any]:
    """Return the client's configuration with one Countersign entry in place of `imported_names`."""
    entry = {"type": "http", "url": f"{settings.URL}/mcp", "headers": {"Authorization": f"Bearer {token}"}}
    remaining_entries = {
        name: value for name, value in get_config_entries(document).items() if name not in imported_names
    }
    configuration = remaining_entries | {CONFIG_ENTRY_NAME: entry}
    for key in reversed(find_client_entries_path(document.data) or ()):
        configuration = {key: configuration}
    return configuration
