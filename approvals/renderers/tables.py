"""Tables from a list of objects, a list of lists, a list of scalars or one object."""

from typing import Any

from approvals.renderers.code import serialize_compactly
from approvals.renderers.context import RenderContext, UnsupportedValue

MAX_COLUMNS = 50
CELL_MARKUP_LENGTH = 60
MISSING = object()


def render_table(value: object, context: RenderContext) -> str:
    rows = [value] if isinstance(value, dict) else value
    if not isinstance(rows, list):
        raise UnsupportedValue(f"expected a list or an object, got {type(value).__name__}")
    if not rows:
        return '<p class="muted">No rows</p>'
    # Each row costs several bytes, so later rows cannot fit in the budget.
    candidates = rows[: context.options.max_bytes // 8]
    if any(isinstance(row, dict | list) and len(row) > MAX_COLUMNS for row in candidates):
        raise UnsupportedValue(f"a row has more than {MAX_COLUMNS} columns")
    records: list[dict[Any, object]] = [
        row if isinstance(row, dict) else dict(enumerate(row, 1)) if isinstance(row, list) else {"Value": row}
        for row in candidates
    ]
    columns = list(dict.fromkeys(key for record in records for key in record))
    if not 0 < len(columns) <= MAX_COLUMNS:
        raise UnsupportedValue(f"expected 1 to {MAX_COLUMNS} columns, got {len(columns):,}")
    header = "".join(f'<th scope="col">{context.format_text(str(column) or "(empty)")}</th>' for column in columns)
    body = []
    for record in records:
        if context.remaining_bytes <= 0:
            break
        body.append(f"<tr>{''.join(_format_cell(record.get(column, MISSING), context) for column in columns)}</tr>")
    omitted = context.format_truncation(f"{len(rows) - len(body):,} more rows") if len(body) < len(rows) else ""
    return (
        '<div class="render-scroll" tabindex="0" role="group" aria-label="Table">'
        f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(body)}</tbody></table></div>{omitted}"
    )


def _format_cell(value: object, context: RenderContext) -> str:
    context.charge_markup(CELL_MARKUP_LENGTH)
    if value is MISSING:
        return "<td></td>"
    if isinstance(value, str) and value:
        return f"<td>{context.format_text(value)}</td>"
    return f"<td><code>{context.format_text(serialize_compactly(value))}</code></td>"
