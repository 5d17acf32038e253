"""The checks of `sql.isReadOnly` that need a syntax tree. This module imports sqlglot, so import it lazily."""

from typing import Any

from sqlglot import exp
from sqlglot.dialects.dialect import Dialect

from core.compat import create_bounded_sql_parser
from policies.functions.sql_vocabulary import VALUE_FUNCTIONS

MAX_PARSER_STEPS = 20_000

_WRITING_NODES = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock, exp.NextValueFor)
_JSON_COLUMNS = {"key", "value"}  # of json_each and its relatives


_PARSER_CLASSES = {
    dialect: create_bounded_sql_parser(dialect, MAX_PARSER_STEPS) for dialect in ("postgres", "mysql", "sqlite")
}


def parse_query(statement: str) -> Any:
    """Return the tree from the first dialect that parses `statement`, or None if it is not a query that only reads."""
    for dialect, parser_class in _PARSER_CLASSES.items():
        try:
            tokens = Dialect.get_or_raise(dialect).tokenize(statement)
            (tree,) = parser_class(dialect=dialect).parse(tokens, statement)
        except (TimeoutError, RecursionError):
            return None
        except Exception:  # besides ParseError, sqlglot's function builders raise built-in errors for bad arguments
            continue
        bodies = [tree, *(cte.this for cte in tree.find_all(exp.CTE))] if tree else [None]
        if all(isinstance(body, exp.Query | exp.Values) for body in bodies) and not tree.find(*_WRITING_NODES):
            return tree
        return None
    return None


def get_alias_offsets(query: Any) -> set[int]:
    """Return the start offset of each table alias or CTE name that has a column list."""
    aliases = query.find_all(exp.TableAlias)
    return {alias.this.meta.get("start", -1) for alias in aliases if alias.this and alias.columns}


def has_attribute_call(query: Any) -> bool:
    """Return whether a qualified column may be a call: in `SELECT x.f FROM abs(1) x`, PostgreSQL calls `f(1)`."""
    qualified = [column for column in query.find_all(exp.Column) if column.table and not column.is_star]
    declared_columns: dict[str, set[str]] = {}
    for source in query.find_all(exp.Table, exp.Lateral, exp.Unnest):
        if not _is_function_source(source):
            continue
        if not source.alias:
            if qualified and isinstance(source.parent, exp.From | exp.Join | exp.Table):
                return True
            continue
        # Quoted names are case-sensitive, so column names are compared as written, and aliases in the widest way.
        names = {column.sql() for column in source.args["alias"].columns} | _JSON_COLUMNS
        if isinstance(ordinality := source.args.get("offset"), exp.Identifier):
            names.add(ordinality.sql())
        alias = _fold_alias(source.alias)
        declared_columns[alias] = declared_columns.get(alias, names) & names
    return any(
        column.this.sql() not in declared_columns[alias]
        for column in qualified
        if (alias := _fold_alias(column.table)) in declared_columns
    )


def _fold_alias(alias: str) -> str:
    return alias.lower()[:15]  # PostgreSQL truncates names to 63 bytes, which hold at least 15 characters


def _is_function_source(source: Any) -> bool:
    if isinstance(source.this, exp.Identifier):
        return not source.this.quoted and source.name.lower() in VALUE_FUNCTIONS
    return not isinstance(source.this, exp.Subquery)
