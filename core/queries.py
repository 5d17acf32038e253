"""Query helpers that force an efficient plan on tables with millions of rows."""

from collections.abc import Sequence
from typing import Any, TypeVar

from django.db import connection
from django.db.models import BooleanField, Case, Func, Model, Q, QuerySet, Subquery, When

Row = TypeVar("Row", bound=Model)

MAX_PROBE_ROWS = 2000

# A loose index scan on (org, column). SELECT DISTINCT would read every row.
DISTINCT_VALUES_SQL = """
    WITH RECURSIVE scan(distinct_value) AS (
        SELECT MIN({column}) FROM {table} WHERE org_id = %s AND {column} IS NOT NULL
        UNION ALL
        SELECT (SELECT MIN({column}) FROM {table} WHERE org_id = %s AND {column} > distinct_value)
        FROM scan WHERE distinct_value IS NOT NULL
    )
    SELECT distinct_value FROM scan WHERE distinct_value IS NOT NULL
"""


class InSubquery(Func):
    """`value IN (subquery)`, with the subquery evaluated first. As a join, PostgreSQL may scan the whole table."""

    template, arg_joiner, output_field = "%(expressions)s", " IN ", BooleanField()

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        return self.as_sql(compiler, connection, template="%(expressions)s)", arg_joiner=" = ANY(ARRAY")


def filter_by_selectivity(rows: QuerySet[Row], scope: Q, conditions: Sequence[Q]) -> QuerySet[Row]:
    """Return the `rows` in `scope` that meet all `conditions`, each of which has its own index.

    The planner cannot estimate the selectivity of each value. Each condition is therefore counted up to
    `MAX_PROBE_ROWS`, and the query starts from the most selective one.
    """
    full_condition = Q(scope, *conditions)
    probes = [rows.filter(condition).values("pk")[:MAX_PROBE_ROWS] for condition in conditions]
    counts = _count_probes(probes) if probes else [MAX_PROBE_ROWS]
    if min(counts) == MAX_PROBE_ROWS:
        return rows.filter(full_condition)
    smallest_probe = probes[counts.index(min(counts))]
    return rows.filter(disable_index(full_condition), InSubquery("pk", Subquery(smallest_probe)))


def disable_index(condition: Q) -> Case:
    """Wrap `condition` in a CASE expression, so that the planner cannot use an index for it."""
    return Case(When(condition, then=True), default=False)


def _count_probes(probes: Sequence[QuerySet[Any, Any]]) -> list[int]:
    """Return the row count of each of `probes`, using one query."""
    statements = [probe.query.sql_with_params() for probe in probes]
    columns = ", ".join(f"(SELECT COUNT(*) FROM ({sql}) probe)" for sql, _ in statements)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {columns}", [parameter for _, parameters in statements for parameter in parameters])
        return list(cursor.fetchone())


def get_distinct_values(model: type[Model], column: str, org_id: int) -> list[str]:
    with connection.cursor() as cursor:
        cursor.execute(DISTINCT_VALUES_SQL.format(table=model._meta.db_table, column=column), [org_id, org_id])
        return [row[0] for row in cursor]
