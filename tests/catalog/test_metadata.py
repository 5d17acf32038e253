"""Tool metadata: its layers and summaries, and setting it in files, manifests and over REST."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from pydantic import ValidationError
from ruamel.yaml import YAML

from calls.models import Call
from catalog.metadata import ToolMetadata, fill_summary, merge_layers
from catalog.metadata_form import MetadataForm
from catalog.models import Tool
from catalog.schemas import SECRET_PLACEHOLDER, InputSchema
from harness.organization import MANIFEST
from provisioning.apply import apply_file
from provisioning.export import export_organization
from provisioning.models import PublishedFile
from tests.conftest import DEVICES
from tests.support.dispatch import dispatch_approved_calls
from tests.support.errors import get_error_reason, raises_error
from tests.support.mcp_servers import Upstream, build_text_response, build_tool
from tests.support.tour import SCREENSHOTS

STRING = {"type": "string"}
SEND_SCHEMA = {
    "type": "object",
    "$defs": {"File": {"type": "object", "properties": {"name": STRING, "key": STRING}}},
    "properties": {
        "to": STRING,
        "body": STRING,
        "files": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/File"}}, {"type": "null"}]},
        "headers": {"type": "object"},
    },
}
FIND_SCHEMA = {"type": "object", "properties": {"query": STRING, "limit": {"type": "integer"}}, "required": ["query"]}


@pytest.fixture
def mail(acme):
    tools = [build_tool("send", inputSchema=SEND_SCHEMA), build_tool("find", "read", inputSchema=FIND_SCHEMA)]
    with Upstream(tools) as upstream:
        acme.apply(**upstream.sections("mail"))
        yield upstream


def get_metadata():
    return Tool.objects.get(code="mail.send").metadata


@pytest.mark.unit
def test_a_later_layer_replaces_keys_and_only_adds_secrets():
    declared = {"summary": "A", "editable": ["body"], "secret": ["key"], "destinations": ["to"]}
    merged = merge_layers(declared, {"summary": "B"}, {"editable": [], "secret": ["pin"], "destinations": []})
    assert merged.to_layer() == {"summary": "B", "editable": [], "secret": ["key", "pin"], "destinations": []}
    assert merge_layers({}, {"summary": "A"}).destinations is None


@pytest.mark.unit
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (None, "{Send} <files.*.name> to <to>"),
        ({"to": ["a", 1], "files": [{"name": "x"}, {"name": "{to}"}]}, "{Send} x, {to} to a, 1"),
        ({"to": "a\n\nb\u202ec"}, "{Send} (none) to a b\ufffdc"),
        ({"to": "x" * 10**6}, f"{{Send}} (none) to {'x' * 79}…"),
    ],
    ids=["without values", "lists", "control characters", "long"],
)
def test_a_summary_is_one_bounded_line(arguments, expected):
    assert fill_summary("{{Send}} {files.*.name} to {to}", arguments) == expected


@pytest.mark.unit
@pytest.mark.parametrize(
    "layer",
    [
        {"summary": "Send {to"},
        {"summary": "Send {}"},
        {"display": {"body": "pdf"}},
        {"display": {"body": {"kind": "sql", "currency": "USD"}}},
        {"display": {"body": {"kind": "amount", "minor_units": True}}},
        {"editable": ["a..b"]},
        {"editable": "body"},
        {"review_context": {"tool": "a.b", "arguments": {"limit": 3}}},
    ],
)
def test_malformed_metadata_is_refused(layer):
    with pytest.raises(ValidationError):
        ToolMetadata.model_validate(layer)


@pytest.mark.unit
def test_paths_are_checked_through_references_and_lists():
    schema = InputSchema(SEND_SCHEMA)
    valid_paths = ["to", "files", "files.*.name", "files.0.key", "headers.any.depth"]
    invalid_paths = ["cc", "to.name", "to.*", "files.name", "files.*.size", "headers.*", "*"]
    assert [path for path in valid_paths + invalid_paths if schema.find_path_error(path)] == invalid_paths


def test_the_file_sets_exports_and_removes_metadata(acme, mail):
    layer = {
        "summary": "Mail {to}",
        "display": {"body": {"kind": "html"}},
        "review_context": {"tool": "mail.find", "arguments": {"query": "to", "limit": {"value": 3}}, "compare": True},
        "destinations": [],
    }
    acme.apply(tools=[{"code": "mail.send", **layer}])
    assert get_metadata().to_layer() == layer
    assert get_metadata().review_context.build_arguments({"to": "a"}) == {"query": "a", "limit": 3}

    acme.path.write_text(export_organization(acme.row))
    assert YAML(typ="safe").load(acme.path)["tools"] == [{"code": "mail.send", **layer}]
    assert apply_file(acme.path).changes == []

    acme.apply(tools=[])
    assert get_metadata().to_layer() == {}


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("summary: Mail {too}", "argument_not_found"),
        ("secret: [files.key]", "argument_not_found"),
        ("display: {body: {kind: diff, against: old}}", "argument_not_found"),
        ("display: {body: {kind: diff, against_context: true}}", "review_context_required"),
        ("review_context: {tool: mail.send}", "review_context_not_read"),
        ("review_context: {tool: mail.fin}", "review_context_tool_not_found"),
        ("review_context: {tool: mail.find}", "review_context_argument_missing"),
        ("review_context: {tool: mail.find, arguments: {query: {value: 1}}}", "review_context_constant_invalid"),
        ("read_when: args.to ==", "expression_invalid"),
        ("read_when: args.dry == true", "argument_not_found"),
    ],
)
def test_invalid_metadata_is_refused_with_its_line(acme, mail, line, code):
    sections = "".join(f"{key}: {json.dumps(value)}\n" for key, value in acme.file.items())
    acme.path.write_text(f"tools:\n  - code: mail.send\n    editable: [body]\n    {line}\n{sections}")
    with raises_error(code, match=r"acme\.yaml, line 4: tools\[0\]"):
        apply_file(acme.path)
    assert get_metadata().to_layer() == {}


def test_rest_replaces_and_clears_the_override(acme, mail):
    api = acme.api("admin")
    tool = api.patch("tools/mail.send", json={"metadata": {"editable": ["body"]}}).json()
    assert tool["metadata"] == tool["metadata_override"] == {"editable": ["body"]}

    refused = api.patch("tools/mail.send", json={"metadata": {"effect_key": ["cc"]}})
    assert (refused.status_code, get_error_reason(refused)) == (422, "argument_not_found")
    assert api.patch("tools/mail.send", json={"side_effects": "destructive"}).json()["metadata"] == {
        "editable": ["body"]
    }
    assert api.patch("tools/mail.send", json={"metadata": None}).json()["metadata"] == {}


def test_a_secret_path_is_masked_encrypted_sent_and_redacted_from_errors(acme, mail):
    acme.apply(tools=[{"code": "mail.send", "secret": ["files.*.key"]}])
    mail.answers["send"] = build_text_response("The key hunter2-secret is wrong.", isError=True)
    arguments = {"to": "a", "files": [{"name": "x", "key": "hunter2-secret"}], "headers": {"key": "public"}}
    acme.mcp("member").call("mail_send", **arguments)
    call = Call.objects.get()
    assert call.arguments == arguments | {"files": [{"name": "x", "key": SECRET_PLACEHOLDER}]}
    assert call.encrypted_arguments == arguments

    acme.api("reviewer").post(f"approvals/{call.pk}/approve", json={}).raise_for_status()
    dispatch_approved_calls(call)
    call.refresh_from_db()
    assert [received.arguments for received in mail.calls] == [arguments]
    assert "is wrong" in str(call.result) and "hunter2" not in str(call.result)


def test_the_page_previews_a_past_call_and_saves(acme, mail, page):
    acme.mcp("member").call("mail_send", to="ada@example.com", body="**Hello**", headers={"key": "hunter2"})
    acme.sign_in(page, "admin", "/tools/mail.send/")
    page.get_by_role("link", name="Edit the metadata").click()
    preview = page.locator("#preview")

    page.get_by_label("Summary").fill("Mail {too}")
    expect(preview).to_contain_text("Did you mean 'to'?")
    page.get_by_label("Summary").fill("Mail {to}")
    page.get_by_label("Display").fill("body: markdown")
    page.get_by_label("Review context").fill("tool: mail.find\narguments: {query: to}")
    page.get_by_label("Editable").fill("to, body")
    page.get_by_label("Secret").fill("headers.key")
    expect(preview).to_contain_text(SECRET_PLACEHOLDER)
    expect(preview.get_by_role("heading", name="Mail ada@example.com")).to_be_visible()
    expect(preview.locator(".document")).to_have_text("Hello")
    assert get_metadata().to_layer() == {}
    save_screenshots(page, "metadata-form")

    page.get_by_role("button", name="Save the metadata").click()
    expect(page.get_by_text("The metadata of mail.send is saved.")).to_be_visible()
    assert (get_metadata().editable, get_metadata().secret) == (("to", "body"), ("headers.key",))
    save_screenshots(page, "metadata-tool")


def save_screenshots(page, name):
    for device, options in DEVICES.items() if SCREENSHOTS else ():
        page.set_viewport_size(options["viewport"])
        page.screenshot(path=Path(SCREENSHOTS, f"{name}-{device}.png"), full_page=True)


def test_saving_the_form_unchanged_keeps_every_kind_of_value(acme, mail):
    layer = {
        "summary": "",
        "display": {"files.*.name": {"kind": "code", "language": "sql"}},
        "review_context": None,
        "editable": ["files.*.name", "to"],
        "destinations": [],
    }
    acme.apply(tools=[{"code": "mail.send", **layer}])
    initial = MetadataForm(None, Tool.objects.get(code="mail.send")).initial
    response = acme.pages("admin").post("/tools/-/metadata/mail.send/", initial | {"save": ""})
    assert (response.status_code, get_metadata().to_layer()) == (302, layer)


def test_a_manifest_declares_metadata_that_an_admin_can_override(acme):
    manifest = YAML(typ="safe").load(MANIFEST)
    tool = next(tool for tool in manifest["spec"]["ai"]["tools"] if tool["code"] == "helpdesk.refund_order")
    tool |= {"summary": "Refund {amount}", "editable": ["amount"]}
    manifest["spec"]["schemas"] = PublishedFile.objects.get().data["spec"]["schemas"]
    acme.apply(
        servers=[acme.file["servers"][0] | {"manifest": manifest}], tools=[{"code": tool["code"], "editable": []}]
    )
    metadata = Tool.objects.get(code=tool["code"]).metadata
    assert (metadata.summary, metadata.editable) == ("Refund {amount}", ())
    assert metadata.review_context.tool == "helpdesk.get_ticket"

    tool["effect_key"] = ["ticket"]
    with raises_error("argument_not_found", match=r"line \d+: .*effect_key\[0\]"):
        acme.apply()
