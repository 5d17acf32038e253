"""The "Why?" page: the verdict for a member and a tool, and the tools that the member's client lists."""

import json
from itertools import islice
from typing import Any

from django import forms
from django.http import Http404, HttpResponse
from django.shortcuts import render

from accounts.permissions import MemberRequest, require_roles
from calls.explanations import ExplanationQuery, build_call_query, build_tool_query
from calls.forms import ExplanationForm
from catalog.permissions import get_visible_agents
from catalog.tool_search import filter_tools_by_name
from core.exceptions import UserFacingError
from policies.preflight import list_allowed_tools
from policies.snapshot import PolicySnapshot, get_snapshot

MAX_LISTED_TOOLS = 60


@require_roles("user")
def show_explanation(request: MemberRequest) -> HttpResponse:
    snapshot, form = get_snapshot(request.org.pk), _build_form(request, request.GET.dict())
    context: dict[str, Any] = {"policy_withholds": snapshot.org.clients_without_prompt == "withhold"}
    if query := _build_query(request, snapshot, form):
        form = _build_form(request, _get_form_values(query)) if query.call else form
        verdicts = list_allowed_tools(snapshot, query.caller)
        context |= {"query": query, "listed_verdicts": verdicts[:MAX_LISTED_TOOLS], "listed_count": len(verdicts)}
        try:
            context["explanation"] = query.build_explanation(snapshot) if query.tool else None
        except UserFacingError as error:
            form.add_error("arguments", str(error))
    if request.member.has_role("admin"):
        context["members"] = sorted(member.name for member in snapshot.all_members.values())
    return render(request, "calls/why.html", context | {"form": form})


@require_roles("user")
def suggest_tools(request: MemberRequest) -> HttpResponse:
    tools = filter_tools_by_name(get_snapshot(request.org.pk).sorted_tools, request.GET.get("tool", ""))
    return render(request, "calls/tool_options.html", {"tools": islice((tool for tool in tools if tool.active), 20)})


def _build_form(request: MemberRequest, data: dict[str, Any]) -> ExplanationForm:
    form = ExplanationForm(data | {"member": data.get("member") or request.member.name})
    agents = get_visible_agents(request.member).order_by("code").values_list("code", "name")
    choices = [("", "An MCP client"), *((code, f"A chat with {name}") for code, name in agents)]
    form.fields["agent"] = forms.ChoiceField(label="Through", required=False, choices=choices)
    form.fields["member"].widget.attrs["readonly"] = not request.member.has_role("admin")
    return form


def _build_query(request: MemberRequest, snapshot: PolicySnapshot, form: ExplanationForm) -> ExplanationQuery | None:
    if not form.is_valid():
        return None
    values = dict(form.cleaned_data)
    if call_id := values.pop("call"):
        try:
            return build_call_query(request.member, snapshot, call_id)
        except Http404:  # the call may have been deleted by retention; the link still names the member and tool
            if not values["tool"]:
                raise
    try:
        return build_tool_query(request.member, **values)
    except Http404:
        form.add_error("member", f"{request.org.name} has no member or service account of this name.")
        return None


def _get_form_values(query: ExplanationQuery) -> dict[str, Any]:
    return {
        "member": query.member.name,
        "tool": query.tool,
        "agent": query.caller.agent,
        "can_prompt": query.caller.can_prompt,
        "arguments": "" if query.arguments is None else json.dumps(query.arguments, ensure_ascii=False),
    }
