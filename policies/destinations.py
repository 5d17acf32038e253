"""Known destinations: those to which a person approved a call on the same server within `KNOWN_PERIOD`."""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from hashlib import sha256
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member, Organization
from catalog.models import Tool
from policies.identifiers import Destination
from policies.inspection import CallInspection
from policies.models import KnownDestination

KNOWN_PERIOD = timedelta(days=90)


def get_known_destinations(org_id: int) -> QuerySet[KnownDestination]:
    return KnownDestination.objects.filter(org_id=org_id, approved_at__gt=timezone.now() - KNOWN_PERIOD)


def search_known_destinations(org_id: int, query: str) -> QuerySet[KnownDestination]:
    rows = get_known_destinations(org_id).select_related("member", "approved_by")
    return rows.filter(Q(value__icontains=query) | Q(server=query)) if query else rows


def inspect_call(org: Organization, tool: Tool, arguments: Mapping[str, Any], member_id: int) -> CallInspection:
    """Return the inspection of a call by `member_id`. It costs one query if the call has an untrusted destination."""
    inspection = CallInspection(org, tool, arguments)
    if keys_by_digest := {
        _compute_digest(item.key): item.key for item in inspection.untrusted_destinations if item.key
    }:
        rows = get_known_destinations(org.pk).filter(
            Q(member=None) | Q(member=member_id), server=tool.server.code, digest__in=keys_by_digest
        )
        inspection.known_keys = {keys_by_digest[digest] for digest in rows.values_list("digest", flat=True)}
    return inspection


def remember_destinations(
    server: str, destinations: Iterable[Destination], call_id: UUID, *, by: Member, is_own_call: bool
) -> None:
    """Make `destinations` known because `by` approved `call_id`. A link within a text is skipped."""
    scope = {"org_id": by.org_id, "server": server, "member": by if is_own_call else None}
    by_digest = {_compute_digest(item.key): item for item in destinations if item.key and not item.in_text}
    if not by_digest:
        return
    with transaction.atomic(savepoint=False):
        # Waiting for a row that a concurrent approval replaces could deadlock, and a duplicate row is harmless.
        previous = KnownDestination.objects.filter(**scope, digest__in=by_digest).select_for_update(skip_locked=True)
        if previous_ids := list(previous.values_list("pk", flat=True)):
            KnownDestination.objects.filter(pk__in=previous_ids).delete()
        KnownDestination.objects.bulk_create(
            KnownDestination(**scope, digest=digest, kind=item.kind, value=item.value, approved_by=by, call_id=call_id)
            for digest, item in by_digest.items()
        )


def forget_destination(destination: KnownDestination, *, by: Member) -> None:
    """Make `destination` new again on its server, for every member."""
    rows = KnownDestination.objects.filter(org_id=by.org_id, server=destination.server, digest=destination.digest)
    with transaction.atomic():
        if rows.delete()[0]:
            record_event("known_destination.forgotten", subject=destination, by=by)


def forget_approvals(call_ids: Collection[UUID]) -> None:
    """Forget what the approvals of `call_ids` made known, because those approvals are void."""
    KnownDestination.objects.filter(call_id__in=call_ids).delete()


def delete_expired_destinations() -> None:
    KnownDestination.objects.filter(approved_at__lte=timezone.now() - KNOWN_PERIOD).delete()


def _compute_digest(key: str) -> str:
    return sha256(key.encode(errors="surrogatepass")).hexdigest()
