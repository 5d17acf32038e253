"""What a profile suggests applies only after an admin confirms it."""

from playwright.sync_api import expect

from calls.models import Call
from catalog.models import Tool
from harness.clients import get_state
from harness.confirmation import create_unconfirming_client
from policies.models import AutoApproval
from tests.support.errors import get_error_reason
from tests.support.mcp_servers import Upstream, build_sections, build_tool, make_host_operator


def build_string_tool(name, side_effects, *arguments):
    schema = {"type": "object", "properties": {argument: {"type": "string"} for argument in arguments}}
    return build_tool(name, side_effects, inputSchema=schema)


POSTGRESQL_TOOLS = [
    build_string_tool("execute_sql", "destructive", "sql"),
    build_string_tool("list_objects", "read", "schema_name"),
    build_string_tool("get_object_details", "read", "schema_name", "object_name"),
]
FILESYSTEM_TOOLS = [
    build_string_tool("read_text_file", "read", "path"),
    build_string_tool("write_file", "destructive", "path", "content"),
    build_string_tool("edit_file", "destructive", "path", "edits", "dryRun"),
    build_string_tool("create_directory", "write", "path"),
]


def test_three_clicks_lead_from_a_new_postgresql_server_to_reads_run_and_writes_wait(acme, page):
    make_host_operator(acme)
    with Upstream(POSTGRESQL_TOOLS) as server:
        acme.sign_in(page, "admin", "/servers/-/add/")
        page.get_by_label("Code").fill("db")
        page.get_by_label("Address", exact=True).fill(server.url)
        page.get_by_label("Address", exact=True).press("Enter")

        page.get_by_role("button", name="Accept all").click()
        page.get_by_role("button", name="Let reads run").click()
        expect(page.get_by_role("main")).to_contain_text("without approval, when sql.isReadOnly(args.sql)")
        assert Tool.objects.get(code="db.execute_sql").metadata.read_when == ""
        page.get_by_role("button", name="Save and allow fewer approvals").click()

        expect(page.get_by_role("main")).to_contain_text("that only read now run without approval")
        expect(page.get_by_role("button", name="Let reads run")).to_have_count(0)
        client = acme.mcp("admin")
        assert get_state(client.call("db_execute_sql", sql="SELECT 1")) != "held"
        client.ask("db_execute_sql", sql="SELECT 1; DELETE FROM customers")
        assert [call.arguments for call in server.calls] == [{"sql": "SELECT 1"}]
        assert Call.objects.filter(state="held").count() == 1
        review = acme.api("admin").get("access-review").json()
        assert (review["asked"], review["saved"]) == (1, 1)


def test_each_suggestion_of_a_profile_is_confirmed_separately(acme):
    with Upstream(FILESYSTEM_TOOLS) as server:
        acme.apply(**build_sections("files", url=server.url, profile="filesystem"))
    admin, path = acme.api("admin"), "servers/files/suggestions"
    read_key, policy_key = (item["key"] for item in admin.get(path).json()["items"])
    assert create_unconfirming_client(acme, "admin").post(path, json={"key": policy_key}).status_code == 409
    assert not AutoApproval.objects.exists()

    admin.post(path, json={"key": policy_key}).raise_for_status()

    assert AutoApproval.objects.get().tool_codes == ["files.create_directory"]
    assert [item["key"] for item in admin.get(path).json()["items"]] == [read_key]
    assert get_error_reason(admin.post(path, json={"key": policy_key})) == "suggestion_not_found"
