"""Pages that list, create and edit agents."""

from django.contrib import messages
from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import redirect, render

from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from catalog.actions.agents import create_agent, update_agent
from catalog.forms import AgentForm, split_patterns
from catalog.models import Agent
from catalog.permissions import get_visible_agent, get_visible_agents
from core.exceptions import ConflictError
from core.pagination import paginate_queryset
from policies.snapshot import get_snapshot


@require_roles("user")
def list_agents(request: MemberRequest) -> HttpResponse:
    snapshot, agents = get_snapshot(request.org.pk), get_visible_agents(request.member)
    if query := request.GET.get("q", "").strip()[:200]:
        agents = agents.filter(Q(code__icontains=query) | Q(name__icontains=query))
    page = paginate_queryset(agents, "code", request.GET.get("after", ""))
    rows = [
        {
            "agent": agent,
            "tools": len(snapshot.get_claimed_codes(agent)),
            "enabled": agent.pk in snapshot.org_grants,
            "opted_in": agent.pk in snapshot.user_grants.get(request.member.pk, {}),
        }
        for agent in page.items
    ]
    return render(request, "policies/agents.html", {"page": page, "rows": rows, "query": query})


@require_roles("admin")
def add_agent(request: MemberRequest) -> HttpResponse:
    new_agent = Agent(expose_to_mcp=True, tool_codes=split_patterns(request.GET.get("tool_codes", "")))
    form = AgentForm(request.POST if request.method == "POST" else None, new_agent)
    if form.is_valid() and form.definition:
        try:
            agent = create_agent(request.org, form.definition, by=request.member)
        except ConflictError as error:
            form.add_error("code", str(error))
        else:
            messages.success(request, f"{agent.name} is made. It can do nothing until you enable it.")
            return redirect(agent)
    return render(request, "policies/agent_form.html", {"form": form})


@require_roles("admin")
@with_organization_lock
def edit_agent(request: MemberRequest, code: str) -> HttpResponse:
    agent = get_visible_agent(request.member, code)
    form = AgentForm(request.POST if request.method == "POST" else None, agent)
    if form.is_valid() and form.definition:
        update_agent(
            agent, form.definition.to_field_values() | {"active": form.cleaned_data["active"]}, by=request.member
        )
        messages.success(request, f"{agent.name} is saved. The next call sees the change.")
        return redirect(agent)
    return render(request, "policies/agent_form.html", {"form": form, "agent": agent})
