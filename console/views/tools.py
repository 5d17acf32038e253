"""Pages that list tools, show one tool, and override declared side effects and retry modes."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST
from pydantic import ValidationError

from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from calls.models import Call
from calls.search import CallFilter, search_calls
from catalog.actions import tools
from catalog.codes import normalize_code
from catalog.forms import OverrideForm
from catalog.metadata_form import format_layer
from catalog.models import Server, SideEffects, Tool, ToolChange
from catalog.tool_search import ToolFilter, search_tools
from core.exceptions import UserFacingError
from core.forms import check_form_not_stale
from policies.snapshot import get_snapshot
from policies.tool_access import get_access_paths, list_members_with_access

RECENT_CALL_COUNT = 10


@require_roles("user")
def list_tools(request: MemberRequest) -> HttpResponse:
    try:
        tool_filter = ToolFilter.model_validate(request.GET.dict())
    except ValidationError:
        return redirect("tools")
    context = {
        "page": search_tools(get_snapshot(request.org.pk).sorted_tools, tool_filter, request.GET.get("after", ""), 100),
        "tool_filter": tool_filter,
        "filtered": any(tool_filter.model_dump().values()),
        "servers": Server.objects.filter(org=request.org).order_by("code").values_list("code", flat=True),
        "side_effects": SideEffects.choices,
        "form": OverrideForm(auto_id="set_%s"),
    }
    return render(request, "console/tools.html", context)


@require_roles("user")
def show_tool(request: MemberRequest, code: str) -> HttpResponse:
    tool = get_object_or_404(Tool.objects.select_related("server"), org=request.org, code=normalize_code(code))
    snapshot, retry = get_snapshot(request.org.pk), tool.override_retry or {"mode": "declared"}
    initial = {
        "side_effects": tool.override_side_effects or "declared",
        "retry": retry.get("key_location") or retry["mode"],
        "key_name": retry.get("key_name"),
    }
    calls = Call.objects.select_related("member")
    context = {
        "tool": tool,
        "own_access_paths": get_access_paths(snapshot, request.member.pk, tool),
        "calls": search_calls(
            request.member, CallFilter.model_validate({"tool": tool.code}), calls, "", RECENT_CALL_COUNT
        ).items,
        "metadata_texts": format_layer(tool.metadata.to_layer()),
        "changed": ToolChange.objects.filter(tool=tool).exists(),
        "form": OverrideForm(initial=initial),
    }
    if request.member.has_role("admin", "auditor"):
        context["members_with_access"], next_cursor = list_members_with_access(
            snapshot, tool, request.GET.get("after", ""), 25
        )
        context["page"] = {"next": next_cursor}
    return render(request, "console/tool.html", context)


@require_roles("admin")
@require_POST
@with_organization_lock
def override_tools(request: MemberRequest) -> HttpResponse:
    form = OverrideForm(request.POST)
    if (override := form.to_definition()) is None:
        raise UserFacingError(
            " ".join(str(error) for errors in form.errors.values() for error in errors), code="invalid_override"
        )
    if "seen" in request.POST:  # from one tool's page, whose form is filled with its current override
        tool = get_object_or_404(Tool, org=request.org, code=request.POST.get("tools", "").replace("\0", ""))
        check_form_not_stale(
            request.POST, f"the override of {tool.code}", tool.override_side_effects, tool.override_retry
        )
    count = tools.override_tools(request.org, request.POST.getlist("tools"), override, by=request.member)
    messages.success(request, f"Changed {count} tool{'' if count == 1 else 's'}.")
    return redirect_back(request)
