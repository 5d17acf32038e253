"""Chat pages: list, start, continue and delete threads."""

from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles
from core.exceptions import UserFacingError
from core.pagination import paginate_queryset
from policies.snapshot import get_snapshot
from runs import actions
from runs.actions import create_thread, send_message
from runs.model_turns import THREAD_HISTORY_LENGTH
from runs.models import Binding
from runs.permissions import get_own_thread, get_own_threads
from runs.transcript import compute_transcript_version, get_transcripts
from runs.verification import get_usable_agents


@require_roles("user")
def list_threads(request: MemberRequest) -> HttpResponse:
    parameters, error_message = request.POST or request.GET, ""
    if request.method == "POST":
        try:
            run = create_thread(parameters.get("agent", ""), parameters.get("text", ""), by=request.member)
        except UserFacingError as error:
            error_message = str(error)
        else:
            return redirect("thread", run.thread_id)
    context = {
        "agents": get_usable_agents(get_snapshot(request.org.pk), request.member.pk).values(),
        "has_model": Binding.objects.filter(org=request.org, active=True).exists(),
        "page": paginate_queryset(get_own_threads(request.member), "-id", request.GET.get("after", ""), 20),
        "selected_agent": parameters.get("agent"),
        "text": request.POST.get("text", ""),
        "error": error_message,
    }
    return render(request, "runs/chat.html", context)


@require_roles("user")
def show_thread(request: MemberRequest, thread_id: UUID) -> HttpResponse:
    thread, error_message = get_own_thread(request.member, thread_id), ""
    if request.method == "POST":
        try:
            send_message(thread, request.POST.get("text", ""), by=request.member)
        except UserFacingError as error:
            error_message = str(error)
        else:
            return redirect(thread)
    page = paginate_queryset(thread.runs.all(), "-id", request.GET.get("after", ""), THREAD_HISTORY_LENGTH)
    runs = page.items[::-1]
    lines = get_transcripts(runs, request.member) if runs else {}
    exchanges = [
        {"run": run, "lines": lines[run.pk], "version": compute_transcript_version(run, lines[run.pk])} for run in runs
    ]
    if request.htmx and exchanges and request.GET.get("seen") == exchanges[-1]["version"]:
        return HttpResponse(status=204)
    context = {
        "thread": thread,
        "agent": get_snapshot(request.org.pk).agents.get(thread.agent),
        "page": page,
        "exchanges": exchanges,
        "text": request.POST.get("text", ""),
        "error": error_message,
    }
    return render(request, "runs/thread.html", context)


@require_roles("user")
@require_POST
def delete_thread(request: MemberRequest, thread_id: UUID) -> HttpResponse:
    actions.delete_thread(get_own_thread(request.member, thread_id), by=request.member)
    return redirect("chat")
