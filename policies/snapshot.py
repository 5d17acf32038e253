"""Everything that the preflight reads about one organization, cached per revision."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from django.db import connection
from django.db.models import QuerySet

from accounts.models import Member, Organization, Role
from catalog.codes import CodeMatcher, normalize_code
from catalog.models import Agent, OrgGrant, Permission, Server, Tool, UserGrant
from policies.conditions import get_referenced_paths
from policies.holds import Hold
from policies.models import AutoApproval, Rule

T = TypeVar("T")

MAX_CACHED_EXPANSIONS = 2000
MAX_MEMOIZED_RESULTS = 128
RELOAD_BATCH_SIZE = 500  # keeps a statement's parameters under both databases' limits


@dataclass(frozen=True)
class CatalogRows:
    """Rows by primary key, each with the fingerprint that it had when it was read."""

    servers: Mapping[int, tuple[int, Server]] = field(default_factory=dict)
    tools: Mapping[int, tuple[int, Tool]] = field(default_factory=dict)


class PatternCache:
    """Caches the tool codes that pattern lists match. Reused across revisions with the same active tools."""

    def __init__(self, active: set[str]) -> None:
        self.active, self._sorted_codes = active, sorted(active)
        self._expansions: dict[tuple[str, ...], frozenset[str]] = {}

    def expand_patterns(self, patterns: Iterable[str]) -> frozenset[str]:
        key = tuple(patterns)
        if (codes := self._expansions.get(key)) is None:
            if len(self._expansions) >= MAX_CACHED_EXPANSIONS:
                self._expansions.clear()
            codes = self._expansions[key] = frozenset(CodeMatcher(key).select_matches(self._sorted_codes))
        return codes


@dataclass(frozen=True, eq=False)
class PolicySnapshot:
    """One revision of an organization's policy. Threads share the rows, so they must never be modified or saved."""

    org: Organization
    tools: Mapping[str, Tool]  # by code, with their servers, inactive ones too
    agents: Mapping[str, Agent]  # by code, inactive ones too
    all_members: Mapping[int, Member]  # suspended ones too
    members: Mapping[int, Member]  # from here on, active rows only
    roles: Mapping[int, Collection[Role]]  # by member
    org_grants: Mapping[int, OrgGrant]  # by agent
    user_grants: Mapping[int, Mapping[int, UserGrant]]  # by member, then by agent
    permissions: Mapping[str, frozenset[str]]  # role names by permission code
    rules: tuple[Rule, ...]
    auto_approvals: tuple[AutoApproval, ...]  # suspended and expired ones too
    pattern_cache: PatternCache
    catalog_rows: CatalogRows
    listings: dict[Any, Any] = field(default_factory=dict)  # the cache of `preflight.list_allowed_tools`
    _memoized: dict[Hashable, Any] = field(default_factory=dict)
    _claiming_agents: dict[str, tuple[Agent, ...]] = field(default_factory=dict)
    _rules: dict[str, tuple[Rule, ...]] = field(default_factory=dict)
    _holders: dict[tuple[str, str], frozenset[int]] = field(default_factory=dict)

    @cached_property
    def tools_by_mcp_name(self) -> Mapping[str, Tool]:
        return {tool.mcp_name: tool for tool in self.tools.values()}

    @cached_property
    def sorted_tools(self) -> list[Tool]:
        return [self.tools[code] for code in sorted(self.tools)]

    @cached_property
    def caching_server_ids(self) -> set[int]:
        return {tool.server_id for tool in self.tools.values() if tool.cache_seconds}

    @cached_property
    def _ranked_agents(self) -> list[tuple[Agent, frozenset[str]]]:
        claims = [(agent, self.get_claimed_codes(agent)) for agent in self.agents.values() if agent.active]
        return sorted(claims, key=lambda claim: (claim[0].commit_mode != "hitl", len(claim[1]), claim[0].code))

    @cached_property
    def _rule_coverage(self) -> list[tuple[Rule, frozenset[str]]]:
        return [(rule, self.pattern_cache.expand_patterns(rule.tool_codes)) for rule in self.rules]

    @cached_property
    def _listing_rule_coverage(self) -> list[tuple[Rule, frozenset[str]]]:
        return [coverage for coverage in self._rule_coverage if not coverage[0].needs_arguments]

    def memoize(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache the result of `compute`, which must depend only on this snapshot and `key`. Callers share it."""
        result: T | None = self._memoized.get(key)
        if result is None:
            if len(self._memoized) >= MAX_MEMOIZED_RESULTS:
                self._memoized.clear()
            result = self._memoized[key] = compute()
        return result

    def find_tool(self, name: str) -> Tool | None:
        """The tool with this code or MCP name."""
        return self.tools.get(name) or self.tools_by_mcp_name.get(name) or self.tools.get(normalize_code(name))

    def match_tools(self, patterns: Iterable[str]) -> list[Tool]:
        """Return the active tools that match `patterns`, sorted by code."""
        return [self.tools[code] for code in sorted(self.pattern_cache.expand_patterns(patterns))]

    def get_claimed_codes(self, agent: Agent) -> frozenset[str]:
        """Return the codes of the active tools that match `agent.tool_codes`."""
        return self.pattern_cache.expand_patterns(agent.tool_codes)

    def get_claiming_agents(self, tool: Tool) -> tuple[Agent, ...]:
        """The active agents that claim a tool, in the order in which they would own a call."""
        if (code := tool.code) not in self._claiming_agents:
            self._claiming_agents[code] = tuple([agent for agent, claimed in self._ranked_agents if code in claimed])
        return self._claiming_agents[code]

    def get_rules(self, tool: Tool) -> tuple[Rule, ...]:
        if (code := tool.code) not in self._rules:
            self._rules[code] = tuple([rule for rule, covered in self._rule_coverage if code in covered])
        return self._rules[code]

    def get_auto_approvals(self, tool: Tool) -> list[AutoApproval]:
        """The policies whose `tool_codes` match the tool, by name."""
        expand_patterns = self.pattern_cache.expand_patterns
        return [policy for policy in self.auto_approvals if tool.code in expand_patterns(policy.tool_codes)]

    def reads_call_variable(self, tool: Tool) -> bool:
        """Whether a rule or the `read_when` of the tool reads `call`, which depends on the known destinations."""
        if any(rule.references_call for rule in self.get_rules(tool)):
            return True
        return any(path[0] == "call" for path in get_referenced_paths(tool.metadata.read_when))

    def get_listing_rules(self, tool: Tool) -> tuple[Rule, ...]:
        """The tool's rules that need neither arguments nor a window."""
        return tuple([rule for rule, covered in self._listing_rule_coverage if tool.code in covered])

    def get_roles(self, member_id: int, server: str = "") -> set[str]:
        """A member's roles organization-wide and, if given, on one server."""
        return {"user", *(role.name for role in self.roles.get(member_id, ()) if role.server in ("", server))}

    def get_role_holders(self, role: str, server: str) -> frozenset[int]:
        """The people who hold a role, organization-wide or on one server. Service accounts are left out."""
        if (role, server) not in self._holders:
            people = (pk for pk, member in self.members.items() if not member.is_service_account)
            self._holders[role, server] = frozenset(pk for pk in people if role in self.get_roles(pk, server))
        return self._holders[role, server]

    def get_deciders(self, hold: Hold, server: str, member_id: int, requesters: Collection[int]) -> set[int]:
        """The members whose approval counts towards `hold`, on a call of `member_id` to a tool of `server`."""
        requester = self.members.get(member_id)
        person_id = requester.pk if requester and not requester.is_service_account else None
        return hold.select_deciders(self.get_role_holders(hold.role, server), requesters, person_id)


_snapshots: dict[int, PolicySnapshot] = {}
_load_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def get_cached_snapshot(org_id: int, revision: int) -> PolicySnapshot | None:
    snapshot = _snapshots.get(org_id)
    return snapshot if snapshot and snapshot.org.revision == revision else None


def get_snapshot(org_id: int) -> PolicySnapshot:
    """Return the current snapshot. Costs one query unless the organization's revision has changed."""
    if snapshot := get_cached_snapshot(org_id, _get_revision(org_id)):
        return snapshot
    with _load_locks[org_id]:
        # Loading takes several queries, so the result is discarded if a change was committed between them.
        while not (snapshot := get_cached_snapshot(org_id, _get_revision(org_id))):
            loaded = _load_snapshot(org_id, _snapshots.get(org_id))
            if loaded.org.revision == _get_revision(org_id):
                _snapshots[org_id] = loaded
        return snapshot


def _get_revision(org_id: int) -> int:
    return Organization.objects.values_list("revision", flat=True).get(pk=org_id)


def _load_snapshot(org_id: int, previous: PolicySnapshot | None) -> PolicySnapshot:
    org = Organization.objects.get(pk=org_id)
    loaded = _reload_catalog(org_id, previous.catalog_rows if previous else CatalogRows())
    tools = {tool.code: tool for _, tool in loaded.tools.values()}
    active = {code for code, tool in tools.items() if tool.active}
    all_members = {member.pk: member for member in Member.objects.filter(org=org)}
    roles = defaultdict(list)
    for role in Role.objects.filter(org=org, active=True):
        roles[role.member_id].append(role)
    user_grants: defaultdict[int, dict[int, UserGrant]] = defaultdict(dict)
    for grant in UserGrant.objects.filter(org=org, active=True):
        user_grants[grant.member_id][grant.agent_id] = grant
    return PolicySnapshot(
        org=org,
        tools=tools,
        agents={agent.code: agent for agent in Agent.objects.filter(org=org)},
        all_members=all_members,
        members={pk: member for pk, member in all_members.items() if member.active},
        roles=dict(roles),
        org_grants={grant.agent_id: grant for grant in OrgGrant.objects.filter(org=org, active=True)},
        user_grants=dict(user_grants),
        permissions={
            permission.code: frozenset(permission.roles + permission.added_roles)
            for permission in Permission.objects.filter(org=org, active=True)
        },
        rules=tuple(Rule.objects.filter(org=org, active=True).order_by("name")),
        auto_approvals=tuple(AutoApproval.objects.filter(org=org, active=True).order_by("name")),
        pattern_cache=previous.pattern_cache
        if previous and previous.pattern_cache.active == active
        else PatternCache(active),
        catalog_rows=loaded,
    )


def _reload_catalog(org_id: int, previous: CatalogRows) -> CatalogRows:
    servers = _reload_changed_rows(Server.objects.filter(org_id=org_id), previous.servers)
    tools = _reload_changed_rows(Tool.objects.filter(org_id=org_id), previous.tools)
    for pk, (fingerprint, tool) in list(tools.items()):
        if tool.server_id not in servers:  # added between the two queries; the revision will show that
            del tools[pk]
        elif not Tool.server.is_cached(tool):
            tool.server = servers[tool.server_id][1]
        elif tool.server is not servers[tool.server_id][1]:
            # Copy the tool: older snapshots share this object, and its cached properties may depend on its server.
            copied_tool = Tool.from_db(
                connection.alias, (), [getattr(tool, f.attname) for f in Tool._meta.concrete_fields]
            )
            copied_tool.server = servers[tool.server_id][1]
            tools[pk] = fingerprint, copied_tool
    return CatalogRows(servers, tools)


def _reload_changed_rows(
    rows: QuerySet[Any], previous_rows: Mapping[int, tuple[int, Any]]
) -> dict[int, tuple[int, Any]]:
    # The fingerprint hashes the raw column values, so code that changes a row needs no invalidation call.
    columns = [column.attname for column in rows.model._meta.concrete_fields if not column.primary_key]
    with connection.cursor() as cursor:
        cursor.execute(*rows.values_list("pk", *columns).query.sql_with_params())
        fingerprints = {row[0]: hash(row) for row in cursor}
    reloaded = {
        pk: previous_rows[pk]
        for pk, fingerprint in fingerprints.items()
        if pk in previous_rows and previous_rows[pk][0] == fingerprint
    }
    changed = iter(fingerprints.keys() - reloaded.keys())
    while chunk := list(islice(changed, RELOAD_BATCH_SIZE)):
        reloaded |= {row.pk: (fingerprints[row.pk], row) for row in rows.model.objects.filter(pk__in=chunk)}
    return reloaded
