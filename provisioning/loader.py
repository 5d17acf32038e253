"""Saving publications to the catalog, in one transaction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import transaction

from accounts.actions.members import require_remaining_admin
from accounts.confirmation import format_lines, require_confirmation
from accounts.models import Organization
from catalog.codes import build_mcp_name
from catalog.definitions import AgentDefinition
from catalog.models import Agent, Permission, Server, SideEffects, Tool
from core.documents import Document
from core.exceptions import ConflictError, UserFacingError
from policies import loosening
from policies.snapshot import get_snapshot
from provisioning.advice import build_advice
from provisioning.drift import refresh_drift_findings
from provisioning.impact import find_affected_objects, find_hinted_reads
from provisioning.merge import get_field_default
from provisioning.models import PublishedFile
from provisioning.plan import ChangeSet
from provisioning.publications import Publication, Publisher, check_tool_count
from provisioning.restored_rows import review_restored_rows
from provisioning.standing_agents import sync_standing_agents
from schedules.activation import arm_organization
from schedules.findings import refresh_findings
from schedules.models import StandingAgent

# Fields that only some file kinds set. They are reset when a file of another kind defines the tool.
OPTIONAL_TOOL_FIELDS = (
    "upstream_name",
    "annotations",
    "endpoint",
    "auth",
    "output_schema",
    "requires_permissions",
    "requires_thread",
    "cache_seconds",
    "review_context",
    "declared_metadata",
    "cost_hint",
    "declared_retry",
)

ARMING_WAIT_SECONDS = 30  # how long a request waits for dry runs; the command line waits for all of them


@contextmanager
def record_changes(publisher: Publisher, *, new_name: str = "") -> Iterator[ChangeSet]:
    """Yield a `ChangeSet` inside a transaction, which is rolled back if `publisher.dry_run`.

    Standing agents are armed after the commit, because arming calls tools.
    """
    publisher.progress("Comparing with the catalog" if publisher.dry_run else "Saving")
    with transaction.atomic():
        locked_orgs = Organization.objects.select_for_update(no_key=True)
        org, created = locked_orgs.get_or_create(slug=publisher.org, defaults={"name": new_name or publisher.org})
        changes, before = ChangeSet(org, publisher.by), get_snapshot(org.pk)
        if created:
            changes.add_change("added", org, {})
        # The comparison follows below, because a dry run needs its result too.
        with org.change_atomically(check_loosening=False), require_remaining_admin(org, by=publisher.by):
            try:
                yield changes
            except UserFacingError as error:  # the file may refer to a tool of a command that was not started
                error.args = ("\n".join([str(error), *changes.unlisted_notes]),)
                raise
            review_restored_rows(changes)
        after = get_snapshot(org.pk)
        if any(change.kind == "tool" and change.verb in ("added", "restored") for change in changes.changes):
            check_tool_count(sum(tool.active for tool in after.tools.values()))
        loosenings = loosening.find_loosenings(before, after)
        changes.loosened = format_lines(loosenings)
        changes.hinted_reads = find_hinted_reads(before, after)
        changes.touched = find_affected_objects(changes.changes, before, after)
        changes.advice = build_advice(changes.changes, after)
        if publisher.expect and publisher.expect != changes.digest:
            raise ConflictError(
                "Nothing was changed, because the diff is no longer the one that was shown. Review it again.",
                code="digest_mismatch",
            )
        if not publisher.dry_run:
            require_confirmation(org, loosenings, digest=changes.digest, expected_digest=publisher.expect)
        changes.save_events()
        transaction.set_rollback(publisher.dry_run)
    if not publisher.dry_run:
        arm_organization(org.pk, publisher.progress, timeout=ARMING_WAIT_SECONDS if publisher.by else None)
        for standing_agent in StandingAgent.objects.filter(org=org, active=True, armed=False).order_by("code"):
            reason = standing_agent.unarmed_reason or "Its dry run continues in the background."
            changes.notes.append(f"{standing_agent.code} is saved and not armed. {reason}")
        refresh_findings(org)
        refresh_drift_findings(org)


def save_publication(changes: ChangeSet, server: Server, publication: Publication) -> None:
    """Save the tools, permissions and agents of `server`, and deactivate those that `publication` omits."""
    changes.notes += publication.notes
    if publication.is_unlisted:
        changes.unlisted_notes += publication.notes
    if publication.tools is not None:
        _save_tools(changes, server, publication)
    _save_permissions(changes, server, publication)
    save_agents(changes, publication.manifest.spec.ai.agents if publication.manifest else (), publication.source)
    if publication.file:
        PublishedFile.objects.update_or_create(server=server, defaults=publication.file)


def save_agents(changes: ChangeSet, agents: Sequence[AgentDefinition], source: str) -> None:
    declared_agents = {agent.code: {"code": agent.code, **agent.to_field_values()} for agent in agents}
    changes.sync_rows(Agent.objects.all(), lambda agent: agent.code, declared_agents, source)


def save_standing_agents(changes: ChangeSet, publication: Publication) -> None:
    declared = publication.manifest.spec.ai.standing_agents if publication.manifest else ()
    document = publication.document or Document(publication.code, "{}")
    sync_standing_agents(changes, document, ("spec", "ai", "standing_agents"), declared, publication.source)


def _save_tools(changes: ChangeSet, server: Server, publication: Publication) -> None:
    tools = publication.tools or {}
    existing_tools = list(Tool.objects.filter(org=changes.org).values_list("code", "mcp_name", "server__code"))
    owners = {code: code for code in Server.objects.filter(org=changes.org).values_list("code", flat=True)}
    owners |= {code.partition(".")[0].lower(): owner for code, _, owner in existing_tools}
    for segment in sorted({code.partition(".")[0].lower() for code in tools}):
        if owners.get(segment, server.code) != server.code:
            raise UserFacingError(
                f"Tool codes that start with “{segment}.” belong to the server {owners[segment]}.",
                code="tool_prefix_taken",
            )
    names = {code: name for code, name, _ in existing_tools}
    used_names, declared_tools = set(names.values()), {}
    defaults = {name: get_field_default(Tool(), name) for name in OPTIONAL_TOOL_FIELDS}
    for code, values in tools.items():
        name = names.get(code) or build_mcp_name(code, used_names)
        used_names.add(name)
        declared_tools[code] = {"code": code, "mcp_name": name, "server_id": server.pk, **defaults, **values}
    for tool in (tool for tool in server.tools.exclude(override_side_effects="") if tool.code in declared_tools):
        declared = declared_tools[tool.code]["declared_side_effects"]
        if all(
            SideEffects.is_stricter(declared, previous)
            for previous in (tool.declared_side_effects, tool.override_side_effects)
        ):
            declared_tools[tool.code]["override_side_effects"] = ""  # the override was set for milder side effects
    if tools:
        server.changes.all().delete()  # this publication supersedes the pending `ToolChange` rows
    changes.sync_rows(
        server.tools.all(), lambda tool: tool.code, declared_tools, publication.source, editable=["active"]
    )


def _save_permissions(changes: ChangeSet, server: Server, publication: Publication) -> None:
    roles: dict[str, list[str]] = {}
    if spec := publication.manifest and publication.manifest.spec:
        # A permission that is required but not declared has no roles until an admin adds them.
        other_codes = set(
            Permission.objects.filter(org=changes.org).exclude(server=server).values_list("code", flat=True)
        )
        roles = {code: [] for tool in spec.ai.tools for code in tool.requires_permissions if code not in other_codes}
        roles |= {permission.code: permission.roles for permission in spec.permissions}
    declared_permissions = {
        code: {"code": code, "server_id": server.pk, "roles": role_names} for code, role_names in roles.items()
    }
    changes.sync_rows(
        Permission.objects.all(),
        lambda permission: permission.code,
        declared_permissions,
        publication.source,
        editable=["active"],
    )
