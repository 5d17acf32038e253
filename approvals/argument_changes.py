"""Compares a call's arguments with a reviewer's corrected ones."""

import json
from typing import Any

from catalog.schemas import SECRET_PLACEHOLDER
from core.argument_paths import Location, format_location
from core.exceptions import UserFacingError
from policies.sensitive_data import MASK_PREFIX

MISSING: Any = object()


def merge_changes(current: Any, masked: Any, submitted: Any, location: Location = ()) -> tuple[Any, list[Location]]:
    """Return the corrected value, and the locations at which it differs from `current`.

    `masked` is `current` as the ledger shows it. A submitted value that equals its masked form is unchanged, so a
    client can return the arguments that it read. A list of another length is changed as a whole. Raise
    `UserFacingError` if a changed value keeps a mask, which would be sent instead of the masked data.
    """
    if _is_equal(submitted, current) or (masked is not MISSING and _is_equal(submitted, masked)):
        return current, []
    if isinstance(current, dict) and isinstance(submitted, dict):
        masked_items = masked if isinstance(masked, dict) else {}
        merged = {
            key: merge_changes(
                current.get(key, MISSING), masked_items.get(key, MISSING), submitted.get(key, MISSING), (*location, key)
            )
            for key in current | submitted
        }
        changes = [change for _, child_changes in merged.values() for change in child_changes]
        return {key: value for key, (value, _) in merged.items() if value is not MISSING}, changes
    if isinstance(current, list) and isinstance(submitted, list) and len(current) == len(submitted):
        masked_list = masked if isinstance(masked, list) else [MISSING] * len(current)
        items = [
            merge_changes(current[index], masked_list[index], item, (*location, index))
            for index, item in enumerate(submitted)
        ]
        return [value for value, _ in items], [change for _, child_changes in items for change in child_changes]
    if _count_masks(current) < min(_count_masks(masked), _count_masks(submitted)):
        raise UserFacingError(
            f"Nothing was changed: arguments.{format_location(location)[:200]} was edited and still contains a mask. "
            "Replace the mask with the real value, or edit the call on its page.",
            code="edit_contains_mask",
        )
    return submitted, [location]


def _count_masks(value: Any) -> int:
    text = "" if value is MISSING else json.dumps(value)
    return text.count(MASK_PREFIX) + text.count(SECRET_PLACEHOLDER)


def _is_equal(first: Any, second: Any) -> bool:
    """Compare two scalars as JSON does: 5 equals 5.0, and `true` does not equal 1. Containers are never equal."""
    return (
        not isinstance(first, dict | list) and first == second and isinstance(first, bool) == isinstance(second, bool)
    )
