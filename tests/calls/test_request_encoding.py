"""The request that a reviewer is shown is the request that the server receives."""

import json
import re
from email import message_from_string
from html import unescape
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from calls.models import Call
from catalog.models import Tool
from harness.clients import get_text
from tests.support.dispatch import dispatch_approved_calls
from tests.support.files import build_openapi, create_recording_app
from tests.support.mcp_servers import Upstream, build_sections, build_tool

FORM, MULTIPART, JSON = "application/x-www-form-urlencoded", "multipart/form-data", "application/json"
STRING = {"type": "string"}
STRINGS = {"type": "array", "items": STRING}
EMPTY_STRING = {"type": "string", "enum": [""]}
TRANSPORT_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "user-agent"}
SECRETS = ("stored-credential", "stored-tenant", "stored-cookie")


def build_parameter(name, location, schema=None, **options):
    return {"name": name, "in": location, "schema": schema or {}, **options}


def build_body(properties, content_type=FORM, **encoding):
    schema = {"type": "object", "properties": properties}
    return {"content": {content_type: {"schema": schema, "encoding": encoding}}}


@pytest.fixture
def app():
    with create_recording_app() as recording:
        yield recording


@pytest.fixture
def publish_operation(acme, app):
    def publish(operation, path="/items", method="post", schemes=None, **server):
        paths = {path: {method: {"operationId": "act", **operation}}}
        document = build_openapi(paths, "3.1.0", components={"securitySchemes": schemes or {}})
        acme.apply(**build_sections("shop", openapi=document, address=app.url, **server))

    return publish


def set_idempotency_key(acme, code, location, name):
    with acme.row.change_atomically():
        retry = {"mode": "idempotency_key", "key_location": location, "key_name": name}
        Tool.objects.filter(code=code).update(override_retry=retry if location else None)


def submit_call(acme, arguments):
    return acme.api("member").post(
        "calls", json={"agent": "shop.assistant", "tool": "shop.act", "arguments": arguments}
    )


def review_and_send(acme, call_id):
    """Return the request as the page and REST both show it, after approving and sending the call."""
    reviewer = acme.api("reviewer")
    shown = reviewer.get(f"approvals/{call_id}").json()["request"]
    html = acme.pages("reviewer").get(Call.objects.get(pk=call_id).get_absolute_url(), follow=True).text
    on_page = re.search(r"the exact request.*?</pre>.*?<pre[^>]*>(.*?)</pre>", html, re.S)[1]
    assert unescape(re.sub(r"<mark[^>]*>U\+(\w+)</mark>", lambda mark: chr(int(mark[1], 16)), on_page)) == shown
    reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
    dispatch_approved_calls(Call.objects.get(pk=call_id))
    assert Call.objects.get(pk=call_id).state == "succeeded"
    return shown


def test_a_configured_header_is_not_an_argument(acme, app, publish_operation):
    parameters = [build_parameter("Region", "header", required=True), build_parameter("Request-Key", "header")]
    publish_operation({"parameters": parameters}, headers={"region": "live"})
    set_idempotency_key(acme, "shop.act", "header", "request-key")

    assert [submit_call(acme, {name: "test"}).status_code for name in ("Region", "Request-Key")] == [422, 422]
    schema = acme.mcp("member").tools()["shop_act"].input_schema
    assert (schema["properties"], schema["required"]) == ({}, [])
    shown = review_and_send(acme, submit_call(acme, {}).json()["id"])
    assert shown.splitlines()[1:] == ["region: ***", "request-key: ***"]
    assert app.requests[0].headers["region"] == "live"


def test_a_header_that_is_configured_after_approval_does_not_replace_the_argument(acme, app, publish_operation):
    operation = {"parameters": [build_parameter("Region", "header")]}
    publish_operation(operation)
    call_id = submit_call(acme, {"Region": "test"}).json()["id"]
    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

    publish_operation(operation, headers={"Region": "live"})
    dispatch_approved_calls(Call.objects.get(pk=call_id))

    assert (Call.objects.get(pk=call_id).state, app.requests) == ("refused", [])


def test_a_cookie_credential_is_sent_with_the_configured_cookies(acme, app, publish_operation):
    schemes = {"key": {"type": "apiKey", "in": "cookie", "name": "session"}}
    publish_operation({"security": [{"key": []}]}, schemes=schemes, credential="s3", headers={"cookie": "shard=7"})

    review_and_send(acme, submit_call(acme, {}).json()["id"])

    assert app.requests[0].headers["cookie"] == "shard=7; session=s3"


def test_an_idempotency_key_argument_joins_a_whole_body_and_cannot_be_forged_in_it(acme, app, publish_operation):
    publish_operation({"requestBody": {"content": {JSON: {"schema": {}}}}})
    set_idempotency_key(acme, "shop.act", "argument", "request_id")

    assert [submit_call(acme, {"body": body}).status_code for body in ({"request_id": "mine"}, [1])] == [422, 422]
    review_and_send(acme, submit_call(acme, {"body": {"count": 1}}).json()["id"])
    assert json.loads(app.requests[0].body) == {"count": 1, "request_id": Call.objects.latest("id").idempotency_key}


def test_a_value_that_cannot_be_encoded_is_refused_before_it_is_held(acme, app, publish_operation):
    parameters = [
        build_parameter("id", "path"),
        build_parameter("ids", "query"),
        build_parameter("joined", "query", explode=False),
        build_parameter("X-Note", "header"),
    ]
    fields = {"note": {}, "tags": {}, "nested": {}, "metadata": {"anyOf": [{"type": "object"}, EMPTY_STRING]}}
    deep = {"style": "deepObject"}
    body = build_body(fields | {"spread": {}}, nested=deep, metadata=deep, spread={"style": "form"})
    publish_operation({"parameters": parameters, "requestBody": body}, "/items/{id}", "delete")
    cases = [
        *({"id": value} for value in (None, "..", [])),
        *({"ids": value} for value in ([], {}, None, ["a", None], {"a": None}, {"joined": 1}, "x" * 70_000)),
        *({"joined": value} for value in ([], ["a,b"], [None], [""])),
        *({"X-Note": value} for value in (None, " padded", "two\nlines")),
        *({"nested": value} for value in ({"a": []}, {"a": {}}, {"a": None}, [None], {"a][b": 1}, {"": 1})),
        {"nested": {"k" * 20_000: [1] * 20_000}},
        {"spread": {"note": "x"}},
        {"note": None},
        {"tags": []},
        {"metadata": {}},  # `metadata=` would unset every key, where an empty object changes none
    ]

    api = acme.api("member")
    call = {"agent": "shop.assistant", "tool": "shop.act"}
    responses = [api.post("calls", json=call | {"arguments": {"id": "1"} | case}) for case in cases]

    assert [str(case)[:40] for case, each in zip(cases, responses, strict=True) if each.status_code != 422] == []
    assert set(Call.objects.values_list("state", "gate")) == {("refused", "arguments")}
    assert "nested[a]" in api.post("calls", json=call | {"arguments": {"id": "1", "nested": {"a": []}}}).text


def test_an_empty_list_or_null_is_an_empty_value_where_the_schema_declares_one(acme, app, publish_operation):
    clearable = {"anyOf": [STRINGS, EMPTY_STRING]}
    lines = {"type": "array", "items": {"type": "object", "properties": {"coupons": clearable}}}
    fields = {"coupons": clearable, "lines": lines, "ends_at": {"enum": [None, "", "now"]}}
    publish_operation({"requestBody": build_body(fields, lines={"style": "deepObject"})})

    review_and_send(acme, submit_call(acme, {"coupons": [], "lines": [{"coupons": []}], "ends_at": None}).json()["id"])

    assert unquote(app.requests[0].body) == "coupons=&lines[0][coupons]=&ends_at="


def test_a_read_omits_only_an_optional_null_parameter(acme, app, publish_operation):
    parameters = [build_parameter("owner", "query", required=True), build_parameter("tag", "query")]
    publish_operation({"parameters": parameters}, method="get")

    assert [submit_call(acme, {"owner": owner, "tag": None}).status_code for owner in (None, "me")] == [422, 200]
    assert [request.line for request in app.requests] == ["GET /items?owner=me"]


def test_a_configured_mcp_header_parameter_is_not_an_argument(acme):
    properties = {
        "shard": {"type": "integer", "x-mcp-header": "Shard"},
        "table": {"type": "string", "x-mcp-header": "Table"},
    }
    schema = {"type": "object", "properties": properties, "required": ["shard"]}
    with Upstream([build_tool("drop", inputSchema=schema)]) as database:
        acme.apply(**database.sections("db", headers={"mcp-param-shard": "7"}))
        member = acme.mcp("member")

        assert get_text(member.call("db_drop", shard=1, table="logs")).startswith("Refused")
        shown = review_and_send(acme, member.ask("db_drop", table="logs", where=None))

    (received,) = database.calls
    assert received.arguments == {"table": "logs", "where": None, "shard": 7}
    assert (received.headers["mcp-param-shard"], received.headers["mcp-param-table"]) == ("7", "logs")
    head, _, body = shown.partition("\n\n")
    assert head.splitlines()[1:] == ["mcp-param-shard: ***", "Mcp-Param-Table: logs"]
    assert json.loads(body)["arguments"] == received.arguments | {"shard": "***"}


words = st.text("ab1", min_size=1, max_size=3) | st.text('ab1 ,|&=%+/.[]"<é\u202e\r\n', max_size=4)
scalars = words | st.integers(-9, 9) | st.booleans()
values = st.one_of(
    words,
    scalars,
    st.lists(words, min_size=1, max_size=2),
    st.recursive(
        scalars | st.none(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
        max_leaves=3,
    ),
)
QUERY_STYLES = [
    {},
    {"explode": False},
    {"style": "deepObject"},
    {"style": "pipeDelimited"},
    {"style": "spaceDelimited"},
]


@st.composite
def generate_operations(draw, content_type):
    """An operation with its server's settings, and several sets of arguments for it."""
    parameters = [build_parameter("id", "path"), build_parameter("Tenant", "header")]
    parameters += [build_parameter("note", "header", explode=draw(st.booleans()))]
    parameters += [build_parameter(name, "query", **draw(st.sampled_from(QUERY_STYLES))) for name in ("q", "ids")]
    operation = {"parameters": parameters, "security": [{"key": []}]}
    optional = {"q": values, "ids": values, "note": words | values}
    if content_type:
        schema = {"anyOf": [STRING, STRINGS]} if content_type == MULTIPART else {}
        encoding = {name: draw(st.sampled_from(QUERY_STYLES)) for name in ("name", "tags")}
        operation["requestBody"] = build_body({"name": schema, "tags": schema}, content_type, **encoding)
        optional |= {"name": values, "tags": values}
    scheme = draw(
        st.sampled_from(
            [{"type": "apiKey", "in": location, "name": "key"} for location in ("query", "header", "cookie")]
            + [{"type": "http", "scheme": "bearer"}]
        )
    )
    server = {
        "operation": operation,
        "path": draw(st.sampled_from(["/items/{id}", "/é/{id}.json"])),
        "method": draw(st.sampled_from(["post", "put", "patch", "delete"])),
        "schemes": {"key": scheme},
        "credential": SECRETS[0],
        "headers": draw(st.sampled_from([{"tenant": SECRETS[1]}, {"Cookie": f"c={SECRETS[2]}"}])),
    }
    arguments = st.fixed_dictionaries({"id": st.just("7") | values}, optional=optional)
    key_location = draw(st.sampled_from([None, "header", "argument"]))
    plain_arguments = {"id": "plain", "name": "plain"} if content_type else {"id": "plain"}
    generated_arguments = draw(st.lists(arguments, min_size=3, max_size=3, unique_by=json.dumps))
    return server, key_location, [plain_arguments, *generated_arguments]


def iterate_leaves(value):
    if isinstance(value, dict | list) and value:
        for child in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(child)
    else:
        yield value


def decode_texts(request):
    """Decode every value of a received request with the standard library's parsers."""
    url = urlsplit(request.line.partition(" ")[2])
    content_type = request.headers.get("content-type", "")
    texts = [
        unquote(url.path),
        request.headers.get("note", ""),
        *dict.fromkeys(value for _, value in parse_qsl(url.query)),
    ]
    if content_type.startswith(MULTIPART):
        message = message_from_string(f"Content-Type: {content_type}\r\n\r\n{request.body}")
        return texts + [part.get_payload() for part in message.walk() if not part.is_multipart()]
    return texts + ([value for _, value in parse_qsl(request.body)] if content_type == FORM else [request.body])


def test_the_reviewed_request_is_the_received_request(acme, app, publish_operation):
    sent_content_types = []

    @settings(max_examples=7, phases=[Phase.generate])  # each step of shrinking would publish a document
    @given(data=st.data())
    def check_operation(content_type, data):
        server, key_location, argument_sets = data.draw(generate_operations(content_type))
        publish_operation(**server)
        set_idempotency_key(acme, "shop.act", key_location, "request-key")
        for arguments in argument_sets:
            app.requests.clear()
            response = submit_call(acme, arguments)
            if response.status_code == 422:
                continue
            assert response.status_code == 202, response.text
            call = Call.objects.get(pk=response.json()["id"])
            head, _, body = review_and_send(acme, call.pk).partition("\n\n")
            Call.objects.update(deduplication_key=None)  # or a later example with equal arguments would join this call
            call.refresh_from_db()
            (request,) = app.requests
            secrets = re.compile("|".join([f"c={SECRETS[2]}", *SECRETS, call.idempotency_key]))

            request_line, *header_lines = head.split("\n")
            assert request_line == secrets.sub("***", request.line).replace(" ", f" {app.url}", 1)
            assert {name.lower(): value for name, _, value in (line.partition(": ") for line in header_lines)} == {
                name: secrets.sub("***", value)
                for name, value in request.headers.items()
                if name not in TRANSPORT_HEADERS
            }
            assert body == secrets.sub("***", request.body)
            texts = decode_texts(request)
            for leaf in iterate_leaves(arguments):
                spellings = [json.dumps(leaf)]
                if isinstance(leaf, str):
                    spellings = [leaf, json.dumps(leaf, ensure_ascii=False)]
                assert any(spelling in each for spelling in spellings for each in texts), (leaf, request)
            sent_content_types.append(request.headers.get("content-type", "").partition(";")[0])

    for content_type in (FORM, JSON, MULTIPART, None):
        check_operation(content_type)
    assert len(sent_content_types) >= 20
    assert set(sent_content_types) >= {FORM, JSON, MULTIPART}
