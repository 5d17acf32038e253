"""Single entry point for all renderers, with the fallback to the raw value."""

import logging
from collections.abc import Callable

from django.utils.safestring import mark_safe

from approvals.renderers.amounts import render_amount
from approvals.renderers.code import render_code, render_json, render_shell, render_text
from approvals.renderers.context import RenderContext, Rendering, RenderOptions, UnsupportedValue, WarningCode
from approvals.renderers.diff import render_diff, render_unified_diff
from approvals.renderers.documents import render_html, render_markdown
from approvals.renderers.sql import render_sql
from approvals.renderers.tables import render_table

logger = logging.getLogger(__name__)

RENDERERS: dict[str, Callable[[object, RenderContext], str]] = {
    "text": render_text,
    "json": render_json,
    "code": render_code,
    "shell": render_shell,
    "sql": render_sql,
    "diff": render_diff,
    "unified_diff": render_unified_diff,
    "markdown": render_markdown,
    "html": render_html,
    "table": render_table,
    "amount": render_amount,
}
KINDS = tuple(RENDERERS)


def render_value(kind: str, value: object, options: RenderOptions | None = None) -> Rendering:
    """Render the JSON value `value` as `kind`. On failure, return the raw value with a `render_failed` warning."""
    options = options or RenderOptions()
    context = RenderContext(value, options)
    try:
        if kind not in RENDERERS:
            raise UnsupportedValue(f"expected one of {', '.join(KINDS)}")
        html = RENDERERS[kind](value, context)
    except Exception as error:
        reason = str(error)
        if not isinstance(error, UnsupportedValue):
            # A library's exception message can quote the value, which must stay out of the log.
            reason = type(error).__name__
            logger.warning("The %s renderer raised %s", kind, reason)
        context = RenderContext(value, options)
        context.add_warning(WarningCode.RENDER_FAILED, f"Rendering as {kind} failed ({reason}). This is the raw value.")
        kind = "text" if isinstance(value, str) else "json"
        try:
            html = RENDERERS[kind](value, context)
        except (RecursionError, TypeError, ValueError):
            html = context.format_truncation("Value that cannot be serialized as JSON")
    return Rendering(kind, mark_safe(f'<div class="rendering rendering-{kind}">{html}</div>'), context.warnings)
