"""The items that need a member's action, according to their roles."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from django.contrib.humanize.templatetags.humanize import intcomma
from django.db.models import Count, Min, QuerySet
from django.template.defaultfilters import pluralize
from django.urls import reverse

from accounts.models import Member
from approvals.models import PolicyProposal
from approvals.permissions import get_queued_calls, get_unknown_calls
from calls.models import Call
from catalog.models import Agent, Server, ToolChange
from console.navigation import MAX_BADGE_COUNT
from console.operations.worker_heartbeat import count_live_workers
from schedules.findings import refresh_findings_for_page
from schedules.models import Finding
from schedules.permissions import OVERSIGHT_ROLES, get_visible_findings
from schedules.scheduler import get_silence_start

MAX_ITEMS_PER_KIND = 5


@dataclass(frozen=True)
class AttentionItem:
    state: str  # picks the badge's tone
    kind: str
    title: str
    url: str
    detail: str = ""
    since: datetime | None = None


def get_attention_items(member: Member) -> Iterator[AttentionItem]:
    """Yield the items for `member`, most urgent first."""
    if member.has_role("admin", "operator"):
        yield from _get_health_items()
    unknown, held = get_unknown_calls(member), get_queued_calls(member)
    yield from _get_call_items(unknown, "unknown", "Unknown", "may or may not have run", reverse("unknown_calls"))
    yield from _get_call_items(held, "held", "Waiting", "waiting for approval", reverse("queue"))
    yield from _get_finding_items(member)
    if member.has_role("admin"):
        yield from _get_catalog_items(member)
        if count := PolicyProposal.objects.filter(org_id=member.org_id).count():
            title = f"{intcomma(count)} proposed polic{pluralize(count, 'y,ies')}"
            yield AttentionItem("new", "Proposed", title, reverse("policies"), "Reviewers ask to be asked less often.")


def _get_health_items() -> Iterator[AttentionItem]:
    if not count_live_workers():
        yield AttentionItem(
            "down", "Down", "No worker is running", reverse("status"), "Approved calls wait until one does."
        )
    if since := get_silence_start():
        yield AttentionItem("down", "Down", "The scheduler is silent", reverse("status"), "Nothing fires.", since)


def _get_call_items(
    calls: QuerySet[Call], state: str, kind: str, description: str, url: str
) -> Iterator[AttentionItem]:
    if count := calls[:MAX_BADGE_COUNT].count():
        oldest = calls.order_by("id").values_list("created_at", flat=True).first()
        title = f"{count}{'+' if count == MAX_BADGE_COUNT else ''} call{pluralize(count)} {description}"
        yield AttentionItem(state, kind, title, url, since=oldest)


def _get_finding_items(member: Member) -> Iterator[AttentionItem]:
    if has_oversight_role := member.has_role(*OVERSIGHT_ROLES):
        refresh_findings_for_page(member.org)
    findings = get_visible_findings(member).filter_unsnoozed().select_related(None)
    if member.has_role("admin", "operator"):  # `_get_health_items` already reports these to them
        findings = findings.exclude(kind__in=(Finding.Kind.SILENT_SCHEDULER, Finding.Kind.MISSING_WORKERS))
    # One item for each kind, so that the many missed slots of an outage do not hide other findings.
    kinds = list(findings.values_list("kind").annotate(Count("id"), Min("id")).order_by("kind"))
    oldest = findings.select_related("standing_agent", "external_schedule").in_bulk(
        [first_id for _, _, first_id in kinds]
    )
    for kind, count, first_id in kinds:
        finding = oldest[first_id]
        if count == 1:
            yield AttentionItem(
                "mismatch", "Finding", finding.title, finding.get_absolute_url(), finding.detail, finding.opened_at
            )
        else:
            title = f"{finding.get_kind_display()}: {intcomma(count)} findings"
            url = (
                f"{reverse('findings')}?kind={kind}"
                if has_oversight_role
                else f"{reverse('standing_agents')}?only=attention"
            )
            yield AttentionItem("mismatch", "Finding", title, url, since=finding.opened_at)


def _get_catalog_items(member: Member) -> Iterator[AttentionItem]:
    servers = Server.objects.filter(org=member.org, active=True).order_by("code")
    for server in servers.filter(health="down")[:MAX_ITEMS_PER_KIND]:
        url = server.get_absolute_url()
        yield AttentionItem("down", "Down", f"The server {server}", url, server.health_detail, server.health_since)
    for server in servers.filter(kind=Server.Kind.LOCAL, host_approved=False)[:MAX_ITEMS_PER_KIND]:
        detail = "Its command starts once the host's operator allows it."
        yield AttentionItem("off", "Not started", f"The server {server}", server.get_absolute_url(), detail)
    changes = ToolChange.objects.filter(org=member.org, server__active=True).values_list("server__code")
    for code, count, since in changes.annotate(Count("id"), Min("found_at")).order_by("server__code")[
        :MAX_ITEMS_PER_KIND
    ]:
        title = f"{intcomma(count)} new or changed tool{pluralize(count)} on {code}"
        detail = "Clients see none of it until you accept it."
        yield AttentionItem("changed", "Changed", title, reverse("server_changes", args=[code]), detail, since)
    for agent in Agent.objects.filter(org=member.org, active=True, grant=None).order_by("code")[:MAX_ITEMS_PER_KIND]:
        yield AttentionItem("off", "Not enabled", agent.name, agent.get_absolute_url(), agent.description)
