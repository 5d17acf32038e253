"""The Connect page, and its REST routes."""

import json
from datetime import timedelta

import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts.models import Token
from catalog.actions.grants import opt_in
from catalog.models import Agent
from harness.clients import McpClient
from tests.support.oauth import OAuthClient, send_rpc


def test_each_client_is_given_the_chosen_address(acme):
    pages, address = acme.pages("support"), f"{acme.site}/mcp/agents/helpdesk.assistant"
    for client in ("claude", "claude-code", "chatgpt", "cursor", "vscode"):
        page = pages.get("/connect/", {"client": client, "agent": "helpdesk.assistant"})
        assert page.context["snippet"].key == client and address in page.context["snippet"].text
        assert ("connects from the internet" in page.text) == (client in ("claude", "chatgpt"))
    assert json.loads(page.context["snippet"].text)["servers"]["helpdesk-assistant"]["url"] == address
    assert f"{len(acme.mcp('support').tools())} tools" in page.text


def test_a_token_is_shown_once_and_works(acme):
    pages = acme.pages("member")
    assert pages.post("/connect/", {"label": " "}).context["form"].errors and not Token.objects.exists()
    secret = pages.post("/connect/", {"label": "Script"}).context["secret"]
    assert "helpdesk_get_ticket" in McpClient(acme.site, secret).tools()
    reloaded_page = pages.get("/connect/").text
    assert "Script" in reloaded_page and secret not in reloaded_page


def test_only_its_member_sees_or_revokes_a_connection(acme, globex):
    oauth_client = OAuthClient(acme)
    tokens = oauth_client.connect("member")
    (item,) = acme.api("member").get("connections").json()["items"]
    assert (item["label"], item["returns_to"], item["last_used_at"]) == ("Desk", "client.example", None)
    for org, who in ((acme, "reviewer"), (globex, "member")):
        assert org.api(who).get("connections").json()["items"] == []
        assert org.api(who).delete(f"connections/{item['id']}").status_code == 404
        assert org.pages(who).post(f"/connect/{item['id']}/approving/", {"allow": ""}).status_code == 404
        assert org.pages(who).post(f"/connect/{item['id']}/waiting/", {"wait": ""}).status_code == 404
    assert oauth_client.status(tokens) == 200

    assert acme.api("member").delete(f"connections/{item['id']}").status_code == 204
    assert (oauth_client.status(tokens), oauth_client.refresh(tokens).status_code) == (401, 400)


def test_approving_in_the_client_is_open_only_to_someone_who_decides_alone(acme):
    def get_approval_flags():
        return [
            item["approves_in_client"]
            for who in ("reviewer", "member")
            for item in acme.api(who).get("connections").json()["items"]
        ]

    OAuthClient(acme).connect("reviewer", {"approves_in_client": "on"})
    OAuthClient(acme).connect("member", {"approves_in_client": "on"})
    acme.token("member", "mcp")
    assert get_approval_flags() == [True, False, False]
    for token in Token.objects.filter(scope="mcp"):
        form = {} if token.member.has_role("reviewer") else {"allow": ""}
        acme.pages(token.member.name).post(f"/connect/{token.pk}/approving/", form)
    assert get_approval_flags() == [False, False, False]


def test_consent_neither_widens_a_narrowed_grant_nor_opts_into_what_is_not_enabled(acme):
    member, oauth_client = acme.member("member"), OAuthClient(acme)
    opt_in(member, Agent.objects.get(code="helpdesk.assistant"), ["helpdesk.get_ticket"], by=member)
    oauth_client.connect("member", {"agents": "helpdesk.assistant"})
    refused = acme.pages("member").post(oauth_client.consent_path(), {"allow": "", "agents": "helpdesk.autoresponder"})
    assert "code=" not in refused["Location"]
    assert list(acme.mcp("member").tools()) == ["helpdesk_get_ticket"]


def test_last_use_is_written_once_a_minute(acme):
    token, start, offsets = acme.token("member", "mcp"), timezone.now(), []
    for seconds in (0, 30, 61):
        with time_machine.travel(start + timedelta(seconds=seconds), tick=False):
            send_rpc(f"{acme.site}/mcp", token, "ping")
        offsets.append(round((Token.objects.get().last_used_at - start).total_seconds()))
    assert offsets == [0, 0, 61]


def test_the_page_takes_as_many_queries_with_many_connections(acme):
    def count_queries():
        with CaptureQueriesContext(connection) as captured:
            pages.get("/connect/")
        return len(captured)

    pages, oauth_client = acme.pages("member"), OAuthClient(acme)
    oauth_client.connect()
    count_queries()
    baseline_count = count_queries()
    for _ in range(3):
        oauth_client.connect()
    assert count_queries() == baseline_count
