"""Options, results and the per-rendering state through which all untrusted text is escaped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from html import escape
from itertools import groupby
from typing import NamedTuple

from django.utils.safestring import SafeString

from approvals.renderers.invisible import build_code_point_markers

MAX_HIGHLIGHTS = 200
# Markup compresses well, so the output budget counts one byte for this many characters of it.
MARKUP_RATIO = 8
INVISIBLE_CHARACTER_COST = 6
LONE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")
WHITESPACE_SYMBOLS = {ord(" "): "·", ord("\t"): "→\t", ord("\n"): "↵\n"}


class WarningCode(StrEnum):
    RENDER_FAILED = "render_failed"
    TRUNCATED = "truncated"
    NOT_FORMATTED = "not_formatted"
    INVISIBLE_CHARACTERS = "invisible_characters"
    HIDDEN_TEXT = "hidden_text"
    ACTIVE_CONTENT = "active_content"
    REMOTE_CONTENT = "remote_content"
    LINK_LABEL_DIFFERS = "link_label_differs"
    LINK_HOST_DIFFERS = "link_host_differs"
    WHITESPACE_CHANGED = "whitespace_changed"
    LINE_ENDINGS_CHANGED = "line_endings_changed"
    SQL_MISSING_WHERE = "sql_missing_where"
    SQL_CONSTANT_WHERE = "sql_constant_where"
    SQL_DESTRUCTIVE = "sql_destructive"
    SQL_UNPARSED = "sql_unparsed"


@dataclass(frozen=True)
class RenderWarning:
    code: WarningCode
    message: str  # plain text, to be escaped by the template


@dataclass(frozen=True)
class Rendering:
    kind: str  # "text" or "json" after a fallback
    html: SafeString
    warnings: list[RenderWarning]


@dataclass(frozen=True)
class RenderOptions:
    old_text: str | None = None  # diff: the text that a string value replaces
    old_key: str = "oldText"  # diff: the keys of each item in a list of edits
    new_key: str = "newText"
    context_lines: int = 3
    language: str = ""  # code: takes precedence over file_name
    file_name: str = ""
    dialect: str = "postgres"  # sql: a sqlglot dialect
    currency: str = ""  # amount: an ISO 4217 code
    minor_units: bool = False
    currency_exponent: int | None = None  # amount: for an API that departs from ISO 4217
    # Every occurrence of the text is highlighted. Spans are (start, end) indexes into a string value.
    highlight_spans: Sequence[tuple[int, int]] = ()
    highlight_texts: Sequence[str] = ()
    max_bytes: int = 60_000  # the output budget, which also bounds the compressed size


class StyleRange(NamedTuple):
    start: int
    end: int
    style: str


class RenderContext:
    """Collects warnings and enforces the output budget for one rendering."""

    def __init__(self, value: object, options: RenderOptions) -> None:
        self.options = options
        self.remaining_bytes = options.max_bytes
        self.warnings: list[RenderWarning] = []
        texts = list(options.highlight_texts[:MAX_HIGHLIGHTS])
        if isinstance(value, str):
            texts += [value[start:end] for start, end in options.highlight_spans[:MAX_HIGHLIGHTS]]
        # A diff formats each line separately, so a multi-line span is matched by line.
        lines = (line for text in texts for line in text[: options.max_bytes].splitlines() if line.strip())
        self.highlights = list(dict.fromkeys(lines))[:MAX_HIGHLIGHTS]

    def add_warning(self, code: WarningCode, message: str) -> None:
        warning = RenderWarning(code, message)
        if warning not in self.warnings:
            self.warnings.append(warning)

    def charge_markup(self, character_count: int) -> None:
        self.remaining_bytes -= character_count // MARKUP_RATIO + 1

    def format_truncation(self, description: str) -> str:
        """Return the marker for omitted content. `description` is trusted text such as "3 more rows"."""
        self.add_warning(WarningCode.TRUNCATED, "Part of the value is too long to show. Read the raw value.")
        self.charge_markup(80)
        return f'<span class="render-truncated">{description} not shown</span>'

    def format_text(self, text: str, styles: Sequence[StyleRange] = ()) -> str:
        """Escape as much of `text` as the budget allows, applying `styles` and the highlights."""
        shown = self._consume_budget(text)
        markers = build_code_point_markers(shown)
        if markers.keys() - {ord("\r")} or LONE_CARRIAGE_RETURN.search(text, 0, len(shown) + 1):
            self.add_warning(
                WarningCode.INVISIBLE_CHARACTERS,
                "The value has invisible or direction-changing characters, shown here as code points.",
            )
        markers[ord("\r")] = '<span class="render-symbol">CR</span>'
        parts = []
        index = 0
        for (style, is_highlighted), group in groupby(self._get_character_styles(shown, styles)):
            segment = shown[index : index + len(list(group))]
            index += len(segment)
            is_change = style in ("ins", "del")
            symbols = WHITESPACE_SYMBOLS if is_change and segment.isspace() else None
            html = escape(segment).translate(markers | symbols if symbols else markers)
            if is_highlighted:
                html = f'<mark class="render-sensitive">{html}</mark>'
            if style:
                html = f"<{style}>{html}</{style}>" if is_change else f'<span class="token-{style}">{html}</span>'
            parts.append(html)
        html = "".join(parts)
        if styles and len(html) > MARKUP_RATIO * (len(shown) + max(self.remaining_bytes, 0)) + 100:
            # Content takes precedence over styling.
            self.remaining_bytes += _measure_text(shown)
            return self.format_text(text)
        self.remaining_bytes -= max(0, len(html) // MARKUP_RATIO - _measure_text(shown))
        if len(shown) < len(text):
            html += self.format_truncation(f"{len(text) - len(shown):,} more characters")
        return html

    def format_block(self, text: str, styles: Sequence[StyleRange] = ()) -> str:
        # The inner element stops the HTML parser from dropping a leading newline.
        return f"<pre><code>{self.format_text(text, styles)}</code></pre>"

    def _consume_budget(self, text: str) -> str:
        budget = max(self.remaining_bytes, 0)
        shown = text[:budget]
        while (cost := _measure_text(shown)) > budget:
            shown = shown[: min(len(shown) * budget // cost, len(shown) * 9 // 10)]
        self.remaining_bytes -= cost
        return shown

    def _get_character_styles(self, text: str, styles: Sequence[StyleRange]) -> "zip[tuple[str, bool]]":
        names, highlighted = [""] * len(text), [False] * len(text)
        for start, end, style in styles:
            names[start:end] = [style] * len(names[start:end])
        for highlight in self.highlights:
            index = text.find(highlight)
            while index >= 0:
                highlighted[index : index + len(highlight)] = [True] * len(highlight)
                index = text.find(highlight, index + len(highlight))
        return zip(names, highlighted, strict=True)


def _measure_text(text: str) -> int:
    markers = build_code_point_markers(text)
    invisible_count = len(text) - len(text.translate(dict.fromkeys(markers))) if markers else 0
    return len(text.encode(errors="surrogatepass")) + INVISIBLE_CHARACTER_COST * invisible_count


class UnsupportedValue(ValueError):
    """The value or options do not fit the kind. The message is shown to the reviewer and quotes no value."""


def require_string(value: object) -> str:
    if not isinstance(value, str):
        raise UnsupportedValue(f"expected a string, got {type(value).__name__}")
    return value
