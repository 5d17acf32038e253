"""The only encoder of upstream requests. The preflight, the review page and the sender all use its output.

A tool's `endpoint` has a `method` and a `path`. One from an OpenAPI document also gives the location of each of its
`arguments`, its `content_type`, and the location of the server's `credential`.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import httpx2

from catalog.clients.parameters import EncodingError, Parameter, encode_fields, encode_headers, encode_path_segment
from catalog.definitions import FORM_MEDIA_TYPE, MULTIPART_MEDIA_TYPE
from catalog.models import RetryMode, Server, Tool

MASK = "***"
PATH_VARIABLE = re.compile(r"\{([^}]*)\}")


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    """A server-owned idempotency key, and where it goes."""

    location: str  # "header" or "argument"
    name: str
    value: str


@dataclass(frozen=True, slots=True)
class CallSecrets:
    """The values that exist only when a call is sent. Without them, the encoder masks every secret of the request."""

    access_token: str | None = None
    key: IdempotencyKey | None = None
    is_masked: bool = False

    def render(self, secret: str) -> str:
        return MASK if self.is_masked else secret

    def get_key(self, location: str) -> dict[str, str]:
        return {self.key.name: self.key.value} if self.key and self.key.location == location else {}


@dataclass(frozen=True, slots=True)
class HttpRequest:
    method: str
    url: str
    headers: dict[str, str]
    body: str | None


@dataclass(frozen=True, slots=True)
class McpRequest:
    name: str
    arguments: dict[str, Any]
    headers: dict[str, str]
    session_headers: dict[str, str]  # the session's HTTP client adds these to each of its requests


def find_encoding_error(tool: Tool, arguments: dict[str, Any]) -> str | None:
    """Return why valid `arguments` cannot be sent. MCP carries any JSON, so only HTTP has such errors."""
    if tool.server.kind == Server.Kind.HTTP:
        try:
            encode_http_request(tool, arguments)
        except EncodingError as error:
            return str(error)
    return None


def format_request(tool: Tool, arguments: dict[str, Any]) -> str:
    """Return the request as text for a reviewer, with credentials, configured headers and the key masked."""
    if tool.server.kind == Server.Kind.HTTP:
        http = encode_http_request(tool, arguments)
        first_line, headers, body = f"{http.method} {http.url}", http.headers, http.body
    else:
        mcp = encode_mcp_request(tool, arguments)
        first_line, headers = f"tools/call {tool.server.code}", _merge_headers(mcp.session_headers, mcp.headers)
        body = json.dumps({"name": mcp.name, "arguments": mcp.arguments}, indent=2, ensure_ascii=False)
    head = "\n".join([first_line, *(f"{name}: {value}" for name, value in headers.items())])
    return f"{head}\n\n{body}" if body else head


def encode_mcp_request(tool: Tool, arguments: dict[str, Any], secrets: CallSecrets | None = None) -> McpRequest:
    from mcp.shared import inbound  # the SDK takes a second to import, and most commands need none

    secrets = secrets or _build_masked_secrets(tool)
    arguments = arguments | secrets.get_key("argument")
    if tool.server.kind != Server.Kind.REMOTE:
        return McpRequest(tool.upstream_name or tool.code, arguments, {}, {})
    session_headers, headers = _build_server_headers(tool, secrets), secrets.get_key("header")
    server_values = {name.lower(): value for name, value in (session_headers | headers).items()}
    # The protocol requires a parameter's header and its argument to agree, so the header supplies the argument.
    for path, name in tool.configured_header_parameters.items():
        if name in server_values:
            text = inbound.decode_header_value(server_values[name]) or ""
            arguments = _set_argument(arguments, tool.input_schema, path, text)
    mirrored = inbound.mcp_param_headers(tool.header_parameters, arguments)
    headers |= {name: value for name, value in mirrored.items() if name.lower() not in server_values}
    return McpRequest(tool.upstream_name, arguments, headers, session_headers)


def encode_http_request(tool: Tool, arguments: dict[str, Any], secrets: CallSecrets | None = None) -> HttpRequest:
    """Raise `EncodingError` if the request would lose or change the meaning of an argument."""
    secrets = secrets or _build_masked_secrets(tool)
    is_openapi = "arguments" in tool.endpoint
    endpoint = tool.endpoint if is_openapi else _expand_manifest_endpoint(tool.endpoint)
    parameters_by_location = _locate_parameters(tool, endpoint, arguments | secrets.get_key("argument"))

    segments = {parameter.name: encode_path_segment(parameter) for parameter in parameters_by_location["path"]}
    if missing := set(PATH_VARIABLE.findall(endpoint["path"])) - segments.keys():
        raise EncodingError(min(missing), "the path requires this argument")
    path = PATH_VARIABLE.sub(lambda variable: segments[variable[1]], endpoint["path"])
    # OpenAPI explodes an object into the query by default; a manifest's tool receives it as JSON.
    object_style = "form" if is_openapi else "json"
    query = encode_fields(parameters_by_location["query"], object_style, _get_declared_names(endpoint, "query"))
    if (credential := endpoint.get("credential")) and credential["in"] == "query" and tool.server.credential:
        query.append((credential["name"], secrets.render(tool.server.credential)))

    headers = encode_headers(parameters_by_location["header"])
    server_headers = _merge_headers(_build_server_headers(tool, secrets), secrets.get_key("header"))
    body = None
    if parameters_by_location["body"] or parameters_by_location["whole_body"] or endpoint.get("body_required"):
        content_type, body = _encode_body(endpoint, parameters_by_location, arguments)
        # A configured Content-Type may name a dialect of JSON. It cannot describe a form that is encoded here.
        if endpoint["content_type"] in (FORM_MEDIA_TYPE, MULTIPART_MEDIA_TYPE):
            server_headers = _merge_headers(server_headers, {"Content-Type": content_type})
        else:
            headers["Content-Type"] = content_type
    url = _build_url(tool.server, path + (f"?{urlencode(query, safe='*')}" if query else ""), secrets)
    return HttpRequest(endpoint["method"], url, _merge_headers(headers, server_headers), body)


def _build_masked_secrets(tool: Tool) -> CallSecrets:
    retry, key = tool.approval_retry, None
    if retry["mode"] == RetryMode.IDEMPOTENCY_KEY and not tool.is_read:
        key = IdempotencyKey(retry["key_location"], retry["key_name"], MASK)
    return CallSecrets(MASK if tool.needs_credential or tool.auth == "portal_bearer" else None, key, is_masked=True)


def _build_server_headers(tool: Tool, secrets: CallSecrets) -> dict[str, str]:
    """Return the configured headers and the credentials."""
    configured = {} if tool.auth == "portal_bearer" else tool.server.headers
    headers = {
        name: value if name.lower() == "content-type" else secrets.render(value) for name, value in configured.items()
    }
    credential, secret = (tool.endpoint or {}).get("credential"), tool.server.credential
    is_verbatim_header = credential and credential["in"] != "query" and credential.get("scheme") != "basic"
    if is_verbatim_header and not (secret.isascii() and secret.isprintable()):
        raise EncodingError("The server's credential", "a header holds only printable ASCII, on one line")
    if credential and secret and credential["in"] == "cookie":
        header_name = next((name for name in configured if name.lower() == "cookie"), "Cookie")
        cookie_names = {cookie.partition("=")[0].strip() for cookie in configured.get(header_name, "").split(";")}
        if credential["name"] not in cookie_names:
            cookie = f"{credential['name']}={secrets.render(secret)}"
            headers[header_name] = f"{headers[header_name]}; {cookie}" if header_name in headers else cookie
    elif credential and secret and credential["in"] == "header":
        if credential.get("scheme") == "basic":
            value = f"Basic {secrets.render(base64.b64encode(secret.encode()).decode())}"
        elif credential.get("scheme") == "bearer":
            value = f"Bearer {secrets.render(secret.removeprefix('Bearer '))}"
        else:
            value = secrets.render(secret)
        headers = _merge_headers({credential["name"]: value}, headers)
    if secrets.access_token:
        headers = _merge_headers(headers, {"Authorization": f"Bearer {secrets.access_token}"})
    return {name: value.strip() for name, value in headers.items()}


def _merge_headers(headers: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    overridden = {name.lower() for name in overrides}
    return {name: value for name, value in headers.items() if name.lower() not in overridden} | dict(overrides)


def _set_argument(arguments: dict[str, Any], schema: dict[str, Any], path: tuple[str, ...], text: str) -> Any:
    """Return a copy of `arguments` with `text` at `path`, converted to the type that `schema` declares there."""
    name, field = path[0], schema["properties"][path[0]]
    value: Any = text
    if len(path) > 1:
        value = _set_argument(arguments.get(name, {}), field, path[1:], text)
    elif field.get("type") != "string":
        with suppress(ValueError):
            value = json.loads(text)
    return arguments | {name: value}


def _expand_manifest_endpoint(endpoint: dict[str, Any]) -> dict[str, Any]:
    """Arguments that the path does not take go to the query of a GET or DELETE, and otherwise to a JSON body."""
    locations = {name: {"in": "path", "name": name} for name in PATH_VARIABLE.findall(endpoint["path"])}
    has_body = endpoint["method"] not in ("GET", "DELETE")
    body = {"content_type": "application/json", "body_required": True} if has_body else {}
    return endpoint | body | {"arguments": locations}


def _locate_parameters(tool: Tool, endpoint: dict[str, Any], arguments: dict[str, Any]) -> dict[str, list[Parameter]]:
    parameters_by_location: dict[str, list[Parameter]] = {
        "path": [],
        "query": [],
        "header": [],
        "body": [],
        "whole_body": [],
    }
    default_location = "body" if endpoint.get("content_type") else "query"
    for argument, value in arguments.items():
        declared = endpoint["arguments"].get(argument) or {"in": default_location, "name": argument}
        parameter = Parameter(
            declared["name"],
            declared["in"],
            value,
            (argument,),
            tool.schema,
            declared.get("style"),
            declared.get("explode"),
        )
        # Frameworks declare an optional filter as nullable, and read its absence as null. For a write, that guess
        # could widen the effect.
        is_absent = value is None and tool.is_read and parameter.location in ("query", "header")
        if not is_absent or argument in tool.input_schema.get("required", ()):
            parameters_by_location[parameter.location].append(parameter)
    return parameters_by_location


def _get_declared_names(endpoint: dict[str, Any], location: str) -> set[str]:
    declared = (*endpoint["arguments"].values(), endpoint.get("credential"))
    return {declaration["name"] for declaration in declared if declaration and declaration["in"] == location}


def _encode_body(
    endpoint: dict[str, Any], parameters_by_location: dict[str, list[Parameter]], arguments: dict[str, Any]
) -> tuple[str, str]:
    """Return the content type and the body."""
    content_type, fields = endpoint["content_type"], parameters_by_location["body"]
    is_form = content_type in (FORM_MEDIA_TYPE, MULTIPART_MEDIA_TYPE)
    for body_parameter in parameters_by_location["whole_body"]:
        if not is_form and not fields:
            return content_type, json.dumps(body_parameter.value, ensure_ascii=False)
        if not isinstance(body_parameter.value, dict):
            raise EncodingError(body_parameter.name, "the body must be an object, because it is sent with named fields")
        fields = [*(body_parameter.get_child(name, name) for name in body_parameter.value), *fields]
    if len(values := {field.name: field.value for field in fields}) < len(fields):
        raise EncodingError(fields[-1].name, "Countersign sets this field of the body, so leave it out")
    if not is_form:
        return content_type, json.dumps(values, ensure_ascii=False)
    pairs = encode_fields(fields, "json", _get_declared_names(endpoint, "body"))
    if content_type == FORM_MEDIA_TYPE:
        return content_type, urlencode(pairs, safe="*")
    # The boundary depends on the arguments alone, so it is the same at review and in every attempt.
    boundary = hashlib.sha256(json.dumps(arguments).encode()).hexdigest()[:32]
    content_type = f"{MULTIPART_MEDIA_TYPE}; boundary={boundary}"
    parts = [(name, (None, text)) for name, text in pairs]
    body = httpx2.Request("POST", "/", files=parts, headers={"Content-Type": content_type}).read().decode()
    return content_type, body or f"--{boundary}--\r\n"


def _build_url(server: Server, target: str, secrets: CallSecrets) -> str:
    """Return the URL as the HTTP client normalizes it."""
    address = server.address.rstrip("/")
    try:
        base, url = str(httpx2.URL(address)), str(httpx2.URL(address + target))
    except (httpx2.InvalidURL, UnicodeError) as error:  # their messages may quote a credential
        raise EncodingError("URL", "it is too long or contains an invalid character") from error
    if not url.startswith(base):
        raise EncodingError("URL", "the path of the tool leaves the address of its server")
    return server.displayed_address.rstrip("/") + url.removeprefix(base) if secrets.is_masked else url
