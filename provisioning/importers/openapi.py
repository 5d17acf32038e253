"""Importing an OpenAPI 3.0 or 3.1 document as one tool for each operation."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from catalog.codes import sanitize_code_segment
from catalog.definitions import MULTIPART_MEDIA_TYPE
from catalog.schema_validation import compile_schema
from core.documents import Document, DocumentError
from core.exceptions import UserFacingError
from core.fields import sanitize_text
from provisioning.importers.openapi_objects import (
    Encoding,
    MediaType,
    OpenApiRoot,
    Operation,
    Parameter,
    PathItem,
    RequestBody,
    SecurityScheme,
)
from provisioning.importers.openapi_schemas import ANNOTATION_KEYWORDS, SchemaConverter

OpenApiObject = TypeVar("OpenApiObject", bound=BaseModel)

METHODS = ("get", "put", "post", "delete", "patch", "head", "options", "trace")
SIDE_EFFECTS_BY_METHOD = {"get": "read", "delete": "destructive"}
STYLES = {
    "path": ("simple",),
    "header": ("simple",),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
}
# The specification ignores the first three. With the others a model could steer the request itself.
RESERVED_HEADERS = {
    "accept",
    "content-type",
    "authorization",
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
}
RESERVED_HEADERS |= {"cookie", "upgrade", "x-http-method-override", "x-http-method", "x-method-override"}
TEXT_TYPES = ("string", "integer", "number", "boolean", "null")
PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *ANNOTATION_KEYWORDS}


@dataclass
class ArgumentCollector:
    """Collects a tool's input schema and the request location of each argument."""

    properties: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    locations: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add_argument(self, name: str, location: str, schema: Any, *, required: bool, **encoding: Any) -> None:
        # Model providers accept only these characters in the name of an argument.
        safe_name = sanitize_code_segment(name.replace("<", "_lt").replace(">", "_gt").removesuffix("[]"))[:56]
        argument = f"{location}_{safe_name}" if safe_name in self.properties else safe_name
        if argument in self.properties:
            raise UserFacingError(
                f"two of its parameters would both be called {argument}", code="argument_name_conflict"
            )
        self.properties[argument] = schema
        self.required += [argument] * required
        self.locations[argument] = {"in": location, "name": name} | {
            key: value for key, value in encoding.items() if value is not None
        }


class OpenApiImporter:
    def __init__(self, document: Document) -> None:
        if not re.fullmatch(r"3\.[01](\.\d+.*)?", version := str(document.data.get("openapi")).strip()):
            raise DocumentError(
                document.format_error(("openapi",), f"version {version} cannot be read; 3.0 and 3.1 can"),
                code="unsupported_openapi_version",
            )
        self.root, self.schemas = document.parse(OpenApiRoot), SchemaConverter(document)
        self.address = str(self.root.servers[0]) if self.root.servers else ""
        self.skip_notes: list[str] = []
        self.operations = list(self._iter_operations())

    def build_tools(self, server: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each tool's code and field values. Append a note to `skip_notes` for each skipped operation."""
        self.schemas.check_total_size(self._iter_measured_parts())
        used_codes = set()
        for path, method, item in self.operations:
            try:
                operation = self._parse_object(Operation, item[method])
                name = operation.name or method + re.sub(r"[/{}]+", "_", path).rstrip("_")
                code = f"{server}.{sanitize_code_segment(name)}"
                if code in used_codes:
                    raise UserFacingError(
                        f"an earlier operation already has the code {code}", code="duplicate_tool_code"
                    )
                values = self._build_tool(path, method, self._parse_object(PathItem, item), operation)
            except DocumentError:
                raise
            except (UserFacingError, RecursionError) as error:
                reason = error if isinstance(error, UserFacingError) else "its schemas are nested too deeply"
                self.skip_notes.append(f"Left out {method.upper()} {path}: {reason}.")
            else:
                used_codes.add(code)
                yield code, values

    def _iter_operations(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        for path, node in self.root.paths.items():
            item = None
            with suppress(UserFacingError):
                item = self.schemas.resolve_references(node)
            if isinstance(item, dict):
                yield from ((path, method, item) for method in item if method in METHODS)
            elif not path.startswith("x-"):
                self.skip_notes.append(f"Left out {path}: it holds no operations that can be read.")

    def _iter_measured_parts(self) -> Iterator[Any]:
        """Yield the descriptions and schemas of every tool, for a size check before shared ones are expanded."""
        for _, method, item in self.operations:
            with suppress(UserFacingError, RecursionError):  # `build_tools` reports the error
                operation = self._parse_object(Operation, item[method])
                yield operation.description
                for node in (*self._parse_object(PathItem, item).parameters, *operation.parameters):
                    yield self.schemas.convert_schema(self._parse_object(Parameter, node).schema_object)
                if operation.body is not None:
                    yield self.schemas.convert_schema(
                        self._parse_object(RequestBody, operation.body).select_media_type()[1].schema_object
                    )

    def _parse_object(self, model: type[OpenApiObject], node: Any) -> OpenApiObject:
        try:
            return model.model_validate(self.schemas.resolve_references(node))
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            key_path = ".".join(map(str, (model.__name__.lower(), *error["loc"])))
            raise UserFacingError(
                f"{key_path} is not valid OpenAPI ({error['msg']})", code="invalid_openapi_object"
            ) from validation_error

    def _build_tool(self, path: str, method: str, item: PathItem, operation: Operation) -> dict[str, Any]:
        if method == "trace":
            raise UserFacingError(
                "TRACE would hand the server's credential back to the model", code="unsupported_method"
            )
        if not re.fullmatch(r"/[^\s?#\x00-\x1f]*", path):
            raise UserFacingError("a path has to start with / and hold no space, ? or #", code="invalid_path")
        if addresses := [str(server) for server in operation.servers or item.servers]:
            self.address = self.address or addresses[0]
            if self.address.rstrip("/") not in [address.rstrip("/") for address in addresses]:
                raise UserFacingError(
                    f"it is served from {addresses[0]}, and a server has one address", code="operation_address_mismatch"
                )
        endpoint: dict[str, Any] = {"method": method.upper(), "path": path}
        if credential := self._get_credential_location(
            self.root.security if operation.security is None else operation.security
        ):
            endpoint["credential"] = credential
        arguments = ArgumentCollector()
        parameters = [self._parse_object(Parameter, node) for node in (*item.parameters, *operation.parameters)]
        for parameter in {(parameter.location, parameter.name): parameter for parameter in parameters}.values():
            if (parameter.location, parameter.name.lower()) != (
                credential.get("in"),
                credential.get("name", "").lower(),
            ):
                self._add_parameter(arguments, parameter)
        for name in re.findall(r"\{([^}]*)\}", path):
            if not any((parameter.location, parameter.name) == ("path", name) for parameter in parameters):
                raise UserFacingError(
                    f"its path needs {name!r}, which is not among its parameters", code="path_parameter_missing"
                )
        if operation.body is not None:
            endpoint |= self._add_body(arguments, self._parse_object(RequestBody, operation.body))
        schema = {"type": "object", "properties": arguments.properties, "additionalProperties": False}
        schema = self.schemas.bundle_schema(schema | ({"required": arguments.required} if arguments.required else {}))
        compile_schema(schema)
        return {
            "title": sanitize_text((operation.summary or "").strip(), 200),
            "description": sanitize_text((operation.description or operation.summary or "").strip(), 100_000),
            "endpoint": endpoint | {"arguments": arguments.locations},
            "auth": "internal_api_key",
            "input_schema": schema,
            "declared_side_effects": SIDE_EFFECTS_BY_METHOD.get(method, "write"),
        }

    def _get_credential_location(self, choices: list[dict[str, Any]]) -> dict[str, str]:
        """Return the request location of the credential, from the first supported security scheme in `choices`."""
        for name in (name for choice in choices for name in choice if name in self.root.components.schemes):
            scheme = self._parse_object(SecurityScheme, self.root.components.schemes[name])
            if scheme.type == "apiKey" and re.fullmatch(r"[\w.-]+", scheme.name, re.ASCII):
                return {"in": scheme.location, "name": scheme.name}
            scheme_name = "bearer" if scheme.type in ("oauth2", "openIdConnect") else scheme.scheme.lower()
            if scheme_name in ("basic", "bearer"):
                return {"in": "header", "name": "Authorization", "scheme": scheme_name}
        return {}

    def _add_parameter(self, arguments: ArgumentCollector, parameter: Parameter) -> None:
        name, location = parameter.name, parameter.location
        if location == "header" and name.lower() in RESERVED_HEADERS:
            return
        if location == "cookie" or (parameter.style and parameter.style not in STYLES[location]):
            if parameter.required:
                raise UserFacingError(
                    f"{name} is a {parameter.style or location} parameter, which cannot be sent",
                    code="unsupported_parameter",
                )
            return
        media = next(iter(parameter.content.values()), None)
        schema = _add_description(
            self.schemas.convert_schema(media.schema_object if media else parameter.schema_object),
            parameter.description,
        )
        style, required = "json" if media else parameter.style, parameter.required or location == "path"
        arguments.add_argument(name, location, schema, required=required, style=style, explode=parameter.explode)

    def _add_body(self, arguments: ArgumentCollector, body: RequestBody) -> dict[str, Any]:
        """A plain object's fields become arguments of their own. Any other body is the argument `body`."""
        content_type, media = body.select_media_type()
        schema = self.schemas.inline_root(self.schemas.convert_schema(media.schema_object))
        body_options = {"content_type": content_type, "body_required": body.required}
        if content_type == MULTIPART_MEDIA_TYPE:
            _check_no_file_parts(schema, media)
        if not _is_plain_object(schema):
            arguments.add_argument(
                "body", "whole_body", _add_description(schema, body.description), required=body.required
            )
            return body_options
        for name, property_schema in schema["properties"].items():
            if not (isinstance(property_schema, dict) and property_schema.get("readOnly")):
                encoding = media.encoding.get(name, Encoding()).model_dump()
                arguments.add_argument(
                    name, "body", property_schema, required=name in schema.get("required", ()), **encoding
                )
        return body_options


def _is_plain_object(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.keys() <= PLAIN_OBJECT_KEYWORDS
        and isinstance(schema.get("properties"), dict)
        and bool(schema["properties"])
        and schema.get("additionalProperties", False) is False
        and isinstance(required := schema.get("required", []), list)
        and all(isinstance(name, str) and name in schema["properties"] for name in required)
    )


def _check_no_file_parts(schema: Any, media: MediaType) -> None:
    if not _is_plain_object(schema):
        raise UserFacingError("its multipart body does not list its parts", code="multipart_parts_missing")
    for name, part in schema["properties"].items():
        if not _is_text(part) or media.encoding.get(name, Encoding()).content_type not in (None, "text/plain"):
            raise UserFacingError(
                f"{name} is a file or an object, and a multipart body can be sent only with text fields",
                code="unsupported_multipart_part",
            )


def _is_text(schema: Any) -> bool:
    """In a multipart body, a part without a type is a file."""
    if not isinstance(schema, dict) or schema.get("format") in ("binary", "byte", "base64"):
        return False
    if schema.keys() & {"contentMediaType", "contentEncoding"}:
        return False
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return isinstance(choices, list) and all(map(_is_text, choices))
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return all(
        _is_text(schema.get("items")) if type_name == "array" else type_name in TEXT_TYPES for type_name in types
    )


def _add_description(schema: Any, description: str | None) -> Any:
    return schema | {"description": description.strip()} if description and isinstance(schema, dict) else schema
