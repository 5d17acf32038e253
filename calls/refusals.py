"""Limits on what refused calls store, since a member needs no grant to be refused."""

import json
from datetime import timedelta
from typing import Any

from django.utils import timezone

from calls.models import Call, CallState
from core.date_ranges import get_min_uuid7
from core.exceptions import UserFacingError
from policies.callers import Caller

MAX_ARGUMENT_BYTES = 4096
MAX_REFUSALS_PER_WINDOW = 120
WINDOW_SECONDS = 60
TRUNCATED_KEY = "(truncated)"


class RefusalLimitExceeded(UserFacingError):
    status = 429
    code = "refusal_limit_exceeded"


def truncate_arguments(text: str) -> str:
    """Return a JSON object of at most `MAX_ARGUMENT_BYTES`: the short arguments whole, and a prefix of the others."""
    if (byte_count := len(text.encode())) <= MAX_ARGUMENT_BYTES:
        return text
    remaining, retained, retained_bytes = json.loads(text), {}, 0
    for name in list(remaining)[:100]:
        if retained_bytes + (size := len(_dump_json({name: remaining[name]}).encode())) <= MAX_ARGUMENT_BYTES // 2:
            retained[name], retained_bytes = remaining.pop(name), retained_bytes + size
    # Escaping the prefix as a JSON string can double its size.
    prefix_bytes = (MAX_ARGUMENT_BYTES - retained_bytes - 100) // 2
    prefix = _dump_json(remaining).encode()[:prefix_bytes].decode(errors="ignore")
    return _dump_json(retained | {TRUNCATED_KEY: f"{prefix}… ({byte_count:,} bytes in total)"})


def check_rate_limit(caller: Caller, reason: str) -> str:
    """Return the `reason` to record for a refusal, or raise `RefusalLimitExceeded` if it must not be recorded."""
    if caller.run_id:  # its budget limits its calls, and its transcript links to each
        return reason
    first_id = get_min_uuid7(timezone.now() - timedelta(seconds=WINDOW_SECONDS))
    recent = Call.objects.filter(org_id=caller.org_id, state=CallState.REFUSED, id__gte=first_id)
    refusal_count = recent.filter(member_id=caller.member_id).count()
    limit = f"{MAX_REFUSALS_PER_WINDOW} refused calls in {WINDOW_SECONDS} seconds"
    if refusal_count >= MAX_REFUSALS_PER_WINDOW:
        raise RefusalLimitExceeded(f"{reason} This member is over the limit of {limit}, so the call was not recorded.")
    if refusal_count == MAX_REFUSALS_PER_WINDOW - 1:  # tells an auditor that rows may be missing
        return f"{reason} This member has reached the limit of {limit}: refusals above it are not recorded."
    return reason


def _dump_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
