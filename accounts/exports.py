"""Streaming CSV and JSON Lines downloads, generated one page of rows at a time."""

import csv
import io
import json
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from django.core.serializers.json import DjangoJSONEncoder
from django.http import StreamingHttpResponse
from django.utils import timezone
from pydantic import BaseModel

from accounts.audit import record_event
from accounts.models import Member
from core import event_loop
from core.pagination import Page

ExportFormat = Literal["csv", "jsonl"]

EXPORT_PAGE_SIZE = 500
CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/jsonl; charset=utf-8"}
DOWNLOAD_OPENAPI_SCHEMA = {  # the `openapi_extra` of a download route
    "responses": {
        200: {"content": {content_type: {"schema": {"type": "string"}} for content_type in CONTENT_TYPES.values()}}
    }
}
# Spreadsheets evaluate a cell with one of these prefixes as a formula.
_FORMULA_PREFIX = re.compile(r"[\t\r\n]|[\s\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def build_table_download(
    name: str,
    format: ExportFormat,
    get_page: Callable[[str], Page[Any]],
    columns: Mapping[str, Callable[[Any], Any]],
    *,
    filters: BaseModel,
    by: Member,
) -> StreamingHttpResponse:
    """Stream a table. `get_page(after)` returns a page of rows, and `columns` maps each header to a getter."""

    def format_rows(rows: Sequence[Any]) -> str:
        records = [{column: get_value(row) for column, get_value in columns.items()} for row in rows]
        return (
            _format_csv([list(record.values()) for record in records])
            if format == "csv"
            else format_json_lines(records)
        )

    header = f"\ufeff{_format_csv([list(columns)])}" if format == "csv" else ""  # Excel needs a BOM for UTF-8
    filename = f"{by.org.slug}-{name}-{timezone.now():%Y-%m-%d}.{format}"
    return build_streaming_download(name, filename, get_page, format_rows, header=header, filters=filters, by=by)


def build_streaming_download(
    name: str,
    filename: str,
    get_page: Callable[[str], Page[Any]],
    format_rows: Callable[[Sequence[Any]], str],
    *,
    header: str = "",
    filters: BaseModel,
    by: Member,
) -> StreamingHttpResponse:
    """Record the export in the audit log, then stream `header` followed by `format_rows` of each page."""
    record_event(
        "records.exported", subject=by.org, by=by, export=name, filter=filters.model_dump(exclude_defaults=True)
    )

    def build_chunk(after: str) -> tuple[bytes, str | None]:
        page = get_page(after)
        return format_rows(page.items).encode(errors="backslashreplace"), page.next

    # Under ASGI, Django consumes a synchronous generator entirely before it sends anything.
    async def generate_chunks() -> AsyncIterator[bytes]:
        yield header.encode()
        after: str | None = ""
        while after is not None:
            content, after = await event_loop.run_in_thread(build_chunk, after)
            yield content

    headers = {
        "Content-Disposition": f'attachment; filename="{filename}"',
        # Django would gzip each chunk separately, and clients stop after the first gzip member.
        "Content-Encoding": "identity",
    }
    return StreamingHttpResponse(
        generate_chunks(), content_type=CONTENT_TYPES[filename.rpartition(".")[2]], headers=headers
    )


def format_json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(f"{_format_json(record)}\n" for record in records)


def _format_csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([_format_cell(value) for value in row] for row in rows)
    return text.getvalue()


def _format_cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    text = "" if value is None else _format_json(value) if isinstance(value, dict | list | bool) else str(value)
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def _format_json(value: Any) -> str:
    text = json.dumps(value, cls=DjangoJSONEncoder, ensure_ascii=False, separators=(",", ":"))
    # Some readers treat these characters as line breaks.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
