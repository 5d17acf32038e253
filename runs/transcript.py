"""Transcripts for display, with secrets redacted and the current state of each call."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from uuid import UUID

from django.conf import settings

from accounts.models import Member
from approvals.models import Decision
from approvals.permissions import can_approve
from calls.models import Call, CallState
from calls.permissions import get_visible_calls
from core.fields import sanitize_text
from policies.snapshot import PolicySnapshot, get_snapshot
from runs.model_turns import get_earlier_thread_entries
from runs.models import Entry, Run
from runs.redaction import SecretRedactor

MAX_TRANSCRIPT_BYTES = 2 * 1024 * 1024  # of text in one page or REST response
TEXT_FIELDS = ("text", "recalled", "arguments")


@dataclass
class TranscriptLine:
    kind: str
    text: str  # for a call, the result that the run received
    recalled: str = ""
    tool: str = ""
    title: str = ""
    arguments: str = ""  # JSON
    state: str = ""
    call_id: UUID | None = None
    decisions: list[Decision] = field(default_factory=list)
    can_view_call: bool = False
    can_decide: bool = False


def get_transcript(run: Run, viewer: Member | None = None) -> list[TranscriptLine]:
    return get_transcripts([run], viewer)[run.pk]


def get_transcripts(runs: Sequence[Run], viewer: Member | None) -> dict[UUID, list[TranscriptLine]]:
    """Return transcript lines by run id. `runs` is one run, or consecutive runs of a thread, oldest first."""
    entries = list(Entry.objects.filter(run__in=runs))
    redact, snapshot = SecretRedactor([*get_earlier_thread_entries(runs[0]), *entries]), get_snapshot(runs[0].org_id)
    call_ids = [entry.call_id for entry in entries if entry.call_id]
    calls = Call.objects.defer("result", "encrypted_arguments").prefetch_related("decisions__member").in_bulk(call_ids)
    visible_call_ids = (
        set(get_visible_calls(viewer).filter(pk__in=call_ids).values_list("pk", flat=True)) if viewer else set()
    )
    lines_by_run = {
        run.pk: [] if run.steps or not run.prompt else [TranscriptLine("prompt", redact(run.prompt))] for run in runs
    }
    for entry in entries:
        if entry.kind == Entry.Kind.PROMPT:
            lines_by_run[entry.run_id][0].recalled = redact(entry.body["recalled"])
        elif entry.kind == Entry.Kind.CALL:
            line = _build_call_line(snapshot, entry, redact, entry.run_id == runs[-1].pk and runs[-1].is_open)
            if call := calls.get(entry.call_id):
                line.state, line.decisions, line.can_view_call = (
                    call.state,
                    list(call.decisions.all()),
                    call.pk in visible_call_ids,
                )
                line.can_decide = bool(viewer and call.state == CallState.HELD and can_approve(snapshot, call, viewer))
            lines_by_run[entry.run_id].append(line)
        elif entry.body["text"]:
            lines_by_run[entry.run_id].append(TranscriptLine(entry.kind, redact(entry.body["text"])))
    _truncate_lines([line for lines in lines_by_run.values() for line in lines])
    return lines_by_run


def compute_transcript_version(run: Run, lines: Sequence[TranscriptLine]) -> str:
    """Return a checksum of the displayed state, so that a polling page is replaced only after a change."""
    state = [run.status, run.requests, *((line.state, bool(line.text), len(line.decisions)) for line in lines)]
    return f"{zlib.crc32(json.dumps(state).encode()):x}"


def _truncate_lines(lines: Sequence[TranscriptLine]) -> None:
    """Truncate the longest texts of `lines` to equal sizes, so that all texts fit in `MAX_TRANSCRIPT_BYTES`."""
    texts = [
        (line, name, text.encode(errors="replace"))
        for line in lines
        for name in TEXT_FIELDS
        if (text := getattr(line, name))
    ]
    remaining_bytes = MAX_TRANSCRIPT_BYTES
    for index, (line, name, encoded) in enumerate(sorted(texts, key=lambda item: len(item[2]))):
        limit = remaining_bytes // (len(texts) - index)
        if len(encoded) > limit:
            prefix = encoded[:limit].decode(errors="ignore")
            setattr(line, name, f"{prefix}\n[Truncated after {limit:,} of {len(encoded):,} bytes.]")
        remaining_bytes -= min(len(encoded), limit)


def _build_call_line(
    snapshot: PolicySnapshot, entry: Entry, redact: SecretRedactor, run_is_open: bool
) -> TranscriptLine:
    tool = snapshot.find_tool(entry.tool)
    arguments = json.dumps(entry.body.get("shown", entry.body["arguments"]), indent=2, ensure_ascii=False)
    return TranscriptLine(
        entry.kind,
        redact(entry.body.get("text", "")),
        tool=entry.tool,
        title=tool.title if tool else "",
        arguments=sanitize_text(redact(arguments), settings.MAX_ARGUMENT_BYTES),
        state=entry.state or (CallState.RUNNING if run_is_open else "unfinished"),
        call_id=entry.call_id,
    )
