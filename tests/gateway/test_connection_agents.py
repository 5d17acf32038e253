"""A connection has only the agents that were selected for it, with the member's usual approvals."""

import re

import pytest

from harness.clients import McpClient, get_state, get_text
from tests.support.oauth import OAuthClient, parse_query

READER, CLERK, ROBOT = "reader", "clerk", "robot"
LIST, GET, REPLY = "helpdesk_list_tickets", "helpdesk_get_ticket", "helpdesk_reply_to_ticket"
AGENTS = [
    {"code": READER, "tool_codes": ["helpdesk.list_tickets"]},
    {"code": CLERK, "tool_codes": ["helpdesk.reply_to_ticket"], "commit_mode": "hitl"},
    {"code": ROBOT, "tool_codes": ["helpdesk.get_ticket", "helpdesk.reply_to_ticket"], "commit_mode": "auto"},
]


@pytest.fixture
def org(acme):
    """The member `support` has opted into `reader` and `clerk`, and not into `robot`."""
    acme.apply(
        agents=[agent | {"expose_to_mcp": True} for agent in AGENTS],
        grants=[{"agent": agent["code"], "allowed_tool_codes": agent["tool_codes"]} for agent in AGENTS],
        members=[
            member | {"agents": [READER, CLERK] if member["email"] == "support@example.com" else []}
            for member in acme.file["members"]
        ],
    )
    return acme


def connect_client(org, *agents):
    return McpClient(org.site, OAuthClient(org).connect("support", {"agents": list(agents)})["access_token"])


def list_tools(client):
    return set(client.tools()) - {"countersign_get_call"}


def get_connection_id(org):
    return org.api("support").get("connections").json()["items"][0]["id"]


def test_a_new_connection_can_have_fewer_agents_than_the_member(org, helpdesk):
    client = connect_client(org, READER)

    assert list_tools(client) == {LIST}
    assert client.call(REPLY, ticket_id=1, body="Hello").is_error
    assert [call["gate"] for call in org.api("support").get("calls").json()["items"]] == ["connection"]
    assert list_tools(McpClient(org.site, client.token, f"/mcp/agents/{CLERK}")) == set()


def test_consenting_to_a_second_client_adds_nothing_to_other_connections(org):
    oauth_client, token_client = connect_client(org, READER, CLERK), org.mcp("support")

    assert list_tools(connect_client(org, ROBOT)) >= {GET, REPLY}
    org.api("support").delete(f"connections/{get_connection_id(org)}").raise_for_status()

    assert list_tools(oauth_client) == list_tools(token_client) == {LIST, REPLY}


@pytest.mark.parametrize("path", ["/mcp", f"/mcp/agents/{ROBOT}"])
def test_a_connection_with_only_the_auto_agent_still_needs_the_hitl_approval(org, helpdesk, path):
    client = McpClient(org.site, connect_client(org, ROBOT).token, path)

    result = client.call(REPLY, ticket_id=1, body="Hello")

    assert (get_state(result), helpdesk.tickets[0].replies) == ("held", [])
    assert list_tools(client) == {GET, REPLY}


def test_a_later_opt_in_reaches_only_connections_without_a_selection(org):
    oauth_client, token_client = connect_client(org, READER), org.mcp("support")

    org.api("support").put(f"agents/{ROBOT}/opt-in", json={}).raise_for_status()

    assert (list_tools(oauth_client), list_tools(token_client)) == ({LIST}, {LIST, GET, REPLY})


def test_a_connection_cannot_read_the_call_of_an_agent_that_it_lacks(org):
    call_id = org.mcp("support").ask(REPLY, ticket_id=1, body="Hello")
    org.api("support").post(f"calls/{call_id}/cancel").raise_for_status()

    assert "You have no call" in get_text(connect_client(org, READER).call("countersign_get_call", id=call_id))
    assert get_state(connect_client(org, CLERK).call("countersign_get_call", id=call_id)) == "cancelled"


def test_the_selection_is_changed_over_rest(org):
    client, api = connect_client(org, READER), org.api("support")
    path = f"connections/{get_connection_id(org)}"

    assert api.patch(path, json={"agents": [CLERK]}).json()["agents"] == [CLERK]
    assert list_tools(client) == {REPLY}
    assert api.patch(path, json={"agents": [ROBOT]}).status_code == 422
    assert api.patch(path, json={"approves_in_client": False}).json()["agents"] == [CLERK]
    assert api.patch(path, json={"agents": None}).json()["agents"] is None
    assert list_tools(client) == {LIST, REPLY}


def test_a_stale_form_does_not_restore_a_removed_agent(org):
    client, pages = connect_client(org, READER, CLERK), org.pages("support")
    path = f"/connect/{get_connection_id(org)}/agents/"
    seen = re.search(r'name="seen" value="([^"]+)"', pages.get("/connect/").text)[1]
    pages.post(path, {"seen": seen, "agents": [READER]})

    pages.post(path, {"seen": seen, "agents": [READER, CLERK]})

    assert list_tools(client) == {LIST}


def test_agents_are_deselected_on_the_consent_page_and_selected_on_the_connect_page(org, slow_page):
    page = slow_page
    oauth_client = OAuthClient(org, redirect_uris=[f"{org.site}/callback"])
    org.sign_in(page, "support", oauth_client.consent_path())
    for checkbox in page.locator("[name=agents]").all():
        checkbox.uncheck()
    with page.expect_request("**/callback?*") as callback:
        page.get_by_role("button", name="Connect and return").click()
    client = McpClient(org.site, oauth_client.exchange(parse_query(callback.value.url)["code"]).json()["access_token"])
    assert list_tools(client) == set()

    org.sign_in(page, "support", "/connect/")
    page.get_by_text("Agents: none").click()
    page.locator(f"[name=agents][value={READER}]").check()
    page.get_by_role("button", name="Save agents").click()

    page.get_by_text(f"Agents: {READER}").wait_for()
    assert list_tools(client) == {LIST}
