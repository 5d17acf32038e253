"""Where an agent met a destination. Reads store keyed digests of the identifiers in their results, never results."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from hashlib import blake2s
from typing import Any
from uuid import UUID

from calls.models import Call
from core.crypto import derive_keys
from core.date_ranges import get_min_uuid7
from policies.identifiers import MAX_SCAN_LENGTH, Kind, scan_identifiers

DIGEST_BYTES = 6
MAX_SEARCHED_READS = 500
SEARCH_PERIOD = timedelta(hours=24)


@dataclass(frozen=True)
class SourceRead:
    call_id: UUID
    tool: str
    elapsed: timedelta  # from the end of the read until the call that uses the destination


def digest_result(org_id: int, result: Mapping[str, Any]) -> bytes | None:
    """Return the `Call.result_digests` of a read with the MCP tool `result`, or None if it has no identifier."""
    if not (keys := scan_identifiers(_get_text_prefix(result))):
        return None
    return b"".join(_compute_digests(derive_keys("provenance")[0], org_id, keys))


def find_source_reads(call: Call) -> dict[str, SourceRead]:
    """Return the earliest recent read on the connection of `call` that returned each of `call.new_destinations`.

    A destination that no such read returned is omitted. It costs at most one query.
    """
    if not call.new_destinations:
        return {}
    values_by_digest = {
        digest: value
        for value in call.new_destinations
        for secret in derive_keys("provenance")
        for digest in _compute_digests(secret, call.org_id, (f"{kind}:{value}" for kind in Kind))
    }
    reads = Call.objects.filter(
        member_id=call.member_id,
        connection=call.connection,
        id__range=(get_min_uuid7(call.created_at - SEARCH_PERIOD), call.pk),
        finished_at__lte=call.created_at,
        result_digests__isnull=False,
    )
    rows = reads.order_by("-id").values_list("pk", "tool", "finished_at", "result_digests")[:MAX_SEARCHED_READS]
    sources = {}
    for call_id, tool, finished_at, stored in rows:  # newest first, so an earlier read replaces a later one
        digests = bytes(stored or b"")
        for offset in range(0, len(digests), DIGEST_BYTES):
            if (value := values_by_digest.get(digests[offset : offset + DIGEST_BYTES])) and finished_at:
                sources[value] = SourceRead(call_id, tool, call.created_at - finished_at)
    return sources


def _compute_digests(secret: bytes, org_id: int, keys: Iterable[str]) -> list[bytes]:
    # Keyed BLAKE2 instead of HMAC, which costs several times as much on the read path.
    initial, digests = blake2s(b"%d " % org_id, key=secret, digest_size=DIGEST_BYTES), []
    for key in keys:
        state = initial.copy()
        state.update(key.encode(errors="replace"))
        digests.append(state.digest())
    return digests


def _get_text_prefix(result: Mapping[str, Any]) -> str:
    texts, length = [], 0
    for block in result.get("content") or ():
        text = block.get("text") or block.get("uri") or (block.get("resource") or {}).get("text")
        if isinstance(text, str):
            texts.append(text[:MAX_SCAN_LENGTH])
            if (length := length + len(text)) >= MAX_SCAN_LENGTH:
                break
    return "\n".join(texts)
