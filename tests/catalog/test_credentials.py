import subprocess
import sys
import time
from functools import partial

import httpx2
import pytest
from django.conf import settings
from django.db import connection
from django.test import Client
from mcp.client.oauth import issuer_hash
from mcp.shared.auth import OAuthClientInformationFull

from accounts.models import AuditEvent
from catalog.actions.grants import opt_in
from catalog.models import Agent, Credential, Server
from harness.clients import get_text
from harness.concurrency import run_concurrently, wait_until
from harness.prerequisites import ROOT
from tests.support.mcp_servers import Upstream, build_tool, make_host_operator
from tests.support.oauth_upstream import ProtectedUpstream

TOOLS = [build_tool("search", "read"), build_tool("send")]
OTHER_PROCESS = """
import os, sys, django
os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
django.setup()
django.db.connection.settings_dict["NAME"] = sys.argv[1]
from catalog import models
from catalog.actions.credentials import call_with_credential
from core.event_loop import run_coroutine

async def get_token(credential):
    return credential.access_token

server = models.Server.objects.get(code="crm")
input("ready\\n")
print(run_coroutine(call_with_credential(server, int(sys.argv[2]), get_token)))
"""


def grant_consent(pages):
    """Start the sign-in, pass the consent page, and return the callback URL."""
    started = pages.post("/credentials/crm/connect/")
    return httpx2.get(started["Refresh"].partition("url=")[2], trust_env=False).headers["location"]


def sign_in(org, crm, member_name):
    crm.signing_in, pages = member_name, org.pages(member_name)
    return pages.get(grant_consent(pages), follow=True)


def enable_server_tools(org):
    admin = org.api("admin")
    admin.post("servers/crm/changes/accept", json={"up_to": 2**62}).raise_for_status()
    admin.post("servers/crm/agent").raise_for_status()
    opt_in(org.member("member"), Agent.objects.get(code="crm.assistant"), by=None)


@pytest.fixture
def crm(acme):
    with ProtectedUpstream(TOOLS, speaks="handshake") as server:
        body = {"code": "crm", "address": server.url, "member_auth": "oauth"}
        make_host_operator(acme)
        acme.api("admin").post("servers", json=body).raise_for_status()
        assert "Review the tools of crm" in sign_in(acme, server, "admin").text
        enable_server_tools(acme)
        yield server


def expire_token(member_name):
    credential = Credential.objects.get(member__name__startswith=member_name)
    credential.tokens["expires_at"] = time.time() - 1
    credential.save()


def test_a_call_without_a_credential_answers_with_the_link_and_is_not_held(acme, crm):
    for name in ("crm_search", "crm_send"):
        result = acme.mcp("member").call(name)
        assert result.is_error
        assert f"{acme.site}/o/acme/credentials/" in get_text(result)
    assert crm.calls == []


def test_a_member_signs_in_with_a_browser(acme, crm, page):
    crm.signing_in = "member"
    acme.sign_in(page, "member", "/credentials/")
    page.get_by_role("button", name="Sign in to crm").click()
    page.get_by_text("Your account on crm is connected.").wait_for()
    assert not acme.mcp("member").call("crm_search").is_error
    assert crm.callers() == ["member"]


def test_the_callback_finishes_in_the_organization_that_started_the_sign_in(acme, globex, crm):
    crm.signing_in, pages = "member", acme.pages("member")
    callback_url = grant_consent(pages)
    pages.slug = "globex"
    pages.get("/")
    unprefixed_client = Client()
    unprefixed_client.cookies = pages.cookies

    response = unprefixed_client.get(callback_url, follow=True)

    assert response.redirect_chain[-1] == ("/o/acme/credentials/", 302)
    assert Credential.objects.filter(member=acme.member("member")).exists()


def test_members_share_neither_a_credential_nor_a_session(acme, crm):
    sign_in(acme, crm, "member")
    for member_name in ("admin", "member", "admin", "member"):
        acme.mcp(member_name).call("crm_search")
    assert crm.callers() == ["admin", "member", "admin", "member"]
    first, second, third, fourth = (call.headers["mcp-session-id"] for call in crm.calls)
    assert first == third != second == fourth
    with connection.cursor() as cursor:
        cursor.execute("SELECT tokens FROM catalog_credential")
        stored = str(cursor.fetchall()) + str(list(AuditEvent.objects.values()))
    assert not any(token in stored for token in (*crm.access, *crm.refresh))


def test_the_worker_sends_with_the_requester_s_credential(acme, crm, worker):
    sign_in(acme, crm, "member")
    call = acme.mcp("member").ask("crm_send")
    expire_token("member")
    acme.api("reviewer").post(f"approvals/{call}/approve").raise_for_status()
    wait_until(lambda: acme.api("member").get(f"calls/{call}").json()["state"] == "succeeded")
    assert (crm.callers(), crm.refreshes) == (["member"], 1)


@pytest.mark.parametrize("is_expired", [True, False], ids=["expired by the clock", "rejected by the server"])
def test_parallel_calls_refresh_once(acme, crm, is_expired):
    client = acme.mcp("admin")
    client.call("crm_search")
    crm.access.clear()
    if is_expired:
        expire_token("admin")
    results = run_concurrently(*[partial(client.call, "crm_search")] * 8)
    assert [result.is_error for result in results] == [False] * 8
    assert (crm.refreshes, len(crm.calls)) == (1, 9)


def test_calls_in_two_processes_refresh_once(acme, crm):
    database = str(connection.settings_dict["NAME"])
    command = [sys.executable, "-c", OTHER_PROCESS, database, str(acme.member("admin").pk)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as other:
        assert other.stdout.readline() == "ready\n"
        expire_token("admin")
        client = acme.mcp("admin")
        output, *results = run_concurrently(
            partial(other.communicate, "\n", 60), *[partial(client.call, "crm_search")] * 3
        )
    assert not any(result.is_error for result in results)
    assert output[0].strip() == Credential.objects.get().access_token
    assert crm.refreshes == 1


def test_a_refused_refresh_asks_only_that_member_to_connect_again(acme, crm):
    sign_in(acme, crm, "member")
    crm.refresh = {token: owner for token, owner in crm.refresh.items() if owner != "member"}
    expire_token("member")
    client = acme.mcp("member")
    assert all(
        "/credentials/" in get_text(result) for result in run_concurrently(*[partial(client.call, "crm_search")] * 4)
    )
    assert AuditEvent.objects.filter(action="credential.expired").count() == 1
    assert acme.api("member").get("credentials").json()["items"][0]["state"] == "expired"
    assert not acme.mcp("admin").call("crm_search").is_error
    sign_in(acme, crm, "member")
    assert not client.call("crm_search").is_error


def test_an_outage_of_the_token_endpoint_does_not_cost_the_credential(acme, crm):
    expire_token("admin")
    crm.token_endpoint_down = True
    assert "cannot renew your sign-in" in get_text(acme.mcp("admin").call("crm_search"))
    crm.token_endpoint_down = False
    assert not acme.mcp("admin").call("crm_search").is_error


def test_an_answer_counts_only_in_the_browser_that_asked_and_only_once(acme, crm):
    initiator, other = acme.pages("member"), acme.pages("support")
    callback_url = grant_consent(initiator)
    assert "not started here" in other.get(callback_url, follow=True).text
    assert "Signing in to crm failed" in initiator.get(callback_url.replace("state=", "state=x"), follow=True).text
    assert "not started here" in initiator.get(callback_url, follow=True).text
    assert Credential.objects.count() == 1


def test_disconnecting_revokes_and_holds_on_the_next_call(acme, crm):
    assert not acme.mcp("admin").call("crm_search").is_error
    assert acme.api("admin").delete("credentials/crm").status_code == 204
    assert crm.refresh == {}
    assert "/credentials/" in get_text(acme.mcp("admin").call("crm_search"))


def test_a_credential_does_not_follow_its_server_to_another_address(acme, crm):
    with Upstream(TOOLS) as other_server:
        with acme.row.change_atomically():  # as a file would, which deletes no credential
            Server.objects.filter(code="crm").update(address=other_server.url)
        assert "/credentials/" in get_text(acme.mcp("admin").call("crm_search"))
        assert other_server.calls == []


def test_an_admin_registers_a_client_where_clients_cannot(acme):
    make_host_operator(acme)
    with ProtectedUpstream(TOOLS, registers=False) as crm:
        admin = acme.api("admin")
        admin.post("servers", json={"code": "crm", "address": crm.url, "member_auth": "oauth"}).raise_for_status()
        redirect = f"{settings.URL}/credentials/callback/{issuer_hash(crm.origin)}"
        assert redirect in acme.pages("admin").post("/credentials/crm/connect/", follow=True).text
        crm.clients["ours"] = OAuthClientInformationFull(
            client_id="ours",
            client_secret="s3cret",
            redirect_uris=[redirect],
            token_endpoint_auth_method="client_secret_post",
        )
        saved = admin.patch("servers/crm", json={"oauth_client_id": "ours", "oauth_client_secret": "s3cret"})
        assert saved.status_code == 200
        assert "s3cret" not in saved.text + acme.pages("admin").get("/servers/crm/edit/").text
        sign_in(acme, crm, "admin")
        enable_server_tools(acme)
        expire_token("admin")
        assert not acme.mcp("admin").call("crm_search").is_error
        assert crm.refreshes == 1


def test_a_pasted_token_is_normalized_sent_and_never_shown(acme):
    make_host_operator(acme)
    with ProtectedUpstream(TOOLS) as crm:
        crm.access = crm.owners = {"tok-1": "admin"}
        admin, pages = acme.api("admin"), acme.pages("admin")
        admin.post("servers", json={"code": "crm", "address": crm.url, "member_auth": "token"}).raise_for_status()
        assert admin.put("credentials/crm", json={"token": "two\nlines"}).status_code == 422
        pages.post("/credentials/crm/connect/", {"token": "\ufeff Bearer tok-1\r\n"})
        enable_server_tools(acme)
        acme.mcp("admin").call("crm_search")
        assert crm.callers() == ["admin"]
        assert "tok-1" not in pages.get("/credentials/").text + admin.get("credentials").text
        acme.api("member").put("credentials/crm", json={"token": "wrong"}).raise_for_status()
        assert "rejected your credential" in get_text(acme.mcp("member").call("crm_search"))


def test_another_organization_s_server_cannot_be_connected(crm, globex):
    assert globex.pages("admin").post("/credentials/crm/connect/").status_code == 404
    assert globex.api("admin").put("credentials/crm", json={"token": "t"}).status_code == 404
