"""Three-way merge of a row, its previous declaration and its new declaration. Every function is pure."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from django.db.models import Model

from accounts.audit import diff_fields
from catalog.codes import CodeMatcher, is_glob
from catalog.models import Server, SideEffects, Tool
from policies.models import Rule

Values = Mapping[str, Any]

LOCATION_FIELDS = ("address", "command", "cwd")
SECRET_FIELDS = ("headers", "env", "credential")
# These are reset when one of `LOCATION_FIELDS` changes.
LOCATION_BOUND_FIELDS = (*SECRET_FIELDS, "host_approved", "as_written", "public_location")


def get_field_default(row: Model, name: str) -> Any:
    return next(field for field in row._meta.fields if field.attname == name).get_default()


def merge_values(row: Model, before: Values, declared: Values, edited_fields: Collection[str]) -> dict[str, Any]:
    """Return the values to save to `row`, given the file's previous (`before`) and new (`declared`) values.

    A field in `edited_fields` keeps its console value, or takes the more restrictive one if the file changed it too.
    """
    values = {
        name: get_field_default(row, name)
        for name in before
        if name not in declared and getattr(row, name) == before[name]
    }
    for name, value in declared.items():
        if name not in edited_fields:
            values[name] = value
        elif (name not in before or before[name] != value) and (narrow := _get_narrowing_function(row, name)):
            values[name] = narrow(getattr(row, name), value)
    if isinstance(row, Server):
        if any(
            name in edited_fields and getattr(row, name) != declared[name]
            for name in LOCATION_FIELDS
            if name in declared
        ):
            # The file's secrets and `host_approved` apply to the file's location, not to the edited one.
            protected_fields = (*LOCATION_FIELDS, *LOCATION_BOUND_FIELDS, "kind")
            return {name: value for name, value in values.items() if name not in protected_fields}
        if changes_location(row, values):
            values |= {name: declared.get(name, get_field_default(row, name)) for name in LOCATION_BOUND_FIELDS}
    return values


def changes_location(server: Server, values: Values) -> bool:
    """Whether saving `values` changes the location of `server`, which discards its stored secrets.

    Approving a pending command counts too: an admin set its stored `env`, which the host's operator has not reviewed.
    """
    approves_command = server.awaits_operator and bool(values.get("host_approved"))
    return approves_command or any(getattr(server, name) != values[name] for name in LOCATION_FIELDS if name in values)


def find_drifted_fields(row: Model, declared: Values) -> dict[str, tuple[Any, Any]]:
    """Return (current, declared) for each differing field. If the file dropped `row`, compare only `active`."""
    return diff_fields(row, declared if declared.get("active", True) else {"active": False})


def intersect_patterns(first: list[str] | None, second: list[str] | None) -> list[str] | None:
    """Return patterns that match only codes that both `first` and `second` match. None matches every code."""
    if first is None or second is None:
        return second if first is None else first
    return list(dict.fromkeys([*_filter_covered_patterns(first, second), *_filter_covered_patterns(second, first)]))


def _filter_covered_patterns(patterns: list[str], others: list[str]) -> list[str]:
    # A glob is a subset of another whose `*` wildcards match its text. `?` is excluded, because it would match a `*`.
    full_matcher, star_matcher = CodeMatcher(others), CodeMatcher(other for other in others if "?" not in other)
    return [
        pattern
        for pattern in patterns
        if pattern in others or pattern in (star_matcher if is_glob(pattern) else full_matcher)
    ]


def _get_narrowing_function(row: Model, name: str) -> Callable[[Any, Any], Any] | None:
    if name == "tool_codes" and isinstance(row, Rule):
        return lambda first, second: list(dict.fromkeys([*first, *second]))
    if name in ("tool_codes", "allowed_tool_codes"):
        return intersect_patterns
    if name == "override_side_effects" and isinstance(row, Tool):
        return lambda *overrides: max(
            overrides, key=lambda value: SideEffects.values.index(value or row.declared_side_effects)
        )
    return max if name == "quorum" else None
