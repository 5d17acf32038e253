"""The work of validation is bounded, whatever the schema and the depth of the value."""

import resource
import sys

import pytest

from calls.models import Call
from catalog.schemas import SECRET_PLACEHOLDER, InputSchema
from harness.clients import get_text
from tests.support.mcp_servers import Upstream, build_text_response, build_tool

FILTER = {"$ref": "#/$defs/Filter"}
OPERATORS = ("and", "or", "not")


def build_schema(keyword):
    branches = [
        {
            "type": "object",
            "properties": {
                "operand": FILTER,
                "operator": {"enum": list(OPERATORS) if keyword == "allOf" else [operator]},
                "pin": {"writeOnly": True},
            },
            "required": ["operator"],
        }
        for operator in OPERATORS
    ]
    return {"type": "object", "properties": {"filter": FILTER}, "$defs": {"Filter": {keyword: branches}}}


def build_filter(leaf, depth):
    for _ in range(depth):
        leaf = {"operand": leaf, "operator": "not"}
    return {"filter": leaf}


def get_peak_memory_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (1024 if sys.platform == "darwin" else 1)


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
def test_arguments_and_results_are_checked_against_a_recursive_schema_at_any_depth(acme, keyword):
    schema = build_schema(keyword)
    with Upstream(
        [build_tool("find", "read", inputSchema=schema), build_tool("show", "read", outputSchema=schema)]
    ) as crm:
        acme.apply(**crm.sections("crm"))
        member = acme.mcp("member", validate_tool_results=False)
        member.call("crm_find")
        initial_peak = get_peak_memory_kib()
        # Listing every error takes 3 ** depth steps. Depth 9 detects that before depth 60 exhausts the memory.
        for depth in (9, 60):
            crm.answers["show"] = build_text_response("ok", structuredContent=build_filter(7, depth))

            assert "filter" in get_text(member.call("crm_find", **build_filter(7, depth)))
            assert get_peak_memory_kib() - initial_peak < 100_000
            assert not member.call("crm_find", **build_filter({"operator": "or"}, depth)).is_error
            member.call("crm_show")

            refused, valid, result = Call.objects.order_by("-id")[:3][::-1]
            assert (refused.gate, valid.state, result.state) == ("arguments", "succeeded", "succeeded")
            assert "filter" in result.reason


@pytest.mark.unit
def test_a_secret_is_masked_at_any_depth():
    schema = InputSchema(build_schema("anyOf"))
    assert schema.mask_secrets(build_filter({"pin": "1234"}, 60)) == build_filter({"pin": SECRET_PLACEHOLDER}, 60)


@pytest.mark.unit
def test_references_that_multiply_without_recursion_are_explained():
    levels = {f"L{index}": {"allOf": [{"$ref": f"#/$defs/L{index + 1}"}] * 2} for index in range(50)}
    definitions = levels | {"L50": {"type": "string"}}
    schema = InputSchema({"properties": {"name": {"$ref": "#/$defs/L0"}}, "$defs": definitions})
    assert schema.get_errors({"name": 1}) == ['name: the value is not of type "string"']


@pytest.mark.unit
def test_an_error_in_a_large_value_keeps_its_location():
    rows = {"type": "array", "items": {"properties": {"a/b~%": {"type": "integer"}}, "additionalProperties": False}}
    schema = InputSchema({"properties": {"rows": rows}, "required": ["table"]})
    valid_rows = [{"a/b~%": 1}] * 5000

    assert schema.get_errors({"rows": valid_rows}) == ['"table" is a required property']
    (wrong_type,) = schema.get_errors({"table": "t", "rows": [*valid_rows, {"a/b~%": "x"}]})
    (extra_key,) = schema.get_errors({"table": "t", "rows": [*valid_rows, {"extra": 1}]})
    assert wrong_type == 'rows.5000.a/b~%: the value is not of type "integer"'
    assert (extra_key.partition(":")[0], "extra" in extra_key) == ("rows.5000", True)


@pytest.mark.unit
def test_a_small_call_is_told_all_its_errors():
    schema = InputSchema(build_schema("anyOf") | {"required": ["table"]})
    assert len(schema.get_errors(build_filter(7, 1))) == 2


@pytest.mark.unit
def test_the_strings_of_a_value_share_one_backtracking_limit():
    # Each string needs tens of thousands of backtracking steps before its second alternative matches.
    schema = InputSchema({"properties": {"names": {"items": {"pattern": r"^(?:(a|aa)+\1$|a+!$)"}}}})
    name = "a" * 20 + "!"
    assert schema.get_errors({"names": [name]}) == []
    assert schema.get_errors({"names": ["aa"] * 2000}) == []
    assert schema.get_errors({"names": [name] * 2000})[0].startswith("names.0: ")
