"""The pure functions behind the review page."""

import pytest

from approvals.argument_changes import merge_changes
from approvals.edit_form import ArgumentField
from approvals.hold_reasons import describe_rule
from approvals.queue_groups import mark_differences
from approvals.rendered_arguments import MAX_TOTAL_BYTES, render_arguments
from catalog.metadata import NO_METADATA, ToolMetadata
from core.exceptions import UserFacingError

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("submitted", "expected", "locations"),
    [
        ({"n": 1.0, "pin": "(secret)", "to": ["a"]}, {"n": 1, "pin": "42", "to": ["a"]}, []),
        ({"n": True, "pin": "42", "to": ["b"]}, {"n": True, "pin": "42", "to": ["b"]}, [("n",), ("to", 0)]),
        ({"n": 1, "to": ["a", "b"], "x": None}, {"n": 1, "to": ["a", "b"], "x": None}, [("pin",), ("to",), ("x",)]),
    ],
)
def test_changes_are_located_and_masked_values_are_kept(submitted, expected, locations):
    current = {"n": 1, "pin": "42", "to": ["a"]}

    merged, changes = merge_changes(current, current | {"pin": "(secret)"}, submitted)

    assert (repr(merged), changes) == (repr(expected), locations)


@pytest.mark.parametrize(
    ("current", "masked", "submitted"),
    [
        ("Crad 4242424242424242", "Crad [masked card number]", "Card [masked card number]"),
        ([{"pin": "42"}], [{"pin": "(secret)"}], [{"pin": "(secret)"}, {"pin": "43"}]),
    ],
)
def test_a_changed_value_that_keeps_a_mask_is_refused(current, masked, submitted):
    with pytest.raises(UserFacingError, match=r"arguments\.body was edited and still contains a mask"):
        merge_changes({"body": current}, {"body": masked}, {"body": submitted})


@pytest.mark.parametrize(
    ("value", "submitted", "expected"),
    [("a\nb", "a\r\nc", "a\nc"), ("a\r\nb", "a\r\nc", "a\r\nc"), ("a\nb\r\n", "a\r\nb\r\n", "a\nb\r\n"), (1, "2", 2)],
)
def test_the_edit_form_keeps_line_endings_and_types(value, submitted, expected):
    assert ArgumentField(value, "Value").clean(submitted) == expected


@pytest.mark.parametrize(
    ("rule_text", "expected"),
    [
        ("args.amount > 50", "Amount is more than 50"),
        ('!args.to.endsWith("@a.example") || args.n != 0', 'to does not end with "@a.example" or n is not 0'),
        (
            "args.amount >= 1, and the sum of args.amount within 1h is over 9",
            "Amount is at least 1, and the sum of Amount within 1h is over 9",
        ),
        ("args.a > 1 && args.b > 1 || args.c > 1", ""),
        ("!(args.a > 1 && args.b > 1)", ""),
        ('args.a == "x && y"', ""),
    ],
)
def test_a_condition_is_described_exactly_or_not_at_all(rule_text, expected):
    assert describe_rule(rule_text, {"amount": "Amount"}) == expected


def test_only_the_differing_words_of_similar_values_are_marked():
    assert mark_differences(["Dear Ann, it is late", "Dear Al, it is late"]) == [
        ("Dear ", "Ann,", " it is late"),
        ("Dear ", "Al,", " it is late"),
    ]
    assert mark_differences(["same", "same"]) == [("same", "", "")] * 2


def test_large_arguments_share_the_budget_and_leave_small_ones_whole():
    arguments = {"first": "a" * 500_000, "second": "b" * 500_000, "note": "c" * 3000}

    rendered = render_arguments(arguments, NO_METADATA)

    assert [bool(item.rendering.warnings) for item in rendered.items] == [True, True, False]
    assert MAX_TOTAL_BYTES / 2 < sum(len(item.rendering.html) for item in rendered.items) < MAX_TOTAL_BYTES + 1000


def test_a_nested_display_shows_its_values_and_their_siblings():
    metadata = ToolMetadata.model_validate({"display": {"jobs.*.query": "sql"}})

    rendered = render_arguments({"jobs": [{"query": "DELETE FROM t", "database": "live"}]}, metadata)

    assert [item.path for item in rendered.items] == ["jobs", "jobs.0.query"]
    assert "live" in rendered.items[0].rendering.html
    assert "sql_missing_where" in [warning.code for warning in rendered.warnings]
