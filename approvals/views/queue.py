"""The approval queue with its polling endpoint, and the list of calls whose outcome is unknown."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles
from approvals.actions import MAX_BULK_DECISIONS, decide_calls
from approvals.forms import QueueDecisionForm, QueueFilterForm
from approvals.models import Decision
from approvals.permissions import get_queued_calls, get_unknown_calls
from approvals.queue_groups import MarkedValue, group_similar_calls, mark_differences
from approvals.review import MAX_QUEUE_ARGUMENT_CHARS, CallReview
from approvals.warnings import list_warnings_by_call
from calls.models import Call, CallState
from calls.permissions import get_visible_calls
from calls.search import LARGE_FIELDS, prefetch_for_listing
from core.pagination import Page, paginate_queryset
from policies.snapshot import get_snapshot

PAGE_SIZE = MAX_BULK_DECISIONS
MAX_TRACKED_CALLS = 1000
ROW_VERSION = re.compile(r"([0-9a-f]{32})\.[0-9a-f]+")


@require_roles("user")
@never_cache
def show_queue(request: MemberRequest) -> HttpResponse:
    filters = QueueFilterForm(request.GET)
    filters.set_choices(get_queued_calls(request.member))
    page = _paginate_queue(request, prefetch_for_listing(get_queued_calls(request.member)))
    rows = {row["review"].call.pk: row for row in _build_rows(request, page.items)}
    groups = [_build_group([rows[call.pk] for call in calls]) for calls in group_similar_calls(page.items)]
    context = {"page": page, "groups": groups, "filters": filters}
    return render(request, "approvals/queue.html", context | build_tab_context(request))


@require_roles("user")
@require_POST
def get_queue_changes(request: MemberRequest) -> HttpResponse:
    """Render the rows that are new, or whose version is not in the posted `versions` list."""
    client_versions = {
        match[0]: UUID(match[1])
        for match in ROW_VERSION.finditer(request.POST.get("versions", "")[: MAX_TRACKED_CALLS * 42])
    }
    held_calls = _paginate_queue(request, get_queued_calls(request.member).only("id")).items
    calls = get_visible_calls(request.member)
    tracked_ids = {*client_versions.values(), *(call.pk for call in held_calls)}
    decision_counts = Counter(Decision.objects.filter(call__in=tracked_ids).values_list("call_id", flat=True))
    call_states = (
        calls.filter(pk__in=tracked_ids)
        .order_by("id")
        .values_list("pk", "state", "expires_at", "session_lost_at", "edit_count")
    )
    changed_ids = [
        pk
        for pk, state, expires_at, lost_at, edit_count in call_states
        if _compute_row_version(pk, state, expires_at, lost_at, decision_counts[pk], edit_count) not in client_versions
    ]
    rows = _build_rows(request, prefetch_for_listing(calls.filter(pk__in=changed_ids)).order_by("id"))
    return render(request, "approvals/queue_rows.html", {"rows": rows})


@require_roles("user")
@require_POST
def decide_selected_calls(request: MemberRequest) -> HttpResponse:
    """Decide only the calls in the posted `ids`, and render their rows."""
    form = QueueDecisionForm(request.POST)
    options, values = form.get_decision_options(), form.cleaned_data
    calls = get_visible_calls(request.member).filter(pk__in=values["ids"]).order_by("id")
    errors: dict[UUID, str] = {}
    if values["revision"] is None or len(values["ids"]) > 1:
        options = {"reason": options["reason"]}
        if values["verdict"] == "approve":
            errors = dict.fromkeys(_find_calls_to_open(request, calls), "Nothing was approved: open this call first.")
    errors |= decide_calls(calls.exclude(pk__in=errors), values["verdict"], by=request.member, **options)
    rows = _build_rows(request, prefetch_for_listing(calls), errors)
    return render(request, "approvals/queue_rows.html", {"rows": rows})


@require_roles("user")
def list_unknown_calls(request: MemberRequest) -> HttpResponse:
    page = paginate_queryset(
        prefetch_for_listing(get_unknown_calls(request.member)),
        "id",
        request.GET.get("after", ""),
        large_fields=LARGE_FIELDS,
    )
    context = {"page": page, "rows": _build_rows(request, page.items)}
    return render(request, "approvals/unknown.html", context | build_tab_context(request))


def build_tab_context(request: MemberRequest) -> dict[str, Any]:
    return {"unknown_count": get_unknown_calls(request.member)[:MAX_TRACKED_CALLS].count()}


def _find_calls_to_open(request: MemberRequest, calls: QuerySet[Call]) -> list[UUID]:
    """Return the IDs of the held `calls` whose change a row does not show. `decide_calls` checks warnings itself."""
    snapshot = get_snapshot(request.org.pk)
    reviews = (CallReview(snapshot, call, request.member) for call in calls.filter(state=CallState.HELD).iterator(20))
    return [review.call.pk for review in reviews if not review.fits_in_queue or review.is_context_required]


def _paginate_queue(request: MemberRequest, calls: QuerySet[Call]) -> Page[Call]:
    return paginate_queryset(
        QueueFilterForm(request.GET).filter_calls(calls),
        "id",
        request.GET.get("after", ""),
        PAGE_SIZE,
        large_fields=LARGE_FIELDS,
    )


def _build_rows(
    request: MemberRequest, calls: Iterable[Call], errors: Mapping[UUID, str] | None = None
) -> list[dict[str, Any]]:
    snapshot, calls = get_snapshot(request.org.pk), list(calls)
    warnings = list_warnings_by_call(snapshot, calls, max_argument_chars=MAX_QUEUE_ARGUMENT_CHARS)
    return [
        {
            "review": review,
            "arguments": {item.name: (item.title, MarkedValue(item.value)) for item in review.listed_arguments}
            if review.fits_in_queue
            else {},
            "version": _compute_row_version(
                call.pk, call.state, call.expires_at, call.session_lost_at, len(decisions), call.edit_count
            ),
            "time_left": _format_time_left(call.expires_at),
            "last_decision": decisions[-1] if decisions else None,
            "error": (errors or {}).get(call.pk),
        }
        for call in calls
        for review, decisions in [
            (CallReview(snapshot, call, request.member, warnings[call.pk]), list(call.decisions.all()))
        ]
    ]


def _build_group(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Mark in each of `rows`, which have the same argument names, the parts of its values that differ."""
    row_arguments = [row["arguments"] for row in rows if row["arguments"]]
    differing_titles = []
    for name, (title, _) in list(row_arguments[0].items()) if row_arguments else ():
        marked_values = mark_differences([arguments[name][1].prefix for arguments in row_arguments])
        for arguments, value in zip(row_arguments, marked_values, strict=True):
            arguments[name] = (title, value)
        if any(value.difference for value in marked_values):
            differing_titles.append(title)
    return {"rows": rows, "differing_titles": differing_titles}


def _compute_row_version(
    call_id: UUID,
    state: str,
    expires_at: datetime | None,
    session_lost_at: datetime | None,
    decision_count: int,
    edit_count: int | None,
) -> str:
    """Return a version string that changes whenever the call's rendered row would."""
    row_state = f"{state} {_format_time_left(expires_at)} {bool(session_lost_at)} {decision_count} {edit_count}"
    return f"{call_id.hex}.{zlib.crc32(row_state.encode()):x}"


def _format_time_left(expires_at: datetime | None) -> str:
    if expires_at is None:
        return ""
    minutes = max(int((expires_at - timezone.now()).total_seconds() // 60), 0)
    if minutes >= 120:
        return f"{round(minutes / 60)} h left"
    return f"{minutes} min left" if minutes else "Under a minute left"
