import pytest
from hypothesis import given
from hypothesis import strategies as st

from catalog.models import Server, Tool
from policies.condition_builder import OPERATORS, list_argument_fields
from policies.condition_inference import infer_condition, select_examples
from policies.conditions import EvaluationContext

pytestmark = pytest.mark.unit


def build_tool(**properties):
    schemas = {name: value if isinstance(value, dict) else {"type": value} for name, value in properties.items()}
    return Tool(code="app.act", server=Server(code="app"), input_schema={"type": "object", "properties": schemas})


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("path", ["/srv/docs/a.md", "/srv/docs/api/b.md"], 'path.within(args.path, "/srv/docs")'),
        ("path", ["/srv/docs/a.md", "/srv/docs/../../etc/passwd"], None),
        ("to", ["a@example.com", "b@example.com"], 'email.inDomains(args.to, ["example.com"])'),
        ("url", ["https://example.com/a", "https://example.com/b"], 'url.inHosts(args.url, ["example.com"])'),
        ("sql", ["SELECT 1", "DELETE FROM orders", "SELECT 2"], "sql.isReadOnly(args.sql)"),
        ("sql", ["DELETE FROM orders", "DELETE FROM customers"], None),
        ("command", ["make test", "make lint"] * 3, 'args.command in ["make lint", "make test"]'),
        ("shellCommand", ["make test", "rm -r build"], None),
        ("body", ["Hello", "Goodbye"], ""),
        ("ticket_id", [1, 2], ""),
    ],
)
def test_inferred_condition(name, values, expected):
    tool = build_tool(**{name: "string"})

    assert infer_condition(tool, select_examples(tool, [{name: value} for value in values])) == expected


def test_an_argument_that_no_example_has_must_be_left_out():
    tool = build_tool(draft="boolean", force="boolean")

    assert infer_condition(tool, [{"draft": True}]) == "args.draft == true && !has(args.force)"


TEXTS = st.sampled_from(["open", 'a"b\\', "é😀", "/a/b/c", "/a/d", "x@example.com", "https://example.com/x", ""])
NUMBERS = st.integers(-(10**18), 10**18) | st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(st.fixed_dictionaries({}, optional={"note": TEXTS, "amount": NUMBERS}), min_size=1), st.integers(1, 3))
def test_every_example_meets_the_inferred_condition(examples, repeat_count):
    condition = infer_condition(build_tool(note="string", amount="number"), examples * repeat_count) or "true"

    assert all(EvaluationContext({}, example).evaluate_condition(condition) for example in examples)


@pytest.mark.parametrize("key", OPERATORS)
def test_every_operator_evaluates_on_each_of_its_field_kinds(key):
    operator = OPERATORS[key]
    value = {"text": "/a", "number": 1, "texts": ["a"], "numbers": [1, 2.5], "": None}[operator.value_kind]
    arguments = {"text": "a", "number": 2.5, "boolean": True, "list": ["a"], "other": {}}

    for kind in operator.field_kinds:
        clause = operator.format_clause(f"args.{kind}", value)
        assert EvaluationContext({}, arguments).evaluate_condition(clause) is not None, clause


def test_fields_are_nested_omit_secrets_and_guard_what_some_tools_lack():
    order = {"type": "object", "properties": {"total": {"type": ["number", "null"]}}}
    tools = [build_tool(order=order, note="string", key={"writeOnly": True}), build_tool(note="string")]

    assert [(field.expression, field.kind, field.guard) for field in list_argument_fields(tools)] == [
        ("args.note", "text", ""),
        ("args.order", "other", "has(args.order)"),
        ("args.order.total", "number", "has(args.order)"),
    ]
