"""Member actions on runs: chat, start a run through the REST API, and stop a run."""

from collections.abc import Sequence

from django.db import transaction
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from calls.models import Call, CallState
from catalog.models import Agent
from core.exceptions import ConflictError, ForbiddenError, TooLargeError, UserFacingError
from core.fields import sanitize_text
from policies.preflight import list_allowed_tools
from policies.snapshot import get_snapshot
from runs.bindings import select_model
from runs.engine import abort_run, start_run
from runs.models import OPEN_RUN_STATUSES, Entry, Run, RunOrigin, RunStatus, Thread
from runs.permissions import can_stop_run
from runs.verification import format_unusable_agent, get_refusal_reason, get_usable_agents

MAX_PROMPT_CHARS = 100_000
MAX_ACTIVE_RUNS_PER_MEMBER = 100  # queued or running; stops one member's script from delaying scheduled runs


def create_thread(agent_code: str, text: str, *, by: Member) -> Run:
    with transaction.atomic():
        agent, text = _get_usable_agent(agent_code, by), _validate_prompt(text)
        thread = Thread.objects.create(org_id=by.org_id, member=by, agent=agent.code, title=Thread.build_title(text))
        return send_message(thread, text, by=by)


def send_message(thread: Thread, text: str, *, by: Member) -> Run:
    agent = _get_usable_agent(thread.agent, by)
    run = Run(
        org_id=by.org_id,
        member=by,
        agent=agent.code,
        origin=RunOrigin.CHAT,
        thread=thread,
        prompt=_validate_prompt(text),
    )
    return _start_member_run(run, agent, by)


def delete_thread(thread: Thread, *, by: Member) -> None:
    """Delete the thread and its transcripts. The runs remain, with their calls and costs."""
    with transaction.atomic():
        by.lock_row()
        _check_no_open_run(thread)
        record_event("thread.deleted", subject=thread, by=by)
        Entry.objects.filter(run__thread=thread).delete()
        thread.runs.update(thread=None, prompt="", output="")
        thread.delete()


def start_workflow_run(agent: Agent, prompt: str, tools: Sequence[str] | None, on_hold: str, *, by: Member) -> Run:
    """Start a run of `agent`. If `tools` is None, declare each of its tools that `by` can currently call."""
    if not agent.expose_to_workflow:
        raise ForbiddenError(
            f"{agent} cannot be started over the REST API. Its author can set expose_to_workflow.",
            code="agent_not_exposed_to_workflow",
        )
    _get_usable_agent(agent.code, by)
    snapshot = get_snapshot(by.org_id)
    run = Run(
        org_id=by.org_id,
        member=by,
        agent=agent.code,
        origin=RunOrigin.API,
        prompt=_validate_prompt(prompt),
        on_hold=on_hold,
    )
    if tools is None:
        run.declared_tools = sorted(snapshot.get_claimed_codes(agent))
        tools = [verdict.tool.code for verdict in list_allowed_tools(snapshot, run.caller) if verdict.tool]
    run.declared_tools = sorted({tool.code if (tool := snapshot.find_tool(name)) else name for name in tools})
    if reason := get_refusal_reason(snapshot, run):
        raise UserFacingError(reason, code="run_refused")
    return _start_member_run(run, agent, by)


def stop_run(run: Run, *, by: Member) -> None:
    if not can_stop_run(by, run):
        raise ForbiddenError(
            f"Only {run.member}, an operator or an admin can stop this run.", code="run_stop_forbidden"
        )
    with transaction.atomic():
        if not abort_run(run, f"{by} stopped the run.", by=by):
            raise ConflictError("This run has already ended.", code="run_already_ended")
        # No run will collect these outcomes. Otherwise the thread's next identical write would join a cancelled call.
        Call.objects.filter(run_id=run.pk, state=CallState.CANCELLED).update(collected_at=timezone.now())


def _start_member_run(run: Run, agent: Agent, by: Member) -> Run:
    select_model(by.org_id, agent)  # report a missing model to the caller now, instead of through a refused run
    with transaction.atomic():
        by.lock_row()
        if run.thread:
            _check_no_open_run(run.thread)
        active_runs = Run.objects.filter(org_id=by.org_id, status__in=(RunStatus.QUEUED, RunStatus.RUNNING), member=by)
        if active_runs.count() >= MAX_ACTIVE_RUNS_PER_MEMBER:
            raise ConflictError(
                f"You have {MAX_ACTIVE_RUNS_PER_MEMBER} runs queued or running, which is the limit. "
                "Let some of them end.",
                code="too_many_active_runs",
            )
        run.on_behalf_of = by.issuer
        start_run(run)
        record_event("run.started", subject=run, by=by, origin=run.origin)
    return run


def _check_no_open_run(thread: Thread) -> None:
    if thread.runs.filter(status__in=OPEN_RUN_STATUSES).exists():
        raise ConflictError(
            "The agent has not finished with your last message. Wait for it, or stop it.", code="thread_busy"
        )


def _get_usable_agent(code: str, member: Member) -> Agent:
    agent = get_usable_agents(get_snapshot(member.org_id), member.pk).get(code.strip())
    if agent is None:
        raise ForbiddenError(format_unusable_agent(sanitize_text(code, 200)), code="agent_not_usable")
    return agent


def _validate_prompt(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARS:
        raise TooLargeError(
            f"The text is {len(text):,} characters, over the limit of {MAX_PROMPT_CHARS:,}.", code="prompt_too_long"
        )
    if not (text := sanitize_text(text, MAX_PROMPT_CHARS).replace("\r\n", "\n").strip()):
        raise UserFacingError("Write what the agent should do.", code="prompt_empty")
    return text
