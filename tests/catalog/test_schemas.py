import pytest

from catalog.schemas import SECRET_PLACEHOLDER, InputSchema

pytestmark = pytest.mark.unit

DEFINITIONS = {
    "Secret": {"type": "string", "format": "password"},
    "a/b": {"$ref": "#/$defs/Secret"},
    "Anchored": {"$anchor": "key", "writeOnly": True},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]},
}


@pytest.mark.parametrize(
    ("field", "secret"),
    [
        ({"$ref": "#/$defs/Secret"}, True),
        ({"$ref": "#/$defs/a~1b"}, True),
        ({"$ref": "#key"}, True),
        ({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/Secret"}}]}, True),
        ({"additionalProperties": {"$ref": "#/$defs/Secret"}}, True),
        ({"$ref": "#/$defs/Loop"}, False),
        ({"$ref": "#/$defs/Missing"}, False),
    ],
)
def test_a_secret_is_recognised_through_references(field, secret):
    schema = InputSchema({"type": "object", "$defs": DEFINITIONS, "properties": {"value": field}})
    assert schema.mask_secrets({"value": "x", "other": "y"}) == {
        "value": SECRET_PLACEHOLDER if secret else "x",
        "other": "y",
    }


def test_a_draft_4_schema_that_does_not_say_so_is_still_enforced():
    schema = InputSchema({"type": "object", "properties": {"page": {"minimum": 0, "exclusiveMinimum": True}}})
    assert [len(schema.get_errors({"page": page})) for page in (0, 1)] == [1, 0]
