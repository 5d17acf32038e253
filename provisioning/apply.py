"""Applying an organization file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.db.models import QuerySet

from accounts.models import Member, Organization, Role, User
from calls.windows.replay import backfill_windows
from catalog.actions.tools import load_context_tools
from catalog.metadata_validation import validate_file_metadata
from catalog.models import Agent, OrgGrant, Permission, Server, Tool, UserGrant
from catalog.profiles import build_profile_values, get_profile
from core.documents import Document
from core.exceptions import ForbiddenError, UserFacingError
from core.validation import suggest_closest_match
from policies.models import Rule
from policies.rule_validation import validate_rule
from provisioning.auto_approvals import save_auto_approvals
from provisioning.external_schedules import sync_external_schedules
from provisioning.importers.file_kinds import FileKind, require_file_kind
from provisioning.importers.sources import DiskSource, FileSource, read_document
from provisioning.loader import record_changes, save_agents, save_publication, save_standing_agents
from provisioning.notification_entries import save_channels, save_escalation
from provisioning.offboarding import track_access_changes
from provisioning.organization_file import MemberEntry, OrganizationFile, ServiceAccountEntry
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet
from provisioning.policy_tests import apply_policy_tests
from provisioning.publications import Publication, Publisher
from provisioning.server_entries import read_server_entry
from provisioning.standing_agents import sync_standing_agents


def apply_file(path: Path, **options: Any) -> ChangeSet:
    """Apply the file at `path` as the host's operator. `options` are passed to `Publisher`."""
    return apply_from_source(DiskSource(path.parent), path.name, **options)


def apply_from_source(file_source: FileSource, name: str, *, by: Member | None = None, **options: Any) -> ChangeSet:
    document = read_document(file_source, name)
    require_file_kind(document, FileKind.ORGANIZATION)
    file = document.parse(OrganizationFile)
    if by and by.org.slug != file.org:
        raise ForbiddenError(
            f"{document.name} is the file of {file.org}, and you are working in {by.org.slug}.",
            code="organization_mismatch",
        )
    publisher = Publisher(file.org, by, **options)
    publications = [
        read_server_entry(publisher, document, index, definition, file_source.get_sibling_source(name))
        for index, definition in enumerate(file.servers)
    ]
    with record_changes(publisher, new_name=file.name) as changes:
        org = changes.org
        changes.sync_overrides(Organization.objects.all(), {org.pk: file.to_field_values()})
        publications += _save_servers(changes, publications)
        _save_catalog_overrides(changes, document, file)
        save_agents(changes, file.agents, ORGANIZATION_FILE_SOURCE)
        agents = {agent.code: agent for agent in Agent.objects.filter(org=org)}
        _save_grants(changes, document, file, agents)
        # Standing agents are saved in this block, because the file may move them off a service account that it drops.
        with track_access_changes(org, by=by) as impacts:
            _save_members(changes, document, file, agents)
            _save_rules(changes, document, file)
            # Start a new revision, so that policies and standing agents are validated against the changes above.
            with org.change_atomically():
                save_channels(changes, document, file.channels, file_source, is_operator=publisher.is_operator)
                save_escalation(changes, document, file.escalation)
                save_auto_approvals(changes, document, file.auto_approvals)
                for publication in publications:
                    save_standing_agents(changes, publication)
                sync_standing_agents(
                    changes, document, ("standing_agents",), file.standing_agents, ORGANIZATION_FILE_SOURCE
                )
        sync_external_schedules(changes, document, file.external_schedules)
        apply_policy_tests(changes, document, file.policy_tests)
        for member, impact in impacts.items():
            if summary := impact.summarize():
                changes.notes.append(f"The access of {member} changes, with {summary}.")
    return changes


def _save_servers(changes: ChangeSet, publications: list[Publication]) -> list[Publication]:
    """Save the servers and their catalogs. Return an empty publication for each server that the file dropped."""
    declared_servers = {
        publication.code: {"code": publication.code, **publication.server} for publication in publications
    }
    servers = changes.sync_rows(
        Server.objects.all(), lambda server: server.code, declared_servers, ORGANIZATION_FILE_SOURCE
    )
    dropped_servers = (
        Server.objects.filter(org=changes.org, source=ORGANIZATION_FILE_SOURCE, active=False)
        .exclude(code__in=declared_servers)
        .order_by("code")
    )
    servers |= {server.code: server for server in dropped_servers}
    empty_publications = [Publication(server.code, {}, {}) for server in dropped_servers]
    for publication in (*empty_publications, *publications):
        save_publication(changes, servers[publication.code], publication)
    return empty_publications


def _save_catalog_overrides(changes: ChangeSet, document: Document, file: OrganizationFile) -> None:
    tools, permissions = Tool.objects.filter(org=changes.org), Permission.objects.filter(org=changes.org)
    overrides = _build_profile_overrides(changes, document, file)
    tool_ids = _get_primary_keys(document, "tools", file.tools, tools)
    for pk, entry in zip(tool_ids, file.tools, strict=True):
        override_values = {
            "override_side_effects": entry.side_effects,
            "override_retry": entry.approval_retry and entry.approval_retry.model_dump(exclude_none=True),
            "override_metadata": entry.to_layer(),
        }
        overrides.setdefault(pk, {}).update({name: value for name, value in override_values.items() if value})
    changes.sync_overrides(tools, overrides)
    _validate_tool_metadata(changes, document, file, tool_ids)
    permission_entries = zip(
        _get_primary_keys(document, "permissions", file.permissions, permissions), file.permissions, strict=True
    )
    changes.sync_overrides(permissions, {pk: {"added_roles": entry.roles} for pk, entry in permission_entries})


def _build_profile_overrides(changes: ChangeSet, document: Document, file: OrganizationFile) -> dict[int, Any]:
    """Return the field values that the servers' `profile` keys set, by tool ID."""
    overrides: dict[int, Any] = {}
    for index, entry in enumerate(file.servers):
        if not entry.profile:
            continue
        tools = {tool.code: tool for tool in Tool.objects.filter(org=changes.org, server__code=entry.code, active=True)}
        with document.locate_errors("servers", index, "profile"):
            get_profile(entry.profile)
            if not tools:
                changes.notes.append(f"{entry.code} has no tools yet. Apply again when it has, to accept its profile.")
                continue
            values = build_profile_values(entry.profile, entry.code, list(tools.values()))
        overrides |= {tools[code].pk: tool_values for code, tool_values in values.items()}
    return overrides


def _validate_tool_metadata(
    changes: ChangeSet, document: Document, file: OrganizationFile, tool_ids: list[int]
) -> None:
    """Runs after saving, because one entry can make the context tool of another a read."""
    entries = {index: entry for index, entry in enumerate(file.tools) if entry.to_layer()}
    tools = Tool.objects.select_related("server").in_bulk([tool_ids[index] for index in entries])
    context_tools = load_context_tools(changes.org, entries.values())
    for index, entry in entries.items():
        tool = tools[tool_ids[index]]
        if tool.server.kind == Server.Kind.BUILT_IN:
            cause = f"{tool.code} is built in, so it cannot be overridden."
            raise UserFacingError(document.format_error(("tools", index, "code"), cause), code="tool_built_in")
        validate_file_metadata(tool, entry, context_tools, document, ("tools", index))


def _get_primary_keys(document: Document, section: str, entries: list[Any], rows: QuerySet[Any]) -> list[int]:
    """Return, for each of `entries`, the primary key of the row in `rows` that has its code."""
    ids_by_code = dict(rows.values_list("code", "pk")) if entries else {}
    for index, entry in enumerate(entries):
        if entry.code not in ids_by_code:
            suggestion = suggest_closest_match(entry.code, ids_by_code)
            cause = f"there is no {rows.model._meta.verbose_name} {entry.code}.{suggestion}"
            raise UserFacingError(document.format_error((section, index, "code"), cause), code="code_not_found")
    return [ids_by_code[entry.code] for entry in entries]


def _get_agent(agents: Mapping[str, Agent], code: str) -> Agent:
    """Return the agent `code`. One that was deactivated in the console is accepted, and reported as drift."""
    agent = agents.get(code)
    if agent is None or not (agent.active or agent.overridden or not agent.source):
        suggestion = suggest_closest_match(code, (name for name, row in agents.items() if row.active))
        raise UserFacingError(
            f"there is no agent {code}.{suggestion}",
            code="agent_not_found",
        )
    return agent


def _save_grants(changes: ChangeSet, document: Document, file: OrganizationFile, agents: Mapping[str, Agent]) -> None:
    declared_grants = {}
    for index, grant in enumerate(file.grants):
        with document.locate_errors("grants", index, "agent"):
            agent = _get_agent(agents, grant.agent)
        declared_grants[agent.pk] = {"agent": agent, "allowed_tool_codes": grant.allowed_tool_codes}
    changes.sync_rows(
        OrgGrant.objects.select_related("agent"),
        lambda grant: grant.agent_id,
        declared_grants,
        ORGANIZATION_FILE_SOURCE,
    )


def _save_members(changes: ChangeSet, document: Document, file: OrganizationFile, agents: Mapping[str, Agent]) -> None:
    entries: dict[tuple[str, int], MemberEntry | ServiceAccountEntry] = {
        **{("members", index): entry for index, entry in enumerate(file.members)},
        **{("service_accounts", index): entry for index, entry in enumerate(file.service_accounts)},
    }
    emails = [entry.name for entry in file.members]
    users = User.objects.in_bulk(emails, field_name="email")
    users |= {email: User.objects.get_or_create_by_email(email) for email in emails if email not in users}
    declared_members = {
        entry.name: {"name": entry.name, "user": users.get(entry.name), "removed": False} for entry in entries.values()
    }
    saved = changes.sync_rows(
        Member.objects.all(),
        lambda member: member.name,
        declared_members,
        ORGANIZATION_FILE_SOURCE,
        ["active", "removed"],
    )
    servers = set(Server.objects.filter(org=changes.org).values_list("code", flat=True))
    roles, grants = {}, {}
    for key_path, entry in entries.items():
        member = saved[entry.name]
        for index, role in enumerate(entry.roles):
            if role.server and role.server not in servers:
                cause = f"there is no server {role.server}.{suggest_closest_match(role.server, servers)}"
                raise UserFacingError(
                    document.format_error((*key_path, "roles", index), cause), code="server_not_found"
                )
            roles[member.pk, role.role, role.server] = {"member": member, "name": role.role, "server": role.server}
        for index, opt_in in enumerate(entry.agents):
            with document.locate_errors(*key_path, "agents", index):
                agent = _get_agent(agents, opt_in.agent)
            allowed = opt_in.allowed_tool_codes
            grants[member.pk, agent.pk] = {"member": member, "agent": agent, "allowed_tool_codes": allowed}
    changes.sync_rows(
        Role.objects.select_related("member"),
        lambda role: (role.member_id, role.name, role.server),
        roles,
        ORGANIZATION_FILE_SOURCE,
    )
    user_grants = UserGrant.objects.select_related("member", "agent")
    changes.sync_rows(user_grants, lambda grant: (grant.member_id, grant.agent_id), grants, ORGANIZATION_FILE_SOURCE)


def _save_rules(changes: ChangeSet, document: Document, file: OrganizationFile) -> None:
    tools = list(Tool.objects.filter(org=changes.org, active=True).prefetch_related("server")) if file.rules else []
    for index, definition in enumerate(file.rules):
        with document.locate_errors("rules", index):
            changes.notes += validate_rule(Rule(**definition.to_field_values()), tools)
    changes.sync_rows(
        Rule.objects.all(),
        lambda rule: rule.name,
        {rule.name: rule.to_field_values() for rule in file.rules},
        ORGANIZATION_FILE_SOURCE,
    )
    backfill_windows(changes.org)
