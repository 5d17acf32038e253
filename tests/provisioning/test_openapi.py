import base64
import json
from urllib.parse import parse_qs

import pytest
from django.test import RequestFactory

from catalog.models import Server, Tool
from harness.clients import get_text
from tests.support.errors import raises_error
from tests.support.files import (
    PETS,
    UNREACHABLE_URL,
    build_openapi,
    create_recording_app,
    grant_to_member,
    publish_document,
    write_file,
)

STRING = {"type": "string"}


def build_parameter(name, location, schema=STRING, **rest):
    return {"name": name, "in": location, "schema": schema, **rest}


def build_body(schema, kind="application/json", **media):
    return {"required": True, "content": {kind: {"schema": schema, **media}}}


def build_object_schema(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture
def app():
    with create_recording_app() as recording:
        yield recording


@pytest.fixture
def serve(acme, app):
    return lambda document, **server: grant_to_member(
        acme, {"code": "pets", "openapi": document, "address": app.url, **server}
    )


def test_parameters_and_a_json_body_each_reach_their_place(serve, app):
    many = {"type": "array", "items": STRING}
    operation = {
        "operationId": "tag pet",
        "parameters": [
            build_parameter("tags", "query", many),
            build_parameter("ids", "query", many, explode=False),
            build_parameter("filter", "query", {"type": "object"}, style="deepObject"),
            build_parameter("born<", "query"),
            build_parameter("X-Trace", "header"),
            build_parameter("Host", "header"),
        ],
        "requestBody": build_body(
            build_object_schema(id={"type": "integer"}, name=STRING, made={"type": "string", "readOnly": True})
        ),
    }
    paths = {"/pets/{id}.json": {"parameters": [{"$ref": "#/components/parameters/Id"}], "put": operation}}
    member = serve(build_openapi(paths, components={"parameters": {"Id": build_parameter("id", "path")}}))
    query = {"tags": ["a", "b"], "ids": ["1", "2"], "filter": {"age": 3}, "born_lt": "2020"}

    member.call("pets_tag_pet", id="a/b?c", body_id=7, name="Rex", **query, **{"X-Trace": "t1"})

    (request,) = app.requests
    assert request.line == "PUT /pets/a%2Fb%3Fc.json?tags=a&tags=b&ids=1%2C2&filter%5Bage%5D=3&born%3C=2020"
    assert (request.headers["x-trace"], json.loads(request.body)) == ("t1", {"id": 7, "name": "Rex"})
    assert not {"Host", "made"} & member.tools()["pets_tag_pet"].input_schema["properties"].keys()


def test_an_argument_cannot_leave_its_place(serve, app):
    parameters = [
        build_parameter("X-Trace", "header"),
        build_parameter("limit", "query"),
        build_parameter("more", "query", {}),
    ]
    member = serve(build_openapi({"/pets": {"get": {"operationId": "list", "parameters": parameters}}}))

    assert "on one line" in get_text(member.call("pets_list", **{"X-Trace": "a\r\nHost: b"}))
    assert "limit is a parameter of its own" in get_text(member.call("pets_list", more={"limit": 9}))
    assert member.call("pets_list", unknown=1).is_error
    assert app.requests == []


def test_a_form_body_is_encoded_and_any_other_json_is_the_argument_body(serve, app):
    form = build_object_schema(To=STRING, Urls={"type": "array"}, Now={"type": "boolean"}, Meta={"type": "object"})
    kind = "application/x-www-form-urlencoded; charset=utf-8"
    paths = {
        "/send": {"post": {"requestBody": build_body(form, kind, encoding={"Meta": {"style": "deepObject"}})}},
        "/mark": {"put": {"requestBody": build_body({"enum": ["X", "O"]})}},
    }
    member = serve(build_openapi(paths))

    member.call("pets_post_send", To="+1 5&é", Urls=["a", "b"], Now=True, Meta={"k": "v"})
    member.call("pets_put_mark", body="X")

    sent, marked = app.requests
    assert sent.headers["content-type"] == "application/x-www-form-urlencoded"
    assert parse_qs(sent.body) == {"To": ["+1 5&é"], "Urls": ["a", "b"], "Now": ["true"], "Meta[k]": ["v"]}
    assert marked.body == '"X"'


def test_each_kind_of_credential_goes_where_the_document_says(serve, app):
    schemes = {
        "header": {"type": "apiKey", "in": "header", "name": "X-Key"},
        "query": {"type": "apiKey", "in": "query", "name": "key"},
        "cookie": {"type": "apiKey", "in": "cookie", "name": "key"},
        "basic": {"type": "http", "scheme": "Basic"},
        "bearer": {"type": "http", "scheme": "bearer"},
    }
    paths = {f"/{name}": {"get": {"security": [{name: []}]}} for name in schemes} | {"/none": {"get": {"security": []}}}
    document = build_openapi(paths, components={"securitySchemes": schemes}, security=[{"bearer": []}])
    member = serve(document, credential="me:pw")

    for name in (*schemes, "none"):
        member.call(f"pets_get_{name}")

    header, query, cookie, basic, bearer, none = app.requests
    assert (header.headers["x-key"], cookie.headers["cookie"]) == ("me:pw", "key=me:pw")
    assert query.line == "GET /query?key=me%3Apw"
    assert basic.headers["authorization"] == f"Basic {base64.b64encode(b'me:pw').decode()}"
    assert bearer.headers["authorization"] == "Bearer me:pw"
    assert "authorization" not in none.headers


def test_recursive_references_and_the_keywords_of_3_0_are_enforced(serve, app):
    node = {"$ref": "#/components/schemas/Node"}
    size = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True}
    schemas = {"Node": build_object_schema(size=size, children={"type": "array", "items": node})}
    member = serve(
        build_openapi({"/trees": {"post": {"requestBody": build_body(node)}}}, components={"schemas": schemas})
    )

    assert not member.call("pets_post_trees", size=None, children=[{"children": [{"size": 1}]}]).is_error
    assert "children.0.children.0.size" in get_text(
        member.call("pets_post_trees", children=[{"children": [{"size": 0}]}])
    )
    assert len(app.requests) == 1


def test_an_operation_that_cannot_be_a_tool_is_named_and_the_others_import(acme, tmp_path):
    loop = {"$ref": "#/components/schemas/Loop"}
    paths = {
        "/a": {"get": {"operationId": "a"}, "patch": {}, "delete": {}, "head": {"operationId": "a"}, "trace": {}},
        "/upload": {
            "post": {
                "requestBody": build_body(
                    build_object_schema(photo=STRING | {"format": "binary"}), "multipart/form-data"
                )
            }
        },
        "/lost": {"post": {"requestBody": build_body({"$ref": "#/components/schemas/Gone"})}},
        "/loop": {"post": {"requestBody": build_body(loop)}},
        "/invalid": {
            "get": {"parameters": [build_parameter("q", "query", {"type": "text"})]},
            "put": {"parameters": [{}]},
        },
        "/{id}": {"get": {}},
        "/elsewhere": {"get": {"servers": [{"url": "https://other.example"}]}},
    }
    document = build_openapi(
        paths, "3.1.0", components={"schemas": {"Loop": loop}}, servers=[{"url": "https://pets.example"}]
    )

    changes = publish_document(write_file(tmp_path / "api.json", document), address=UNREACHABLE_URL)

    effects = dict(Tool.objects.filter(server__code="pets").values_list("code", "declared_side_effects"))
    assert effects == {"pets.a": "read", "pets.patch_a": "write", "pets.delete_a": "destructive"}
    named = [note.partition(":")[0].removeprefix("Left out ") for note in changes.notes]
    assert named == [
        *("HEAD /a", "TRACE /a", "POST /upload", "POST /lost", "POST /loop"),
        *("GET /invalid", "PUT /invalid", "GET /{id}", "GET /elsewhere"),
    ]


def test_an_address_that_only_the_document_gives_is_not_opened(acme, tmp_path):
    with raises_error("address_required"):
        publish_document(write_file(tmp_path / "api.json", PETS))

    publish_document(write_file(tmp_path / "api.json", PETS | {"servers": [{"url": UNREACHABLE_URL}]}))

    assert Server.objects.values_list("address", "host_approved").get(code="pets") == (UNREACHABLE_URL, False)
    servers = [*acme.file["servers"], {"code": "pets", "openapi": "api.json"}]
    assert [acme.apply(servers=servers).changes for _ in range(2)] == [[], []]


def test_a_multipart_body_of_text_fields_is_sent(serve, app):
    parts = build_object_schema(name=STRING, age={"type": "integer"}, tags={"type": "array", "items": STRING})
    member = serve(build_openapi({"/pets": {"post": {"requestBody": build_body(parts, "multipart/form-data")}}}))

    member.call("pets_post_pets", name="Zoë\r\n--x", age=3, tags=["a", "b"])

    (request,) = app.requests
    received = RequestFactory().generic("POST", "/", request.body, request.headers["Content-Type"])
    assert dict(received.POST) == {"name": ["Zoë\r\n--x"], "age": ["3"], "tags": ["a", "b"]}
