"""Ledger search. Every combination of filters and visibility uses an index."""

from datetime import timedelta
from typing import Literal
from uuid import UUID

from django.db.models import BooleanField, Func, Q, QuerySet

from accounts.models import Member
from calls.models import Call, CallState
from catalog.codes import normalize_code
from core.date_ranges import DateRangeFilter, FilterText, get_min_uuid7
from core.pagination import Page, fit_limit, paginate_queryset
from core.queries import filter_by_selectivity, get_distinct_values

# Literal SQL, because SQLite uses a partial index only if the query text contains the index's condition.
IS_WRITE = Q(Func("side_effects", template="%(expressions)s IN ('write', 'destructive')", output_field=BooleanField()))
LARGE_FIELDS = ("arguments_text",)
ID_CLOCK_TOLERANCE = timedelta(seconds=5)  # a call's id and its `created_at` are two readings of the clock


class CallFilter(DateRangeFilter):
    state: CallState | None = None
    tool: FilterText = ""
    agent: FilterText = ""
    member: FilterText = ""
    only: Literal["writes"] | None = None
    run: UUID | None = None

    def build_scope(self, org_id: int) -> Q:
        scope = Q(org_id=org_id)
        if self.since:
            scope &= Q(id__gte=get_min_uuid7(self.since - ID_CLOCK_TOLERANCE), created_at__gte=self.since)
        if self.until:
            scope &= Q(id__lt=get_min_uuid7(self.until + ID_CLOCK_TOLERANCE), created_at__lt=self.until)
        return scope

    def build_conditions(self, org_id: int) -> list[Q]:
        """Return one condition for each filter, each covering exactly the columns of one index."""
        exact = {"state": self.state, "tool": normalize_code(self.tool), "agent": self.agent}
        conditions = [Q(org_id=org_id, **{name: value}) for name, value in exact.items() if value]
        if self.member:
            member = Member.objects.filter(org_id=org_id, name=self.member.lower()).first()
            conditions.append(Q(member_id=member.pk if member else 0))
        if self.run:
            conditions.append(Q(run_id=self.run))
        if self.only:
            conditions.append(Q(IS_WRITE, org_id=org_id))
        return conditions


def search_calls(member: Member, filters: CallFilter, rows: QuerySet[Call], after: str, limit: int) -> Page[Call]:
    """Return a page of the visible calls that match `filters`, newest first, loaded through the queryset `rows`."""
    scope, conditions = filters.build_scope(member.org_id), filters.build_conditions(member.org_id)
    # An OR of the visibility conditions would scan the whole ledger, so each is queried through its own index.
    querysets = [
        filter_by_selectivity(Call.objects.only("id"), scope & residual, indexed + conditions)
        for indexed, residual in _build_visibility_filters(member)
    ]
    pages = [paginate_queryset(queryset, "-id", after, limit) for queryset in querysets]
    ids = sorted({call.pk for page in pages for call in page.items}, reverse=True)
    deferred_fields, _ = rows.query.deferred_loading
    if "arguments_text" not in deferred_fields:
        limit = fit_limit(Call.objects.filter(pk__in=ids[:limit]).order_by("-id"), limit, LARGE_FIELDS)
    has_more = len(ids) > limit or any(page.next for page in pages)
    return Page(list(rows.filter(pk__in=ids[:limit]).order_by("-id")), str(ids[limit - 1]) if has_more else None)


def _build_visibility_filters(member: Member) -> list[tuple[list[Q], Q]]:
    """Return an (indexed conditions, residual condition) pair for each way in which `member` can see a call."""
    if member.has_role("admin", "auditor"):
        return [([], Q())]
    filters = [([Q(member=member)], Q()), ([Q(on_behalf_of=member)], Q())]
    if not member.is_service_account:
        roles = [("user", ""), *((role.name, role.server) for role in member.roles.all() if role.active)]
        for deciding_roles in get_distinct_values(Call, "deciding_roles", member.org_id):
            if servers := {server for name, server in roles if f"|{name}|" in deciding_roles}:
                held = Q(org_id=member.org_id, deciding_roles=deciding_roles)
                filters.append(([held], Q() if "" in servers else Q(server__in=servers)))
    return filters


def prefetch_for_listing(calls: QuerySet[Call]) -> QuerySet[Call]:
    return (
        calls.select_related("member")
        .prefetch_related("decisions__member")
        .defer("result", "encrypted_arguments", "edit_data")
    )
