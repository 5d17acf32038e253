"""A tool's input schema: the version that models see, argument validation, and secret masking."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from catalog.schema_validation import BoundedValidator, compile_schema, get_child_schema
from core.argument_paths import find_values, replace_values
from core.exceptions import UserFacingError
from core.validation import suggest_closest_match

SECRET_PLACEHOLDER = "(secret)"
COMBINATORS = ("anyOf", "oneOf", "allOf")
# Keywords whose schemas describe a field's value, or values inside it that have no names of their own.
VALUE_KEYWORDS = (*COMBINATORS, "then", "else", "items", "prefixItems", "additionalProperties")


def check_input_schema(schema: dict[str, Any]) -> None:
    """Require a valid schema of type "object": MCP clients reject a whole listing over any other input schema."""
    compile_schema(schema)
    if schema.get("type") != "object":
        raise UserFacingError('its input schema must have "type": "object"', code="input_schema_not_object")


class InputSchema:
    def __init__(
        self, declared: dict[str, Any], server_owned: Collection[tuple[str, ...]] = (), secret_paths: Sequence[str] = ()
    ) -> None:
        """`server_owned` has the paths of the arguments that Countersign sets, and that a caller cannot.

        `secret_paths` are argument paths that are secret although `declared` does not mark them.
        """
        self.server_owned, self.secret_paths = server_owned, secret_paths
        self.public_schema = declared
        for path in server_owned:
            self.public_schema = _remove_property(self.public_schema, path)
        self._references: dict[str, Any] = {}

    @cached_property
    def validator(self) -> BoundedValidator:
        return BoundedValidator(self.public_schema)

    @cached_property
    def secret_names(self) -> frozenset[str]:
        """The names or paths of all secret fields."""
        return self._marked_names.union(self.secret_paths)

    @cached_property
    def _marked_names(self) -> frozenset[str]:
        """Fields marked `writeOnly` or `format: password`, at any depth, also by way of `$ref`."""
        names = set()
        public_ids: set[int] = set()  # of schemas that lead to no secret, so that no later field walks them again
        for name, field in _iter_properties(self.public_schema):
            visited_ids = set()
            for node in self._iterate_related([field], VALUE_KEYWORDS, skipped_ids=public_ids):
                if node.get("writeOnly") is True or node.get("format") == "password":
                    names.add(name)
                    break
                visited_ids.add(id(node))
            else:
                public_ids |= visited_ids
        return frozenset(names)

    @property
    def arguments(self) -> list[dict[str, Any]]:
        """The top-level properties, for display."""
        fields = {
            name: child if isinstance(child, dict) else {}
            for name, child in self.public_schema.get("properties", {}).items()
        }
        return [
            {
                "name": name,
                "type": " or ".join(json_type) if isinstance(json_type := field.get("type", ""), list) else json_type,
                "description": field.get("description", ""),
                "required": name in self.public_schema.get("required", ()),
                "secret": name in self.secret_names,
            }
            for name, field in fields.items()
        ]

    def get_errors(self, arguments: dict[str, Any]) -> list[str]:
        for path in self.server_owned:
            if _occupies_path(arguments, path):
                return [f"{'.'.join(path)}: Countersign sets this key itself, so leave it out"]
        return self.validator.find_errors(arguments)

    def declares_empty_string(self, path: Sequence[str | int]) -> bool:
        """Return whether the schema names "" as a value of the argument at `path`, in an `enum` or a `const`."""
        nodes = [self.public_schema]
        for key in path:
            nodes = [get_child_schema(node, key)[1] for node in self._iterate_related(nodes, COMBINATORS)]
        return any("" in node.get("enum", [node.get("const")]) for node in self._iterate_related(nodes, COMBINATORS))

    def find_path_error(self, path: str) -> str | None:
        """Return "no argument ..." if the schema rules out `path`. An object that lists no properties allows any."""
        schemas: list[Any] = [self.public_schema]
        for segment in path.split("."):
            nodes = list(self._iterate_related(schemas, (*COMBINATORS, "then", "else")))
            schemas = [child for node in nodes if (child := _get_segment_schema(node, segment)) is not None]
            if not schemas and any("properties" in node or "type" in node for node in nodes):
                names = [name for node in nodes for name in node.get("properties", ())]
                is_list = any("items" in node for node in nodes)
                hint = " Write * for every item of a list." if is_list else suggest_closest_match(segment, names)
                return f"no argument {path!r}.{hint}"
        return None

    def get_variants(self, node: Any) -> list[dict[str, Any]]:
        """Return `node` and the schemas that describe the same value, through `$ref` and combinators."""
        return list(self._iterate_related([node], COMBINATORS))

    def mask_secrets(self, value: Any) -> Any:
        """Return `value` with every secret field replaced by `SECRET_PLACEHOLDER`."""
        for path in self.secret_paths:
            value = replace_values(value, path, lambda _: SECRET_PLACEHOLDER)
        return self._mask_marked_fields(value)

    def iter_secrets(self, value: Any) -> Iterator[str]:
        """Yield the strings and numbers in `value` that `mask_secrets` replaces."""
        for path in self.secret_paths:
            yield from self._iterate_marked_values([secret for _, secret in find_values(value, path)], is_secret=True)
        yield from self._iterate_marked_values(value, is_secret=False)

    def _mask_marked_fields(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                name: SECRET_PLACEHOLDER if name in self._marked_names else self._mask_marked_fields(child)
                for name, child in value.items()
            }
        return [self._mask_marked_fields(child) for child in value] if isinstance(value, list) else value

    def _iterate_marked_values(self, value: Any, *, is_secret: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for name, child in value.items():
                yield from self._iterate_marked_values(child, is_secret=is_secret or name in self._marked_names)
        elif isinstance(value, list):
            for child in value:
                yield from self._iterate_marked_values(child, is_secret=is_secret)
        elif is_secret and type(value) in (str, int, float):
            yield str(value)

    def _iterate_related(
        self, schemas: list[Any], keywords: Sequence[str], skipped_ids: Collection[int] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield `schemas`, and every schema that they reach through `$ref` and `keywords`, once each."""
        pending, seen_ids = list(schemas), set()
        while pending:
            node = pending.pop()
            if isinstance(node, list):
                pending += node
            elif isinstance(node, dict) and id(node) not in seen_ids and id(node) not in skipped_ids:
                seen_ids.add(id(node))
                yield node
                pending += [node.get(keyword) for keyword in keywords]
                if isinstance(reference := node.get("$ref"), str):
                    if reference not in self._references:
                        self._references[reference] = _resolve_reference(reference, self.public_schema)
                    pending.append(self._references[reference])


def _get_segment_schema(node: dict[str, Any], segment: str) -> Any:
    """Return the schema of the value that the path segment `segment` selects in `node`, or None if there is none."""
    types = node.get("type", ())  # one name, or a list of names
    if segment in node.get("properties", {}):
        return node["properties"][segment]
    if (segment == "*" or segment.isdigit()) and ("items" in node or "array" in types):
        return node.get("items", {})
    if segment == "*":  # it selects list items only
        return None
    if "patternProperties" in node:
        return {}
    is_free_form = "object" in types and not {"properties", "$ref", *COMBINATORS} & node.keys()
    additional = node.get("additionalProperties", is_free_form)
    return None if additional is False else additional


def _occupies_path(value: Any, path: Sequence[str]) -> bool:
    """Return whether setting `path` in `value` would overwrite anything."""
    if not path or not isinstance(value, dict):
        return True
    return path[0] in value and _occupies_path(value[path[0]], path[1:])


def _remove_property(schema: dict[str, Any], path: Sequence[str]) -> dict[str, Any]:
    name, remaining_schema = path[0], dict(schema)
    if len(path) > 1:
        return remaining_schema | {
            "properties": remaining_schema["properties"]
            | {name: _remove_property(remaining_schema["properties"][name], path[1:])}
        }
    if "properties" in remaining_schema:
        remaining_schema["properties"] = {
            key: field for key, field in remaining_schema["properties"].items() if key != name
        }
    if "required" in remaining_schema:
        remaining_schema["required"] = [key for key in remaining_schema["required"] if key != name]
    return remaining_schema


def _iter_properties(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict) and isinstance(node.get("properties"), dict):
        yield from node["properties"].items()
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _iter_properties(child)


def _resolve_reference(reference: str, root: dict[str, Any]) -> Any:
    resource = Resource.from_contents(root, default_specification=DRAFT202012)
    try:
        return Registry().resolver_with_root(resource).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError, AttributeError):  # an example may only look like a schema
        return None
