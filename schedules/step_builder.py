"""What the standing agent form's step builder needs: parsed steps, and fields that are derived from tool schemas."""

import json
import re
import secrets
from collections import deque
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from catalog.models import Tool
from catalog.schemas import InputSchema
from core.documents import Document, DocumentError
from core.validation import StrictModel
from runs.references import REFERENCE
from schedules.definitions import MAX_STEPS

MAX_FIELD_DEPTH = 5
MAX_NESTED_FIELDS = 500  # per schema. A value below either limit is entered as JSON.
MAX_RESULT_PATHS = 200
MAX_DESCRIPTION_CHARS = 300
FIELD_TYPES = {"string", "integer", "number", "boolean", "object", "array"}


class BuilderStep(StrictModel):
    """A `StepDefinition` whose tool may not be chosen yet."""

    tool: str = ""
    arguments: dict[str, Any] = {}


BUILDER_STEPS: TypeAdapter[list[BuilderStep]] = TypeAdapter(Annotated[list[BuilderStep], Field(max_length=MAX_STEPS)])


def parse_steps(text: str) -> Any:
    """Parse YAML or JSON in which a reference may be unquoted, although YAML reads a leading `{{` as a mapping."""
    try:
        return Document("Steps", text).data
    except DocumentError:
        if not REFERENCE.search(text):
            raise
    marker, references = f"ref{secrets.token_hex(8)}", []

    def hide_reference(match: re.Match[str]) -> str:
        references.append(match[0])
        return f"{marker}{len(references) - 1}x"

    serialized = json.dumps(Document("Steps", REFERENCE.sub(hide_reference, text)).data)
    return json.loads(re.sub(rf"{marker}(\d+)x", lambda match: json.dumps(references[int(match[1])])[1:-1], serialized))


def encode_value(value: Any) -> dict[str, Any]:
    """Return `value` as a tree whose scalars are JSON text, because JavaScript would round large integers."""
    if isinstance(value, dict):
        return {"entries": [[name, encode_value(child)] for name, child in value.items()]}
    if isinstance(value, list):
        return {"items": [encode_value(child) for child in value]}
    return {"json": json.dumps(value, ensure_ascii=False)}


def describe_tool(tool: Tool) -> dict[str, Any]:
    result = build_field_tree(InputSchema(tool.output_schema or {}))
    return {
        "description": tool.description[:MAX_DESCRIPTION_CHARS],
        "fields": build_field_tree(tool.schema).get("fields", []),
        "resultPaths": sorted(_iter_paths(result), key=lambda path: path.count("."))[:MAX_RESULT_PATHS],
    }


def build_field_tree(schema: InputSchema) -> dict[str, Any]:
    """Describe `schema` breadth first, so that the limits cut off only the deepest fields of a recursive schema."""
    root: dict[str, Any] = {}
    pending, field_count = deque([(root, schema.public_schema, 0)]), 0
    while pending:
        field, declared, depth = pending.popleft()
        variants = schema.get_variants(declared)
        field.update(_describe_variants(variants))
        properties = {name: child for node in variants for name, child in _get_keyword(node, "properties", {}).items()}
        can_expand = depth < MAX_FIELD_DEPTH and field_count < MAX_NESTED_FIELDS
        if properties and can_expand and (field["type"] == "object" or field is root):
            alternatives = [
                node for parent in variants for key in ("anyOf", "oneOf") for node in _get_keyword(parent, key, [])
            ]
            # Only what every alternative shares is certain to be required.
            unconditional = [declared] if len(alternatives) > 1 else variants
            required = [name for node in unconditional for name in _get_keyword(node, "required", [])]
            field["fields"] = [
                {"name": name, "required": name in required, "secret": name in schema.secret_names}
                for name in properties
            ]
            pending.extend((child, properties[child["name"]], depth + 1) for child in field["fields"])
            field_count += len(properties)
        elif field["type"] == "array" and can_expand:
            field["item"] = {}
            pending.append(
                (field["item"], next((node["items"] for node in variants if "items" in node), {}), depth + 1)
            )
        elif field["type"] in ("object", "array"):
            field["type"] = "json"
    return root


def _describe_variants(variants: list[dict[str, Any]]) -> dict[str, Any]:
    types = {name for node in variants for name in _get_types(node)} & FIELD_TYPES
    types -= {"integer"} if "number" in types else set()
    typed_variants = [node for node in variants if {"enum", "const"} & node.keys() or _get_types(node) - {"null"}]
    options = [True, False] if types == {"boolean"} else []
    if all({"enum", "const"} & node.keys() for node in typed_variants) and typed_variants:
        options = [value for node in typed_variants for value in _get_keyword(node, "enum", [node.get("const")])]
    description = next((text for node in variants if (text := _get_keyword(node, "description", ""))), "")
    return {
        "type": types.pop() if len(types) == 1 else "json",
        "description": description[:MAX_DESCRIPTION_CHARS],
        "options": [json.dumps(option, ensure_ascii=False) for option in options],
    }


def _get_types(node: dict[str, Any]) -> set[str]:
    declared = node.get("type", "object" if "properties" in node else [])
    return {str(name) for name in (declared if isinstance(declared, list) else [declared])}


def _get_keyword(node: dict[str, Any], keyword: str, default: Any) -> Any:
    """Return `node[keyword]` if it has the type of `default`. An output schema is stored without validation."""
    return value if isinstance(value := node.get(keyword), type(default)) else default


def _iter_paths(field: dict[str, Any], prefix: str = "") -> Iterator[str]:
    children = (
        [("0", field["item"])] if "item" in field else [(child["name"], child) for child in field.get("fields", ())]
    )
    for name, child in children:
        if REFERENCE.fullmatch(f"{{{{steps.1.{name}}}}}") and "." not in name:
            yield prefix + name
            yield from _iter_paths(child, f"{prefix}{name}.")
