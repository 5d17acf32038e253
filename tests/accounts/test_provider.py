"""Signing in against a real OpenID Connect provider on loopback."""

from datetime import timedelta

import httpx2
import oidc_provider_mock
import pytest
import time_machine
from django.test import Client
from django.utils import timezone
from ruamel.yaml import YAML

from accounts.models import Member, User
from console.settings.sign_in import parse_groups
from harness.clients import create_rest_client
from harness.servers import find_free_port
from tests.support.people import add_second_factor, follow_invitation, get_organization_slugs, set_password, sign_in


class Provider:
    def __init__(self, url):
        self.url, self.http = url, httpx2.Client(trust_env=False, verify=False, timeout=60)

    def register_user(self, username, groups=(), subject=None, **claims):
        claims = {"email": f"{username}@example.com", "email_verified": True, **claims}
        if groups is not None:
            claims["groups"] = list(groups)
        self.http.put(f"{self.url}/users/{subject or username}", json=claims).raise_for_status()

    def sign_in(self, username, groups=(), subject=None, client=None, query="", **claims):
        self.register_user(username, groups, subject, **claims)
        client = client or Client()
        authorize = client.get(f"/accounts/oidc/company/login/{query}").url
        callback = self.http.post(authorize, data={"sub": subject or username}).headers["Location"]
        client.answer = client.get(callback, follow=True)
        return client


@pytest.fixture(scope="module")
def provider_url():
    with pytest.MonkeyPatch.context() as patch, oidc_provider_mock.run_server_in_thread() as server:
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        yield f"http://localhost:{server.server_port}"


@pytest.fixture
def provider(provider_url, settings):
    app = {
        "provider_id": "company",
        "client_id": "countersign",
        "secret": "s",
        "settings": {"server_url": provider_url},
    }
    settings.OIDC_ISSUER, settings.SOCIALACCOUNT_PROVIDERS = provider_url, {"openid_connect": {"APPS": [app]}}
    settings.OIDC_GROUPS = parse_groups("leads=acme:reviewer; desk=acme:support@helpdesk; it=acme:admin; x=gone:user")
    return Provider(provider_url)


def get_roles(acme, username):
    return {(role.name, role.server) for role in acme.member(username).active_roles}


def test_an_install_set_up_by_its_environment_signs_someone_in_with_chromium(install, provider_url, page):
    install.env |= {
        "COUNTERSIGN_OIDC_ISSUER": provider_url,
        "COUNTERSIGN_OIDC_CLIENT_ID": "countersign",
        "COUNTERSIGN_OIDC_CLIENT_SECRET": "secret",
        "COUNTERSIGN_OIDC_NAME": "Acme ID",
        "COUNTERSIGN_OIDC_GROUPS": "IT staff=acme:admin",
    }
    install.apply({"org": "acme"})
    install.start_web()
    Provider(provider_url).register_user("dana", ["IT staff"])

    page.goto(f"{install.url}/members/")
    page.get_by_role("link", name="Continue with Acme ID").click()
    assert "code_challenge=" in page.url
    page.get_by_placeholder("sub").fill("dana")
    page.get_by_role("button", name="Authorize").click()

    assert "admin" in page.get_by_role("row", name="dana@example.com").inner_text()


def test_groups_give_and_take_roles_and_leave_those_that_an_admin_gave(acme, provider):
    provider.sign_in("new", ["leads", "desk", "unmapped", "x"])
    assert get_roles(acme, "new") == {("reviewer", ""), ("support", "helpdesk")}
    acme.api("admin").put("members/new@example.com/roles/auditor")

    provider.sign_in("new", ["desk"])

    assert get_roles(acme, "new") == {("auditor", ""), ("support", "helpdesk")}


def test_someone_whom_only_a_group_let_in_goes_and_comes_back_with_it(acme, provider):
    provider.sign_in("new", ["leads"])
    api = acme.api("new")

    assert get_organization_slugs(provider.sign_in("new", [])) == set()
    assert get_organization_slugs(provider.sign_in("new", ["leads"])) == {"acme"}
    assert api.get("me").status_code == 401


def test_someone_who_goes_with_their_last_group_loses_their_held_calls(acme, provider):
    provider.sign_in("new", ["desk"])
    acme.api("new").put("agents/helpdesk.assistant/opt-in", json={}).raise_for_status()
    call_id = acme.mcp("new").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")

    provider.sign_in("new", [])

    assert acme.api("admin").get(f"calls/{call_id}").json()["state"] == "cancelled"


def test_an_export_does_not_turn_what_a_group_gave_into_something_that_stays(acme, provider):
    provider.sign_in("member", ["it"])
    provider.sign_in("new", ["leads"])

    exported = YAML(typ="safe").load(acme.api("admin").get("export").json()["file"])

    roles_by_email = {entry["email"]: entry.get("roles") for entry in exported["members"]}
    assert "new@example.com" not in roles_by_email and roles_by_email["member@example.com"] is None


def test_a_group_does_not_undo_a_suspension_or_demote_the_last_admin(acme, provider):
    provider.sign_in("new", ["leads"])
    provider.sign_in("boss", ["it"])
    acme.api("boss").post("members/new@example.com/suspend")
    acme.api("boss").delete("members/admin@example.com")

    assert get_organization_slugs(provider.sign_in("new", ["leads"])) == set()
    provider.sign_in("boss", [])
    assert acme.api("boss").get("members").status_code == 200


def test_a_file_can_list_someone_whom_a_group_let_in(acme, provider):
    provider.sign_in("new", ["leads"])

    acme.apply(members=[*acme.file["members"], {"email": "new@example.com", "roles": ["reviewer", "auditor"]}])

    assert get_roles(acme, "new") == {("reviewer", ""), ("auditor", "")}


def test_having_an_account_at_the_provider_is_not_enough(acme, provider):
    assert "Ask an admin to invite you" in provider.sign_in("stranger", ["unmapped"]).answer.text
    assert not User.objects.filter(email="stranger@example.com").exists()


def test_an_address_counts_only_if_verified_and_for_one_account_at_the_provider(acme, provider):
    assert "has not verified" in provider.sign_in("admin", subject="mallory", email_verified=False).answer.text
    assert get_organization_slugs(provider.sign_in("admin", email="Admin@Example.com")) == {"acme"}
    assert "belongs to another account" in provider.sign_in("admin", subject="successor").answer.text


def test_someone_invited_joins_through_the_provider_without_a_password(acme, provider):
    link = acme.api("admin").post("invitations", json={"email": "new@example.com"}).json()["link"]

    client = provider.sign_in("new")
    client.post(link, {"accept": ""})

    assert get_organization_slugs(client) == {"acme"}


def test_the_provider_takes_an_account_back_from_an_admin_who_claimed_it(acme, globex, provider):
    previous_holder = follow_invitation(
        globex.api("admin").post("invitations", json={"email": "new@example.com"}).json()["link"]
    )

    assert get_organization_slugs(provider.sign_in("new", ["it"])) == {"acme", "globex"}
    assert get_organization_slugs(previous_holder) == get_organization_slugs(sign_in("new")) == set()


def test_a_leavers_tokens_and_session_stop_after_the_longest_time(acme, provider, mailbox):
    pages, api, mcp = provider.sign_in("member"), acme.api("member"), acme.mcp("member")
    assert mcp.tools()

    with time_machine.travel(timezone.now() + timedelta(days=6)):
        assert api.get("me").status_code == 200
    with time_machine.travel(timezone.now() + timedelta(days=7, minutes=1)):
        assert (api.get("me").status_code, get_organization_slugs(pages)) == (401, set())
        assert create_rest_client(acme.site, mcp.token).post(mcp.url, json={}).status_code == 401
        assert acme.api("briefings").get("me").status_code == 200

        Client().post("/accounts/password/reset/", {"email": "member@example.com"})
        assert mailbox == []
        set_password("member")
        assert "This account has no password" in sign_in("member").answer.text

        provider.sign_in("member")
        assert api.get("me").status_code == 200


def test_the_hosts_operator_keeps_their_password(acme, provider):
    set_password("admin")
    User.objects.filter(email="admin@example.com").update(is_superuser=True)

    assert get_organization_slugs(provider.sign_in("admin")) == get_organization_slugs(sign_in("admin")) == {"acme"}


def test_a_second_factor_is_asked_for_after_the_provider_too_and_the_way_back_is_kept(acme, provider):
    pages = provider.sign_in("member")
    with time_machine.travel(timezone.now() + timedelta(hours=1)):
        recovery = add_second_factor(pages)[0]

    client = provider.sign_in("member", query="?next=/account/%3Fa%3D1%26b%3D2")

    assert get_organization_slugs(client) == set()
    assert client.post("/accounts/2fa/", {"code": recovery}).url == "/account/?a=1&b=2"


def test_a_link_cannot_tie_the_providers_account_to_whoever_is_signed_in(acme, provider):
    client = provider.sign_in("member", client=acme.pages("admin"), query="?process=connect")

    assert client.get("/account/").wsgi_request.member == Member.objects.get(name="member@example.com")


def test_a_provider_that_is_down_or_a_forged_callback_ends_on_the_sign_in_page(provider, client, settings):
    assert "cancelled or failed" in client.get("/accounts/oidc/company/login/callback/?code=1", follow=True).text

    app = settings.SOCIALACCOUNT_PROVIDERS["openid_connect"]["APPS"][0]
    app["settings"]["server_url"] = f"http://127.0.0.1:{find_free_port()}"
    assert "cancelled or failed" in client.get("/accounts/oidc/company/login/", follow=True).text


@pytest.mark.unit
def test_the_group_setting_takes_directory_names_and_names_a_bad_entry():
    assert parse_groups(" CN=Desk,OU=Staff = Acme:Support@helpdesk ;") == [
        ("CN=Desk,OU=Staff", "acme", "support", "helpdesk")
    ]
    with pytest.raises(SystemExit, match="'it=admin'"):
        parse_groups("leads=acme:reviewer;it=admin")


@pytest.mark.parametrize("overage", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}])
def test_a_sign_in_with_an_omitted_group_list_is_refused_and_changes_nothing(acme, provider, overage):
    provider.sign_in("new", ["desk"])
    acme.api("new").put("agents/helpdesk.assistant/opt-in", json={}).raise_for_status()
    call_id = acme.mcp("new").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    signed_in_at = acme.member("new").user.provider_signed_in_at

    client = provider.sign_in("new", None, **overage)

    assert (acme.member("new").active, get_roles(acme, "new")) == (True, {("support", "helpdesk")})
    assert acme.api("new").get(f"calls/{call_id}").json()["state"] == "held"
    assert acme.member("new").user.provider_signed_in_at == signed_in_at
    assert get_organization_slugs(client) == set() and "too many groups" in client.answer.text


def test_an_omitted_group_list_is_ignored_when_no_group_is_mapped(acme, provider, settings):
    settings.OIDC_GROUPS = []

    assert get_organization_slugs(provider.sign_in("member", None, _claim_names={"groups": "src1"})) == {"acme"}


def test_rejoining_a_group_restores_no_advance_approval(acme, provider):
    provider.sign_in("member", ["leads"])
    body = {"member": "support@example.com", "tool": "helpdesk.reply_to_ticket", "hours": 1}
    acme.api("member").post("advance-approvals", json=body).raise_for_status()

    provider.sign_in("member", [])
    provider.sign_in("member", ["leads"])

    assert [advance["in_force"] for advance in acme.api("admin").get("advance-approvals").json()["items"]] == [False]
