import pytest

from accounts.audit import update_and_record
from catalog.actions.agents import create_agent
from catalog.definitions import AgentDefinition
from catalog.models import Agent, Permission, Server, Tool
from core.exceptions import UserFacingError
from harness.prerequisites import require_real_data
from tests.support.errors import raises_error
from tests.support.files import (
    UNREACHABLE_URL,
    build_manifest,
    build_openapi,
    create_recording_app,
    publish_document,
    write_file,
)

ORDER = {"type": "object", "required": ["id"], "properties": {"id": {"type": "integer", "description": "Its number."}}}
READ = {
    "code": "shop.get",
    "endpoint": {"method": "GET", "path": "/orders/{id}"},
    "input_schema_ref": "app://shop/schemas/Order",
    "side_effects": "read",
}
CANCEL = {"code": "shop.cancel", "input_schema_ref": "app://shop/schemas/Order", "side_effects": "write"}


def test_the_cache_the_output_schema_and_the_review_context_reach_the_tool(acme, tmp_path):
    read = READ | {"cache": {"strategy": "per_call_args"}, "output_schema_ref": "app://shop/schemas/Order"}
    context = {"tool": "shop/get", "arguments": {"id": "id"}}
    file = build_manifest(read, CANCEL | {"review_context": context}, schemas={"Order": ORDER}) | {"deploy": {}}

    changes = publish_document(write_file(tmp_path / "app.json", file), address=UNREACHABLE_URL)

    assert Tool.objects.values_list("cache_seconds", "output_schema").get(code="shop.get") == (60, ORDER)
    assert Tool.objects.get(code="shop.cancel").review_context == context | {"tool": "shop.get"}
    assert "Skipped deploy" in changes.notes[0]


@pytest.mark.parametrize("location", ["schemas/Order.json", "openapi.yaml", "served"])
def test_a_schema_is_found_beside_the_manifest_or_in_the_apps_openapi_document(acme, tmp_path, location):
    referring = ORDER | {"properties": {"id": {"$ref": "#/components/schemas/Id"}}}
    document = build_openapi({}, components={"schemas": {"Order": referring, "Id": ORDER["properties"]["id"]}})
    write_file(tmp_path / location, ORDER if location.startswith("schemas") else document)

    with create_recording_app(document) as app:
        publish_document(write_file(tmp_path / "app.json", build_manifest(READ)), address=app.url)

    assert Tool.objects.get(code="shop.get").input_schema == ORDER
    assert [request.line for request in app.requests] == (["GET /openapi.json"] if location == "served" else [])


def test_the_articles_manifest_publishes_as_written(acme, tmp_path):
    article = require_real_data("../background/manifest-to-mcp-tool.txt").read_text()
    written = article.partition("app.manifest.yamlyaml\n")[2].partition("\nPublish this")[0]
    write_file(tmp_path / "schemas/TicketReplyInput.json", {"type": "object", "required": ["ticket_id"]})
    write_file(tmp_path / "schemas/TicketReplyOutput.json", {"type": "object"})

    changes = publish_document(write_file(tmp_path / "app.manifest.yaml", written), address=UNREACHABLE_URL)

    tool = Tool.objects.get(code="support.reply_to_ticket")
    assert (tool.server.code, tool.mcp_name) == ("egav-support", "support_reply_to_ticket")
    assert Agent.objects.get(code="support.assistant").max_tokens_per_run == 20_000
    assert Permission.objects.get(code="egav-support.ticket.reply").roles == []
    assert any("No role holds" in line for line in changes.advice)


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (CANCEL | {"cache": {"strategy": "per_call_args"}}, "only a read can be cached"),
        (CANCEL | {"review_context": {"tool": "shop.cancel"}}, "shop.cancel is not a read"),
        (CANCEL | {"review_context": {"tool": "shop.get"}}, "shop.get requires 'id'"),
        (
            CANCEL | {"review_context": {"tool": "shop.get", "arguments": {"id": "no"}}},
            "this tool has no argument 'no'",
        ),
        (CANCEL | {"output_schema_ref": "app://shop/schemas/Ordre"}, r"no schema named Ordre.*Did you mean 'Order'"),
        (CANCEL | {"input_schema_ref": "app://shop/schemas/../../x"}, "should look like app://"),
        (CANCEL | {"endpoint": {"method": "POST", "path": "/{order}"}}, "the path needs 'order'"),
        (CANCEL | {"code": "cancel"}, "should be dotted"),
        (READ, "shop.get is listed twice"),
    ],
)
def test_a_tool_that_could_not_work_is_refused_with_its_line(tmp_path, tool, message):
    path = write_file(tmp_path / "app.json", build_manifest(READ, tool, schemas={"Order": ORDER}))

    with pytest.raises(UserFacingError, match=rf"app.json, line \d+: spec.ai.tools\[1\].*{message}"):
        publish_document(path, address=UNREACHABLE_URL)


def test_codes_belong_to_the_source_that_first_published_them(acme, tmp_path):
    create_agent(acme.row, AgentDefinition(code="clicked", tool_codes=[]), by=None)
    permission = build_manifest()
    permission["spec"]["permissions"] = [{"code": "helpdesk.order.refund", "roles": ["user"]}]
    for file, code, message in [
        (build_manifest({"code": "Helpdesk.wipe"}), "tool_prefix_taken", "“helpdesk.”.* server helpdesk"),
        (
            build_manifest(agents=[{"code": "helpdesk.assistant", "tool_codes": ["*"]}]),
            "managed_by_other_source",
            "server helpdesk",
        ),
        (build_manifest(agents=[{"code": "clicked", "tool_codes": ["*"]}]), "managed_by_other_source", "the console"),
        (permission, "managed_by_other_source", "helpdesk.order.refund .* server helpdesk"),
    ]:
        with raises_error(code, match=message):
            publish_document(write_file(tmp_path / "app.json", file), address=UNREACHABLE_URL)

    assert not Server.objects.filter(code="shop").exists()


def test_the_checklist_advises_and_does_not_refuse(acme, tmp_path):
    careless = {
        "code": "shop.wipe",
        "endpoint": {"method": "DELETE", "path": "/orders"},
        "input_schema_ref": "app://shop/schemas/Bare",
        "side_effects": "write",
        "auth": "internal_api_key",
        "requires_permissions": ["shop.wipe.all"],
    }
    file = build_manifest(careless, schemas={"Bare": {"type": "object", "properties": {"since": {"type": "string"}}}})

    advice = "\n".join(publish_document(write_file(tmp_path / "app.json", file), address=UNREACHABLE_URL).advice)

    for point in ("DELETE", "unsafe", "No role holds", "No agent claims", "internal_api_key", "since of shop.wipe"):
        assert point in advice
    assert Tool.objects.filter(code="shop.wipe").exists()


def test_an_admins_override_neither_holds_a_definition_back_nor_outlasts_a_stricter_one(acme, tmp_path):
    def publish_tool(**fields):
        publish_document(
            write_file(tmp_path / "app.json", build_manifest(CANCEL | fields, schemas={"Order": ORDER})),
            address=UNREACHABLE_URL,
        )
        return Tool.objects.get(code="shop.cancel")

    update_and_record("tool.overridden", publish_tool(), by=acme.member("admin"), override_side_effects="read")

    reworded = publish_tool(description="New words")
    assert (reworded.description, reworded.side_effects) == ("New words", "read")
    assert publish_tool(side_effects="destructive").side_effects == "destructive"
