"""Word-level diffs of two texts, of a list of edits and of an existing unified diff."""

import io
import re
from itertools import accumulate

from approvals.renderers.code import serialize_compactly
from approvals.renderers.context import RenderContext, StyleRange, UnsupportedValue, WarningCode, require_string
from approvals.renderers.matching import count_common_ends, find_changes

WORD = re.compile(r"\d++(?:[.,]\d++)*+|\w++|[ \t]++|.", re.DOTALL)
HUNK_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
MAX_WORD_DIFF_LENGTH = 20_000
MAX_UNCHANGED_LENGTH = 400
ROW_MARKUP_LENGTH = 200
SIGNS = {"removed": "−", "added": "+", "context": ""}


def _split_lines(text: str) -> list[str]:
    # `str.splitlines` also splits at control characters, which would shift the line numbers.
    return io.StringIO(text, newline="\n").readlines()


def _find_changed_words(old: str, new: str) -> tuple[list[StyleRange], list[StyleRange]]:
    if not old or not new:
        return [], []
    if len(old) + len(new) > MAX_WORD_DIFF_LENGTH:
        prefix, suffix = count_common_ends(old, new)
        return [StyleRange(prefix, len(old) - suffix, "del")], [StyleRange(prefix, len(new) - suffix, "ins")]
    old_words, new_words = WORD.findall(old), WORD.findall(new)
    old_offsets, new_offsets = ([0, *accumulate(map(len, words))] for words in (old_words, new_words))
    changes = list(find_changes(old_words, new_words))
    return (
        [StyleRange(old_offsets[change.old_start], old_offsets[change.old_end], "del") for change in changes],
        [StyleRange(new_offsets[change.new_start], new_offsets[change.new_end], "ins") for change in changes],
    )


class DiffWriter:
    """Accumulates rows and tracks the line number on each side."""

    def __init__(self, context: RenderContext) -> None:
        self.context = context
        self.rows: list[str] = []
        self.old_number = self.new_number = 1

    def build_html(self) -> str:
        return f'<div class="diff-rows">{"".join(self.rows)}</div>'

    def write_note(self, html: str) -> None:
        self.context.charge_markup(ROW_MARKUP_LENGTH)
        self.rows.append(f'<div class="diff-note">{html}</div>')

    def check_budget(self, remainder: str) -> bool:
        """Return whether output can continue. If not, record that `remainder` is omitted."""
        if self.context.remaining_bytes > 0:
            return True
        self.write_note(self.context.format_truncation(remainder))
        return False

    def write_line(self, row_type: str, html: str) -> None:
        self.context.charge_markup(ROW_MARKUP_LENGTH)
        has_old, has_new = row_type != "added", row_type != "removed"
        self.rows.append(
            f'<div class="diff-row diff-{row_type}"><span>{self.old_number if has_old else ""}</span>'
            f"<span>{self.new_number if has_new else ''}</span><span>{SIGNS[row_type]}</span><code>{html}</code></div>"
        )
        self.old_number += has_old
        self.new_number += has_new

    def write_unchanged(self, lines: list[str], *, is_first: bool, is_last: bool) -> None:
        head_count = 0 if is_first else self.context.options.context_lines
        tail_count = 0 if is_last else self.context.options.context_lines
        folded_count = len(lines) - head_count - tail_count
        if folded_count > 1:
            self._write_context(lines[:head_count])
            self.write_note(f"{folded_count:,} unchanged lines")
            self.old_number += folded_count
            self.new_number += folded_count
            lines = lines[head_count + folded_count :]
        self._write_context(lines)

    def _write_context(self, lines: list[str]) -> None:
        for line in lines:
            html = self.context.format_text(line[:MAX_UNCHANGED_LENGTH])
            self.write_line("context", html + _format_fold(len(line) - MAX_UNCHANGED_LENGTH))

    def write_change(self, old_lines: list[str], new_lines: list[str]) -> None:
        old, new = "".join(old_lines), "".join(new_lines)
        if old.replace("\r\n", "\n").removesuffix("\n") == new.replace("\r\n", "\n").removesuffix("\n") and old and new:
            self.context.add_warning(WarningCode.LINE_ENDINGS_CHANGED, "Some lines differ only in their line endings.")
        elif old and new and old.split() == new.split():
            self.context.add_warning(WarningCode.WHITESPACE_CHANGED, "Some lines differ only in whitespace.")
        old_styles, new_styles = _find_changed_words(old, new)
        # A long removal must leave room for the text that replaces it.
        reserved_bytes = min(self.context.remaining_bytes // 2, 4 * len(new) + ROW_MARKUP_LENGTH * len(new_lines))
        self.context.remaining_bytes -= reserved_bytes
        omitted_count = self._write_side("removed", old_lines, old_styles)
        self.old_number += omitted_count
        self.context.remaining_bytes += reserved_bytes
        omitted_count = self._write_side("added", new_lines, new_styles)
        self.new_number += omitted_count

    def _write_side(self, row_type: str, lines: list[str], styles: list[StyleRange]) -> int:
        """Write `lines`, and return the number that were omitted. `styles` index into the joined lines."""
        offset = 0
        for index, line in enumerate(lines):
            if not self.check_budget(f"{len(lines) - index:,} more {row_type} lines"):
                return len(lines) - index
            line_styles = [
                StyleRange(max(start - offset, 0), min(end - offset, len(line)), style)
                for start, end, style in styles
                if start < offset + len(line) and end > offset
            ]
            offset += len(line)
            start, end = 0, len(line)
            if line_styles:
                start = max(line_styles[0].start - MAX_UNCHANGED_LENGTH, 0)
                end = min(line_styles[-1].end + MAX_UNCHANGED_LENGTH, end)
            shifted = [StyleRange(item.start - start, item.end - start, item.style) for item in line_styles]
            html = self.context.format_text(line[start:end], shifted)
            self.write_line(row_type, _format_fold(start) + html + _format_fold(len(line) - end))
        return 0


def _format_fold(character_count: int) -> str:
    return f'<span class="render-symbol">{character_count:,} unchanged characters</span>' if character_count > 0 else ""


def _write_text_diff(old: str, new: str, writer: DiffWriter) -> None:
    if old == new:
        writer.write_note("No changes")
        return
    old_lines, new_lines = _split_lines(old), _split_lines(new)
    writer.old_number = writer.new_number = 1
    index = 0
    for count, (old_start, old_end, new_start, new_end) in enumerate(find_changes(old_lines, new_lines)):
        if not writer.check_budget("Further changes"):
            return
        writer.write_unchanged(old_lines[index:old_start], is_first=count == 0, is_last=False)
        writer.write_change(old_lines[old_start:old_end], new_lines[new_start:new_end])
        index = old_end
    writer.write_unchanged(old_lines[index:], is_first=False, is_last=True)


def render_diff(value: object, context: RenderContext) -> str:
    """Render a string against `options.old_text`, or one edit object, or a list of edit objects."""
    options, writer = context.options, DiffWriter(context)
    if isinstance(value, str):
        if options.old_text is None:
            raise UnsupportedValue("there is no old text to compare with")
        _write_text_diff(options.old_text, value, writer)
        return writer.build_html()
    edits = value if isinstance(value, list) else [value]
    if not edits:
        writer.write_note("No edits")
    for index, edit in enumerate(edits):
        if not writer.check_budget(f"{len(edits) - index:,} more edits"):
            break
        if not isinstance(edit, dict) or not {options.old_key, options.new_key} <= edit.keys():
            raise UnsupportedValue(f"edit {index + 1} needs the keys {options.old_key} and {options.new_key}")
        # Other keys, such as `replace_all`, change what the edit does.
        other_fields = {key: item for key, item in edit.items() if key not in (options.old_key, options.new_key)}
        details = f" · {context.format_text(serialize_compactly(other_fields))}" if other_fields else ""
        writer.write_note(f"Edit {index + 1} of {len(edits):,} (lines numbered within the edit){details}")
        _write_text_diff(require_string(edit[options.old_key]), require_string(edit[options.new_key]), writer)
    return writer.build_html()


def render_unified_diff(value: object, context: RenderContext) -> str:
    """Render a patch. Lines outside its hunks, such as file headers, are shown verbatim."""
    lines, writer = _split_lines(require_string(value)), DiffWriter(context)
    index = old_count = new_count = 0
    while index < len(lines) and writer.check_budget(f"{len(lines) - index:,} more lines"):
        removed: list[str] = []
        added: list[str] = []
        # The hunk's counts distinguish the removed line "-- x" from the file header "--- x".
        while index < len(lines):
            if lines[index][0] == "-" and len(removed) < old_count:
                removed.append(lines[index][1:])
            elif lines[index][0] == "+" and len(added) < new_count:
                added.append(lines[index][1:])
            else:
                break
            index += 1
        if removed or added:
            writer.write_change(removed, added)
            old_count, new_count = old_count - len(removed), new_count - len(added)
            continue
        line = lines[index]
        index += 1
        if line[0] in " \n" and old_count and new_count:
            writer.write_line("context", context.format_text(line.removeprefix(" ")))
            old_count, new_count = old_count - 1, new_count - 1
            continue
        if header := HUNK_HEADER.match(line):
            writer.old_number, old_count, writer.new_number, new_count = map(int, header.groups("1"))
        writer.write_note(context.format_text(line))
    if not lines:
        writer.write_note("No changes")
    return writer.build_html()
