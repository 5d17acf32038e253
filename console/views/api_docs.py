"""The REST API reference, rendered on the server from the OpenAPI document."""

from collections import defaultdict
from functools import cache
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from accounts.permissions import allow_anonymous
from console.rest import ERROR_DESCRIPTIONS, api


@cache
def get_openapi_document() -> dict[str, Any]:
    return dict(api.get_openapi_schema(path_prefix="/api/v1/"))


@allow_anonymous
def serve_openapi_document(request: HttpRequest) -> HttpResponse:
    return JsonResponse(get_openapi_document())


@allow_anonymous
def show_api_docs(request: HttpRequest) -> HttpResponse:
    groups = defaultdict(list)
    for route, operations in get_openapi_document()["paths"].items():
        for method, operation in operations.items():
            success_response: Any = next(
                (response for status, response in operation["responses"].items() if int(status) < 300), {}
            )
            parameters = {parameter["name"]: parameter["schema"] for parameter in operation.get("parameters", ())}
            groups[operation.get("tags", ["other"])[0]].append(
                {
                    "method": method.upper(),
                    "route": route.removeprefix("/api/v1/"),
                    "operation": operation,
                    "roles": operation.get("x-roles", ()),
                    "parts": {
                        "Parameters": [(name, _format_type(schema)) for name, schema in parameters.items()],
                        "Body": _list_fields(operation.get("requestBody", {})),
                        "Answer": _list_fields(success_response),
                    },
                }
            )
    return render(request, "console/api_docs.html", {"groups": sorted(groups.items()), "errors": ERROR_DESCRIPTIONS})


def _resolve_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return (
        dict(get_openapi_document()["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        if "$ref" in schema
        else schema
    )


def _list_fields(message: dict[str, Any]) -> list[tuple[str, str]]:
    schema = _resolve_schema(message.get("content", {}).get("application/json", {}).get("schema", {}))
    return [(name, _format_type(field)) for name, field in schema.get("properties", {}).items()]


def _format_type(schema: dict[str, Any], depth: int = 0) -> str:
    schema = _resolve_schema(schema)
    if options := schema.get("anyOf") or schema.get("allOf"):
        return " | ".join(_format_type(option, depth) for option in options)
    if "enum" in schema:
        return " | ".join(f'"{value}"' for value in schema["enum"])
    if "items" in schema:
        return f"[{_format_type(schema['items'], depth)}]"
    if "properties" in schema and depth < 2:
        return (
            "{"
            + ", ".join(f"{name}: {_format_type(field, depth + 1)}" for name, field in schema["properties"].items())
            + "}"
        )
    return str(schema.get("format") or schema.get("type", "any"))
