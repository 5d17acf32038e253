"""Infers the narrowest condition that a set of example calls meets. Pure functions."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from catalog.models import Tool
from policies.condition_builder import OPERATORS, ConditionField, list_argument_fields
from policies.functions.addresses import is_in_domains, is_in_hosts, parse_email_addresses, parse_url
from policies.functions.paths import is_within
from policies.functions.sql import is_read_only

MAX_LISTED_VALUES = 5
MAX_VALUE_LENGTH = 100
MAX_CONDITION_LENGTH = 4000
MIN_USES_PER_VALUE = 3  # values that repeat less often are free text
MAX_EXACT_NUMBER = 10**15
SQL_NAMES = ("sql", "query", "statement")
# Arguments that decide what a call does. A condition that left one open would approve anything.
_DECISIVE_NAME = re.compile(r"(^|_)(sql|query|statement|command|cmd|script|code|function|path|url|method|action)s?$")
_IDENTIFIER_NAME = re.compile(r"(^|_)(id|number)$|[a-z](Id|ID|Number)$")


def select_examples(tool: Tool, examples: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return those of `examples` whose SQL only reads, if there are any, and otherwise all of them."""
    for name in SQL_NAMES:
        if reads := [item for item in examples if isinstance(item.get(name), str) and is_read_only(item[name])]:
            return reads
    return list(examples)


def infer_condition(tool: Tool, examples: Sequence[Mapping[str, Any]]) -> str | None:
    """Return a condition that all of `examples` meet, which is "" if they have nothing in common.

    Return None if an argument that decides what the call does, such as a shell command, cannot be constrained.
    """
    clauses = []
    for field in list_argument_fields([tool]):
        if "." in field.label:
            continue
        values = [example[field.label] for example in examples if field.label in example]
        if not values:
            clauses.append(OPERATORS["omitted"].format_clause(field.expression))
        elif clause := _infer_clause(field, values):
            clauses.append(clause if len(values) == len(examples) else f"(!has({field.expression}) || {clause})")
        elif _is_decisive(tool, field.label):
            return None
    if all(clause.startswith("!has(") for clause in clauses) and tool.metadata.destinations is None:
        return ""
    condition = " && ".join(clauses)
    return condition if len(condition) <= MAX_CONDITION_LENGTH else None


def _is_decisive(tool: Tool, name: str) -> bool:
    display = tool.metadata.display.get(name)
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_DECISIVE_NAME.search(snake_case_name) or (display and display.kind in ("shell", "sql")))


def _infer_clause(field: ConditionField, values: list[Any]) -> str:
    def format_clause(operator: str, value: Any = None) -> str:
        return OPERATORS[operator].format_clause(field.expression, value)

    if all(isinstance(value, bool) for value in values):
        return format_clause("is_true" if values[0] else "is_false") if len(set(values)) == 1 else ""
    if all(type(value) in (int, float) and abs(value) < MAX_EXACT_NUMBER for value in values):
        if _IDENTIFIER_NAME.search(field.label):
            return ""
        # A single example, from a proposal, stands for "up to this much".
        minimum = min(values) if len(values) > 1 else min(values[0], 0)
        return f"{format_clause('at_least', minimum)} && {format_clause('at_most', max(values))}"
    texts = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not texts or not all(isinstance(text, str) for text in texts):
        return ""
    is_scalar, distinct_texts = all(isinstance(value, str) for value in values), sorted(set(texts))
    if is_scalar and field.label in SQL_NAMES and all(map(is_read_only, distinct_texts)):
        return format_clause("read_only")
    is_enumerable = is_scalar and len(distinct_texts) <= MAX_LISTED_VALUES
    is_enumerable = is_enumerable and all(len(text) <= MAX_VALUE_LENGTH and text.isprintable() for text in texts)
    if is_enumerable and (field.choices or len(texts) >= MIN_USES_PER_VALUE * len(distinct_texts)):
        return format_clause("one_of", distinct_texts)
    if is_scalar and all(is_within(text, "/") for text in distinct_texts):
        directory = posixpath.commonpath([posixpath.dirname(posixpath.normpath(text)) for text in distinct_texts])
        return format_clause("within", directory) if directory.strip("/") and directory.isprintable() else ""
    domains = sorted({item.partition("@")[2] for text in distinct_texts for item in parse_email_addresses(text) or ()})
    if 0 < len(domains) <= MAX_LISTED_VALUES and all(is_in_domains(value, domains) for value in values):
        return format_clause("domains", domains)
    hosts = sorted({url.host for text in distinct_texts if (url := parse_url(text))})
    if 0 < len(hosts) <= MAX_LISTED_VALUES and all(is_in_hosts(value, hosts) for value in values):
        return format_clause("hosts", hosts)
    return ""
