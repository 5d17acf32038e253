"""Pages for adding, editing and syncing servers, and for accepting their tool changes."""

from django.contrib import messages
from django.db import transaction
from django.db.models import Count, Max, Q
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from catalog.actions import servers
from catalog.actions.credentials import get_connected_member_ids
from catalog.actions.profiles import get_profile_status, recognize_pending_profile, set_server_profile
from catalog.actions.servers import (
    ServerCreate,
    ServerUpdate,
    create_server_agent,
    get_servers_with_counts,
    is_host_operator,
    update_server,
)
from catalog.actions.tools import set_permission_roles
from catalog.diffs import build_tool_diffs
from catalog.forms import ServerForm
from catalog.models import Agent, OrgGrant, Server
from catalog.pinning import accept_tool_changes
from catalog.sync import check_server
from core.forms import catch_form_errors, check_form_not_stale
from core.pagination import paginate_queryset

MAX_LISTED_TOOLS = 12


def _get_server(request: MemberRequest, code: str) -> Server:
    return get_object_or_404(get_servers_with_counts(request.org), code=code)


@require_roles("admin")
def list_servers(request: MemberRequest) -> HttpResponse:
    page = paginate_queryset(get_servers_with_counts(request.org), "code", request.GET.get("after", ""), 100)
    return render(request, "catalog/servers.html", {"page": page})


@require_roles("admin")
def show_server(request: MemberRequest, code: str) -> HttpResponse:
    server = _get_server(request, code)
    connected_ids = get_connected_member_ids(server)
    context = {
        "server": server,
        "is_operator": is_host_operator(request.member),
        "tools": server.tools.filter(active=True).order_by("code")[:MAX_LISTED_TOOLS],
        "withdrawn_count": server.tools.filter(active=False).count(),
        "agents": _get_claiming_agents(server),
        "permissions": server.permissions.filter(active=True).order_by("code"),
        "profile_status": get_profile_status(server),
        "connected_count": len(connected_ids),
        "must_connect": server.is_mcp and server.member_auth and request.member.pk not in connected_ids,
    }
    return render(request, "catalog/server.html", context)


@require_roles("admin")
def add_server(request: MemberRequest) -> HttpResponse:
    kind = request.GET.get("kind", "")
    is_local, is_client = kind == Server.Kind.LOCAL, kind == Server.Kind.CLIENT
    form = ServerForm(request.POST or None, Server(kind=kind if is_local or is_client else Server.Kind.REMOTE))
    if definition := form.to_definition(ServerCreate):
        with catch_form_errors(form):
            return redirect_to_server(servers.add_server(request.org, definition, by=request.member))
    context = {
        "form": form,
        "is_local": is_local,
        "is_client": is_client,
        "is_operator": is_host_operator(request.member),
    }
    return render(request, "catalog/server_form.html", context)


@require_roles("admin")
def edit_server(request: MemberRequest, code: str) -> HttpResponse:
    server = _get_server(request, code)
    if server.kind in (Server.Kind.BUILT_IN, Server.Kind.CLIENT):
        raise Http404
    form = ServerForm(request.POST or None, server)
    if settings := form.to_definition(ServerUpdate):
        with catch_form_errors(form):
            update_server(server, settings, by=request.member)
            messages.success(request, f"{server.code} is saved.")
            return redirect(server)
    context = {
        "form": form,
        "server": server,
        "is_local": server.command,
        "is_operator": is_host_operator(request.member),
    }
    return render(request, "catalog/server_form.html", context)


@require_roles("admin")
@require_POST
def test_server(request: MemberRequest, code: str) -> HttpResponse:
    server = _get_server(request, code)
    messages.success(request, f"{server.code} {check_server(server, by=request.member, sync_tools=False)}.")
    return redirect(server)


@require_roles("admin")
@require_POST
def sync_server(request: MemberRequest, code: str) -> HttpResponse:
    return sync_and_redirect(request, _get_server(request, code))


@require_roles("admin")
@require_POST
def set_server_active(request: MemberRequest, code: str, active: bool) -> HttpResponse:
    server = _get_server(request, code)
    servers.set_server_active(server, active, by=request.member)
    messages.success(request, f"{server.code} is {'active' if active else 'deactivated. Its tools are refused'}.")
    can_sync = active and server.is_mcp and not server.awaits_operator and not server.member_auth
    return sync_and_redirect(request, server) if can_sync else redirect(server)


@require_roles("admin")
@require_POST
def allow_server(request: MemberRequest, code: str) -> HttpResponse:
    server = _get_server(request, code)
    servers.allow_server(server, by=request.member, seen=request.POST.get("seen", ""))
    messages.success(request, f"{server.code} is allowed.")
    return sync_and_redirect(request, server) if server.active else redirect(server)


@require_roles("admin")
def list_tool_changes(request: MemberRequest, code: str) -> HttpResponse:
    server = _get_server(request, code)
    # Aggregated before the page is read, so that `up_to` covers no change that is newer than the page.
    totals = server.changes.aggregate(
        up_to=Max("pk"),
        all=Count("pk"),
        new=Count("pk", filter=Q(tool=None)),
        changed=Count("tool"),
        side_effects=Count("pk", filter=~Q(side_effects_before="")),
    )
    page = paginate_queryset(server.changes.select_related("tool"), "position", request.GET.get("after", ""))
    diffs = build_tool_diffs(page.items, request.org.pk)
    offer_agent = not server.tools.exists() and not any(diff.agents for diff in diffs)
    context = {"server": server, "totals": totals, "page": page, "diffs": diffs, "offer_agent": offer_agent}
    if not server.tools.exists():
        context["profile"] = recognize_pending_profile(server)
    return render(request, "catalog/server_changes.html", context)


@require_roles("admin")
@require_POST
def accept_changes(request: MemberRequest, code: str, change_id: int, include_earlier: bool = False) -> HttpResponse:
    server = _get_server(request, code)
    with transaction.atomic():
        if include_earlier:
            accepted = accept_tool_changes(server, by=request.member, up_to=change_id)
        else:
            accepted = accept_tool_changes(server, by=request.member, ids=[change_id])
        if profile := request.POST.get("profile"):
            set_server_profile(server, profile, by=request.member)
        # In the same transaction, because the agent may need a confirmation, which repeats this request.
        response = _create_agent_and_redirect(request, server) if "agent" in request.POST else None
    messages.success(request, f"Accepted {accepted[0] if len(accepted) == 1 else f'{len(accepted):,} tools'}.")
    return response or redirect_to_server(server)


@require_roles("admin")
@require_POST
def set_profile(request: MemberRequest, code: str) -> HttpResponse:
    server, name = _get_server(request, code), request.POST.get("profile", "")
    set_server_profile(server, name, by=request.member)
    messages.success(request, f"{server.code} uses the {name} profile." if name else f"{server.code} has no profile.")
    return redirect(server)


@require_roles("admin")
@require_POST
def create_agent(request: MemberRequest, code: str) -> HttpResponse:
    return _create_agent_and_redirect(request, _get_server(request, code))


@require_roles("admin")
@require_POST
@with_organization_lock
def edit_permission_roles(request: MemberRequest, code: str) -> HttpResponse:
    server = _get_server(request, code)
    permission = get_object_or_404(server.permissions, code=request.POST.get("permission", "").replace("\0", ""))
    check_form_not_stale(request.POST, f"the permission {permission.code}", permission.added_roles)
    set_permission_roles(permission, request.POST.get("roles", "").replace(",", " ").split(), by=request.member)
    messages.success(request, f"The roles that hold {permission.code} are saved.")
    return redirect(server)


def sync_and_redirect(request: MemberRequest, server: Server) -> HttpResponse:
    result = check_server(server, by=request.member)
    messages.success(request, f"{server.code} {result}.")
    return redirect_to_server(server)


def redirect_to_server(server: Server) -> HttpResponse:
    return redirect("server_changes", server.code) if server.changes.exists() else redirect(server)


def _create_agent_and_redirect(request: MemberRequest, server: Server) -> HttpResponse:
    agent = create_server_agent(server, by=request.member)
    messages.success(request, f"{agent.name} is enabled and you have opted in, so your MCP client has these tools.")
    return redirect(server)


def _get_claiming_agents(server: Server) -> list[tuple[Agent, bool]]:
    """Return each active agent that claims an active tool of `server`, and whether the agent is enabled."""
    tool_codes = sorted(server.tools.filter(active=True).values_list("code", flat=True))
    enabled_ids = set(OrgGrant.objects.filter(org_id=server.org_id, active=True).values_list("agent_id", flat=True))
    agents = sorted(Agent.objects.filter(org_id=server.org_id, active=True), key=str)
    return [(agent, agent.pk in enabled_ids) for agent in agents if agent.claims.select_matches(tool_codes)]
