"""Converting the schemas of an OpenAPI document to self-contained JSON Schemas."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

from catalog.codes import sanitize_code_segment
from core.documents import Document, DocumentError, KeyPath, check_file_size
from core.exceptions import UserFacingError

SUBSCHEMA_KEYWORDS = {
    "items",
    "additionalProperties",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "contentSchema",
}
SUBSCHEMA_KEYWORDS |= {"unevaluatedItems", "unevaluatedProperties"}
SUBSCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
SUBSCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas"}
# OpenAPI's own keywords, and those that would change what a reference means once the schema has moved.
DROPPED_KEYWORDS = {"nullable", "example", "xml", "discriminator", "externalDocs", "$id", "$schema", "$anchor", "$defs"}
ANNOTATION_KEYWORDS = {"description", "title", "default", "examples", "deprecated", "readOnly", "writeOnly"}
LITERAL_KEYWORDS = {"example", "examples", "default", "enum", "const"}


class SchemaConverter:
    """Inlines references, except recursive ones, which go to `$defs`. Each reference is converted once."""

    def __init__(self, document: Document) -> None:
        self.document = document
        if isinstance(document.data, dict):
            self._check_no_remote_references(document.data, ())
        self._converted: dict[str, Any] = {}
        self._in_progress: set[str] = set()
        self._recursive_names: dict[str, str] = {}  # names in $defs, by reference
        self._defs: dict[str, Any] = {}
        self._measured: dict[int, tuple[Any, int, frozenset[str]]] = {}
        self._size = 0

    def resolve_references(self, node: Any) -> Any:
        """Follow `$ref` from `node`, and return the first node that is not a reference."""
        seen = set()
        while isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
            if reference in seen:
                raise UserFacingError(f"the $ref {reference} leads back to itself", code="circular_reference")
            seen.add(reference)
            node = self._resolve_pointer(reference)
        return node

    def convert_schema(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        converted: dict[str, Any] = {}
        for key, value in schema.items():
            if key in SUBSCHEMA_KEYWORDS:
                converted[key] = self.convert_schema(value)
            elif key in SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
                converted[key] = [self.convert_schema(child) for child in value]
            elif key in SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                converted[key] = {name: self.convert_schema(child) for name, child in value.items()}
            elif key not in DROPPED_KEYWORDS and key != "$ref" and not key.startswith("x-"):
                converted[key] = value
        _upgrade_keywords(schema, converted)
        if not isinstance(reference := schema.get("$ref"), str):
            return converted
        target = self._convert_reference(reference)
        if not converted:
            return target
        if isinstance(target, dict) and converted.keys() <= ANNOTATION_KEYWORDS:
            return target | converted
        return {"allOf": [target, converted]}

    def bundle_schema(self, schema: Any) -> Any:
        """Return converted `schema` with the `$defs` that it needs. Its size counts towards `MAX_FILE_BYTES`."""
        size, names = self._measure_node(schema)
        definitions: dict[str, Any] = {}
        while missing_names := sorted(names - definitions.keys()):
            for name in missing_names:
                if name not in self._defs:
                    raise UserFacingError(f"the schema {name} cannot be read", code="invalid_schema")
                definitions[name] = self._defs[name]
                definition_size, child_names = self._measure_node(definitions[name])
                size, names = size + definition_size, names | child_names
        self._size += size
        self._check_size(self._size)
        return self.inline_root(schema) | {"$defs": definitions} if definitions else schema

    def check_total_size(self, parts: Iterable[Any]) -> None:
        """Raise `TooLargeError` if the total size of `parts` exceeds `MAX_FILE_BYTES`."""
        for size in accumulate(self._measure_node(part)[0] for part in parts):
            self._check_size(size)

    def inline_root(self, schema: Any) -> Any:
        """Return converted `schema` with its top-level `$ref` inlined, even if that reference is recursive."""
        if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
            target = self._defs.get(schema["$ref"].removeprefix("#/$defs/"))
            if isinstance(target, dict):
                return target | {key: value for key, value in schema.items() if key != "$ref"}
        return schema

    def _check_size(self, size: int) -> None:
        check_file_size(self.document.name, size, " once its $refs are expanded")

    def _convert_reference(self, reference: str) -> Any:
        if reference in self._in_progress:
            self.resolve_references({"$ref": reference})
            name = sanitize_code_segment(reference.rpartition("/")[2])
            clashes = name in self._recursive_names.values()
            self._recursive_names.setdefault(reference, f"{name}_{len(self._recursive_names)}" if clashes else name)
        elif reference not in self._converted:
            self._in_progress.add(reference)
            try:
                self._converted[reference] = self.convert_schema(self._resolve_pointer(reference))
            finally:
                self._in_progress.discard(reference)
            if reference in self._recursive_names:
                self._defs[self._recursive_names[reference]] = self._converted[reference]
        if reference in self._recursive_names:
            return {"$ref": f"#/$defs/{self._recursive_names[reference]}"}
        return self._converted[reference]

    def _resolve_pointer(self, reference: str) -> Any:
        node, (start, *steps) = self.document.data, unquote(reference).split("/")
        try:
            if start != "#":
                raise KeyError(start)
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError) as error:
            raise UserFacingError(f"the $ref {reference} points at nothing", code="reference_not_found") from error
        return node

    def _measure_node(self, node: Any) -> tuple[int, frozenset[str]]:
        """Return the approximate serialized size of `node` in bytes, and the `$defs` names that it refers to."""
        if not isinstance(node, dict | list):
            return len(str(node)) + 2, frozenset()
        if id(node) not in self._measured:
            parts = [
                self._measure_node(child) for child in ([*node, *node.values()] if isinstance(node, dict) else node)
            ]
            names = frozenset[str]().union(*(child_names for _, child_names in parts))
            if isinstance(node, dict) and str(node.get("$ref")).startswith("#/$defs/"):
                names |= {node["$ref"].removeprefix("#/$defs/")}
            # The cache holds a reference to `node`, so that its `id` is not reused.
            self._measured[id(node)] = (node, 2 + sum(size for size, _ in parts), names)
        return self._measured[id(node)][1:]

    def _check_no_remote_references(self, node: Any, key_path: KeyPath) -> None:
        if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str) and not reference.startswith("#"):
            cause = (
                f"the remote $ref {reference} is not followed. Bundle the document into one file first, "
                "for example with `npx @redocly/cli bundle`."
            )
            raise DocumentError(self.document.format_error((*key_path, "$ref"), cause), code="remote_reference")
        keys_are_names = key_path[-1:] in (("properties",), ("responses",))  # where "default" is a name, not a keyword
        for step, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(child, dict | list) and (
                keys_are_names or not (step in LITERAL_KEYWORDS or str(step).startswith("x-"))
            ):
                self._check_no_remote_references(child, (*key_path, step))


def _upgrade_keywords(schema: dict[str, Any], converted: dict[str, Any]) -> None:
    """Rewrite the OpenAPI 3.0 keywords of `schema` as JSON Schema 2020-12 in `converted`, for a request value."""
    if schema.get("nullable") is True and isinstance(converted.get("type"), str):
        converted["type"] = [converted["type"], "null"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(converted.get(exclusive), bool) and converted.pop(exclusive) and bound in converted:
            converted[exclusive] = converted.pop(bound)
    if "example" in schema:
        converted.setdefault("examples", [schema["example"]])
    properties = converted.get("properties")
    if isinstance(properties, dict) and isinstance(converted.get("required"), list):
        read_only_names = [
            name for name, child in properties.items() if isinstance(child, dict) and child.get("readOnly")
        ]
        converted["required"] = [name for name in converted["required"] if name not in read_only_names]
