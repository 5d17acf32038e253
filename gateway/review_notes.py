"""What the agent is told about the reviewers' edits to its call and their notes."""

import json

from calls.models import Call, CallState
from core.argument_paths import find_values

MAX_VALUE_CHARS = 2000
APPROVED_STATES = (CallState.APPROVED, CallState.RUNNING, CallState.SUCCEEDED, CallState.FAILED, CallState.UNKNOWN)


def list_review_notes(call: Call) -> list[str]:
    """Return a text for each edit and each note. It makes no query, so it can run on the event loop."""
    edits, notes = call.edits, []
    revisions = [*(edit.previous_arguments for edit in edits), call.arguments]
    for edit, previous, edited in zip(edits, revisions, revisions[1:], strict=False):
        changes = "; ".join(
            f"{path} from {_format_value(previous, path)} to {_format_value(edited, path)}"
            for path in edit.changed_paths
        )
        notes.append(f"{edit.member} edited this call (revision {edit.revision}), and changed {changes}.")
        if edit.note:
            notes.append(f"Note from {edit.member}: {edit.note}")
    if call.state in APPROVED_STATES:
        notes += [f"Note from {note['member']}: {note['text']}" for note in call.approval_notes or ()]
    return list(dict.fromkeys(notes))


def _format_value(arguments: dict[str, object], path: str) -> str:
    values = find_values(arguments, path) if all(path.split(".")) else []
    text = json.dumps(values[0][1], ensure_ascii=False) if values else "(absent)"
    return text if len(text) <= MAX_VALUE_CHARS else f"{text[:MAX_VALUE_CHARS]}… ({len(text):,} characters)"
