"""The call ledger, and its exports."""

from typing import Any

from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render

from accounts.exports import ExportFormat
from accounts.permissions import MemberRequest, require_roles
from calls import exports
from calls.exports import get_duration_ms
from calls.models import Call, CallState
from calls.search import CallFilter, search_calls
from catalog.permissions import get_visible_agents
from core.exceptions import UserFacingError

LEDGER_QUERYSET = Call.objects.select_related("member").defer("result", "encrypted_arguments", "arguments_text")


@require_roles("user")
def list_calls(request: MemberRequest) -> HttpResponse:
    context: dict[str, Any] = {
        "states": CallState.choices,
        "agents": get_visible_agents(request.member).order_by("code").values_list("code", flat=True),
    }
    try:
        page = search_calls(
            request.member, CallFilter.from_query(request.GET), LEDGER_QUERYSET, request.GET.get("after", ""), 50
        )
        context |= {
            "page": page,
            "rows": [(call, _format_milliseconds(get_duration_ms(call))) for call in page.items],
        }
    except UserFacingError as error:
        context["error"] = error
    return render(request, "calls/ledger.html", context)


@require_roles("user")
def export_calls(request: MemberRequest, format: ExportFormat) -> HttpResponseBase:
    return exports.export_calls(request.member, CallFilter.from_query(request.GET), format)


@require_roles("admin", "auditor")
def export_writes(request: MemberRequest, format: ExportFormat) -> HttpResponseBase:
    return exports.export_writes(request.member, CallFilter.from_query(request.GET), format)


def _format_milliseconds(milliseconds: int | None) -> str:
    if milliseconds is None:
        return "—"
    units = ((3_600_000, "h"), (60_000, "min"), (1000, "s"))
    return next(
        (f"{milliseconds / size:,.1f} {unit}" for size, unit in units if milliseconds >= size), f"{milliseconds} ms"
    )
