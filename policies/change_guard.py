"""Compares verdicts before and after each `Organization.change_atomically()` block of a request or command."""

from collections.abc import Iterator
from contextlib import contextmanager

from accounts.confirmation import current_scope, require_confirmation, use_scope
from accounts.models import Organization
from policies import loosening
from policies.snapshot import get_snapshot


@contextmanager
def guard_change(org: Organization, check_loosening: bool) -> Iterator[None]:
    if not check_loosening or current_scope.get() is None:
        with use_scope(None):
            yield
        return
    org.lock_row()
    before = get_snapshot(org.pk)
    with use_scope(None):  # nested blocks are part of this change
        yield
    require_confirmation(org, loosening.find_loosenings(before, get_snapshot(org.pk)))
