"""An agent's page: an admin enables it and picks its tools, and a member opts in and narrows them."""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from catalog.actions import grants
from catalog.actions.grants import enable_agent, get_opt_ins, get_previous_tool_codes
from catalog.models import Agent, Tool
from catalog.permissions import get_target_member, get_visible_agent
from core.forms import catch_form_errors
from core.pagination import paginate_queryset
from policies.forms import GrantForm
from policies.gates import check_permissions
from policies.grant_preview import preview_grant
from policies.snapshot import PolicySnapshot, get_snapshot
from policies.tool_picker import ToolPicker

ALL_TOOLS = ["*"]


@require_roles("user")
def show_agent(request: MemberRequest, code: str) -> HttpResponse:
    return _edit_org_grant(request, code) if request.member.has_role("admin") else edit_user_grant(request, code)


@with_organization_lock
def _edit_org_grant(request: MemberRequest, code: str) -> HttpResponse:
    agent, snapshot = get_visible_agent(request.member, code), get_snapshot(request.org.pk)
    context = _get_picker_context(request, snapshot, _build_org_grant_context, agent.code)

    def save_grant() -> str:
        enable_agent(agent, context["picker"].patterns, by=request.member)
        if agent.pk in snapshot.org_grants:
            return f"The tools of {agent.name} are saved."
        return f"{agent.name} is enabled. Members can now opt in."

    return _handle_picker_form(request, agent, save_grant, context)


@with_organization_lock
def edit_user_grant(request: MemberRequest, code: str) -> HttpResponse:
    agent, snapshot = get_visible_agent(request.member, code), get_snapshot(request.org.pk)
    member = get_target_member(request.member, request.GET.get("member", ""))
    context = _get_picker_context(request, snapshot, _build_user_grant_context, agent.code, member.pk)

    def save_grant() -> str:
        patterns = context["picker"].patterns
        grants.opt_in(member, agent, None if patterns == ALL_TOOLS else patterns, by=request.member)
        return f"The tools of {member} for {agent.name} are saved."

    return _handle_picker_form(request, agent, save_grant, context | {"target_member": member})


def _get_picker_context(
    request: MemberRequest,
    snapshot: PolicySnapshot,
    build_context: Callable[..., dict[str, Any]],
    *context_args: str | int,
) -> dict[str, Any]:
    """Build the context from the POST data or, memoized because it scans all the agent's tools, the saved grant."""
    if request.method == "POST":
        return build_context(snapshot, request.POST, *context_args)
    return snapshot.memoize((build_context, context_args), lambda: build_context(snapshot, None, *context_args))


def _build_org_grant_context(snapshot: PolicySnapshot, form: QueryDict | None, code: str) -> dict[str, Any]:
    agent = snapshot.agents[code]
    grant = snapshot.org_grants.get(agent.pk)
    patterns = grant.allowed_tool_codes if grant else get_previous_tool_codes(agent)
    picker = _build_picker(
        form, snapshot.match_tools(agent.tool_codes), agent.tool_codes if patterns is None else patterns
    )
    preview = preview_grant(snapshot, agent, picker.patterns)
    return {"tab": "grant", "picker": picker, "unlocked": preview, "saved": grant.allowed_tool_codes if grant else []}


def _build_user_grant_context(
    snapshot: PolicySnapshot, form: QueryDict | None, code: str, member_id: int
) -> dict[str, Any]:
    agent = snapshot.agents[code]
    grant, user_grant = snapshot.org_grants.get(agent.pk), snapshot.user_grants.get(member_id, {}).get(agent.pk)
    offered = preview_grant(snapshot, agent, grant.allowed_tool_codes if grant else ALL_TOOLS).tools
    patterns = (
        user_grant.allowed_tool_codes if user_grant else get_previous_tool_codes(agent, snapshot.all_members[member_id])
    )
    saved = ALL_TOOLS if patterns is None else patterns
    picker = _build_picker(form, offered, saved)
    preview = preview_grant(snapshot, agent, picker.patterns, within=offered)
    forbidden_tools = [
        tool
        for tool in preview.tools
        if member_id in snapshot.members and check_permissions(snapshot, member_id, agent, tool)
    ]
    return {
        "tab": "own",
        "picker": picker,
        "unlocked": preview,
        "forbidden_tools": forbidden_tools,
        "user_grant": user_grant,
        "saved": saved if user_grant else [],
    }


def _build_picker(form: QueryDict | None, offered: list[Tool], saved: list[str]) -> ToolPicker:
    return ToolPicker(offered, saved) if form is None else ToolPicker.from_form(offered, form)


def _handle_picker_form(
    request: MemberRequest, agent: Agent, save_grant: Callable[[], str], context: dict[str, Any]
) -> HttpResponse:
    form_data = request.POST.dict() | {"allowed": "\n".join(context["picker"].patterns)}
    form = GrantForm(form_data, initial={"allowed": "\n".join(context["saved"])})
    if "save" in request.POST and form.is_valid():
        with catch_form_errors(form):
            messages.success(request, save_grant())
            return redirect(request.get_full_path())
    template = "policies/agent_picker_update.html" if request.htmx else "policies/agent.html"
    return render(request, template, _build_agent_context(request, agent) | context | {"form": form})


def _build_agent_context(request: MemberRequest, agent: Agent) -> dict[str, Any]:
    snapshot = get_snapshot(request.org.pk)
    return {
        "agent": agent,
        "grant": snapshot.org_grants.get(agent.pk),
        "opted_in": agent.pk in snapshot.user_grants.get(request.member.pk, {}),
        "feature_missing": agent.gated_by_feature not in ("", *snapshot.org.features),
    }


@require_roles("admin")
def list_agent_members(request: MemberRequest, code: str) -> HttpResponse:
    agent, snapshot = get_visible_agent(request.member, code), get_snapshot(request.org.pk)
    rows = get_opt_ins(agent)
    accounts = [
        member.name
        for member in snapshot.members.values()
        if member.is_service_account and agent.pk not in snapshot.user_grants.get(member.pk, {})
    ]
    context = {
        "tab": "members",
        "page": paginate_queryset(rows, "id", request.GET.get("after", "")),
        "accounts": sorted(accounts),
    }
    return render(request, "policies/agent_members.html", _build_agent_context(request, agent) | context)


@require_roles("user")
@require_POST
def opt_in(request: MemberRequest, code: str) -> HttpResponse:
    member = get_target_member(request.member, request.POST.get("member", ""))
    agent = get_visible_agent(request.member, code)
    grants.opt_in(member, agent, get_previous_tool_codes(agent, member), by=request.member)
    return redirect_back(request)


@require_roles("user")
@require_POST
def opt_out(request: MemberRequest, code: str) -> HttpResponse:
    member = get_target_member(request.member, request.POST.get("member", ""))
    grants.opt_out(member, get_visible_agent(request.member, code), by=request.member)
    return redirect_back(request)
