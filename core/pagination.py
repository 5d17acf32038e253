"""Keyset pagination for pages and the REST API. The cost of a page does not depend on its offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from django.core.exceptions import ValidationError
from django.db import connection
from django.db.models import Func, IntegerField, Model, QuerySet
from ninja import Field, Schema

from core.exceptions import UserFacingError

Row = TypeVar("Row", bound=Model)
Item = TypeVar("Item")

MAX_PAGE_BYTES = 8 * 2**20


class InvalidCursorError(UserFacingError):
    code = "invalid_cursor"

    def __init__(self, cursor: str) -> None:
        super().__init__(f"after={cursor!r} is not a valid cursor for this list. Omit it to get the first page.")


@dataclass(frozen=True)
class Page(Generic[Row]):
    items: list[Row]
    next: str | None  # the `after` cursor of the next page


class PaginationParams(Schema):
    """The query parameters of every API list."""

    after: str = Field("", description="The `next` value of the previous page.")
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


class PageOut(Schema, Generic[Item]):
    items: list[Item]
    next: str | None


def paginate_queryset(
    rows: QuerySet[Row], order: str, after: str = "", limit: int = 50, *, large_fields: Sequence[str] = ()
) -> Page[Row]:
    """Return the page of `rows` after the cursor `after`, ordered by the unique field `order`, such as "-id".

    The page ends before its `large_fields` exceed `MAX_PAGE_BYTES`.
    """
    field = order.removeprefix("-")
    try:
        if after:
            rows = rows.filter(**{f"{field}__{'gt' if field == order else 'lt'}": after.replace("\0", "")})
        rows = rows.order_by(order)
        if large_fields:
            limit = fit_limit(rows, limit, large_fields)
        fetched_rows = list(rows[: limit + 1])
    except (ValidationError, ValueError) as error:
        raise InvalidCursorError(after) from error
    return build_page(fetched_rows, field, limit)


def fit_limit(rows: QuerySet[Row], limit: int, large_fields: Sequence[str]) -> int:
    """Return `limit`, or the number of leading `rows` that fit in `MAX_PAGE_BYTES` if that is less, but at least 1."""
    # PostgreSQL knows a value's size without reading it. SQLite reads it, so its cursor is consumed lazily.
    is_sqlite = connection.vendor == "sqlite"
    template = "LENGTH(CAST(%(expressions)s AS BLOB))" if is_sqlite else "OCTET_LENGTH(%(expressions)s)"
    lengths = [Func(name, template=template, output_field=IntegerField()) for name in large_fields]
    sizes = rows.prefetch_related(None).values_list(*lengths)[:limit]
    byte_count = 0
    for index, row_sizes in enumerate(sizes.iterator(chunk_size=10) if is_sqlite else sizes):
        if (byte_count := byte_count + sum(row_sizes)) > MAX_PAGE_BYTES:
            return max(index, 1)
    return limit


def build_page(fetched_rows: list[Row], field: str, limit: int) -> Page[Row]:
    """Build a page from the ordered `fetched_rows`, which has more than `limit` items if another page follows."""
    return Page(
        fetched_rows[:limit], str(getattr(fetched_rows[limit - 1], field)) if len(fetched_rows) > limit else None
    )
