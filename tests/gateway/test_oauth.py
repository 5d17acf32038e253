"""The OAuth server, one request at a time."""

from datetime import timedelta

import pytest
import time_machine
from django.core.cache import cache
from django.db import connection
from django.utils import timezone
from oauth2_provider.models import Application

from accounts.models import AuditEvent, Token, User
from gateway.tasks import remove_expired_oauth_records
from harness.concurrency import run_concurrently
from tests.support.oauth import CALLBACK, OAuthClient, parse_query, register_client, send_request, send_rpc

AGENT = "/mcp/agents/helpdesk.assistant"


@pytest.fixture
def oauth_client(acme):
    return OAuthClient(acme)


def travel_forward(**duration):
    return time_machine.travel(timezone.now() + timedelta(**duration))


@pytest.mark.parametrize("path", ["/mcp", AGENT])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_discovery_starts_from_the_address_as_the_client_spelled_it(site, path, host):
    site_url = site.replace("127.0.0.1", host)
    headers = {"Host": site_url.removeprefix("http://")}
    metadata = f"/.well-known/oauth-protected-resource{path}"
    refusal = send_rpc(site + path, None, headers=headers)
    assert refusal.status_code == 401
    assert refusal.headers["WWW-Authenticate"] == f'Bearer resource_metadata="{site_url}{metadata}", scope="mcp"'
    resource = send_request("GET", site + metadata, headers=headers).json()
    assert (resource["resource"], resource["authorization_servers"]) == (site_url + path, [site])
    assert send_request("GET", f"{site}/.well-known/oauth-authorization-server").json()["issuer"] == site


@pytest.mark.parametrize(
    "redirect",
    ["cursor://anysphere.cursor-mcp/oauth/callback", "http://localhost:6274/cb", "http://127.0.0.1:33418", CALLBACK],
)
def test_a_client_returns_by_https_loopback_or_an_editors_scheme(acme, redirect):
    oauth_client = OAuthClient(acme, redirect_uris=[redirect])
    assert oauth_client.status(oauth_client.connect()) == 200


@pytest.mark.parametrize(
    ("metadata", "error", "location"),
    [
        *(
            ({"redirect_uris": [uri]}, "invalid_redirect_uri", "redirect_uris.0")
            for uri in (
                "http://client.example/cb",
                "javascript:alert(1)",
                "https://a.example/#x",
                "https://a.example@b.example/",
                "https://a.example/ http://b.example/",
                "https://a.example:port/",
                "https://[/",
            )
        ),
        ({"redirect_uris": []}, "invalid_redirect_uri", "redirect_uris"),
        ({"grant_types": ["client_credentials"]}, "invalid_client_metadata", "grant_types"),
        ({"client_name": 7}, "invalid_client_metadata", "client_name"),
        ({"token_endpoint_auth_method": "tls"}, "invalid_client_metadata", "token_endpoint_auth_method"),
        ({"client_name": "x" * 20_000}, "invalid_client_metadata", "16,384"),
    ],
)
def test_a_bad_registration_is_refused_with_its_location(site, metadata, error, location):
    response = register_client(site, **metadata)
    assert (response.status_code, response.json()["error"]) == (400, error)
    assert location in response.json()["error_description"]
    assert not Application.objects.exists()


def test_registration_is_limited_for_each_minute(site, settings):
    settings.REGISTRATIONS_A_MINUTE = 2
    with time_machine.travel(timezone.now().replace(second=0), tick=False):
        assert [register_client(site).status_code for _ in range(3)] == [201, 201, 429]
        with travel_forward(seconds=61):
            assert register_client(site).status_code == 201


def test_unused_clients_are_removed_and_connected_ones_stay(acme, oauth_client):
    OAuthClient(acme)
    tokens = oauth_client.connect()
    remove_expired_oauth_records()
    assert Application.objects.count() == 2
    for days, remaining_ids in ((2, [oauth_client.id]), (130, [])):
        cache.clear()
        with travel_forward(days=days):
            remove_expired_oauth_records()
            assert [client.client_id for client in Application.objects.all()] == remaining_ids
            assert oauth_client.refresh(tokens).is_success == bool(remaining_ids)


def test_a_client_with_a_secret_has_to_send_it(acme):
    oauth_client = OAuthClient(acme, token_endpoint_auth_method="client_secret_post")
    code = oauth_client.code()
    assert (
        oauth_client.exchange(code).status_code == oauth_client.exchange(code, client_secret="wrong").status_code == 401
    )
    assert oauth_client.exchange(code, client_secret=oauth_client.registered["client_secret"]).status_code == 200


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        ({"client_id": "nobody"}, None),
        ({"client_id": "a\nb"}, None),
        ({"redirect_uri": "https://other.example/callback"}, None),
        ({"redirect_uri": "https://client.example:99999/callback"}, None),
        ({"code_challenge": None}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge": "x" * 500}, "invalid_request"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"resource": "http://["}, "invalid_target"),
    ],
)
def test_a_bad_request_for_consent_gives_no_code_and_redirects_nowhere(acme, oauth_client, change, expected_error):
    response = acme.pages("member").post(oauth_client.consent_path(**change), {"allow": ""})
    assert response.status_code == 400
    assert parse_query(response.context["error"].error_redirect_url).get("error") == expected_error


def test_saying_no_tells_the_client_and_changes_nothing(acme, oauth_client):
    response = acme.pages("reviewer").post(oauth_client.consent_path(), {"deny": "", "agents": "helpdesk.assistant"})
    assert parse_query(response["Location"]) == {"error": "access_denied", "state": "s1", "iss": acme.site}
    assert acme.mcp("reviewer").tools() == {}


def test_a_code_works_once_with_its_own_verifier_client_and_redirect(acme, oauth_client):
    code = oauth_client.code()
    assert oauth_client.exchange(code, code_verifier="w" * 43).json()["error"] == "invalid_grant"
    assert OAuthClient(acme).exchange(code).json()["error"] == "invalid_grant"
    assert oauth_client.exchange(code, redirect_uri=CALLBACK + "2").status_code == 400
    assert oauth_client.exchange(code, resource="https://other.example/mcp").json()["error"] == "invalid_target"
    assert not Token.objects.exists()
    responses = run_concurrently(*[lambda: oauth_client.exchange(code)] * 4)
    assert sorted(response.status_code for response in responses) == [200, 400, 400, 400]
    assert Token.objects.count() == 1


@pytest.mark.parametrize("route", ["token", "revoke"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"grant_type": "password", "username": "member@example.com", "password": "x"},
        {"grant_type": "client_credentials"},
        {"grant_type": "openid", "code": "x"},
        {"grant_type": "urn:ietf:params:oauth:grant-type:device_code"},
        {"grant_type": "refresh_token"},
        {"grant_type": "refresh_token", "refresh_token": "é"},
        {"grant_type": "authorization_code", "code": "\0"},
        {"grant_type": "authorization_code", "code": "x", "client_id": ""},
        {"grant_type": "authorization_code", "code": "x", "client": "x", "headers": "x"},
    ],
)
def test_other_grants_and_broken_forms_are_refused(oauth_client, route, form):
    response = oauth_client.post(route, **form)
    assert response.status_code in (400, 401) and response.json()["error"]


def test_a_token_is_good_only_at_the_address_that_it_was_asked_for(oauth_client, settings):
    narrow, wide, unnamed = (
        oauth_client.connect(resource=item) for item in (oauth_client.site + AGENT, f"{oauth_client.site}/mcp/", None)
    )
    assert (oauth_client.status(narrow, AGENT), oauth_client.status(narrow)) == (200, 401)
    assert oauth_client.refresh(narrow, resource=f"{oauth_client.site}/mcp").json()["error"] == "invalid_target"
    assert oauth_client.status(wide, AGENT) == oauth_client.status(wide) == oauth_client.status(unnamed) == 200
    rest = send_request(
        "GET", f"{oauth_client.site}/api/v1/approvals", headers={"Authorization": f"Bearer {wide['access_token']}"}
    )
    assert rest.status_code == 401
    settings.URL = "https://elsewhere.example"
    assert oauth_client.status(wide) == oauth_client.status(unnamed) == 401


def test_an_access_token_lasts_an_hour_and_an_idle_connection_a_month(oauth_client):
    tokens = oauth_client.connect(scope="offline_access anything")
    with travel_forward(minutes=61):
        refusal = send_rpc(f"{oauth_client.site}/mcp", tokens["access_token"])
        assert refusal.status_code == 401 and 'error="invalid_token"' in refusal.headers["WWW-Authenticate"]
        tokens = oauth_client.refresh(tokens, scope="offline_access").json()
        assert (oauth_client.status(tokens), tokens["scope"]) == (200, "mcp")
    with travel_forward(days=31):
        assert oauth_client.refresh(tokens).json()["error"] == "invalid_grant"


def test_refreshing_together_has_one_winner_and_a_later_reuse_ends_the_connection(oauth_client):
    first = oauth_client.connect()
    responses = run_concurrently(*[lambda: oauth_client.refresh(first)] * 4)
    assert sorted(response.status_code for response in responses) == [200, 400, 400, 400]
    second = next(response.json() for response in responses if response.is_success)
    assert (oauth_client.status(first), oauth_client.status(second)) == (401, 200)
    with travel_forward(minutes=1):
        assert oauth_client.refresh(first).status_code == 400
        assert (oauth_client.status(second), oauth_client.refresh(second).status_code) == (401, 400)
    assert AuditEvent.objects.filter(action="connection.refresh_token_reused").count() == 1


@pytest.mark.parametrize("token_type", ["access_token", "refresh_token"])
def test_a_client_can_sign_itself_out_and_no_other(acme, oauth_client, token_type):
    tokens = oauth_client.connect()
    assert OAuthClient(acme).post("revoke", token=tokens[token_type]).status_code == oauth_client.status(tokens) == 200
    assert oauth_client.post("revoke", token=tokens[token_type]).status_code == 200
    assert (oauth_client.status(tokens), oauth_client.refresh(tokens).status_code) == (401, 400)


def test_leaving_the_organization_stops_codes_tokens_and_refreshes(acme, oauth_client):
    tokens, code = oauth_client.connect(), oauth_client.code()
    acme.apply(members=[item for item in acme.file["members"] if item["email"] != "member@example.com"])
    assert (
        oauth_client.status(tokens),
        oauth_client.refresh(tokens).status_code,
        oauth_client.exchange(code).status_code,
    ) == (401, 400, 400)


def test_a_lapsed_sign_in_at_the_identity_provider_stops_tokens_and_refreshes(oauth_client, settings):
    tokens = oauth_client.connect()
    settings.OIDC_ISSUER = "https://id.example"
    User.objects.update(provider_signed_in_at=timezone.now())
    assert oauth_client.status(tokens) == 200
    User.objects.update(provider_signed_in_at=timezone.now() - settings.OIDC_MAX_AGE)
    assert (oauth_client.status(tokens), oauth_client.refresh(tokens).status_code) == (401, 400)


def test_consent_waits_for_a_required_second_factor(acme, oauth_client):
    org = acme.row
    with org.change_atomically():
        org.require_second_factor = True
        org.save()
    response = acme.pages("member").post(oauth_client.consent_path(), {"allow": ""})
    assert response.status_code == 302 and not response["Location"].startswith(CALLBACK)


def test_no_secret_is_stored(acme):
    oauth_client = OAuthClient(acme, token_endpoint_auth_method="client_secret_post")
    secret = oauth_client.registered["client_secret"]
    tokens = oauth_client.exchange(oauth_client.code(), client_secret=secret).json()
    with connection.cursor() as cursor:
        rows = [
            cursor.execute(f'SELECT * FROM "{table}"').fetchall() for table in connection.introspection.table_names()
        ]
    assert oauth_client.id in str(rows)
    assert not [item for item in (secret, tokens["access_token"], tokens["refresh_token"]) if item in str(rows)]
