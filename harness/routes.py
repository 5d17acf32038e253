"""Every page and API route, found from the URL configuration."""

import json
import re
from dataclasses import dataclass
from uuid import UUID

from django.urls import URLResolver, get_resolver

from console.rest import api

PARAMETER = re.compile(r"<(?:(\w+):)?(\w+)>")


@dataclass(frozen=True)
class Route:
    method: str
    pattern: str
    access: object
    body: object = None

    @property
    def is_api(self):
        return self.pattern.startswith("/api/v1/")

    def path(self, value=None):
        """Return the path with `value` as the first parameter, and an unknown id for any other."""
        values = iter([] if value is None else [value])
        unknown_ids = {"int": 987654, "uuid": UUID(int=1), "uuidstr": UUID(int=1)}
        return PARAMETER.sub(lambda match: str(next(values, unknown_ids.get(match[1], 987654))), self.pattern)

    def ask(self, client, value=None):
        if self.is_api:
            return client.generic(self.method, self.path(value), self.body or "", "application/json")
        return client.get(self.path(value)) if self.method == "GET" else client.post(self.path(value))


def iterate_page_routes(patterns=None, prefix="/"):
    for url_pattern in get_resolver().url_patterns if patterns is None else patterns:
        # In a regular expression, a group of alternatives becomes its first, and any other group is left out.
        pattern = re.sub(
            r"\(\?P<\w+>(?:(\w+)\|)?[^)]*\)\??|[\\^$]", lambda group: group[1] or "", str(url_pattern.pattern)
        )
        if not isinstance(url_pattern, URLResolver):
            yield from (
                Route(m, prefix + pattern, getattr(url_pattern.callback, "access", None)) for m in ("GET", "POST")
            )
        elif url_pattern.namespace != api.urls_namespace:
            yield from iterate_page_routes(url_pattern.url_patterns, prefix + pattern)


def iterate_api_routes():
    openapi = api.get_openapi_schema(path_prefix="/")
    for url_pattern in api.urls[0]:
        # Ninja keeps a path's operations in its view's closure. That also finds those hidden from the OpenAPI schema.
        closure_values = [cell.cell_contents for cell in getattr(url_pattern.callback, "__closure__", None) or ()]
        operations = [operation for value in closure_values for operation in getattr(value, "operations", ())]
        if not operations:
            yield Route(
                "GET",
                f"/api/v1/{url_pattern.pattern}",
                "public" if url_pattern.name in ("openapi-json", "api-root") else None,
            )
        for operation in operations:
            (method,), declared = (
                operation.methods,
                {getattr(auth, "access", None) for auth in operation.auth_callbacks},
            )
            spec = (
                openapi["paths"].get("/" + PARAMETER.sub(r"{\2}", str(url_pattern.pattern)), {}).get(method.lower(), {})
            )
            schema = spec.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            body = schema and json.dumps(build_minimal_value(schema, openapi["components"]["schemas"]))
            yield Route(method, f"/api/v1/{url_pattern.pattern}", declared.pop() if len(declared) == 1 else None, body)


def build_minimal_value(schema, components):
    """Return a minimal value for `schema`, so that the request passes validation and reaches the object lookup."""
    if "$ref" in schema or "anyOf" in schema:
        inner = components[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema["anyOf"][0]
        return build_minimal_value(inner, components)
    if schema.get("type") == "object":
        return {
            name: build_minimal_value(schema["properties"][name], components) for name in schema.get("required", ())
        }
    if schema.get("type") == "array":
        return [build_minimal_value(schema.get("items", {}), components)]
    return schema.get("enum", [{"boolean": False, "integer": 1, "number": 1}.get(schema.get("type"), "walk")])[0]


def filter_member_routes(routes):
    return [route for route in routes if isinstance(route.access, tuple)]
