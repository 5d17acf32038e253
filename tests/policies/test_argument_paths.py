import pytest

from core.argument_paths import find_values, is_covered, iterate_scalars, parse_path, replace_values

pytestmark = pytest.mark.unit

ARGUMENTS = {"messages": [{"to": "a"}, {"cc": "b"}, {"to": None}], "subject": "c"}


def test_find_values_selects_list_items_and_skips_missing_keys():
    assert find_values(ARGUMENTS, "messages.*.to") == [(("messages", 0, "to"), "a"), (("messages", 2, "to"), None)]
    assert find_values(ARGUMENTS, "messages.1.cc") == [(("messages", 1, "cc"), "b")]
    assert find_values(ARGUMENTS, "subject.*") == find_values(ARGUMENTS, "messages.9") == []


def test_replace_values_does_not_modify_its_input():
    replaced = replace_values(ARGUMENTS, "messages.*.cc", str.upper)
    assert replaced == {"messages": [{"to": "a"}, {"cc": "B"}, {"to": None}], "subject": "c"}
    assert ARGUMENTS["messages"][1] == {"cc": "b"}


def test_a_path_covers_the_values_below_it():
    assert is_covered(("messages", 0, "to"), "messages.*")
    assert not is_covered(("messages",), "messages.*")
    assert not is_covered(("messages", "to"), "messages.*")


def test_scalars_and_keys_are_in_document_order():
    assert list(iterate_scalars({"a": [1, 2]})) == [(("a",), "a", True), (("a", 0), 1, False), (("a", 1), 2, False)]


def test_empty_segment_is_refused():
    with pytest.raises(ValueError, match="empty segment"):
        parse_path("a..b")
