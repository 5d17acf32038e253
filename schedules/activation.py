"""Arming a standing agent. It fires only after its tools are verified and a dry run passes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from core.exceptions import UserFacingError
from core.leases import hold_lease, match_active_lease
from core.task_queue import EXECUTORS, QueueName
from core.validation import suggest_closest_match
from policies.gates import Gate
from policies.preflight import verify_declared_tools
from policies.snapshot import get_snapshot
from runs.engine import execute_dry_run
from runs.models import Run, RunStatus
from runs.references import check_references, get_referenced_steps
from runs.verification import format_unresolved_tools
from schedules.choices import get_channel_names
from schedules.findings import refresh_findings
from schedules.models import StandingAgent
from schedules.schedule_updates import update_next_fire

ARMING_TIMEOUT = timedelta(minutes=10)  # how long the sweep skips a standing agent that another process is arming
# Initial and maximum delay after a failed dry run. Dry runs that use a model cost tokens, so they back off further.
FREE_RETRY_DELAYS = (timedelta(seconds=15), timedelta(hours=1))
PAID_RETRY_DELAYS = (timedelta(minutes=15), timedelta(days=1))


@dataclass(frozen=True)
class ArmingTrial:
    reason: str  # why the standing agent cannot be armed, or ""
    revision: int
    run: Run | None = None


def check_declaration(standing_agent: StandingAgent) -> None:
    """Raise `UserFacingError` for a declaration that would be invalid under any grants."""
    if not standing_agent.required_tools:
        raise UserFacingError("required_tools is empty. Name each tool that it may use.", code="required_tools_empty")
    snapshot = get_snapshot(standing_agent.org_id)
    for number, step in enumerate(standing_agent.steps, 1):
        if step["tool"] not in standing_agent.required_tools:
            raise UserFacingError(
                f"A step uses {step['tool']}, which is not in required_tools.", code="step_tool_not_declared"
            )
        tool = snapshot.find_tool(step["tool"])
        if tool and not all(map(get_referenced_steps, filter(None, tool.schema.iter_secrets(step["arguments"])))):
            raise UserFacingError(
                f"Step {number} holds the value of a secret field, and operators and auditors can read steps. "
                "Take it from an earlier step's result, or store it with the server.",
                code="step_contains_secret",
            )
    check_references(standing_agent.steps)
    unresolved = verify_declared_tools(snapshot, standing_agent.build_run().caller, standing_agent.required_tools)
    unfixable = {
        code: verdict
        for code, verdict in unresolved.items()
        if verdict.gate == Gate.TOOL or code not in standing_agent.agent.claims
    }
    if unfixable:
        raise UserFacingError(format_unresolved_tools(unfixable), code="declared_tool_unresolved")


def get_arming_error(standing_agent: StandingAgent) -> str:
    """Return why the declared tools or the channel do not resolve, worded as for a refused run, or ""."""
    unresolved = verify_declared_tools(
        get_snapshot(standing_agent.org_id), standing_agent.build_run().caller, standing_agent.required_tools
    )
    if (
        not unresolved
        and standing_agent.channel
        and standing_agent.channel not in (channel_names := get_channel_names(standing_agent.org_id))
    ):
        suggestion = suggest_closest_match(standing_agent.channel, channel_names)
        return f"There is no notification channel {standing_agent.channel!r}.{suggestion}"
    return format_unresolved_tools(unresolved)


def run_trial(standing_agent: StandingAgent) -> ArmingTrial:
    """Verify `standing_agent` and execute a dry run. It may be unsaved, and is not modified."""
    revision = get_snapshot(standing_agent.org_id).org.revision
    if reason := get_arming_error(standing_agent):
        return ArmingTrial(reason, revision)
    run = execute_dry_run(standing_agent.build_run(dry=True))
    reason = "" if run.status == RunStatus.OK else f"Its dry run did not pass. {run.reason}".strip()
    return ArmingTrial(reason, revision, run)


def apply_trial(standing_agent: StandingAgent, trial: ArmingTrial, *, by: Member | None) -> None:
    """Arm the locked `standing_agent` if `trial` passed. Otherwise store the reason and the retry time."""
    standing_agent.armed, standing_agent.unarmed_reason, standing_agent.tried_revision = (
        not trial.reason,
        trial.reason,
        trial.revision,
    )
    standing_agent.retry_at = None
    if standing_agent.armed:
        standing_agent.failed_dry_runs = 0
        record_event("standing_agent.armed", subject=standing_agent, by=by, dry_run=trial.run and trial.run.pk)
    elif trial.run is None:
        standing_agent.retry_at = timezone.now() + ARMING_TIMEOUT
    else:
        used_tokens = trial.run.total_tokens > 0
        initial_delay, max_delay = PAID_RETRY_DELAYS if used_tokens else FREE_RETRY_DELAYS
        standing_agent.retry_at = timezone.now() + min(
            initial_delay * 2 ** min(standing_agent.failed_dry_runs, 16), max_delay
        )
        standing_agent.failed_dry_runs += 1
        standing_agent.tried_revision = None if used_tokens else trial.revision
    standing_agent.save()
    update_next_fire(standing_agent)


def arm_standing_agent(standing_agent: StandingAgent, *, by: Member | None = None) -> bool:
    """Run a trial and return `armed`. The result is discarded if the behavior fields changed during the trial."""
    # An explicit request does not wait for another process's trial. The lease only keeps retries away.
    with hold_lease(StandingAgent.objects.filter(armed=False), standing_agent.pk):
        return _run_and_apply_trial(standing_agent, by=by)


def arm_organization(org_id: int, report_progress: Callable[[str], object], *, timeout: float | None) -> None:
    """Try to arm each active, unarmed standing agent of the organization, one after another.

    With a `timeout`, the dry runs use a thread of the `runs` queue, and continue there after `timeout` seconds.
    """
    unarmed = StandingAgent.objects.filter(org_id=org_id, active=True, armed=False)
    standing_agents, finished = list(unarmed.order_by("code")), threading.Event()

    def arm_all() -> None:
        try:
            for standing_agent in standing_agents:
                report_progress(f"Trying {standing_agent.code} in a dry run")
                arm_standing_agent(standing_agent)
        finally:
            finished.set()

    if timeout is None:
        arm_all()
    elif standing_agents:
        EXECUTORS[QueueName.RUNS].submit(arm_all)
        finished.wait(timeout)


def _run_and_apply_trial(standing_agent: StandingAgent, *, by: Member | None) -> bool:
    standing_agent.refresh_from_db()
    if standing_agent.active and not standing_agent.armed:
        behavior, trial = standing_agent.behavior, run_trial(standing_agent)
        with transaction.atomic():
            standing_agent.lock_row()
            if standing_agent.active and not standing_agent.armed and standing_agent.behavior == behavior:
                apply_trial(standing_agent, trial, by=by)
    return standing_agent.armed


def disarm_standing_agent(standing_agent: StandingAgent, *, retry_in: timedelta) -> None:
    """Clear `armed`. Call this in the transaction that changes the behavior fields."""
    standing_agent.armed, standing_agent.unarmed_reason, standing_agent.failed_dry_runs = False, "", 0
    standing_agent.retry_at, standing_agent.tried_revision = timezone.now() + retry_in, None
    standing_agent.save(update_fields=["armed", "unarmed_reason", "failed_dry_runs", "retry_at", "tried_revision"])


def get_retryable_agents() -> QuerySet[StandingAgent]:
    changed = Q(tried_revision__lt=F("org__revision")) | Q(tried_revision__gt=F("org__revision"))
    retryable = StandingAgent.objects.filter(changed | Q(retry_at__lte=timezone.now()), active=True, armed=False)
    return retryable.exclude(match_active_lease())


def retry_arming(standing_agent_id: int) -> None:
    """Retry arming for the sweep. Of several concurrent workers, only one executes the dry run."""
    with hold_lease(get_retryable_agents(), standing_agent_id) as is_acquired:
        if is_acquired and (standing_agent := StandingAgent.objects.filter(pk=standing_agent_id).first()):
            _run_and_apply_trial(standing_agent, by=None)
            refresh_findings(standing_agent.org)
