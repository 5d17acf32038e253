import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.models import AuditEvent
from catalog.models import Server, Tool
from harness.clients import get_state, get_text
from tests.support.mcp_servers import Upstream, build_tool, make_host_operator

SECRET = "Bearer s3cret"


@pytest.fixture
def crm():
    tools = [
        build_tool("search", "read", title="Find a customer", description="Überall"),
        build_tool("send", "destructive"),
        build_tool("tag", "destructive"),
    ]
    with Upstream(tools) as server:
        yield server


@pytest.fixture
def added(acme, crm):
    acme.apply(**crm.sections("crm", headers={"Authorization": SECRET}))
    return acme


def test_from_an_address_to_callable_tools_in_two_steps(acme, crm, page):
    make_host_operator(acme)
    acme.sign_in(page, "admin", "/servers/")
    page.get_by_role("link", name="Add an MCP server").click()
    page.get_by_label("Code").fill(" CRM ")
    page.get_by_label("Address").fill(f"{crm.origin}/wrong")
    page.get_by_label("Headers").fill(f"Authorization: {SECRET}")
    page.get_by_role("button", name="Connect and list its tools").click()
    page.get_by_text("HTTP 404, so check the address").wait_for()
    page.get_by_label("Address").fill(crm.url)
    page.get_by_role("button", name="Connect and list its tools").click()
    page.get_by_role("button", name="Accept all 3").click()
    page.get_by_text("your MCP client has these tools").wait_for()
    assert get_text(acme.mcp("admin").call("crm_search")) == "{}"
    assert get_state(acme.mcp("admin").call("crm_send")) == "held"
    assert [call.headers["authorization"] for call in crm.calls] == [SECRET]


def test_only_the_operator_opens_a_private_address(added, crm):
    admin, requests = added.api("admin"), []

    async def record_request(scope, receive, send):
        requests.append(scope["path"])

    with Upstream() as private_server:
        private_server.in_front = record_request
        for address in (private_server.url, private_server.url.replace("127.0.0.1", "localhost")):
            for member_auth in ("", "oauth"):
                body = {"code": "inside", "address": address, "member_auth": member_auth}
                assert "only the host's operator" in admin.post("servers", json=body).json()["error"]["message"]
        assert not admin.patch("servers/crm", json={"address": private_server.url}).json()["host_approved"]
        assert "only the host's operator" in get_text(added.mcp("member").call("crm_search"))
        assert admin.post("servers/crm/sync").status_code == 422
    assert requests == []


def test_secrets_are_never_shown_stay_through_an_edit_and_do_not_follow(added, crm):
    pages, client = added.pages("admin"), added.mcp("member")
    assert pages.post("/servers/crm/edit/", {"address": crm.url, "timeout_seconds": "45"}).status_code == 302
    client.call("crm_search")
    page_texts = [pages.get(path).text for path in ("/servers/", "/servers/crm/", "/servers/crm/edit/")]
    assert "s3cret" not in str([page_texts, added.api("admin").get("servers").text, list(AuditEvent.objects.values())])
    pages.post("/servers/crm/edit/", {"address": f"{crm.url}?tenant=other"})
    client.call("crm_search")
    pages.post("/servers/crm/edit/", {"address": crm.url, "headers": "\ufeffauthorization:  new \r\n\r\n"})
    client.call("crm_search")
    pages.post("/servers/crm/edit/", {"address": crm.url, "remove": "headers"})
    client.call("crm_search")
    assert [call.headers.get("authorization") for call in crm.calls] == [SECRET, None, "new", None]


def test_a_file_s_secrets_do_not_follow_an_address_set_in_the_console(added, crm):
    added.api("admin").patch("servers/crm", json={"address": f"{crm.url}?tenant=other"}).raise_for_status()
    for secret in (SECRET, "Bearer rotated"):
        added.apply(**crm.sections("crm", headers={"Authorization": secret}))
        added.mcp("member").call("crm_search")
    assert [call.headers.get("authorization") for call in crm.calls] == [None, None]


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({"address": "ftp://example.invalid"}, "is not an address"),
        ({"address": "http://user:pass@127.0.0.1"}, "user name or password"),
        ({"address": "http://127.0.0.1:99999"}, "is not an address"),
        ({"address": ""}, "is not an address"),
        ({"headers": {"X-Key": "s3cret\r\nX-Other: b"}}, "headers.X-Key"),
        ({"command": ["ls"]}, "cannot be set on this kind"),
        ({"timeout_seconds": 0}, "timeout_seconds"),
        ({"adress": "x"}, "address"),
        ({"credential": "s3cret\u2028x"}, "ASCII"),
        ({"member_auth": "oauth"}, "paste a token"),
    ],
)
def test_a_bad_edit_is_explained_and_changes_nothing(acme, body, expected_text):
    before = list(Server.objects.values())
    response = acme.api("admin").patch("servers/helpdesk", json=body | {"active": False})
    assert (response.status_code, list(Server.objects.values())) == (422, before)
    assert expected_text in response.text
    assert "s3cret" not in response.text


def test_servers_are_for_their_own_organization_s_admins(added, globex):
    for path in ("servers/crm", "servers/crm/changes", "tools/crm.send/reach"):
        assert (added.api("member").get(path).status_code, globex.api("admin").get(path).status_code) == (403, 404)
    assert globex.pages("admin").get("/tools/crm.send/").status_code == 404
    assert globex.api("admin").patch("tools", json={"codes": ["crm.send"], "side_effects": "read"}).status_code == 422


def test_tools_are_found_by_what_is_displayed(added):
    def search_tools(**params):
        return [item["code"] for item in added.api("member").get("tools", params=params).json()["items"]]

    for query in (" find A CUSTOMER ", "crm/search", "crm_search", "überall"):
        assert search_tools(q=query) == ["crm.search"]
    assert search_tools(q="%") == []
    assert search_tools(server="crm", side_effects="read") == ["crm.search"]
    assert search_tools(only="unstated") == ["crm.send", "crm.tag"]


def test_an_admin_overrides_in_bulk(added, page):
    added.sign_in(page, "admin", "/tools/")
    page.get_by_label("Show").select_option("unstated")
    page.get_by_text("Find a customer").wait_for(state="detached")
    page.get_by_label("Select every tool").check()
    page.locator("#set_side_effects").select_option("write")
    page.get_by_label("Sent, and no answer").select_option("header")
    page.get_by_label("The key's name").fill("Idempotency-Key")
    page.get_by_role("button", name="Override the selected tools").click()
    page.get_by_text("Changed 2 tools.").wait_for()
    assert added.mcp("member").tools()["crm_send"].annotations.destructive_hint is False
    assert Tool.objects.get(code="crm.tag").get_key_name("header") == "Idempotency-Key"
    restored = added.api("admin").patch("tools/crm.tag", json={"side_effects": None}).json()
    assert (restored["side_effects"], restored["approval_retry"]["mode"]) == ("destructive", "idempotency_key")


def test_an_added_role_passes_the_floor_and_outlives_a_publish(acme):
    def get_reaching_members():
        return [item["member"] for item in acme.api("admin").get(f"tools/{reply.code}/reach").json()["items"]]

    reply = Tool.objects.get(code="helpdesk.reply_to_ticket")
    assert "member@example.com" not in get_reaching_members()
    form = {"permission": reply.requires_permissions[0], "roles": " User, "}
    acme.pages("admin").post("/servers/helpdesk/roles/", form)
    assert acme.apply().notes == []
    assert "member@example.com" in get_reaching_members()
    assert reply.mcp_name in acme.mcp("member").tools()


def test_a_tool_s_page_shows_a_member_only_their_own_reach_and_calls(added):
    added.mcp("admin").call("crm_search")
    assert added.pages("admin").get("/tools/crm.search/").text.count(">admin@example.com<") >= 2
    assert "admin@example.com" not in added.pages("member").get("/tools/crm.search/").text


def test_pages_take_as_many_queries_with_many_tools_and_servers(added):
    pages, org = added.pages("admin"), added.row

    def count_queries():
        pages.get("/tools/crm.search/")
        with CaptureQueriesContext(connection) as captured:
            for path in ("/servers/", "/servers/crm/", "/tools/", "/tools/?q=crm", "/tools/crm.search/"):
                assert pages.get(path).status_code == 200
        return len(captured)

    baseline_count = count_queries()
    with org.change_atomically():
        servers = Server.objects.bulk_create(Server(org=org, code=f"s{n}", kind="remote") for n in range(20))
        Tool.objects.bulk_create(Tool(org=org, server=servers[n % 20], code=f"crm.{n}", mcp_name=n) for n in range(500))
    assert count_queries() == baseline_count


def test_odd_input_is_answered_without_a_server_error(added):
    pages, admin = added.pages("admin"), added.api("admin")
    responses = [
        pages.post(f"/servers/crm/changes/{10**30}/accept/"),
        pages.post(f"/servers/crm/changes/{10**30}/accept-all/"),
        pages.post("/servers/crm/edit/", {"address": "http://[", "timeout_seconds": "nan", "headers": "no colon"}),
        pages.post("/servers/crm/edit/", {"address": "http://127.0.0.1/other", "oauth_client_secret": "x"}),
        pages.post("/servers/-/add/?kind=local", {"code": "x", "command": "'open", "env": "1=2"}),
        pages.post("/servers/-/add/?kind=local", {"code": "x", "command": "''"}),
        pages.post("/servers/helpdesk/roles/", {"permission": "\0", "roles": "é"}),
        pages.post("/tools/-/override/", {"tools": ["\0"], "retry": "header", "key_name": "a b"}),
        pages.post("/tools/-/override/", {"tools": ["\0"], "side_effects": "write"}),
        pages.get("/tools/?side_effects=other&after=%ff"),
        pages.get("/credentials/callback/x?code=1"),
        admin.post("servers", content=b'{"code": "x", "command": ["\\ud800"]}'),
        admin.post("servers", json={"code": "crm", "command": ["x"]}),
        admin.post("servers/crm/agent"),
        admin.post("servers/crm/changes/accept", json={}),
    ]
    assert [response.status_code for response in responses if response.status_code >= 500] == []
    assert Server.objects.filter(active=True).get().address.endswith("/mcp")
