"""The CEL expressions of rules, auto-approval policies and `read_when`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from catalog.models import Agent, Tool
from core.exceptions import UserFacingError
from policies.functions import build_extension

FieldPath = tuple[str, ...]

_ENVIRONMENT = cel.NewEnv(
    variables=dict.fromkeys(("args", "tool", "member", "agent", "call"), cel.Type.Map(cel.Type.STRING, cel.Type.DYN)),
    extensions=[ext_strings.ExtStrings(), build_extension()],
)
_FIELD_ACCESS = r"""\s*\.\s*(\w+)\b(?!\s*\()|\s*\[\s*["']([^"'\\]*)["']\s*\]"""
# The CEL library does not expose its syntax tree, so field references are found in the source text. The last
# alternative consumes strings and comments, so that their contents are not taken for references.
_REFERENCE = re.compile(
    rf"""(?:(?P<has>\bhas\s*\(\s*)|["'](?P<key>[^"'\\]*)["']\s*in\s+)?"""
    rf"""(?<![\w.])(?P<root>args|tool|member|agent|call)\b(?P<steps>(?:{_FIELD_ACCESS})*)"""
    r"""|(?<!\w)[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//[^\n]*"""
)
_TRAILING_THRESHOLD = re.compile(r"(?P<prefix>.*?(?P<operator>[<>])=?)\s*(?P<number>\d+(?P<fraction>\.\d+)?)\s*", re.S)


@dataclass(frozen=True)
class ReferencedFields:
    read: frozenset[FieldPath]  # such as ("args", "order", "total")
    tested: frozenset[FieldPath]  # with `has()` or `in`


@lru_cache(maxsize=4096)
def compile_expression(source: str) -> Any:
    try:
        return _ENVIRONMENT.compile(source)
    except RuntimeError as error:
        first_line = str(error).splitlines()[0].replace(" (in container '')", "")
        location = re.search(r"<input>:(\d+):(\d+): (.*)", first_line)
        reason = f"{location[3]} (line {location[1]}, column {location[2]})" if location else first_line
        raise UserFacingError(f"this is not a valid expression: {reason}", code="expression_invalid") from error


def check_return_type(source: str, *, number: bool) -> None:
    """Raise if `source` can never return a number (`number=True`) or a boolean (`number=False`)."""
    expected_types = (cel.Type.INT, cel.Type.UINT, cel.Type.DOUBLE) if number else (cel.Type.BOOL,)
    if compile_expression(source).return_type() not in (*expected_types, cel.Type.DYN):
        example = "a number, as args.amount does" if number else "true or false, as args.amount > 100 does"
        raise UserFacingError(f"this expression has to give {example}", code="expression_type_mismatch")


@lru_cache(maxsize=4096)
def get_referenced_fields(source: str) -> ReferencedFields:
    read, tested = set[FieldPath](), set[FieldPath]()
    for match in _REFERENCE.finditer(source):
        if match["root"]:
            path = (match["root"], *(dotted or quoted for dotted, quoted in re.findall(_FIELD_ACCESS, match["steps"])))
            if match["key"] is not None:
                tested.add((*path, match["key"]))
            (tested if match["has"] else read).add(path)
    return ReferencedFields(frozenset(read), frozenset(tested))


@lru_cache(maxsize=4096)
def get_referenced_paths(*expressions: str) -> frozenset[FieldPath]:
    return frozenset(path for fields in map(get_referenced_fields, expressions) for path in fields.read | fields.tested)


def select_inputs(variables: Mapping[str, Any], *expressions: str) -> dict[FieldPath, Any]:
    """Return the values in `variables` that `expressions` read."""
    return {
        path: variables[path[0]].get(path[1]) if path[1:] else variables[path[0]]
        for path in get_referenced_paths(*expressions)
        if path[0] in variables
    }


def is_implied(condition: str, *, by: str) -> bool:
    """True for an empty or identical `condition`, or one that only moves a final threshold so as to match more."""
    if condition.strip() in ("", by.strip()):
        return True
    new, old = _TRAILING_THRESHOLD.fullmatch(condition), _TRAILING_THRESHOLD.fullmatch(by)
    if not (new and old) or new["prefix"] != old["prefix"] or bool(new["fraction"]) != bool(old["fraction"]):
        return False
    parse = float if new["fraction"] else int
    difference = parse(new["number"]) - parse(old["number"])
    return difference <= 0 if new["operator"] == ">" else difference >= 0


def build_variables(tool: Tool, agent: Agent, member: str, roles: set[str], *, service_account: bool) -> dict[str, Any]:
    """Return the CEL variables `tool`, `member` and `agent`."""
    return {
        "tool": {"code": tool.code, "server": tool.server.code, "side_effects": tool.side_effects},
        "member": {"name": member, "roles": sorted(roles), "service_account": service_account},
        "agent": {"code": agent.code, "commit_mode": agent.commit_mode},
    }


def build_call_variable(new_destinations: Sequence[str], sensitive_data: Sequence[str]) -> dict[str, Any]:
    """Return the CEL variable `call`."""
    return {"call": {"new_destinations": list(new_destinations), "sensitive_data": list(sensitive_data)}}


def build_variable_sets(
    tool: Tool, agent: Agent, member: str, roles: set[str], *, service_account: bool
) -> list[dict[str, Any]]:
    """Return the result of `build_variables`, followed by a copy for each of `tool.previous_side_effects`.

    A rule matches if it matches any of them. Otherwise a server could move its tool out of a rule such as
    `tool.side_effects == "write"` by declaring it destructive, which applies without an admin.
    """
    variables = build_variables(tool, agent, member, roles, service_account=service_account)
    previous_tools = (variables["tool"] | {"side_effects": value} for value in tool.previous_side_effects)
    return [variables, *(variables | {"tool": previous_tool} for previous_tool in previous_tools)]


class EvaluationContext:
    """The CEL activation of one call. Its values are converted once and shared by all rules."""

    def __init__(self, variables: Mapping[str, Any], arguments: Mapping[str, Any] | None) -> None:
        # The CEL library truncates a string at NUL, so a rule would see less than is sent. `args` is left undefined in
        # that case, which makes every rule that reads it fail, and therefore match.
        is_readable = arguments is not None and not _has_nul(arguments)
        self._activation = _ENVIRONMENT.Activation(data={**variables, "args": arguments} if is_readable else variables)

    def evaluate_condition(self, source: str) -> bool | None:
        """Return the boolean value of `source`, or None if evaluation fails."""
        value = self.evaluate_expression(source)
        return value if isinstance(value, bool) else None

    def evaluate_number(self, source: str) -> float | None:
        """Return the value of `source`, or None if evaluation fails or the value is not a finite number."""
        value = self.evaluate_expression(source)
        return float(value) if type(value) in (int, float) and math.isfinite(value) else None

    def evaluate_expression(self, source: str) -> Any:
        """Return the value of `source`, or the error message if evaluation fails."""
        try:
            return compile_expression(source).eval(self._activation).value()
        except RuntimeError as error:  # the library returns most errors, but raises at its iteration limit
            return str(error)


def _has_nul(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_nul, value)) or any(map(_has_nul, value.values()))
    return any(map(_has_nul, value)) if isinstance(value, list) else isinstance(value, str) and "\0" in value
