"""`effect_key`: finding an earlier call, by anyone, that has the same business effect."""

import hashlib
import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import Q, QuerySet
from django.utils import timezone

from calls.models import NO_EFFECT_STATES, Call
from catalog.models import Tool
from core.argument_paths import find_values
from core.crypto import compute_keyed_digests

EFFECT_PERIOD = timedelta(days=30)


def serialize_effect(tool: Tool, arguments: Mapping[str, Any]) -> str:
    """Return a text that is equal for calls with the same `effect_key` values. An absent value equals `null`."""
    values = {
        path: [_normalize_value(value) for _, value in find_values(arguments, path) if value is not None]
        for path in tool.metadata.effect_key
    }
    return json.dumps([tool.org_id, tool.code, values], sort_keys=True)


def claim_effect(tool: Tool, arguments: Mapping[str, Any], *, without: UUID | None = None) -> dict[str, Any]:
    """Return the `effect_digest` and `repeated_call_id` of a call. `without` is its own ID, if it is already saved.

    Call this in the transaction that saves them: until that ends, other calls with the same values wait here.
    """
    if not tool.metadata.effect_key:
        return {"effect_digest": None, "repeated_call_id": None}
    effect = serialize_effect(tool, arguments)
    if connection.vendor == "postgresql":  # SQLite runs one write transaction at a time
        lock_id = int.from_bytes(hashlib.sha256(effect.encode()).digest()[:8], signed=True)
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [lock_id])
    digests = compute_keyed_digests("effect", effect)
    may_have_effect = ~Q(state__in=NO_EFFECT_STATES) | Q(may_have_acted=True)
    earlier_calls = get_recent_effects().filter(may_have_effect, effect_digest__in=digests)
    if without:
        earlier_calls = earlier_calls.exclude(pk=without)
    first_id = earlier_calls.order_by("id").values_list("pk", flat=True).first()
    return {"effect_digest": digests[0], "repeated_call_id": first_id}


def get_recent_effects() -> QuerySet[Call]:
    """Return the calls with an `effect_key` that are unfinished, or finished within `EFFECT_PERIOD`."""
    is_recent = Q(finished_at=None) | Q(finished_at__gte=timezone.now() - EFFECT_PERIOD)
    return Call.objects.filter(is_recent, effect_digest__isnull=False)


def renew_effect_digests() -> None:
    """Recompute `effect_digest` with the newest secret key, where the call still has its values."""
    for tool in Tool.objects.iterator():
        if tool.metadata.effect_key:
            for call in list(get_recent_effects().filter(org_id=tool.org_id, tool=tool.code).defer("result")):
                newest, *older = compute_keyed_digests("effect", serialize_effect(tool, call.full_arguments))
                Call.objects.filter(pk=call.pk, effect_digest__in=older).update(effect_digest=newest)


def _normalize_value(value: Any) -> Any:
    """A tool may well treat 7, 7.0 and " 7" alike, or ignore case. Holding too many calls is the safe error."""
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return sorted(json.dumps(_normalize_value(item), sort_keys=True) for item in value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().casefold()
