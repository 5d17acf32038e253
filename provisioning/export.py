"""Exporting an organization file. A secret is written as null, which `apply` reads as "keep the stored value"."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from django.db.models import Q
from ruamel.yaml import YAML

from accounts.models import Member, Organization, Role
from catalog.actions.agents import serialize_agent
from catalog.definitions import AgentDefinition
from catalog.models import Agent, OrgGrant, Permission, Server, Tool, UserGrant
from core.durations import format_duration
from notifications.models import SlackApp
from policies.definitions import AutoApprovalDefinition, RuleDefinition
from policies.destinations import get_known_destinations
from policies.models import AutoApproval, Rule
from provisioning.models import PublishedFile
from provisioning.notification_entries import serialize_notifications
from provisioning.organization_file import ApprovalPolicySection
from provisioning.plan import ORGANIZATION_FILE_SOURCE
from provisioning.policy_tests import serialize_policy_tests
from runs.models import Binding
from schedules.definitions import serialize_standing_agent
from schedules.external.definitions import serialize_external_schedule
from schedules.models import ExternalSchedule, StandingAgent

EXPORTED_SOURCES = ("", ORGANIZATION_FILE_SOURCE)  # the sources of what no manifest or skill folder declares
FROM_GROUPS = Q(from_groups=True, source="")  # a file would keep these after the identity provider has taken them away


def export_organization(org: Organization, progress: Callable[[str], object] = lambda step: None) -> str:
    progress(f"Reading {org.slug}")
    active_filter = {"org": org, "active": True}
    servers = Server.objects.filter(org=org).exclude(kind=Server.Kind.BUILT_IN).order_by("code")
    server_ids_with_tools = set(Tool.objects.filter(**active_filter).values_list("server_id", flat=True).distinct())
    files = {file.server_id: file for file in PublishedFile.objects.filter(server__org=org)}
    exported_servers = [
        server
        for server in servers
        if (server.active or server.pk in server_ids_with_tools)
        and (server.is_mcp or server.client or server.pk in files)
    ]
    standing_agents = StandingAgent.objects.filter(**active_filter).select_related("agent", "member").order_by("code")
    declarable = [row for row in standing_agents if row.source in EXPORTED_SOURCES and _can_run(row)]
    own_agents = Agent.objects.filter(**active_filter, source__in=EXPORTED_SOURCES).order_by("code")
    agent_filter = {"agent__in": Agent.objects.filter(**active_filter).exclude(source="built-in")}
    grants = OrgGrant.objects.filter(**active_filter, **agent_filter).select_related("agent").order_by("agent__code")
    overridden = Tool.objects.filter(**active_filter, server__in=exported_servers).exclude(
        override_side_effects="", override_retry=None, override_metadata={}
    )
    profiles = dict(Tool.objects.filter(**active_filter).exclude(profile="").values_list("server_id", "profile"))
    data = {
        "org": org.slug,
        "name": org.name,
        "features": org.features,
        "approval_policy": {name: getattr(org, name) for name in ApprovalPolicySection.model_fields}
        | {"expires_after": format_duration(org.expires_after)},
        "require_second_factor": org.require_second_factor,
        "retention_days": org.retention_days,
        "tools": [
            _drop_empty_values(
                {"code": row.code, "side_effects": row.override_side_effects, "approval_retry": row.override_retry}
            )
            | row.override_metadata
            for row in overridden.order_by("code")
        ],
        "permissions": [
            {"code": row.code, "roles": row.added_roles}
            for row in Permission.objects.filter(**active_filter).order_by("code")
            if row.added_roles
        ],
        "agents": [
            AgentDefinition(**serialize_agent(agent)).model_dump(mode="json", exclude_defaults=True)
            for agent in own_agents
        ],
        "standing_agents": [_drop_empty_values(serialize_standing_agent(row)) for row in declarable],
        "external_schedules": [
            _drop_empty_values(serialize_external_schedule(row))
            for row in ExternalSchedule.objects.filter(**active_filter).order_by("code")
        ],
        "grants": [{"agent": row.agent.code, "allowed_tool_codes": row.allowed_tool_codes} for row in grants],
        **_serialize_members(org, agent_filter, {"", *(row.code for row in exported_servers)}),
        "rules": [
            RuleDefinition.from_rule(rule).model_dump(mode="json", exclude_defaults=True)
            for rule in Rule.objects.filter(**active_filter).order_by("name")
        ],
        "policy_tests": serialize_policy_tests(org),
        "trusted_destinations": org.trusted_destinations,
        "auto_approvals": [
            AutoApprovalDefinition.from_policy(policy).model_dump(mode="json", exclude_defaults=True)
            for policy in AutoApproval.objects.filter(**active_filter, suspended_at=None).order_by("name")
        ],
        **serialize_notifications(org),
        "servers": [_serialize_server(row, files.get(row.pk), profiles.get(row.pk, "")) for row in exported_servers],
    }
    omitted_agents = [
        f"the standing agent {row.code}, which "
        + (f"runs as {row.member}" if row.source in EXPORTED_SOURCES else "has a skill folder")
        for row in standing_agents
        if row not in declarable and not row.source.startswith("server:")
    ]
    comments = [f"{org.slug}, for `countersign apply`. A null keeps the stored secret."]
    comments += [
        f"Not in this file: {description}."
        for description in (*_list_unexported(org, exported_servers), *omitted_agents)
    ]
    progress("Writing it as YAML")
    return "".join(f"# {line}\n" for line in comments) + _dump_yaml(data)


def _list_unexported(org: Organization, servers: list[Server]) -> Iterator[str]:
    """Yield a description of each part of `org` that the file format cannot represent."""
    yield "tokens, passwords, members' own accounts on servers, and the host's settings for signing in"
    suspended_policies = AutoApproval.objects.filter(org=org, active=True, suspended_at__isnull=False)
    yield from (f"the auto-approval policy {row}, which is suspended" for row in suspended_policies.order_by("name"))
    if get_known_destinations(org.pk).exists():
        yield "the destinations that approvals made known"
    yield from (f"the provider binding {row}" for row in Binding.objects.filter(org=org).order_by("code"))
    if SlackApp.objects.filter(org=org).exists():
        yield "the Slack app, and members' links to it"
    yield from (f"the OAuth client and scopes of {row}" for row in servers if row.oauth_client or row.oauth_scopes)
    if Server.objects.filter(org=org, kind=Server.Kind.BUILT_IN).exists():
        yield "the built-in tool that arms standing agents, and its grants"
    if any(model.objects.filter(FROM_GROUPS, org=org, active=True).exists() for model in (Member, Role)):
        yield "the members and roles that groups at the identity provider gave"
    if org.writes_stopped or Agent.objects.filter(org=org, writes_stopped=True).exists():
        yield "the stop switches that are on"


def _can_run(standing_agent: StandingAgent) -> bool:
    return standing_agent.member.is_service_account and standing_agent.member.active and standing_agent.agent.active


def _serialize_server(server: Server, file: PublishedFile | None, profile: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"code": server.code}
    if server.client:
        return entry | {"client": server.client} | ({} if server.active else {"active": False})
    if server.kind == Server.Kind.LOCAL:
        entry |= _drop_empty_values(
            {"command": server.displayed_command, "cwd": server.cwd, "env": dict.fromkeys(server.env)}
        )
    else:
        entry["url" if server.is_mcp else "address"] = server.displayed_address
        entry |= _drop_empty_values({"headers": dict.fromkeys(server.headers), "member_auth": server.member_auth})
    if server.sessions == Server.Sessions.SHARED:
        entry["sessions"] = server.sessions
    entry["timeout"] = format_duration(timedelta(seconds=max(1, round(server.timeout_seconds))))
    if profile:
        entry["profile"] = profile
    if server.public_location:
        entry["public_location"] = True
    if not server.host_approved:  # an admin chose this location, and the host's operator may apply the export
        entry["host_approved"] = False
    if not server.active:
        entry["active"] = False
    if file and not server.is_mcp:
        entry |= ({"credential": None} if server.credential and file.key == "openapi" else {}) | {file.key: file.data}
    return entry


def _serialize_members(
    org: Organization, agent_filter: Mapping[str, Any], servers: set[str]
) -> dict[str, list[dict[str, Any]]]:
    assignments: defaultdict[int, dict[str, list[Any]]] = defaultdict(lambda: {"roles": [], "agents": []})
    roles = Role.objects.filter(org=org, active=True, source__in=EXPORTED_SOURCES, server__in=servers).exclude(
        FROM_GROUPS
    )
    for role in roles.order_by("server", "name"):
        assignments[role.member_id]["roles"].append(
            {"role": role.name, "server": role.server} if role.server else role.name
        )
    for grant in UserGrant.objects.filter(org=org, active=True, **agent_filter).select_related("agent").order_by("pk"):
        code, allowed = grant.agent.code, grant.allowed_tool_codes
        assignments[grant.member_id]["agents"].append(
            code if allowed is None else {"agent": code, "allowed_tool_codes": allowed}
        )
    members = Member.objects.filter(org=org, active=True).exclude(FROM_GROUPS).order_by("name")
    return {
        "members": [
            {"email": member.name, **_drop_empty_values(assignments[member.pk])}
            for member in members
            if not member.is_service_account
        ],
        "service_accounts": [
            {"name": member.name, **_drop_empty_values(assignments[member.pk])}
            for member in members
            if member.is_service_account
        ],
    }


def _drop_empty_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _dump_yaml(data: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width, yaml.sort_base_mapping_type_on_output = False, 120, False  # type: ignore[assignment]
    # The JSON round trip copies shared objects, which YAML would write as aliases.
    yaml.dump(json.loads(json.dumps(_drop_empty_values(data))), text)
    return text.getvalue()
