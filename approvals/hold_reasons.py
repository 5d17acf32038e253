"""Describes a rule's condition in words. Only a chain of simple comparisons is described, and anything else is not."""

import re
from collections.abc import Mapping

FIELD = r"(?P<field>(?:args|member|tool|agent)(?:\.\w+)+)"
LITERAL = r"""(?:-?\d+(?:\.\d+)?|true|false|"[^"\\]*"|'[^'\\]*')"""
COMPARISON = re.compile(rf"{FIELD}\s*(?P<operator>[<>=!]=|[<>])\s*(?P<value>{LITERAL})")
METHOD_CALL = re.compile(
    rf"(?P<negation>!?){FIELD}\.(?P<operator>contains|startsWith|endsWith)\((?P<value>{LITERAL})\)"
)
MEMBERSHIP = re.compile(rf"{FIELD}\s+(?P<operator>in)\s+\[(?P<value>{LITERAL}(?:\s*,\s*{LITERAL})*)\]")
SQL_CHECK = re.compile(rf"(?P<negation>!?)sql\.(?P<operator>isReadOnly)\({FIELD}\)")
WINDOW = re.compile(r"(?:^|, and )(the (?:sum of .+|number of calls) within .+ is over \S+)$", re.DOTALL)
PHRASES = {
    ">": "is more than",
    ">=": "is at least",
    "<": "is less than",
    "<=": "is at most",
    "==": "is",
    "!=": "is not",
    "in": "is one of",
    "contains": "contains",
    "!contains": "does not contain",
    "startsWith": "starts with",
    "!startsWith": "does not start with",
    "endsWith": "ends with",
    "!endsWith": "does not end with",
    "isReadOnly": "only reads",
    "!isReadOnly": "may change data",
}


def describe_rule(rule_text: str, titles: Mapping[str, str]) -> str:
    """Return a clause such as "Amount is more than 50" for `Rule.text`, or "". `titles` are by argument name."""
    if rule_text == "every call":
        return ""
    window = WINDOW.search(rule_text)
    condition = rule_text[: window.start()] if window else rule_text
    clauses = [_describe_condition(condition, titles)] if condition else []
    if window:
        clauses.append(re.sub(FIELD, lambda match: _name_field(match["field"], titles), window[1]))
    return ", and ".join(clauses) if all(clauses) else ""


def _describe_condition(condition: str, titles: Mapping[str, str]) -> str:
    if "&&" in condition and "||" in condition:  # words would not show the precedence
        return ""
    clauses = [_describe_term(term.strip(), titles) for term in re.split(r"&&|\|\|", condition)]
    return (" or " if "||" in condition else " and ").join(clauses) if all(clauses) else ""


def _describe_term(term: str, titles: Mapping[str, str]) -> str:
    for pattern in (COMPARISON, METHOD_CALL, MEMBERSHIP, SQL_CHECK):
        if match := pattern.fullmatch(term):
            parts = match.groupdict()
            phrase = PHRASES[parts.get("negation", "") + parts["operator"]]
            return f"{_name_field(parts['field'], titles)} {phrase} {parts.get('value', '')}".strip()
    return ""


def _name_field(field: str, titles: Mapping[str, str]) -> str:
    variable, _, path = field.partition(".")
    return titles.get(path, path) if variable == "args" else f"the {variable}'s {path.replace('_', ' ')}"
