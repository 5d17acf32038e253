"""The diff of a publish or an apply, which the console, the command line and the REST API all show."""

import difflib
import json
from datetime import timedelta
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from core.durations import format_duration
from provisioning.plan import Change, ChangeSet

MAX_DIFF_LINES = 20
MAX_LINE_CHARS = 300
FIELD_LABELS = {
    "declared_side_effects": "side_effects",
    "declared_retry": "approval_retry",
    "override_side_effects": "side_effects (override)",
    "override_retry": "approval_retry (override)",
    "declared_metadata": "metadata",
    "profile_metadata": "metadata (profile)",
    "override_metadata": "metadata (override)",
    "declared_cron": "schedule",
    "declared_timezone": "timezone",
}


class ReportedChange(BaseModel):
    verb: str = Field(description="added, restored, changed or removed")
    kind: str
    name: str
    gist: str = Field(description="The main values of what is added.")
    fields: dict[str, list[str]] = Field(description="For each field that changes, its lines that go (-) and come (+).")


class ChangeReport(BaseModel):
    dry_run: bool
    digest: str = Field(description="Send it back as `expect` to make exactly these changes, or none.")
    loosened: list[str] = Field(description="Every tool whose calls need fewer approvals, with the reasons.")
    hinted_reads: list[str] = Field(
        default=[], description="The tools that will run without approval because their server sets `readOnlyHint`."
    )
    changes: list[ReportedChange]
    touched: dict[str, list[str]]
    notes: list[str]
    advice: list[str]

    @classmethod
    def from_change_set(cls, changes: ChangeSet, *, dry_run: bool) -> "ChangeReport":
        return cls(
            dry_run=dry_run,
            digest=changes.digest,
            loosened=changes.loosened,
            hinted_reads=changes.hinted_reads,
            changes=[
                ReportedChange(
                    verb=change.verb,
                    kind=change.kind,
                    name=change.name,
                    gist="; ".join(
                        f"{get_field_label(name)}: {format_value(value)}" for name, value in change.gist.items()
                    ),
                    fields={get_field_label(name): _diff_lines(*pair) for name, pair in change.fields.items()},
                )
                for change in changes.changes
            ],
            touched=changes.touched,
            notes=changes.notes,
            advice=changes.advice,
        )

    @property
    def summary(self) -> str:
        count = f"{len(self.changes):,} change{'' if len(self.changes) == 1 else 's'}"
        return f"{count} {'would be made' if self.dry_run else 'made'}." if self.changes else "No changes."

    def as_text(self) -> str:
        lines = ["Calls that need fewer approvals:"] if self.loosened else []
        lines += [f"! {line}" for line in self.loosened]
        if self.hinted_reads:
            lines.append(f"Will run without approval, by their server's readOnlyHint: {', '.join(self.hinted_reads)}")
        for change in self.changes:
            lines.append(
                str(Change(change.verb, change.kind, change.name)) + (f"  ({change.gist})" if change.gist else "")
            )
            lines += [f"    {name} {line}" for name, difference in change.fields.items() for line in difference]
        lines += [f"Touches {kind}: {', '.join(names)}" for kind, names in self.touched.items()]
        lines += [*self.notes, *(f"Advice: {line}" for line in self.advice), self.summary]
        return "\n".join(map(escape_control_characters, lines))


def escape_control_characters(line: str) -> str:
    """Escape the non-printable characters of `line`, so that file content cannot overwrite terminal output."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def get_field_label(field: str) -> str:
    """Return the file key that corresponds to the model field `field`."""
    return FIELD_LABELS.get(field, field.removesuffix("_id"))


def format_value(value: Any, indent: int | None = None) -> str:
    if value is None or value == "":
        return "(none)"
    if isinstance(value, timedelta):
        return format_duration(value)
    return json.dumps(value, indent=indent, ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value)


def _diff_lines(before: Any, after: Any) -> list[str]:
    indent = 0 if max(len(format_value(before)), len(format_value(after))) > MAX_LINE_CHARS // 3 else None
    old, new = (format_value(value, indent).splitlines() for value in (before, after))
    changed_lines = (line for line in islice(difflib.unified_diff(old, new, n=0), 2, None) if not line.startswith("@@"))
    lines = [f"{line[0]} {line[1:MAX_LINE_CHARS]}{'…' * (len(line) > MAX_LINE_CHARS)}" for line in changed_lines]
    return lines[:MAX_DIFF_LINES] + (
        [f"… and {len(lines) - MAX_DIFF_LINES:,} more lines"] if len(lines) > MAX_DIFF_LINES else []
    )
