"""Detectors for findings about standing agents. They only read; `schedules.findings` stores the results."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db.models import Count, F, OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.db.models.lookups import In
from django.utils import timezone

from accounts.actions.tokens import get_members_with_expired_sign_in
from accounts.models import Organization
from catalog.models import Agent
from core.exceptions import UserFacingError
from core.organization_urls import reverse_unprefixed
from policies.preflight import verify_declared_tools
from policies.snapshot import PolicySnapshot, get_snapshot
from runs.bindings import select_model
from runs.models import FAILED_RUN_STATUSES, OPEN_RUN_STATUSES, Run, RunStatus
from runs.verification import format_expired_sign_in, format_unresolved_tools
from schedules.choices import get_channel_names
from schedules.cron import UTC_TIME_FORMAT
from schedules.finding_kinds import FINDING_KIND_SPECS, FindingKind
from schedules.models import Finding, Slot, StandingAgent

LATE_THRESHOLD = timedelta(minutes=5)
CONSECUTIVE_FAILURE_THRESHOLD = 3


def detect_findings(org: Organization, standing_agent_ids: list[int]) -> Iterator[Finding]:
    """Yield an unsaved `Finding` for each fault of the active standing agents in `standing_agent_ids`."""
    snapshot = get_snapshot(org.pk)
    # Refused and failed runs do not show whether the standing agent calls its tools.
    conclusive_runs = _get_own_runs().filter(status__in=(RunStatus.OK, RunStatus.NO_TOOL_CALLS))
    standing_agents = StandingAgent.objects.filter(pk__in=standing_agent_ids, active=True).select_related(
        "agent", "schedule"
    )
    run_values = standing_agents.annotate(
        last_conclusive_status=Subquery(conclusive_runs.values("status")[:1])
    ).values_list(
        "pk",
        "last_conclusive_status",
        "schedule__last_run__scheduled_for",
        Coalesce("schedule__last_run__started_at", "schedule__last_run__finished_at"),  # it may be stopped while queued
    )
    last_run_by_id = {
        pk: (last_conclusive_status, scheduled_for, started_at)
        for pk, last_conclusive_status, scheduled_for, started_at in run_values
    }
    channels, failing = get_channel_names(snapshot.org.pk), _get_failing_agents(standing_agents)
    expired_members = get_members_with_expired_sign_in().filter(org=snapshot.org).in_bulk()
    skip_details = _describe_skipped_slots(standing_agents)
    prompted_agents = {standing_agent.agent for standing_agent in standing_agents if not standing_agent.steps}
    model_errors = {agent.pk: _get_model_error(agent) for agent in prompted_agents}
    for standing_agent in standing_agents:
        details_by_kind = dict(_detect_definition_findings(snapshot, standing_agent, channels))
        details_by_kind.update(
            _detect_run_findings(standing_agent, *last_run_by_id.get(standing_agent.pk, (None, None, None)))
        )
        if standing_agent.pk in skip_details:
            details_by_kind[FindingKind.SKIPPED_SLOTS] = skip_details[standing_agent.pk]
        if standing_agent.armed and not standing_agent.steps and model_errors[standing_agent.agent_id]:
            details_by_kind[FindingKind.UNUSABLE_MODEL] = model_errors[standing_agent.agent_id]
        if standing_agent.member_id in expired_members:
            details_by_kind[FindingKind.LAPSED_SIGN_IN] = format_expired_sign_in(
                expired_members[standing_agent.member_id]
            )
        if standing_agent.pk in failing:
            details_by_kind[FindingKind.FAILING_RUNS] = (
                f"Its last {CONSECUTIVE_FAILURE_THRESHOLD} runs did not go through. {failing[standing_agent.pk]}"
            )
        for kind, detail in details_by_kind.items():
            spec = FINDING_KIND_SPECS[kind]
            owner = standing_agent.responsible_member if spec.is_author_owned else None
            link = reverse_unprefixed(spec.url_name, standing_agent.code)
            yield Finding(
                kind=kind,
                subject=standing_agent.code,
                standing_agent=standing_agent,
                detail=detail,
                owner=owner,
                link=link,
            )


def _get_own_runs() -> QuerySet[Run]:
    """Return a subquery of the outer standing agent's runs, newest first, without those of a removed predecessor."""
    return Run.objects.filter(
        org=OuterRef("org"),
        standing_agent=OuterRef("code"),
        dry=False,
        created_at__gte=Coalesce(OuterRef("runs_since"), F("created_at")),
    ).order_by("-id")


def _get_model_error(agent: Agent) -> str:
    try:
        select_model(agent.org_id, agent)
    except UserFacingError as error:
        return str(error)
    return ""


def _describe_skipped_slots(standing_agents: QuerySet[StandingAgent]) -> dict[int, str]:
    """Map the id of each standing agent whose started, open run has caused skipped slots to a finding's detail."""
    causes = {RunStatus.WAITING.value: "waits for a call to be approved or sent", RunStatus.RUNNING.value: "is running"}
    skipped_slots = Slot.objects.filter(
        standing_agent__in=standing_agents.filter(schedule__last_run__status__in=causes),
        outcome=Slot.Outcome.SKIPPED,
        at__gte=F("standing_agent__schedule__last_run__created_at"),
    )
    rows = skipped_slots.values_list("standing_agent", "standing_agent__schedule__last_run__status")
    return {
        pk: f"It has skipped {count:,} slot{'' if count == 1 else 's'}, because its last run {causes[status]}."
        for pk, status, count in rows.annotate(slot_count=Count("pk"))
    }


def _get_failing_agents(standing_agents: QuerySet[StandingAgent]) -> dict[int, str]:
    """Map the id of each standing agent whose last `CONSECUTIVE_FAILURE_THRESHOLD` runs failed to the last reason."""
    # Each cause of a refusal has its own finding, which closes as soon as the cause is gone.
    ended = _get_own_runs().exclude(finished_at=None).exclude(status=RunStatus.REFUSED)
    candidates = standing_agents.filter(schedule__last_run__status__in=(*FAILED_RUN_STATUSES, *OPEN_RUN_STATUSES))
    failures = [
        In(Subquery(ended.values("status")[offset : offset + 1]), FAILED_RUN_STATUSES)
        for offset in range(CONSECUTIVE_FAILURE_THRESHOLD)
    ]
    return dict(candidates.filter(*failures).values_list("pk", Subquery(ended.values("reason")[:1])))


def _detect_definition_findings(
    snapshot: PolicySnapshot, standing_agent: StandingAgent, channels: list[str]
) -> Iterator[tuple[FindingKind, str]]:
    if error := standing_agent.schedule.timing.error:
        yield FindingKind.BROKEN_SCHEDULE, f"{error} It will not fire until it is given another schedule."
    elif standing_agent.mismatch:
        declared, effective = (
            f"{timing.description}, {timing.timezone}"
            for timing in (standing_agent.declared, standing_agent.schedule.timing)
        )
        yield FindingKind.SCHEDULE_MISMATCH, f"Declared: {declared}. Fires: {effective}."
    if unresolved := verify_declared_tools(snapshot, standing_agent.build_run().caller, standing_agent.required_tools):
        yield FindingKind.UNRESOLVABLE_TOOL, format_unresolved_tools(unresolved)
    elif not standing_agent.armed and standing_agent.unarmed_reason:
        yield FindingKind.NOT_ARMED, standing_agent.unarmed_reason
    if standing_agent.armed and standing_agent.channel not in ("", *channels):
        yield (
            FindingKind.LOST_CHANNEL,
            f"The channel {standing_agent.channel} is off or removed, so no output is sent.",
        )


def _detect_run_findings(
    standing_agent: StandingAgent,
    last_conclusive_status: str | None,
    scheduled_for: datetime | None,
    started_at: datetime | None,
) -> Iterator[tuple[FindingKind, str]]:
    if last_conclusive_status == RunStatus.NO_TOOL_CALLS:
        tools = ", ".join(standing_agent.required_tools)
        yield (
            FindingKind.NO_TOOL_CALLS,
            f"It declares {tools}, and ran without calling any tool. Its output rests on nothing.",
        )
    if standing_agent.schedule.clock_jump_message:
        yield FindingKind.CLOCK_JUMP, standing_agent.schedule.clock_jump_message
    if standing_agent.schedule.missed_slots_message:
        yield FindingKind.MISSED_SLOTS, standing_agent.schedule.missed_slots_message
    elif scheduled_for and (delay := (started_at or timezone.now()) - scheduled_for) >= LATE_THRESHOLD:
        phrase = (
            f"started {delay.total_seconds() // 60:,.0f} minutes late"
            if started_at
            else "is still waiting for a worker"
        )
        yield FindingKind.LATE_RUN, f"Its run for {scheduled_for:{UTC_TIME_FORMAT}} {phrase}."
