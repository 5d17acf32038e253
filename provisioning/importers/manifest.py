"""Parsing an app manifest into tool field values."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from catalog.definitions import AgentDefinition, Code, RetryDefinition, SideEffectsName
from catalog.metadata import ToolMetadata
from catalog.metadata_validation import validate_file_metadata
from catalog.models import Tool
from catalog.schema_validation import compile_schema
from core.documents import Document, check_file_size
from core.exceptions import UserFacingError
from core.validation import Lowercased, Name, StrictModel, Text, require_unique, suggest_closest_match
from provisioning.importers.openapi_schemas import SchemaConverter
from provisioning.importers.sources import FileSource, read_document
from schedules.definitions import StandingAgentDefinition

SCHEMA_REFERENCE = re.compile(r"app://([^/]+)/schemas/(\w[\w.-]*)")
OPENAPI_NAMES = ("openapi.json", "openapi.yaml", "openapi.yml")

Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda method: str(method).strip().upper())
]


class EndpointDefinition(StrictModel):
    method: Method
    path: Annotated[str, StringConstraints(pattern=r"^/[^\s?#\x00-\x1f]*$")]


class CacheDefinition(StrictModel):
    strategy: Annotated[Literal["none", "per_call_args"], Lowercased]
    ttl_seconds: Annotated[int, Field(ge=1, le=3600)] = 60


class ToolDefinition(ToolMetadata):
    code: Code
    kind: Annotated[Literal["http"], Lowercased] = "http"
    title: Text = ""
    description: Text = ""
    endpoint: EndpointDefinition
    auth: Annotated[Literal["portal_bearer", "internal_api_key"], Lowercased] = "portal_bearer"
    input_schema_ref: str | None = None
    output_schema_ref: str | None = None
    side_effects: SideEffectsName = "destructive"
    requires_permissions: list[Code] = []
    requires_thread: bool = False
    approval_retry: RetryDefinition | None = None
    cache: CacheDefinition = CacheDefinition(strategy="none")
    cost_hint: Annotated[Text, StringConstraints(max_length=40)] = ""

    @property
    def cache_seconds(self) -> int:
        return 0 if self.cache.strategy == "none" else self.cache.ttl_seconds

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not re.fullmatch(r"[^.]+\..*[^.]", self.code):
            raise ValueError(f"the code {self.code!r} should be dotted, such as helpdesk.list_tickets")
        if self.cache_seconds and self.side_effects != "read":
            raise ValueError("only a read can be cached: a second, distinct write would get the first one's answer")
        return self


class PermissionDefinition(StrictModel):
    code: Code
    description: Text = ""
    roles: list[Name] = []


class AiSection(StrictModel):
    tools: Annotated[list[ToolDefinition], require_unique("code")] = []
    agents: Annotated[list[AgentDefinition], require_unique("code")] = []
    standing_agents: list[StandingAgentDefinition] = []


class ExtensibleSection(BaseModel):
    """A block that may also hold keys for other platforms."""

    model_config = ConfigDict(extra="allow")


class SpecSection(ExtensibleSection):
    permissions: Annotated[list[PermissionDefinition], require_unique("code")] = []
    schemas: dict[str, dict[str, Any]] = {}
    ai: AiSection


class MetadataSection(ExtensibleSection):
    name: Name | None = None


class Manifest(ExtensibleSection):
    metadata: MetadataSection = MetadataSection()
    spec: SpecSection

    @property
    def skipped_keys(self) -> list[str]:
        return [*(self.model_extra or ()), *(f"spec.{key}" for key in self.spec.model_extra or ())]

    @property
    def server(self) -> str | None:
        """The server code: `metadata.name`, or else the service that every `input_schema_ref` names."""
        references = (SCHEMA_REFERENCE.fullmatch(tool.input_schema_ref or "") for tool in self.spec.ai.tools)
        services = {match[1] for match in references if match}
        return self.metadata.name or (services.pop() if len(services) == 1 else None)


class SchemaResolver:
    """Resolves schema references from `spec.schemas`, the `schemas` directory, or the app's OpenAPI document."""

    def __init__(
        self, manifest: Manifest, file_source: FileSource, fetch_openapi_document: Callable[[], Document]
    ) -> None:
        self.declared_schemas, self.file_source, self.fetch_openapi_document = (
            manifest.spec.schemas,
            file_source,
            fetch_openapi_document,
        )
        self.used_schemas: dict[str, dict[str, Any]] = {}
        self.expanded_size = 0

    def resolve_schema(self, reference: str) -> dict[str, Any]:
        match = SCHEMA_REFERENCE.fullmatch(reference)
        if not match:
            raise UserFacingError(
                f"{reference!r} should look like app://<service>/schemas/<Name>", code="invalid_schema_reference"
            )
        name = match[2]
        if name not in self.used_schemas:
            schema = self._load_schema(name)
            if not isinstance(schema, dict):
                raise UserFacingError(f"the schema {name} should be a JSON object", code="schema_not_object")
            compile_schema(schema)
            self.used_schemas[name] = schema
        self.expanded_size += len(repr(self.used_schemas[name]))
        check_file_size("The manifest", self.expanded_size, " once its schema references are expanded")
        return self.used_schemas[name]

    def _load_schema(self, name: str) -> Any:
        if name in self.declared_schemas:
            return self.declared_schemas[name]
        if self.file_source.has_file(f"schemas/{name}.json"):
            return read_document(self.file_source, f"schemas/{name}.json").data
        try:
            components = self._components
            return components.bundle_schema(components.convert_schema({"$ref": f"#/components/schemas/{name}"}))
        except UserFacingError as error:
            raise UserFacingError(
                f"there is no schema named {name} in spec.schemas, in schemas/{name}.json beside the manifest, "
                f"or in the app's OpenAPI document ({error}).{suggest_closest_match(name, self.declared_schemas)}",
                code="schema_not_found",
            ) from error

    @cached_property
    def _components(self) -> SchemaConverter:
        file_name = next(filter(self.file_source.has_file, OPENAPI_NAMES), None)
        return SchemaConverter(
            read_document(self.file_source, file_name) if file_name else self.fetch_openapi_document()
        )


def build_manifest_tools(document: Document, manifest: Manifest, resolver: SchemaResolver) -> dict[str, dict[str, Any]]:
    """Return the `Tool` field values of each tool in `manifest`, by tool code."""
    tools_by_code: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(manifest.spec.ai.tools):
        key_path = ("spec", "ai", "tools", index)
        with document.locate_errors(*key_path, "input_schema_ref"):
            schema = _get_input_schema(resolver, tool)
        with document.locate_errors(*key_path, "output_schema_ref"):
            output = resolver.resolve_schema(tool.output_schema_ref) if tool.output_schema_ref else None
        copied_fields = {
            "title",
            "description",
            "endpoint",
            "auth",
            "requires_permissions",
            "requires_thread",
            "cost_hint",
        }
        layer = tool.to_layer()
        tools_by_code[tool.code] = tool.model_dump(include=copied_fields) | {
            "review_context": layer.pop("review_context", None),
            "declared_metadata": layer,
            "input_schema": schema,
            "output_schema": output,
            "cache_seconds": tool.cache_seconds,
            "declared_side_effects": tool.side_effects,
            "declared_retry": tool.approval_retry and tool.approval_retry.model_dump(exclude_none=True),
        }
    unsaved_tools = {code: Tool(code=code, **values) for code, values in tools_by_code.items()}
    for index, tool in enumerate(manifest.spec.ai.tools):
        validate_file_metadata(unsaved_tools[tool.code], tool, unsaved_tools, document, ("spec", "ai", "tools", index))
    return tools_by_code


def _get_input_schema(resolver: SchemaResolver, tool: ToolDefinition) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    if tool.input_schema_ref is not None:
        schema = resolver.resolve_schema(tool.input_schema_ref)
    if schema.get("type") != "object":
        raise UserFacingError(
            "the schema needs `type: object`, since arguments have names", code="input_schema_not_object"
        )
    for name in re.findall(r"\{([^}]*)\}", tool.endpoint.path):
        if name not in schema.get("required", ()):
            raise UserFacingError(
                f"the path needs {name!r}, which the input schema does not require", code="path_parameter_not_required"
            )
    return schema
