"""What a call's page shows besides its arguments: the calls before it, its stated reason, its edits and its history."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Exists, OuterRef
from django.db.models.functions import Length

from accounts.models import Member
from approvals.models import Decision
from approvals.renderers import Rendering, RenderOptions, render_value
from calls.models import Attempt, Call, Edit
from calls.permissions import get_visible_calls
from catalog.metadata import fill_summary
from core.argument_paths import find_values
from policies.snapshot import PolicySnapshot

MAX_EARLIER_CALLS = 4
MAX_SEARCHED_CALLS = 200  # of the member's calls, on any connection
MAX_SUMMARIZED_CHARS = 15_000
MAX_LATEST_ATTEMPTS = 4
MAX_EDIT_BYTES = 20_000  # shared by all diffs of a call's edits
REASON_NAMES = ("reason", "justification", "rationale")


@dataclass(frozen=True)
class EarlierCall:
    call: Call
    title: str
    is_visible: bool
    summary: str  # "" unless the viewer can see the call's arguments


@dataclass(frozen=True)
class RenderedEdit:
    edit: Edit
    diffs: list[tuple[str, Rendering]]  # by argument path


@dataclass(frozen=True)
class HistoryItem:
    at: datetime
    edit: Edit | None = None
    decision: Decision | None = None
    attempt: Attempt | None = None


def list_earlier_calls(snapshot: PolicySnapshot, call: Call, viewer: Member) -> list[EarlierCall]:
    """Return the last calls before `call` in its run or on its connection, newest first."""
    latest_ids = Call.objects.filter(member_id=call.member_id, id__lt=call.pk).order_by("-id").values("pk")
    calls = Call.objects.filter(pk__in=latest_ids[:MAX_SEARCHED_CALLS])
    calls = calls.filter(run_id=call.run_id) if call.run_id else calls.filter(connection=call.connection)
    rows = calls.annotate(
        is_visible=Exists(get_visible_calls(viewer).filter(pk=OuterRef("pk"))), size=Length("arguments_text")
    ).only("tool", "state", "created_at", "arguments_text")
    earlier_calls = []
    for row in rows.order_by("-id")[:MAX_EARLIER_CALLS]:
        tool, summary = snapshot.tools.get(row.tool), ""
        if tool and row.is_visible and row.size <= MAX_SUMMARIZED_CHARS:
            summary = fill_summary(tool.metadata.summary, row.arguments)
        earlier_calls.append(EarlierCall(row, tool.label if tool else row.tool, row.is_visible, summary))
    return earlier_calls


def find_reason_argument(arguments: dict[str, Any]) -> str:
    """Return the reason that the agent gave in an argument, or "". Shell tools call theirs `description`."""
    names = (*REASON_NAMES, "description") if "command" in arguments else REASON_NAMES
    return next((value for name in names if isinstance(value := arguments.get(name), str) and value.strip()), "")


def render_edits(call: Call) -> list[RenderedEdit]:
    """Return each edit of `call` with a diff for each changed argument, oldest first."""
    edits = call.edits
    revisions = [*(edit.previous_arguments for edit in edits), call.arguments]
    max_bytes = MAX_EDIT_BYTES // max(sum(len(edit.changed_paths) for edit in edits), 1)
    return [
        RenderedEdit(edit, [(path, _render_change(path, old, new, max_bytes)) for path in edit.changed_paths])
        for edit, old, new in zip(edits, revisions, revisions[1:], strict=False)
    ]


def build_history(call: Call, decisions: list[Decision]) -> list[HistoryItem]:
    """Return the edits, `decisions`, first attempt and latest attempts of `call` in chronological order."""
    attempts = list(call.attempts.all())
    attempts = attempts[:1] + attempts[1:][-MAX_LATEST_ATTEMPTS:]
    items = [
        *(HistoryItem(datetime.fromisoformat(edit.at), edit=edit) for edit in call.edits),
        *(HistoryItem(decision.at, decision=decision) for decision in decisions),
        *(HistoryItem(attempt.started_at, attempt=attempt) for attempt in attempts),
    ]
    return sorted(items, key=lambda item: item.at)


def _render_change(path: str, old: dict[str, Any], new: dict[str, Any], max_bytes: int) -> Rendering:
    options = RenderOptions(old_text=_format_value_at(old, path), max_bytes=max_bytes)
    return render_value("diff", _format_value_at(new, path), options)


def _format_value_at(arguments: dict[str, Any], path: str) -> str:
    # An object key may be empty or contain a dot, and a path through it then selects nothing.
    values = [value for _, value in find_values(arguments, path)] if all(path.split(".")) else []
    if not values:
        return ""
    return values[0] if isinstance(values[0], str) else json.dumps(values[0], indent=2, ensure_ascii=False)
