"""Pages that disable an agent and that stop the writes of an organization or an agent."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from accounts.models import AuditEvent
from accounts.permissions import MemberRequest, redirect_back, require_roles
from calls.dependents import count_approved_writes, get_dependents
from catalog.actions import grants
from catalog.actions.agents import set_writes_stopped
from catalog.permissions import get_visible_agent, get_visible_agents


@require_roles("admin")
def disable_agent(request: MemberRequest, code: str) -> HttpResponse:
    agent = get_visible_agent(request.member, code)
    if request.method == "POST":
        grants.disable_agent(agent, by=request.member)
        messages.success(request, f"{agent.name} is disabled.")
        return redirect(agent)
    return render(request, "calls/agent_disable.html", {"agent": agent, "dependents": get_dependents(agent)})


@require_roles("admin")
def edit_stop_switches(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        agent = get_visible_agent(request.member, request.POST["agent"]) if "agent" in request.POST else None
        stopped = "resume" not in request.POST
        set_writes_stopped(request.org, agent, stopped=stopped, by=request.member)
        messages.success(
            request, f"Writes of {(agent or request.org).name} {'are stopped' if stopped else 'run again'}."
        )
        return redirect_back(request)
    stop_events = AuditEvent.objects.filter(org=request.org, action="writes.stopped", subject_type="organization")
    context = {
        "last_stop": stop_events.order_by("-at").first(),
        "approved_write_count": count_approved_writes(request.org.pk),
        "stopped_agents": get_visible_agents(request.member).filter(writes_stopped=True).order_by("code"),
    }
    return render(request, "calls/stop.html", context)
