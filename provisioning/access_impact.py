"""The unfinished work that depends on a member's access, and so ends when that access is revoked."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from django.db.models import Q, QuerySet, Subquery
from django.utils import timezone

from accounts.actions.tokens import get_tokens_known_to
from accounts.models import Invitation, Member, Role, Token
from approvals.actions import UNSENT_STATES, get_cancellable_calls
from approvals.models import AdvanceApproval, Decision
from calls.models import Call, CallState
from core.queries import InSubquery, disable_index
from runs.models import OPEN_RUN_STATUSES, Run, RunOrigin
from schedules.models import StandingAgent

MAX_NAMES_IN_SUMMARY = 5


@dataclass(frozen=True)
class Access:
    """A member's state and roles at one moment. Each role is a name and a server code, or "" for every server."""

    active: bool
    roles: frozenset[tuple[str, str]] = frozenset()

    def has_role(self, name: str, server: str = "") -> bool:
        # A decision records the role "requester" when members may confirm their own calls.
        is_implicit = name in ("user", "requester")
        return self.active and (is_implicit or not self.roles.isdisjoint({(name, ""), (name, server)}))


@dataclass(frozen=True)
class Impact:
    """The work that a change to one member's access ends."""

    tokens: list[Token] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    standing_agents: list[StandingAgent] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    advance_approvals: list[AdvanceApproval] = field(default_factory=list)
    invitations: list[Invitation] = field(default_factory=list)

    def summarize(self) -> str:
        """One clause for each kind of work that ends, or "" if there is none."""
        names_by_outcome: dict[str, Sequence[object]] = {
            "tokens revoked": self.tokens,
            "calls cancelled": self.calls,
            "runs stopped": self.runs,
            "standing agents paused": self.standing_agents,
            "approvals voided": [decision.call for decision in self.decisions],
            "advance approvals ended": self.advance_approvals,
            "invitations withdrawn": self.invitations,
        }
        return "; ".join(f"{outcome}: {_join_names(names)}" for outcome, names in names_by_outcome.items() if names)


def load_access(members: QuerySet[Member]) -> dict[int, Access]:
    """The current access of `members`, by member id."""
    roles = defaultdict(set)
    rows = Role.objects.filter(member__in=members, active=True).values_list("member_id", "name", "server")
    for member_id, name, server in rows:
        roles[member_id].add((name, server))
    return {pk: Access(active, frozenset(roles[pk])) for pk, active in members.values_list("pk", "active")}


def preview_impact(member: Member, role: str = "", server: str = "") -> Impact:
    """Return the work that revoking `role` on `server` would end or, without `role`, that a suspension would."""
    before = load_access(Member.objects.filter(pk=member.pk))[member.pk]
    after = Access(before.active, before.roles - {(role, server)}) if role else Access(active=False)
    return compute_impact(member, before, after)


def compute_impact(member: Member, before: Access, after: Access) -> Impact:
    """Work survives only if both `before` and `after` authorize it.

    `before` matters when access is restored: release 0.1.0, or a request that raced the revocation, can have left
    work that would otherwise become valid again.
    """

    def keeps_role(name: str, server: str = "") -> bool:
        return before.has_role(name, server) and after.has_role(name, server)

    stays_active = before.active and after.active
    advance_approvals = AdvanceApproval.objects.filter(
        Q(given_by=member) | Q(member=member), org_id=member.org_id, ends_at__gt=timezone.now()
    )
    invitations = Invitation.objects.filter(org_id=member.org_id)
    sent = invitations.none() if keeps_role("admin") else invitations.filter(invited_by=member)
    received = invitations.none() if after.active else invitations.filter(email=member.name)
    return Impact(
        tokens=list(_find_tokens(member, before, after).order_by("-id")),
        calls=[] if stays_active else _find_calls(member),
        runs=[] if stays_active else _find_runs(member),
        standing_agents=[
            standing_agent
            for standing_agent in ([] if stays_active else find_standing_agents(member))
            if not (after.active and standing_agent.source)  # a file that restores both intends it to run
        ],
        decisions=[
            decision
            for decision in _find_decisions(member)
            if not all(keeps_role(name, decision.call.server) for name in decision.role.split(", "))
        ],
        advance_approvals=[
            advance
            for advance in advance_approvals.select_related("member").order_by("-id")
            if not stays_active or (advance.given_by_id == member.pk and not keeps_role("reviewer", advance.server))
        ],
        invitations=list((sent | received).order_by("email")),
    )


def find_standing_agents(member: Member) -> list[StandingAgent]:
    return list(StandingAgent.objects.filter(member=member, active=True).order_by("code"))


def _find_tokens(member: Member, before: Access, after: Access) -> QuerySet[Token]:
    tokens = get_tokens_known_to(member)
    if not (before.active and after.active):
        return tokens
    # Only an admin may obtain a service account's secret, and a former admin could use it to regain the role.
    return tokens.filter(issuer=member) if before.has_role("admin") and not after.has_role("admin") else tokens.none()


def _find_calls(member: Member) -> list[Call]:
    """Unsent calls that `member` requested, except those of standing agents that they only wrote."""
    deferred_fields = ("arguments_text", "encrypted_arguments", "result")
    calls = list(get_cancellable_calls(member).defer(*deferred_fields))
    run_ids = {call.run_id for call in calls if call.run_id}
    continuing = Run.objects.filter(pk__in=run_ids, origin=RunOrigin.STANDING).exclude(member=member)
    continuing_run_ids = set(continuing.values_list("pk", flat=True))
    own_calls = {call for call in calls if call.run_id not in continuing_run_ids}
    unsent = Call.objects.filter(org_id=member.org_id, state__in=UNSENT_STATES, other_requester_ids__isnull=False)
    started_calls = {call for call in unsent.defer(*deferred_fields) if member.pk in call.other_requester_ids}
    return sorted(own_calls | started_calls, key=lambda call: call.pk, reverse=True)


def _find_runs(member: Member) -> list[Run]:
    """Open runs that run as `member`, or that they started by hand or with a token that they issued."""
    runs = Run.objects.filter(org_id=member.org_id, status__in=OPEN_RUN_STATUSES).defer("steps", "prompt", "output")
    matching_ids = [
        run.pk
        for run in runs
        if member.pk in (run.member_id, *run.starter_ids)
        or (run.on_behalf_of_id == member.pk and run.origin != RunOrigin.STANDING)
    ]
    return list(Run.objects.filter(pk__in=matching_ids).order_by("-id"))


def _find_decisions(member: Member) -> QuerySet[Decision]:
    """The decisions of `member` that could still cause a call to be sent."""
    unsent = Call.objects.filter(org_id=member.org_id, state__in=UNSENT_STATES).values("pk")
    # Resolving an unknown call clears `first_attempt_at`, so a NULL there means that the resend has not started.
    is_pending_resend = Q(verdict=Decision.Verdict.SEND_AGAIN, call__state=CallState.APPROVED) & Q(
        call__first_attempt_at=None
    )
    decisions = Decision.objects.filter(
        InSubquery("call_id", Subquery(unsent)),
        disable_index(Q(member=member)),
        Q(verdict=Decision.Verdict.APPROVE) | is_pending_resend,
        voided_at=None,
    )
    return decisions.select_related("call").defer("call__arguments_text", "call__encrypted_arguments", "call__result")


def _join_names(items: Iterable[object]) -> str:
    names = [str(item) for item in items]
    omitted_count = len(names) - MAX_NAMES_IN_SUMMARY
    return ", ".join(names[:MAX_NAMES_IN_SUMMARY]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
