"""The navigation menu and its badge counts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.functional import SimpleLazyObject

from accounts.models import Member
from approvals.permissions import get_queued_calls
from core.organization_urls import remove_organization_prefix
from schedules.models import Finding
from schedules.permissions import OVERSIGHT_ROLES

MAX_BADGE_COUNT = 999


@dataclass(frozen=True)
class Section:
    group: str
    label: str
    url_name: str
    roles: tuple[str, ...] = ("user",)
    get_open_rows: Callable[[Member], QuerySet[Any]] | None = None
    extra_path_prefixes: tuple[str, ...] = ()  # other paths that select this section
    parent_url_name: str = ""  # shown as a tab of that section, if the member can open it


def _get_open_findings(member: Member) -> QuerySet[Finding]:
    findings = Finding.objects.filter_unsnoozed().filter(org_id=member.org_id)
    return findings if member.has_role(*OVERSIGHT_ROLES) else findings.none()


SECTIONS = [
    Section("", "Overview", "overview"),
    Section("", "Approvals", "queue", get_open_rows=get_queued_calls),
    Section("", "Chat", "chat"),
    Section("", "Connect", "connect", extra_path_prefixes=("/credentials/",)),
    Section("Operate", "Calls", "calls"),
    Section("Operate", "Standing agents", "standing_agents", extra_path_prefixes=("/external-schedules/",)),
    Section("Operate", "Runs", "runs"),
    Section("Operate", "Findings", "findings", OVERSIGHT_ROLES, get_open_rows=_get_open_findings),
    Section("Catalog", "Agents", "agents"),
    Section("Catalog", "Servers", "servers", ("admin",), extra_path_prefixes=("/publish/",)),
    Section("Catalog", "Tools", "tools"),
    Section("Catalog", "Rules", "rules", ("admin", "auditor")),
    Section("Catalog", "Policies", "policies", ("admin", "auditor"), parent_url_name="rules"),
    Section("Catalog", "Access review", "access_review", ("admin",), parent_url_name="rules"),
    Section("Catalog", "Why?", "why"),
    Section("Organization", "Members", "members", ("admin",)),
    Section("Organization", "Audit log", "audit_log", ("admin", "auditor")),
    Section("Organization", "Settings", "org_settings", ("admin",)),
    Section("Organization", "Models", "bindings", ("admin",), parent_url_name="org_settings"),
    Section("Organization", "Notifications", "channels", ("admin",), parent_url_name="org_settings"),
    Section("Organization", "Destinations", "known_destinations", ("admin",), parent_url_name="org_settings"),
    Section("Organization", "Stop switch", "stop", ("admin",), parent_url_name="org_settings"),
    Section(
        "Organization",
        "Status",
        "status",
        ("admin", "operator"),
        extra_path_prefixes=("/api/",),
        parent_url_name="org_settings",
    ),
]


@dataclass
class NavigationLink:
    section: Section
    url: str
    count: int | None
    tabs: list["NavigationLink"] = field(default_factory=list)

    def contains_path(self, path: str) -> bool:
        path, url = remove_organization_prefix(path), remove_organization_prefix(self.url)
        matches = path == "/" if url == "/" else path.startswith((url, *self.section.extra_path_prefixes))
        return matches or any(tab.contains_path(path) for tab in self.tabs)


def add_navigation_context(request: HttpRequest) -> dict[str, Any]:
    member = getattr(request, "member", None)
    return {"navigation": SimpleLazyObject(lambda: build_navigation(member, request.path))} if member else {}


def build_navigation(member: Member, path: str) -> dict[str, Any]:
    """Return the links of `member`, the link that contains `path`, and the tabs to show at `path`."""
    links: dict[str, NavigationLink] = {}
    for section in SECTIONS:
        if member.has_role(*section.roles):
            count = section.get_open_rows(member)[:MAX_BADGE_COUNT].count() if section.get_open_rows else None
            link = NavigationLink(section, reverse(section.url_name), count)
            if section.parent_url_name in links:
                links[section.parent_url_name].tabs.append(link)
            else:
                links[section.url_name] = link
    current_link = next((link for link in links.values() if link.contains_path(path)), None)
    tabs = [current_link, *current_link.tabs] if current_link and current_link.tabs else []
    return {"links": links.values(), "current": current_link, "tabs": tabs if path in [tab.url for tab in tabs] else []}
