import json

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from starlette.responses import Response

from accounts.models import AuditEvent
from catalog.diffs import FieldDiff
from catalog.models import Server, Tool, ToolChange
from catalog.sync import check_server
from catalog.tasks import enqueue_server_checks
from harness.clients import get_state, get_text
from harness.concurrency import wait_until
from harness.prerequisites import require_real_data
from tests.support.errors import get_error_reason
from tests.support.mcp_servers import Upstream, build_text_response, build_tool, create_raw_server


@pytest.fixture
def crm(acme):
    with Upstream([build_tool("search", "read", description="Finds people."), build_tool("send")]) as server:
        acme.apply(**server.sections("crm"))
        yield server


def sync_server(org, code="crm"):
    org.api("admin").post(f"servers/{code}/sync").raise_for_status()
    return org.api("admin").get(f"servers/{code}/changes", params={"limit": 1000}).json()["items"]


def accept_changes(org, code="crm", **body):
    return org.api("admin").post(f"servers/{code}/changes/accept", json=body)


def list_tools(org):
    return {name: item for name, item in org.mcp("member").tools().items() if not name.startswith("countersign")}


def test_three_months_of_github_wait_until_they_are_accepted(acme):
    may, august = (json.loads(require_real_data(f"tool-lists/github-2026-{m}.json").read_text()) for m in ("05", "08"))
    with Upstream(may["github"], page_size=40) as github:
        acme.apply(**github.sections("github"))
        before = list_tools(acme)
        assert (len(before), sync_server(acme, "github")) == (106, [])
        github.tools = august["github"]
        changes = sync_server(acme, "github")
    assert [change["new"] for change in changes] == [False] * 34 + [True] * 11
    assert all(change["differences"] for change in changes[:34])
    assert "11 new, 34 changed" in acme.pages("admin").get("/servers/github/changes/").text
    assert list_tools(acme) == before

    accept_changes(acme, "github", up_to=max(change["id"] for change in changes)).raise_for_status()
    served = {(item.description, json.dumps(item.input_schema, sort_keys=True)) for item in list_tools(acme).values()}
    assert served == {(t["description"], json.dumps(t["inputSchema"], sort_keys=True)) for t in august["github"]}


def test_stricter_side_effects_apply_at_once_and_milder_ones_wait(acme, crm):
    crm.tools = [
        build_tool("a_new"),
        build_tool("search", "write", description="Finds people."),
        build_tool("send", "read"),
    ]
    changes = sync_server(acme)
    assert [(item["tool"], item["side_effects_before"], item["side_effects"]) for item in changes] == [
        ("crm.search", "read", "write"),
        ("crm.send", "write", "read"),
        ("crm.a_new", "", "write"),
    ]
    client = acme.mcp("member")
    assert [get_state(client.call(name)) for name in ("crm_search", "crm_send")] == ["held", "held"]
    assert client.call("crm_a_new").is_error
    page = acme.pages("admin").get("/servers/crm/changes/").text
    assert page.index("it applies already") < page.index("its calls stop needing approval")
    assert sync_server(acme) == changes

    accept_changes(acme, ids=[changes[1]["id"]]).raise_for_status()
    assert get_text(client.call("crm_send", n=1)) == '{"n": 1}'
    assert len(sync_server(acme)) == 2


def test_a_tool_that_turns_stricter_loses_a_milder_override(acme, crm):
    acme.apply(tools=[{"code": "crm.send", "side_effects": "read"}])
    crm.tools[1] = build_tool("send", "destructive")
    sync_server(acme)
    acme.apply()
    assert acme.api("admin").get("tools/crm.send").json()["side_effects"] == "destructive"


def test_a_tool_that_turns_stricter_does_so_even_if_its_new_schema_cannot_be_used(acme, crm):
    crm.tools[0] = build_tool("search", "write", inputSchema={"type": "object", "properties": {"a": {"type": "text"}}})
    sync_server(acme)
    assert get_state(acme.mcp("member").call("crm_search")) == "held"


def test_only_what_was_shown_is_accepted(acme, crm):
    crm.tools[0]["description"] = "Finds people and firms."
    (displayed_change,) = sync_server(acme)
    crm.tools[0]["description"] = "Something else entirely."
    sync_server(acme)
    assert [
        accept_changes(acme, ids=[displayed_change["id"]]).status_code,
        accept_changes(acme, up_to=displayed_change["id"]).status_code,
    ] == [409, 409]
    assert list_tools(acme)["crm_search"].description == "Finds people."
    crm.tools[0]["description"] = "Finds people."
    assert sync_server(acme) == []


def test_a_tool_that_is_withdrawn_is_refused_and_comes_back_under_its_name(acme, crm):
    search = crm.tools.pop(0)
    sync_server(acme)
    assert list_tools(acme).keys() == {"crm_send"}
    crm.tools.append(search | {"description": "Changed while away."})
    assert len(sync_server(acme)) == 1
    assert list_tools(acme).keys() == {"crm_send"}
    crm.tools[1] = search
    assert sync_server(acme) == []
    assert list_tools(acme).keys() == {"crm_search", "crm_send"}


@pytest.mark.parametrize(
    ("second_page", "expected_reason"),
    [(Response(status_code=500), "listing_failed"), ({"tools": [], "nextCursor": "2"}, "listing_cursor_repeated")],
)
def test_a_listing_that_fails_halfway_changes_nothing(acme, crm, second_page, expected_reason):
    first_page = {"tools": [build_tool("search", "destructive"), build_tool("other")], "nextCursor": "2"}
    crm.in_front = create_raw_server(lambda request: second_page if request["params"].get("cursor") else first_page)
    before = list(Tool.objects.values())
    assert get_error_reason(acme.api("admin").post("servers/crm/sync")) == expected_reason
    assert (list(Tool.objects.values()), ToolChange.objects.count()) == (before, 0)


def test_text_stays_text_and_only_the_bad_tools_are_set_aside(acme, crm):
    description = "**Bold** <script>alert(1)</script> $(rm -rf x) {{ x }}\u202e"
    invalid_tools = [
        build_tool("search", inputSchema={"type": "object", "properties": {"q": {"type": "text"}}}),
        build_tool("list", inputSchema={"type": "array"}),
        build_tool("remote", inputSchema={"type": "object", "$ref": "https://example.invalid/schema"}),
        {"name": "bare"},
        build_tool("nul\0"),
        7,
    ]
    crm.in_front = create_raw_server(
        lambda request: {"tools": [*invalid_tools, build_tool("send"), build_tool("good", description=description)]}
    )
    (change,) = sync_server(acme)
    set_aside = acme.api("admin").get("servers/crm").json()["set_aside"]
    assert [item.partition(":")[0] for item in set_aside] == [
        f"crm/{name}" for name in ("bare", "list", "remote", "search", "", "nul\ufffd")
    ]
    assert "properties.q.type" in set_aside[3]
    review = acme.pages("admin").get("/servers/crm/changes/").text
    accept_changes(acme, ids=[change["id"]])
    for page in (review, acme.pages("member").get("/tools/crm.good/").text):
        assert "&lt;script&gt;alert(1)" in page
        assert "U+202E" in page
    assert list_tools(acme)["crm_good"].description == description
    assert list_tools(acme)["crm_search"].description == "Finds people."


def test_a_schema_reaches_the_client_unchanged(acme):
    schema = {
        "type": "object",
        "$defs": {"Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}},
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}], "default": None}, "b": True},
        "additionalProperties": {"type": "integer"},
    }
    with Upstream([build_tool("walk", "read", inputSchema=schema)]) as crm:
        acme.apply(**crm.sections("crm"))
    assert list_tools(acme)["crm_walk"].input_schema == schema


def test_long_and_clashing_names_each_reach_their_own_tool(acme):
    long_prefix = "get_" + "very_" * 20
    with (
        Upstream([build_tool("search", "read")]) as a,
        Upstream([build_tool("search", "read"), build_tool("c", "read")]) as a_b,
    ):
        file = a.sections("a")
        file["servers"].append({"code": "a_b", "url": a_b.url})
        file["agents"][0]["tool_codes"] = file["grants"][0]["allowed_tool_codes"] = ["*"]
        acme.apply(**file)
        before = list_tools(acme).keys()
        a.tools += [build_tool(name, "read") for name in ("b_c", f"{long_prefix}one", f"{long_prefix}two")]
        accept_changes(acme, "a", ids=[change["id"] for change in sync_server(acme, "a")])
        for code, server in (("a", a), ("a_b", a_b)):
            server.answers = {item["name"]: build_text_response(f"{code}.{item['name']}") for item in server.tools}
        reached = {name: get_text(acme.mcp("member").call(name)) for name in list_tools(acme)}
    assert reached == dict(Tool.objects.filter(server__active=True).values_list("mcp_name", "code"))
    assert (len(reached), reached["a_b_c"]) == (6, "a_b.c")
    assert before < reached.keys()
    assert max(map(len, reached)) <= 48


def test_the_periodic_check_finds_changes_and_outages(acme, crm, helpdesk, worker):
    def run_periodic_check():
        Server.objects.update(next_check_at="2020-01-01T00:00Z", checked_at=None)
        enqueue_server_checks()
        return wait_until(lambda: Server.objects.filter(code="crm", checked_at__isnull=False).first())

    crm.tools.append(build_tool("other"))
    revision = acme.row.revision
    assert (run_periodic_check().health, ToolChange.objects.get().code) == ("up", "crm.other")
    crm.stop()
    assert "cannot be reached" in run_periodic_check().health_detail
    assert run_periodic_check().health == "down"
    crm.start()
    assert run_periodic_check().health == "up"
    events = AuditEvent.objects.filter(action__in=["server.down", "server.up", "server.changes_found"]).order_by("pk")
    assert [event.action for event in events] == ["server.changes_found", "server.down", "server.up"]
    assert acme.row.revision == revision
    assert Server.objects.get(code="helpdesk").checked_at is None  # the file deactivated it


def test_a_sync_that_finds_nothing_takes_as_many_queries_for_300_tools_as_for_two(acme, crm):
    def count_queries():
        with CaptureQueriesContext(connection) as captured:
            check_server(Server.objects.get(code="crm"))
        return len(captured)

    sync_server(acme)
    baseline_count = count_queries()
    crm.tools += [build_tool(f"tool_{number}") for number in range(300)]
    accept_changes(acme, ids=[change["id"] for change in sync_server(acme)])
    assert count_queries() == baseline_count


@pytest.mark.unit
def test_a_diff_marks_the_words_that_differ():
    segments = FieldDiff("description", "Finds open tickets by name.", "Finds all tickets by name.").segments
    assert segments == [("same", "Finds"), ("removed", " open"), ("added", " all"), ("same", " tickets by name.")]
