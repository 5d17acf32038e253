"""Finding identical calls that one member made over different connections, which admission does not join."""

import json
from collections.abc import Collection, Iterable
from uuid import UUID

from django.db.models import Q
from django.db.models.functions import Length

from calls.models import Call, CallState
from core.queries import disable_index

DuplicateKey = tuple[int, str, str]

UNRESOLVED_STATES = (CallState.APPROVED, CallState.RUNNING, CallState.UNKNOWN)


def find_unknown_duplicates(calls: Iterable[Call]) -> dict[UUID, UUID]:
    """Map the id of each held write to the id of an identical call that was sent and has no known outcome.

    `calls` belong to one organization. It costs at most one query.
    """
    held_calls = [call for call in calls if call.state == CallState.HELD and call.side_effects != "read"]
    candidates = _load_candidates(held_calls, UNRESOLVED_STATES, Q(attempt__isnull=False))
    ids_by_key = {key: candidate.pk for key, candidate in candidates}
    if not ids_by_key:
        return {}
    return {call.pk: ids_by_key[key] for call in held_calls if (key := _build_key(call)) in ids_by_key}


def find_unknown_duplicate(call: Call) -> UUID | None:
    return find_unknown_duplicates([call]).get(call.pk)


def mark_duplicates_as_repeats(succeeded_call: Call) -> None:
    """Set `last_ran_at` on the held calls that are identical to `succeeded_call`."""
    key = _build_key(succeeded_call)
    candidates = _load_candidates([succeeded_call], [CallState.HELD], Q())
    duplicates = Call.objects.filter(pk__in=[call.pk for candidate_key, call in candidates if candidate_key == key])
    # A locked call is being decided, and waiting for it could deadlock with a bulk decision.
    unlocked_ids = list(duplicates.select_for_update(skip_locked=True).values_list("pk", flat=True))
    Call.objects.filter(pk__in=unlocked_ids).update(last_ran_at=succeeded_call.finished_at)


def _load_candidates(calls: list[Call], states: Collection[str], condition: Q) -> list[tuple[DuplicateKey, Call]]:
    if not calls:
        return []
    similar = Q(
        member_id__in={call.member_id for call in calls},
        tool__in={call.tool for call in calls},
        size__in={len(call.arguments_text) for call in calls},  # the order of keys does not change the length
    )
    rows = Call.objects.alias(size=Length("arguments_text")).only("member_id", "tool", "arguments_text")
    candidates = rows.filter(disable_index(similar & condition), org_id=calls[0].org_id, state__in=states)
    return [(_build_key(candidate), candidate) for candidate in candidates]


def _build_key(call: Call) -> DuplicateKey:
    """Uses the masked arguments, so that a warning reveals nothing about a secret value."""
    return call.member_id, call.tool, json.dumps(call.arguments, sort_keys=True)
