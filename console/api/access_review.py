from datetime import datetime

from ninja import Field, Query, Router, Schema

from accounts.permissions import RoleTokenAuth, TokenRequest
from console.access_review import (
    DEFAULT_DAYS,
    PERIOD_CHOICES,
    AccessReview,
    GrantKind,
    UnusedGrant,
    build_access_review,
    narrow_unused_grant,
)

router = Router(tags=["access review"])


class PeriodIn(Schema):
    days: int = Field(DEFAULT_DAYS, ge=1, le=max(PERIOD_CHOICES))


class NarrowingIn(PeriodIn):
    key: str = Field(description="The `key` of an item in `unused`, from a review of the same `days`.")


class IntervalOut(Schema):
    start: datetime
    asked: int
    saved: int


class ToolCostOut(Schema):
    tool: str
    asked: int
    rejected: int
    expired: int
    median_seconds: float | None


class UnusedGrantOut(Schema):
    kind: GrantKind
    key: str
    name: str
    action: str
    tools: list[str]
    last_used_at: datetime | None


class AccessReviewOut(Schema):
    days: int
    asked: int = Field(description="Calls that waited for a person.")
    saved: int = Field(description="Calls that a policy, `read_when` or an advance approval let through.")
    intervals: list[IntervalOut]
    decision_count: int
    median_seconds: float | None
    p90_seconds: float | None
    costly_tools: list[ToolCostOut]
    unused: list[UnusedGrantOut]
    unused_count: int


@router.get("access-review", auth=RoleTokenAuth("admin"), response=AccessReviewOut)
def get_access_review(request: TokenRequest, period: Query[PeriodIn]) -> AccessReview:
    return build_access_review(request.org, period.days)


@router.post("access-review/narrow", auth=RoleTokenAuth("admin"), response=UnusedGrantOut)
def narrow_access(request: TokenRequest, body: NarrowingIn) -> UnusedGrant:
    """Remove one unused grant. The answer is 409 if it has been used or changed since the review."""
    return narrow_unused_grant(request.org, body.key, body.days, by=request.member)
