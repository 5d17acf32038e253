"""A change that loosens approvals is saved only if the request confirms the exact list of affected calls.

An entry point (the middleware, a command) opens a `ConfirmationScope`. Inside it, `Organization.change_atomically()`
compares verdicts before and after, and raises `ConfirmationRequired` unless the scope has the digest of that list.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum

from accounts.audit import record_event
from accounts.models import Member, Organization
from core.crypto import compute_keyed_digest

MAX_LISTED_MEMBERS = 5
MAX_AUDITED_LINES = 200


class Severity(IntEnum):
    LATENT = 1  # no call is affected until an admin grants the tool
    NEW_WRITE = 2  # a write that could not be called now runs without approval
    FEWER_APPROVALS = 3  # a call needs fewer approvals than it did, or a rule no longer denies it


@dataclass(frozen=True)
class Loosening:
    severity: Severity
    reason: str
    tools: list[str]
    members: list[str]  # names of the members who can currently make the calls


class ConfirmationRequired(Exception):
    """Not a `UserFacingError`, so that no view shows it as a form error. The entry point asks for confirmation."""

    def __init__(self, loosenings: Sequence[Loosening], digest: str) -> None:
        super().__init__("\n".join(format_lines(loosenings)))
        self.loosenings, self.digest = loosenings, digest


@dataclass(frozen=True)
class ConfirmationScope:
    confirmed_digests: Collection[str] = ()
    minimum_severity: Severity = Severity.FEWER_APPROVALS
    actor: Member | None = None
    can_confirm: bool = True  # False at sign-in, where the identity provider's groups change roles


current_scope: ContextVar[Callable[[], ConfirmationScope] | None] = ContextVar("confirmation_scope", default=None)


@contextmanager
def use_scope(get_scope: Callable[[], ConfirmationScope] | None) -> Iterator[None]:
    """`get_scope` is called only if a change loosens. With None, changes are not compared."""
    token = current_scope.set(get_scope)
    try:
        yield
    finally:
        current_scope.reset(token)


def require_confirmation(
    org: Organization, loosenings: Sequence[Loosening], *, digest: str = "", expected_digest: str = ""
) -> None:
    """Raise `ConfirmationRequired` unless `digest` is `expected_digest` or the scope confirms it.

    By default `digest` identifies `loosenings`. Publishing passes the digest of its whole diff.
    """
    if not loosenings or (get_scope := current_scope.get()) is None:
        return
    scope = get_scope()
    if not (reportable := [loosening for loosening in loosenings if loosening.severity >= scope.minimum_severity]):
        return
    digest = digest or compute_keyed_digest("loosenings", repr([org.pk, reportable]))[:32]
    if scope.can_confirm and digest not in (expected_digest, *scope.confirmed_digests):
        raise ConfirmationRequired(reportable, digest)
    lines = format_lines(reportable)
    record_event(
        "approvals.loosened",
        subject=org,
        by=scope.actor,
        confirmed=scope.can_confirm,
        tool_count=len(lines),
        tools=lines[:MAX_AUDITED_LINES],
    )


def format_lines(loosenings: Sequence[Loosening]) -> list[str]:
    """Return one line per tool, with all of the reasons for that tool."""
    reasons: dict[str, list[str]] = {}
    for loosening in loosenings:
        text = loosening.reason + (f" (for {format_members(loosening.members)})" if loosening.members else "")
        for code in loosening.tools:
            reasons.setdefault(code, []).append(text)
    return [f"{code}: {'; '.join(reasons[code])}." for code in sorted(reasons)]


def format_members(names: Sequence[str]) -> str:
    remaining_count = len(names) - MAX_LISTED_MEMBERS
    return ", ".join(names[:MAX_LISTED_MEMBERS]) + (f" and {remaining_count:,} more" if remaining_count > 0 else "")
