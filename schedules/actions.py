"""Creating, updating and removing standing agents outside a file. Nothing is saved unless its trial passes."""

from datetime import timedelta

from django.db import IntegrityError, transaction
from django.utils import timezone

from accounts.audit import record_event, update_and_record
from accounts.models import Member
from catalog.actions.credentials import get_connected_member_ids
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.task_queue import enqueue_task
from policies.snapshot import get_snapshot
from schedules import activation
from schedules.activation import ArmingTrial, apply_trial, check_declaration, disarm_standing_agent, get_arming_error
from schedules.definitions import (
    IS_VACANT,
    StandingAgentDefinition,
    build_standing_agent_values,
    reuse_vacant_codes,
    serialize_standing_agent,
)
from schedules.findings import refresh_findings
from schedules.models import StandingAgent
from schedules.permissions import can_remove
from schedules.schedule_updates import apply_declared_schedule, declare_schedule, update_next_fire
from schedules.signals import standing_agent_updating


def create_standing_agent(definition: StandingAgentDefinition, *, by: Member) -> StandingAgent:
    standing_agent = StandingAgent(
        org=by.org, created_by=by.author, **build_standing_agent_values(by.org, definition, by)
    )
    same_code = StandingAgent.objects.filter(org=by.org, code=definition.code)
    code_taken_error = ConflictError(
        f"There is already a standing agent {definition.code}. Pick another code.", code="standing_agent_code_taken"
    )
    if existing := same_code.exclude(IS_VACANT).first():
        raise (
            code_taken_error
            if existing.active
            else ConflictError(
                f"{definition.code} was removed, but a file still declares it.", code="standing_agent_still_declared"
            )
        )
    trial = _require_passing_trial(standing_agent)
    try:
        with transaction.atomic():
            standing_agent.pk = next(iter(reuse_vacant_codes(same_code, source="")), None)
            standing_agent.runs_since = timezone.now() if standing_agent.pk else None
            standing_agent.save()
            record_event(
                "standing_agent.added",
                subject=standing_agent,
                by=by,
                declaration=serialize_standing_agent(standing_agent),
            )
            declare_schedule(standing_agent, standing_agent.declared, by=by)
            apply_declared_schedule(standing_agent, by=by)
            apply_trial(standing_agent, trial, by=by)
    except IntegrityError as error:
        raise code_taken_error from error
    return standing_agent


def update_standing_agent(standing_agent: StandingAgent, definition: StandingAgentDefinition, *, by: Member) -> None:
    """Apply `definition`. The stored standing agent keeps firing unchanged until the trial has passed."""
    if definition.code != standing_agent.code:
        raise UserFacingError(
            f"The code of {standing_agent.code} cannot be changed, because its runs refer to it.",
            code="standing_agent_code_immutable",
        )
    definition = definition.model_copy(update={"run_as": definition.run_as or standing_agent.member.name})
    values = build_standing_agent_values(standing_agent.org, definition, by)
    changed = StandingAgent(org=standing_agent.org, created_by=by.author, **values)
    before = serialize_standing_agent(standing_agent)
    trial = (
        _require_passing_trial(changed)
        if changed.behavior != standing_agent.behavior or not standing_agent.armed
        else None
    )
    with transaction.atomic():
        standing_agent.lock_row()
        if not standing_agent.active or serialize_standing_agent(standing_agent) != before:
            raise ConflictError(
                f"Nothing was saved: {standing_agent.code} was changed by someone else meanwhile. Open it again.",
                code="standing_agent_changed",
            )
        standing_agent_updating.send(StandingAgent, standing_agent=standing_agent)
        schedule_changed = changed.declared != standing_agent.declared
        update_and_record(
            "standing_agent.changed", standing_agent, by=by, **values, **({"created_by": by.author} if trial else {})
        )
        if schedule_changed:
            declare_schedule(standing_agent, changed.declared, by=by)
            apply_declared_schedule(standing_agent, by=by)
        if trial:
            apply_trial(standing_agent, trial, by=by)
    refresh_findings(standing_agent.org)


def remove_standing_agent(standing_agent: StandingAgent, *, by: Member) -> None:
    if not can_remove(by, standing_agent):
        raise ForbiddenError(
            f"Only an admin or whoever it runs as can remove {standing_agent.code}. An operator can pause it.",
            code="standing_agent_remove_forbidden",
        )
    with transaction.atomic():
        standing_agent.lock_row()
        update_and_record("standing_agent.removed", standing_agent, by=by, active=False)
        update_next_fire(standing_agent, by=by)
    refresh_findings(standing_agent.org)


def transfer_standing_agent(standing_agent: StandingAgent, to: Member, *, by: Member) -> None:
    """Make the service account `to` the principal. Safe in a transaction: a worker does the dry run later."""
    if not by.has_role("admin"):
        raise ForbiddenError("Only an admin can hand a standing agent to a service account.", code="admin_required")
    if not (to.is_service_account and to.active and to.org_id == standing_agent.org_id):
        raise UserFacingError(
            f"{to} is not an active service account of this organization.", code="service_account_required"
        )
    with transaction.atomic():
        standing_agent.lock_row()
        update_and_record("standing_agent.handed_over", standing_agent, by=by, member=to, created_by=by.author)
        if reason := get_arming_error(standing_agent) or _find_missing_credential(standing_agent):
            raise UserFacingError(
                f"{standing_agent.code} cannot run as {to}. {reason}", code="standing_agent_transfer_refused"
            )
        disarm_standing_agent(standing_agent, retry_in=timedelta(0))
        update_next_fire(standing_agent)
        enqueue_task("schedules.arm", standing_agent.pk)


def _find_missing_credential(standing_agent: StandingAgent) -> str:
    """The reason why a required tool would be refused for lack of the member's own credential, or ""."""
    for tool in get_snapshot(standing_agent.org_id).match_tools(standing_agent.required_tools):
        if tool.needs_credential and standing_agent.member_id not in get_connected_member_ids(tool.server):
            return f"{standing_agent.member} has no working credential for {tool.server.code}, which {tool.code} needs."
    return ""


def _require_passing_trial(standing_agent: StandingAgent) -> ArmingTrial:
    check_declaration(standing_agent)
    trial = activation.run_trial(standing_agent)
    if reason := trial.reason or _find_missing_credential(
        standing_agent
    ):  # a prompt's dry run need not call every tool
        raise UserFacingError(reason, code="arming_trial_failed")
    return trial
