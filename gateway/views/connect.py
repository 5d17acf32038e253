"""The Connect page: a member's MCP addresses, client configuration snippets and connections."""

from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.actions.tokens import issue_token, revoke_token
from accounts.models import Token, TokenScope
from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from catalog.models import Agent
from core.forms import check_form_not_stale
from core.pagination import paginate_queryset
from gateway import actions
from gateway.actions import (
    can_approve_own_calls,
    filter_allowed_agents,
    get_connections,
    get_selectable_agents,
    set_client_approval,
    set_decision_waiting,
)
from gateway.addresses import LOOPBACK_HOSTS
from gateway.forms import McpTokenForm
from gateway.hook_recipes import list_hook_recipes
from gateway.mcp.listing import McpAddress, get_mcp_addresses
from gateway.snippets import build_snippets
from policies.snapshot import get_snapshot


@require_roles("user")
@never_cache
def show_connect_page(request: MemberRequest) -> HttpResponse:
    member, snapshot = request.member, get_snapshot(request.org.pk)
    form, secret = McpTokenForm(request.POST if request.method == "POST" else None), None
    if form.is_valid():
        secret = issue_token(member, TokenScope.MCP, label=form.cleaned_data["label"], by=member)
        form = McpTokenForm()
    addresses = get_mcp_addresses(snapshot, member.pk)
    token_page = paginate_queryset(get_connections(member), "-id", request.GET.get("after", ""))
    agents = get_selectable_agents(snapshot, member)
    context = _build_instructions(request, addresses) | {
        "addresses": addresses,
        "page": token_page,
        "selectable_agents": agents,
        "connections": [(token, _get_allowed_codes(token, agents)) for token in token_page.items],
        "can_approve_own_calls": can_approve_own_calls(snapshot, member),
        "form": form,
        "secret": secret,
    }
    return render(request, "gateway/connect.html", context)


def _get_allowed_codes(token: Token, agents: list[Agent]) -> list[str]:
    return [agent.code for agent in filter_allowed_agents(token, agents)]


def _build_instructions(request: MemberRequest, addresses: list[McpAddress]) -> dict[str, Any]:
    selected_address = next((item for item in addresses if item.agent == request.GET.get("agent")), addresses[0])
    snippets = build_snippets(
        selected_address.url, selected_address.agent.replace(".", "-") if selected_address.agent else "countersign"
    )
    site = urlsplit(settings.URL)
    is_public = site.scheme == "https" and site.hostname not in LOOPBACK_HOSTS
    default_snippet = next(item for item in snippets if is_public or not item.is_hosted)
    return {
        "selected_address": selected_address,
        "snippets": snippets,
        "hook_recipes": list_hook_recipes(get_snapshot(request.org.pk), request.member.pk),
        "snippet": next((item for item in snippets if item.key == request.GET.get("client")), default_snippet),
        "is_public": is_public,
    }


@require_roles("user")
@require_POST
def revoke_connection(request: MemberRequest, token_id: int) -> HttpResponse:
    token = get_object_or_404(get_connections(request.member), pk=token_id)
    revoke_token(token, by=request.member)
    messages.success(request, f"{token.label} is disconnected. Its next request is refused.")
    return redirect("connect")


@require_roles("user")
@require_POST
def edit_client_approval(request: MemberRequest, token_id: int) -> HttpResponse:
    token, is_allowed = get_object_or_404(get_connections(request.member), pk=token_id), "allow" in request.POST
    set_client_approval(token, is_allowed, by=request.member)
    messages.success(
        request, f"Calls from {token.label} are now approved in the {'client' if is_allowed else 'console'}."
    )
    return redirect("connect")


@require_roles("user")
@require_POST
def edit_decision_waiting(request: MemberRequest, token_id: int) -> HttpResponse:
    token, is_enabled = get_object_or_404(get_connections(request.member), pk=token_id), "wait" in request.POST
    set_decision_waiting(token, is_enabled, by=request.member)
    behavior = "stay open until the decision" if is_enabled else "answer at once, with a link"
    messages.success(request, f"Held calls from {token.label} now {behavior}.")
    return redirect("connect")


@require_roles("user")
@require_POST
@with_organization_lock
def set_agents(request: MemberRequest, token_id: int) -> HttpResponse:
    token = get_object_or_404(get_connections(request.member), pk=token_id)
    selectable_agents = get_selectable_agents(get_snapshot(request.org.pk), request.member)
    check_form_not_stale(request.POST, f"the agents of {token.label}", _get_allowed_codes(token, selectable_agents))
    actions.set_agents(token, request.POST.getlist("agents"), by=request.member)
    messages.success(request, f"The agents of {token.label} are saved. The client may need to list its tools again.")
    return redirect("connect")
