"""The SDK's own OAuth client, which is given only the address, with Chromium as the user."""

import asyncio
import datetime
import ipaddress
import json
import ssl
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from oauth2_provider.models import Application

from accounts.models import Token
from core.event_loop import get_event_loop
from core.http_client import _get_ssl_context
from tests.support.oauth import OAuthClient, parse_query

PASSWORD = "a long pass phrase"
CLIENT_DOCUMENTS = {
    "Claude": {
        "grant_types": ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:jwt-bearer"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    },
    "ChatGPT": {
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
        "token_endpoint_auth_signing_alg": "RS256",
        "jwks_uri": "https://client.example/jwks.json",
    },
}


class ClientSite(BaseHTTPRequestHandler):
    """The client's own web server: its metadata document, and the page that its user returns to."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Location", "/moved.json")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.document).encode())

    def log_message(self, *args):
        pass


@contextmanager
def serve_client_site(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), ClientSite) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.paths, server.document, server.status = [], {}, 200
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A certificate for loopback, which this process then trusts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=client"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = builder.add_extension(loopback, False).sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    path = tmp_path_factory.mktemp("tls") / "client.pem"
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    path.write_bytes(pem + key.private_bytes(*formats))
    _get_ssl_context().load_verify_locations(cadata=pem.decode())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@pytest.fixture
def callback():
    with serve_client_site() as server:
        yield f"{server.url}/callback"


@pytest.fixture
def publisher(tls, callback, settings):
    with serve_client_site(tls) as server:
        server.client_id = f"{server.url}/client.json"
        server.document = {"client_id": server.client_id, "client_name": "Desk", "redirect_uris": [callback]}
        settings.PRIVATE_CLIENTS = [server.client_id]
        yield server


class SdkOAuthClient:
    """The SDK's OAuth client. `authorization_url` resolves to the URL that it would open in a browser."""

    def __init__(self, address, callback, client_id=None):
        self.address, self.tokens, self.info = address, None, None
        self.authorization_url, self.callback_url = Future(), Future()
        metadata = OAuthClientMetadata(client_name="Desk", redirect_uris=[callback])
        self.auth = OAuthClientProvider(
            address, metadata, self, self.record_authorization_url, self.wait_for_callback, client_id
        )

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.info

    async def set_client_info(self, info):
        self.info = info

    async def record_authorization_url(self, url):
        self.authorization_url.set_result(url)

    async def wait_for_callback(self):
        return AuthorizationCodeResult(**parse_query(await asyncio.wrap_future(self.callback_url)))

    def start_session(self):
        async def run_session():
            async with (
                httpx2.AsyncClient(auth=self.auth, trust_env=False, timeout=60) as http,
                Client(streamable_http_client(self.address, http_client=http)) as client,
            ):
                names = {tool.name for tool in (await client.list_tools()).tools}
                return names, (await client.call_tool("helpdesk_get_ticket", {"ticket_id": 1})).structured_content

        return asyncio.run_coroutine_threadsafe(run_session(), get_event_loop())


@pytest.mark.parametrize("client_name", [None, *CLIENT_DOCUMENTS])
def test_a_client_registers_signs_in_calls_refreshes_and_is_revoked(acme, page, callback, publisher, client_name):
    user = acme.member("reviewer").user
    user.set_password(PASSWORD)
    user.save()
    publisher.document |= {"client_name": client_name, **CLIENT_DOCUMENTS[client_name]} if client_name else {}
    sdk_client, name = (
        SdkOAuthClient(f"{acme.site}/mcp", callback, client_name and publisher.client_id),
        client_name or "Desk",
    )

    future = sdk_client.start_session()
    page.goto(sdk_client.authorization_url.result(20))
    page.get_by_label("Email").fill(user.email)
    page.locator("[type=password]").fill(PASSWORD)
    page.keyboard.press("Enter")
    page.get_by_role("heading", name=f"Connect {name} to Acme?").wait_for()
    assert ("Published by 127.0.0.1" if client_name else "nobody has checked it") in page.inner_text("main")
    assert "127.0.0.1, a program on this computer" in page.inner_text("main")
    page.locator("[value='helpdesk.assistant']").check()
    page.get_by_role("button", name="Connect and return").click()
    page.wait_for_url(f"{callback}?*")
    sdk_client.callback_url.set_result(page.url)
    names, ticket = future.result(60)
    assert "helpdesk_get_ticket" in names and ticket["subject"] == "Late parcel"
    assert Application.objects.get().registration_source == ("cimd" if client_name else "dcr")

    first, sdk_client.auth.context.token_expiry_time = sdk_client.tokens, 1
    assert sdk_client.start_session().result(60) == (names, ticket)
    assert sdk_client.tokens.refresh_token != first.refresh_token

    page.goto(f"{acme.site}/connect/")
    assert "Last used" in page.locator("li", has_text="Signed in from 127.0.0.1").inner_text()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name=f"Revoke {name}").click()
    page.get_by_text("is disconnected").wait_for()
    sdk_client.authorization_url, sdk_client.callback_url = Future(), Future()
    future = sdk_client.start_session()
    assert sdk_client.authorization_url.result(20).startswith(f"{acme.site}/oauth/authorize?")
    assert not future.done()
    future.cancel()


@pytest.mark.parametrize(
    ("redirect_uris", "requested_uri"),
    [
        (["https://claude.ai/api/mcp/auth_callback"], None),
        (["https://chatgpt.com/connector_platform_oauth_redirect"], None),
        (["http://localhost/callback", "http://127.0.0.1/callback"], "http://localhost:51004/callback"),
        (["http://127.0.0.1:33418/", "https://vscode.dev/redirect"], "http://127.0.0.1:51004/"),
        (["http://localhost:8787/callback", "https://www.cursor.com/agents/mcp/oauth/callback"], None),
    ],
    ids=["Claude", "ChatGPT", "Claude Code", "VS Code", "Cursor"],
)
def test_the_redirect_addresses_of_well_known_clients_get_a_code(acme, publisher, redirect_uris, requested_uri):
    """The redirect is read, and not followed."""
    publisher.document["redirect_uris"] = redirect_uris
    oauth_client = OAuthClient(acme)
    oauth_client.id, oauth_client.callback = publisher.client_id, requested_uri or redirect_uris[0]
    assert acme.pages("member").get(oauth_client.consent_path()).status_code == 200
    assert oauth_client.status(oauth_client.connect()) == 200


def test_the_member_picks_the_organization(acme, globex, page, callback):
    oauth_client = OAuthClient(acme, redirect_uris=[callback], client_name="<b>Desk</b>\u202e")
    acme.sign_in(page, "member", oauth_client.consent_path())
    page.get_by_role("link", name="Use Globex instead").click()
    page.get_by_role("heading", name="Connect <b>Desk</b> to Globex?", exact=True).wait_for()
    page.get_by_role("button", name="Connect and return").click()
    page.wait_for_url(f"{callback}?*")
    assert oauth_client.exchange(parse_query(page.url)["code"]).status_code == 200
    assert Token.objects.get().member == globex.member("member")


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"client_id": "https://client.example/other.json"}, 200),
        ({"redirect_uris": ["http://client.example/callback"]}, 200),
        ({"token_endpoint_auth_method": "private_key_jwt"}, 200),
        ({"padding": "x" * 20_000}, 200),
        ({}, 302),
    ],
)
def test_a_document_that_is_wrong_too_large_or_moved_registers_nothing(acme, publisher, callback, change, status):
    publisher.document, publisher.status = publisher.document | change, status
    path = OAuthClient(acme).consent_path(client_id=publisher.client_id, redirect_uri=callback)
    assert acme.pages("member").get(path).status_code == 400
    assert publisher.paths == ["/client.json"]
    assert not Application.objects.filter(client_id=publisher.client_id).exists()


def test_a_document_is_not_fetched_for_a_stranger_or_from_a_private_address(acme, publisher, callback, settings):
    oauth_client = OAuthClient(acme, redirect_uris=[callback])
    oauth_client.id = publisher.client_id
    assert oauth_client.exchange("code").status_code == 401
    settings.PRIVATE_CLIENTS = []
    assert acme.pages("member").get(oauth_client.consent_path()).status_code == 400
    assert publisher.paths == []
