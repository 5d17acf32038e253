"""Previews of HTML mail and Markdown, each followed by its source."""

import re
from html import unescape
from typing import Any
from urllib.parse import unquote

from approvals.renderers.code import highlight_code
from approvals.renderers.context import RenderContext, UnsupportedValue, WarningCode, require_string
from approvals.renderers.html_preview import PreviewParser

MAX_HTML_LENGTH = 100_000
MAX_MARKDOWN_LENGTH = 16_000
MAX_MARKDOWN_NESTING = 10
MAX_TABLE_CELLS = 10_000
WORD = re.compile(r"[^\W\d_]{2,}")


def _format_source_only(source: str, max_length: int, syntax: str | None, context: RenderContext) -> str:
    message = f"The value is longer than {max_length:,} characters, so it is shown as source and was not checked."
    context.add_warning(WarningCode.NOT_FORMATTED, message)
    return highlight_code(source, syntax, context)


def _format_document(preview_html: str, source: str, syntax: str | None, context: RenderContext) -> str:
    return (
        f'<div class="document">{preview_html}</div>'
        f"<details><summary>Source</summary>{highlight_code(source, syntax, context)}</details>"
    )


def render_html(value: object, context: RenderContext) -> str:
    source = require_string(value)
    if len(source) > MAX_HTML_LENGTH:
        return _format_source_only(source, MAX_HTML_LENGTH, "markup", context)
    return _format_document(PreviewParser(source, context).build_html(), source, "markup", context)


def render_markdown(value: object, context: RenderContext) -> str:
    from markdown_it import MarkdownIt

    source = require_string(value)
    if len(source) > MAX_MARKDOWN_LENGTH:
        return _format_source_only(source, MAX_MARKDOWN_LENGTH, None, context)
    source_lines = re.split(r"\r\n?|\n", source)
    # Short rows are padded to the header's width, so a small source can describe a very large table.
    if max(line.count("|") for line in source_lines) * len(source_lines) > MAX_TABLE_CELLS:
        raise UnsupportedValue(f"a table may have more than {MAX_TABLE_CELLS:,} cells")
    markdown = MarkdownIt("commonmark", {"maxNesting": MAX_MARKDOWN_NESTING}).enable(["table", "strikethrough"])
    environment: dict[str, Any] = {}
    html = markdown.render(source, environment)
    if len(html) > MAX_HTML_LENGTH:
        raise UnsupportedValue(f"it expands to more than {MAX_HTML_LENGTH:,} characters of HTML")
    parser = PreviewParser(html, context)
    references = [*environment.get("references", {}).values(), *environment.get("duplicate_refs", [])]
    definitions = ["\n".join(source_lines[slice(*reference["map"])]) for reference in references]
    for definition in definitions:
        parser.write_hidden("Link definition", definition)
    # Markdown drops surplus table cells, the rest of a fence's info string and deeply nested blocks.
    rendered_words = set(WORD.findall(" ".join([html, unescape(html), unquote(html), *definitions]).casefold()))
    dropped_words = [word for word in WORD.findall(unescape(source)) if word.casefold() not in rendered_words]
    parser.write_hidden("Only in the source", " ".join(dropped_words))
    return _format_document(parser.build_html(), source, None, context)
