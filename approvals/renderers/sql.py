"""Highlighted SQL with a summary of its statements and tables."""

import logging
from typing import TYPE_CHECKING, Any

from approvals.renderers.code import highlight_code
from approvals.renderers.context import RenderContext, WarningCode, require_string

if TYPE_CHECKING:
    from sqlglot.expressions import Expr

MAX_SQL_LENGTH = 20_000
MAX_TOKEN_READS = 30_000
MAX_LISTED_STATEMENTS = 100

# sqlglot logs the text of unsupported statements, which can contain sensitive values.
logging.getLogger("sqlglot").setLevel(logging.CRITICAL)


class ParseLimitExceeded(Exception):
    pass


class LimitedTokenList(list[Any]):
    """Bounds the parser's backtracking, which is exponential for some nested expressions."""

    read_count = 0

    def __getitem__(self, index: Any) -> Any:
        self.read_count += 1
        if self.read_count > MAX_TOKEN_READS:
            raise ParseLimitExceeded
        return super().__getitem__(index)


def render_sql(value: object, context: RenderContext) -> str:
    text = require_string(value)
    code_html = highlight_code(text, "sql", context)
    statements = _parse_statements(text, context)
    items = [_describe_statement(statement, number, context) for number, statement in enumerate(statements, 1)]
    return (f'<ol class="sql-statements">{"".join(items)}</ol>' if items else "") + code_html


def _warn_unparsed(reason: str, context: RenderContext) -> None:
    context.add_warning(WarningCode.SQL_UNPARSED, f"{reason}, so its effect was not checked. Read all of it.")


def _parse_statements(text: str, context: RenderContext) -> list["Expr | None"]:
    """Return one item for each statement, `None` where it cannot be parsed."""
    from sqlglot import Dialect, TokenType
    from sqlglot.errors import SqlglotError

    if len(text) > MAX_SQL_LENGTH:
        _warn_unparsed(f"The SQL is longer than {MAX_SQL_LENGTH:,} characters", context)
        return []
    if "/*!" in text or "/*M!" in text:
        _warn_unparsed("The SQL has a comment that MySQL or MariaDB executes", context)
    dialect = Dialect.get_or_raise(context.options.dialect)
    try:
        tokens = dialect.tokenize(text)
    except (SqlglotError, RecursionError):
        _warn_unparsed("The SQL could not be parsed", context)
        return []
    groups = [LimitedTokenList()]
    for token in tokens:
        if token.token_type != TokenType.SEMICOLON:
            groups[-1].append(token)
        elif groups[-1]:
            groups.append(LimitedTokenList())
    statements: list[Expr | None] = []
    read_count = 0
    for group in filter(None, groups):
        if len(statements) == MAX_LISTED_STATEMENTS or read_count > MAX_TOKEN_READS:
            _warn_unparsed(f"The SQL after statement {len(statements)} exceeds the parser's limits", context)
            break
        group.read_count = read_count
        try:
            statements.append(dialect.parser().parse(group, text)[0])
        except (SqlglotError, RecursionError, ParseLimitExceeded):
            statements.append(None)
        read_count = group.read_count
    return statements


def _describe_statement(statement: "Expr | None", number: int, context: RenderContext) -> str:
    from sqlglot import exp

    # sqlglot parses unknown syntax as a Command or as a bare expression.
    if statement is None or statement.find(exp.Command) or isinstance(statement, exp.Condition | exp.Alias):
        _warn_unparsed(f"Statement {number} could not be parsed", context)
        return "<li><strong>Not parsed</strong></li>"
    writes = list(statement.find_all(exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Drop, exp.TruncateTable))
    for write in writes:
        verb = _get_verb(write)
        if isinstance(write, exp.Drop | exp.TruncateTable):
            context.add_warning(WarningCode.SQL_DESTRUCTIVE, f"Statement {number}: {verb} removes an object or data.")
        elif isinstance(write, exp.Update | exp.Delete) and not isinstance(write.parent, exp.When):
            where = write.args.get("where")
            if where is None:
                message = f"Statement {number}: {verb} has no WHERE clause, so it can affect every row."
                context.add_warning(WarningCode.SQL_MISSING_WHERE, message)
            elif _has_constant_branch(where.this):
                message = f"Statement {number}: the WHERE clause of {verb} has a constant test and may match every row."
                context.add_warning(WarningCode.SQL_CONSTANT_WHERE, message)
    verbs = dict.fromkeys(_get_verb(node) for node in (statement, *writes, *statement.find_all(exp.Into)))
    tables = dict.fromkeys(".".join(part.name for part in table.parts) for table in statement.find_all(exp.Table))
    names = context.format_text(", ".join(filter(None, tables)))
    return f"<li><strong>{', '.join(verbs)}</strong> <code>{names}</code></li>"


def _get_verb(node: "Expr") -> str:
    return {"truncatetable": "TRUNCATE", "transaction": "BEGIN"}.get(node.key, node.key.upper())


def _has_constant_branch(condition: "Expr") -> bool:
    from sqlglot import exp

    condition = condition.unnest()
    if isinstance(condition, exp.Or | exp.And):
        combine = any if isinstance(condition, exp.Or) else all
        return combine(_has_constant_branch(operand) for operand in condition.flatten())
    is_self_comparison = isinstance(condition, exp.EQ) and condition.left == condition.right
    return is_self_comparison or condition.find(exp.Column) is None
