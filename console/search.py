"""Global search. It returns only objects that the member can open."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet
from django.urls import reverse

from accounts.models import Member
from calls.models import Call
from calls.permissions import get_visible_calls
from calls.search import CallFilter, search_calls
from catalog.codes import normalize_code
from catalog.models import Server
from catalog.permissions import get_visible_agents
from catalog.tool_search import filter_tools_by_name
from policies.snapshot import get_snapshot
from runs.permissions import get_visible_runs
from schedules.external.permissions import get_visible_external_schedules
from schedules.permissions import get_visible_standing_agents

MAX_RESULTS_PER_KIND = 8


@dataclass(frozen=True)
class SearchResult:
    kind: str
    title: str
    detail: str
    url: str


def search_all(member: Member, text: str) -> list[SearchResult]:
    text = text.strip()[:200]
    try:
        return list(_search_by_id(member, UUID(text)))
    except ValueError:
        return list(_search_by_terms(member, normalize_code(text).split()[:6])) if text else []


def _search_by_id(member: Member, object_id: UUID) -> Iterator[SearchResult]:
    yield from map(_build_call_result, get_visible_calls(member).filter(pk=object_id).select_related("member"))
    for run in get_visible_runs(member).filter(pk=object_id):
        yield SearchResult("Runs", str(run), run.get_status_display(), run.get_absolute_url())


def _search_by_terms(member: Member, terms: list[str]) -> Iterator[SearchResult]:
    def find_matches(rows: QuerySet[Any], *fields: str) -> list[Any]:
        for term in terms:
            rows = rows.filter(Q(*((f"{field}__icontains", term) for field in fields), _connector=Q.OR))
        return list(rows.order_by(fields[0])[:MAX_RESULTS_PER_KIND])

    matching_tools = filter_tools_by_name(get_snapshot(member.org_id).sorted_tools, " ".join(terms))
    tools = list(islice((tool for tool in matching_tools if tool.active), MAX_RESULTS_PER_KIND))
    yield from (SearchResult("Tools", tool.label, tool.code, reverse("tool", args=[tool.code])) for tool in tools)
    for kind, rows in {
        "Agents": get_visible_agents(member),
        "Standing agents": get_visible_standing_agents(member),
        "External schedules": get_visible_external_schedules(member),
    }.items():
        yield from (
            SearchResult(kind, row.name, row.code, row.get_absolute_url()) for row in find_matches(rows, "code", "name")
        )
    if member.has_role("admin"):
        for server in find_matches(Server.objects.filter(org_id=member.org_id), "code"):
            yield SearchResult("Servers", server.code, server.get_kind_display(), server.get_absolute_url())
        for matched_member in find_matches(Member.objects.filter(org_id=member.org_id), "name"):
            yield SearchResult(
                "Members",
                matched_member.name,
                "Service account" * matched_member.is_service_account,
                matched_member.get_absolute_url(),
            )
    if tools:
        calls = Call.objects.select_related("member").defer("arguments_text", "result", "encrypted_arguments")
        latest_calls = search_calls(member, CallFilter(tool=tools[0].code), calls, "", 5).items
        yield from (_build_call_result(call, f"Latest calls of {call.tool}") for call in latest_calls)


def _build_call_result(call: Call, kind: str = "Calls") -> SearchResult:
    return SearchResult(kind, call.tool, f"{call.get_state_display()}, by {call.member}", call.get_absolute_url())
