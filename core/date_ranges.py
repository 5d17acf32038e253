"""Date range filters for the ledger, the audit log and their exports."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self
from uuid import UUID

from django.utils import timezone
from ninja import Field, Schema
from pydantic import AfterValidator, BeforeValidator, model_validator

from core.fields import sanitize_text
from core.validation import convert_validation_errors

MIN_DATETIME = datetime(1971, 1, 1, tzinfo=UTC)  # UUIDv7 timestamps start at the Unix epoch


def get_min_uuid7(timestamp: datetime) -> UUID:
    """Return the smallest UUIDv7 at `timestamp`, so that a date range can use any index that ends in the id."""
    return UUID(int=int(timestamp.timestamp() * 1000) << 80)


def _build_datetime_parser(date_offset_days: int) -> BeforeValidator:
    def parse_datetime(value: Any) -> datetime:
        text = str(value).strip()
        try:
            # An unescaped "+" in a query string is decoded as a space.
            parsed = datetime.fromisoformat(text.replace(" ", "+") if "T" in text else text)
            if not MIN_DATETIME.year <= parsed.year < 9000:
                raise ValueError
        except ValueError:
            raise ValueError(f"{text!r} should be a date such as 2027-01-31, or an ISO 8601 time") from None
        parsed += timedelta(days=date_offset_days if len(text) <= len("2027-01-31") else 0)
        return parsed if parsed.tzinfo else timezone.make_aware(parsed)

    return BeforeValidator(parse_datetime)


FilterText = Annotated[str, AfterValidator(lambda text: sanitize_text(text.strip(), 300))]


class DateRangeFilter(Schema):
    """A date without a zone is in the viewer's zone on a page, and in UTC over the API."""

    since: Annotated[datetime, _build_datetime_parser(0)] | None = Field(
        default=None, description="A date or a time. It is included."
    )
    until: Annotated[datetime, _build_datetime_parser(1)] | None = Field(
        default=None, description="A date, included, or a time, excluded."
    )

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.since and self.until and self.since >= self.until:
            raise ValueError("since must be before until")
        return self

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> Self:
        """Build the filter from a form's `query`, ignoring parameters with empty values."""
        with convert_validation_errors():
            return cls.model_validate({name: value for name, value in query.items() if value})
