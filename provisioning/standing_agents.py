"""Synchronizing the standing agents that a file declares."""

from collections.abc import Mapping, Sequence

from django.utils import timezone

from core.documents import Document, KeyPath
from core.exceptions import ForbiddenError, UserFacingError
from provisioning.plan import ChangeSet
from schedules.activation import ARMING_TIMEOUT, check_declaration, disarm_standing_agent
from schedules.cron import CronSchedule, resolve_timezone
from schedules.definitions import StandingAgentDefinition, build_standing_agent_values, reuse_vacant_codes
from schedules.models import StandingAgent
from schedules.schedule_updates import apply_declared_schedule, declare_schedule


def sync_standing_agents(
    changes: ChangeSet, document: Document, key_path: KeyPath, declared: Sequence[StandingAgentDefinition], source: str
) -> None:
    """Save `declared`. A new or changed standing agent stays unarmed until `record_changes` arms it after commit."""
    _sync_declarations(
        changes, document, {(*key_path, index): definition for index, definition in enumerate(declared)}, source
    )


def sync_standing_agent(
    changes: ChangeSet, document: Document, definition: StandingAgentDefinition, source: str
) -> None:
    """Like `sync_standing_agents`, for a `document` whose root is one standing agent."""
    _sync_declarations(changes, document, {(): definition}, source)


def _sync_declarations(
    changes: ChangeSet, document: Document, declared: Mapping[KeyPath, StandingAgentDefinition], source: str
) -> None:
    values_by_code = {}
    for key_path, definition in declared.items():
        with document.locate_errors(*key_path, "timezone"):
            resolve_timezone(definition.timezone)
        with document.locate_errors(*key_path, "schedule"):
            CronSchedule.parse(definition.schedule, definition.timezone, timezone.now())
        with document.locate_errors(*key_path):
            if definition.code in values_by_code:
                raise UserFacingError(f"{definition.code} is declared twice", code="duplicate_standing_agent")
            values_by_code[definition.code] = build_standing_agent_values(changes.org, definition, changes.by)
    reuse_vacant_codes(
        StandingAgent.objects.filter(org=changes.org, code__in=values_by_code).exclude(source=source), source
    )
    managed = StandingAgent.objects.filter(org=changes.org, source=source)
    before = {row.code: row for row in managed.select_for_update(no_key=True)}
    saved = changes.sync_rows(StandingAgent.objects.all(), lambda row: row.code, values_by_code, source)
    for key_path, definition in declared.items():
        standing_agent, previous = saved[definition.code], before.get(definition.code)
        if standing_agent.source != source or not standing_agent.active:
            continue
        if previous is None or previous.declared != standing_agent.declared:
            declare_schedule(standing_agent, standing_agent.declared, by=changes.by)
        if previous is None or not previous.active or previous.behavior != standing_agent.behavior:
            if not standing_agent.member.is_service_account and standing_agent.member != changes.by:
                cause = (
                    f"{definition.code} runs as {standing_agent.member}, who alone can change it. "
                    "An admin can remove it"
                )
                raise ForbiddenError(document.format_error(key_path, cause), code="standing_agent_owner_required")
            with document.locate_errors(*key_path, "required_tools"):
                check_declaration(standing_agent)
            managed.filter(pk=standing_agent.pk).update(created_by=changes.by and changes.by.author)
            disarm_standing_agent(standing_agent, retry_in=ARMING_TIMEOUT)
    for standing_agent in managed.all():
        apply_declared_schedule(standing_agent, by=changes.by)
