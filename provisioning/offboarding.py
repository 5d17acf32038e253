"""Changing a member's access, and ending the work that depended on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from accounts.actions.invitations import withdraw_invitation
from accounts.actions.members import deactivate_member, get_active_member, reinstate_member, revoke_role
from accounts.actions.tokens import revoke_token
from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization, Role
from approvals.actions import cancel_calls, void_decision
from calls.models import Call
from catalog.models import Credential, UserGrant
from core.exceptions import UserFacingError
from notifications.slack.actions import unlink_account
from provisioning.access_impact import Impact, compute_impact, find_standing_agents, load_access, preview_impact
from runs.engine import abort_run
from schedules.actions import transfer_standing_agent
from schedules.schedule_updates import update_next_fire


@contextmanager
def track_access_changes(
    org: Organization, *, by: Member | None, scope: QuerySet[Member] | None = None
) -> Iterator[dict[Member, Impact]]:
    """Wrap every change to a member's state or roles. On exit, end the work that the member may no longer do.

    `scope` limits the comparison to those members. The yielded dict is filled on exit with what was ended.
    """
    tracked = Member.objects.filter(org=org) if scope is None else scope
    impacts: dict[Member, Impact] = {}
    with transaction.atomic():
        org.lock_row()
        before = load_access(tracked)
        yield impacts
        after = load_access(tracked)
        changed_ids = [pk for pk in before if before[pk] != after[pk]]
        for member in Member.objects.filter(pk__in=changed_ids).order_by("name"):
            impacts[member] = compute_impact(member, before[member.pk], after[member.pk])
            _end_work(member, impacts[member], by)


def suspend_member(member: Member, *, by: Member, hand_to: str = "") -> None:
    """Suspend `member`, and transfer their standing agents to the service account `hand_to`, atomically."""
    with member.org.change_atomically(), track_member_access(member, by=by):
        deactivate_member(member, by=by)
        if hand_to:
            new_owner = get_active_member(member.org, hand_to)
            for standing_agent in find_standing_agents(member):
                try:
                    transfer_standing_agent(standing_agent, new_owner, by=by)
                except UserFacingError as error:
                    raise UserFacingError(f"Nothing was changed. {error}", code=error.code) from error


def remove_member(member: Member, *, by: Member, hand_to: str = "") -> None:
    """Revoke all access of `member`, so that a new invitation starts empty. The row stays, as calls refer to it."""
    with member.org.change_atomically():
        suspend_member(member, by=by, hand_to=hand_to)
        for role in Role.objects.filter(member=member, active=True):
            update_and_record("role.taken", role, by=by, active=False)
        for grant in UserGrant.objects.filter(member=member, active=True):
            update_and_record("agent.opted_out", grant, by=by, active=False)
        Credential.objects.filter(member=member).delete()
        unlink_account(member, by=by)
        update_and_record("member.removed", member, by=by, removed=True, accepted=False)
        # Release 0.1.0 ended less at suspension, so a member who is already suspended can still have work.
        _end_work(member, preview_impact(member), by)


def restore_member(member: Member, *, by: Member) -> None:
    with track_member_access(member, by=by):
        reinstate_member(member, by=by)


def revoke_role_and_work(member: Member, name: str, server: str = "", *, by: Member) -> None:
    with track_member_access(member, by=by):
        revoke_role(member, name, server, by=by)


def track_member_access(member: Member, *, by: Member | None) -> AbstractContextManager[dict[Member, Impact]]:
    return track_access_changes(member.org, by=by, scope=Member.objects.filter(pk=member.pk))


def _end_work(member: Member, impact: Impact, by: Member | None) -> None:
    reason = f"{member} was suspended or removed."
    for token in impact.tokens:
        revoke_token(token, by=by)
    for invitation in impact.invitations:
        withdraw_invitation(invitation, by=by)
    for standing_agent in impact.standing_agents:
        standing_agent.lock_row()
        if not standing_agent.schedule.paused:
            update_next_fire(standing_agent, paused=True)
            record_event("schedule.paused", subject=standing_agent, by=by, reason=reason)
    for run in impact.runs:
        abort_run(run, reason, by=by)
    cancel_calls(Call.objects.filter(pk__in=[call.pk for call in impact.calls]), by=by, reason=reason)
    for advance in impact.advance_approvals:
        update_and_record("advance_approval.ended", advance, by=by, ends_at=timezone.now())
    for decision in impact.decisions:
        void_decision(decision, by=by)
