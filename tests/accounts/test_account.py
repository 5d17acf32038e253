from datetime import timedelta

import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts.models import Token
from catalog.actions.grants import opt_in
from catalog.models import Agent
from harness.clients import create_rest_client
from tests.support.people import PASSWORD, get_organization_slugs, set_password, sign_in


def post_token(api, **fields):
    return api.post("tokens", json={"label": "Script", "scope": "api", **fields})


def test_the_page_shows_narrowed_agents_and_when_each_token_was_last_used(acme):
    member = acme.member("member")
    opt_in(member, Agent.objects.get(code="helpdesk.assistant"), ["helpdesk.list_tickets"], by=member)
    client = acme.mcp("member")
    before = acme.pages("member").get("/account/").text
    assert "Narrowed to helpdesk.list_tickets" in before and "Never used" in before

    client.tools()

    assert "Last used" in acme.pages("member").get("/account/").text


def test_use_is_written_once_a_minute(acme, client):
    headers, start = {"Authorization": f"Bearer {acme.token('member', 'api')}"}, timezone.now()

    def count_updates(seconds):
        with time_machine.travel(start + timedelta(seconds=seconds)), CaptureQueriesContext(connection) as captured:
            assert client.get("/api/v1/me", headers=headers).status_code == 200
        return sum(query["sql"].startswith("UPDATE") for query in captured)

    assert [count_updates(seconds) for seconds in (0, 1, 30, 100, 101)] == [1, 0, 0, 1, 0]


def test_a_token_expires_and_cannot_outlive_itself_through_another(acme):
    short_lived_client = create_rest_client(acme.site, post_token(acme.api("member"), days=1).json()["secret"])
    child_client = create_rest_client(acme.site, post_token(short_lived_client, days=300).json()["secret"])
    assert child_client.get("me").status_code == 200

    with time_machine.travel(timezone.now() + timedelta(days=1, minutes=1)):
        assert (short_lived_client.get("me").status_code, child_client.get("me").status_code) == (401, 401)


def test_nobody_issues_a_token_for_another_person_and_only_an_admin_for_a_service_account(acme):
    assert post_token(acme.api("admin"), member="reviewer@example.com").status_code == 403
    assert post_token(acme.api("member"), member="briefings").status_code == 403
    assert post_token(acme.api("admin"), member="briefings").json()["token"]["member"] == "briefings"

    acme.pages("admin").post(acme.member("reviewer").get_absolute_url(), {"label": "x", "scope": "api", "days": 0})
    assert not Token.objects.filter(member=acme.member("reviewer")).exists()


def test_a_member_sees_and_revokes_only_their_own_tokens(acme):
    other = post_token(acme.api("reviewer")).json()["token"]["id"]
    api = acme.api("member")

    (own_token,) = api.get("tokens").json()["items"]
    assert api.delete(f"tokens/{other}").status_code == 404
    assert api.delete(f"tokens/{own_token['id']}").status_code == 204
    assert api.get("me").status_code == 401


def test_changing_the_password_signs_out_everywhere_else(acme):
    set_password("member")
    current_client, other_client, new_password = sign_in("member"), sign_in("member"), "an even longer passphrase"

    current_client.post(
        "/o/acme/accounts/password/", {"oldpassword": PASSWORD, "password1": new_password, "password2": new_password}
    )

    assert [
        bool(get_organization_slugs(client))
        for client in (current_client, other_client, sign_in("member", new_password))
    ] == [
        True,
        False,
        True,
    ]
