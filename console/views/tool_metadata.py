"""The page that edits a tool's metadata, with a preview against one of its past calls."""

import json
from typing import Any

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from approvals.rendered_arguments import render_arguments
from calls.models import Call
from catalog.actions.tools import ToolOverride, override_tools
from catalog.codes import normalize_code
from catalog.metadata import fill_summary
from catalog.metadata_form import MetadataForm
from catalog.models import Server, Tool
from core.argument_paths import find_values, format_location
from core.forms import catch_form_errors

PREVIEW_CALL_COUNT = 10


@require_roles("admin")
@with_organization_lock
def edit_tool_metadata(request: MemberRequest, code: str) -> HttpResponse:
    tool = get_object_or_404(Tool.objects.select_related("server", "org"), org=request.org, code=normalize_code(code))
    if tool.server.kind == Server.Kind.BUILT_IN:
        raise Http404
    form = MetadataForm(request.POST or None, tool)
    if form.is_valid() and not request.htmx and form.save_button in request.POST:
        with catch_form_errors(form):
            override_tools(request.org, [tool.code], ToolOverride(metadata=form.layer), by=request.member)
            messages.success(request, f"The metadata of {tool.code} is saved.")
            return redirect(tool)
    calls = Call.objects.filter(org=request.org, tool=tool.code).exclude(verdict="refuse").select_related("member")
    recent_calls = list(calls.only("created_at", "member__name").order_by("-id")[:PREVIEW_CALL_COUNT])
    requested_calls = [call for call in recent_calls if str(call.pk) == request.POST.get("call")]
    context: dict[str, Any] = {"tool": tool, "form": form, "recent_calls": recent_calls}
    for call in (requested_calls or recent_calls)[:1]:
        context |= {"previewed_call": call, "preview": _build_preview(form.build_draft(), call)}
    template = "console/tool_metadata_preview.html" if request.htmx else "console/tool_metadata.html"
    return render(request, template, context)


def _build_preview(draft: Tool, call: Call) -> dict[str, Any]:
    """The review context is described and not read, because only a call's deciders may see its result."""
    metadata, arguments = draft.metadata, draft.schema.mask_secrets(call.arguments)
    context = metadata.review_context
    paths_by_label = {
        "Editable": metadata.editable,
        "Destinations": metadata.destinations or (),
        "Effect key": metadata.effect_key,
    }
    return {
        "summary": fill_summary(metadata.summary, arguments) if metadata.summary else draft.label,
        "arguments": render_arguments(arguments, metadata, draft.input_schema),
        "context": context,
        "context_arguments": context and json.dumps(context.build_arguments(arguments), ensure_ascii=False),
        "selections": {
            label: [format_location(location) for path in paths for location, _ in find_values(arguments, path)][:20]
            for label, paths in paths_by_label.items()
            if paths
        },
    }
