from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import httpx2
import time_machine
from allauth.mfa.models import Authenticator
from django.contrib.sessions.models import Session
from django.test import Client
from django.utils import timezone

from accounts.models import User
from harness.servers import find_free_port
from tests.support.people import (
    PASSWORD,
    add_second_factor,
    follow_invitation,
    generate_totp_code,
    get_organization_slugs,
    set_password,
    sign_in,
)
from tests.support.periodic_jobs import run_cleanup_jobs


def test_a_password_signs_in_whatever_the_case_and_returns_to_the_page_asked_for(acme, client):
    set_password("admin")
    form = {"login": " Admin@Example.com ", "password": PASSWORD}

    assert client.post(client.get("/members/?q=a").url, form).url == "/members/?q=a"
    for external_url in ("https://elsewhere.example/", "//["):
        assert Client().post(f"/accounts/login/?next={external_url}", form).url == "/"
        expired = Client().get("/members/", headers={"HX-Request": "true", "HX-Current-URL": external_url})
        assert expired["HX-Redirect"] == "/accounts/login/?next=/"
    client.post("/accounts/logout/")
    assert get_organization_slugs(client) == set()


def test_there_is_no_sign_up_and_an_unknown_address_looks_like_a_wrong_password(acme, client):
    set_password("admin")

    assert client.get("/accounts/signup/").status_code == 404
    for username in ("admin", "stranger", "member"):
        assert "do not match" in sign_in(username, "!").answer.text


def test_failed_attempts_are_counted_for_each_account_from_any_address(acme):
    set_password("admin")
    set_password("member")
    for number in range(5):
        sign_in("admin", "wrong", REMOTE_ADDR=f"192.0.2.{number}")

    assert "Too many failed attempts" in sign_in("admin").answer.text
    assert get_organization_slugs(sign_in("member")) == {"acme"}
    with time_machine.travel(timezone.now() + timedelta(minutes=6)):
        assert get_organization_slugs(sign_in("admin")) == {"acme"}


def test_one_address_is_throttled_whatever_it_says_that_it_forwards_for(acme):
    set_password("admin")
    with time_machine.travel(timezone.now(), tick=False):
        for number in range(10):
            sign_in(f"guess{number}", REMOTE_ADDR="192.0.2.1", HTTP_X_FORWARDED_FOR=f"198.51.100.{number}")

        assert get_organization_slugs(sign_in("admin", REMOTE_ADDR="192.0.2.1")) == set()
        assert get_organization_slugs(sign_in("admin", REMOTE_ADDR="192.0.2.2")) == {"acme"}


def test_two_processes_share_the_count_of_failed_attempts(install):
    other = find_free_port()
    install.start_web()
    install.start_web("serve", "--no-worker", port=other)

    def is_throttled(site):
        with httpx2.Client(base_url=site, trust_env=False, verify=False, timeout=60) as http:
            token = http.get("/accounts/login/").cookies["countersign_csrf"]
            form = {"login": "admin@example.com", "password": "wrong", "csrfmiddlewaretoken": token}
            return "Too many failed attempts" in http.post("/accounts/login/", data=form).text

    assert [is_throttled(site) for site in [install.url, f"http://127.0.0.1:{other}"] * 3] == [False] * 5 + [True]


def test_a_forgotten_password_is_reset_once_by_mail(acme, mailbox, client, settings):
    responses = [
        client.post("/accounts/password/reset/", {"email": f"{username}@example.com"})
        for username in ("nobody", "admin")
    ]
    assert responses[0].url == responses[1].url
    assert [mail["To"] for mail in mailbox] == ["admin@example.com"]
    assert mailbox.link().startswith(settings.URL)

    client.post(client.get(mailbox.link()).url, {"password1": PASSWORD})

    assert get_organization_slugs(sign_in("admin")) == {"acme"}
    assert "has been used" in client.get(mailbox.link(), follow=True).text


def test_a_reset_by_mail_proves_the_address(acme, globex, client, request):
    link = acme.api("admin").post("invitations", json={"email": "new@example.com"}).json()["link"]
    previous_holder = follow_invitation(link, "the admin's own choice")
    globex.apply(members=[*globex.file["members"], {"email": "new@example.com"}])
    mailbox = request.getfixturevalue("mailbox")

    client.post("/accounts/password/reset/", {"email": "new@example.com"})
    client.post(client.get(mailbox.link()).url, {"password1": PASSWORD})

    assert (get_organization_slugs(sign_in("new")), get_organization_slugs(previous_holder)) == (
        {"acme", "globex"},
        set(),
    )


def test_without_mail_the_reset_page_names_the_command(client):
    assert "countersign invite" in client.get("/accounts/password/reset/").text


def test_a_required_second_factor_is_set_up_and_then_asked_for_in_a_browser(acme, page):
    set_password("admin")
    acme.api("admin").patch("organization", json={"require_second_factor": True})

    def enter_password():
        page.goto(f"{acme.site}/members/")
        page.get_by_label("Email").fill("admin@example.com")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()

    enter_password()
    page.get_by_text("Acme requires a second factor").wait_for()
    key = page.locator("#key").inner_text()
    page.get_by_label("Authenticator code").fill(generate_totp_code(key))
    page.get_by_role("button", name="Turn on").click()
    page.get_by_role("link", name="Continue").click()
    page.get_by_role("heading", name="Members").wait_for()
    assert key not in str(list(Authenticator.objects.values()))

    page.get_by_role("button", name="Sign out").click()
    page.get_by_role("heading", name="Sign in").wait_for()
    enter_password()
    page.get_by_label("Code").fill(generate_totp_code(key))
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("heading", name="Members").wait_for()


def test_until_then_no_page_opens_and_no_form_is_taken_in_that_organization(acme, globex):
    acme.api("admin").patch("organization", json={"require_second_factor": True})
    pages = acme.pages("admin")

    for response in (
        pages.get("/"),
        pages.get("/account/"),
        pages.post("/members/invite/", {"email": "a@example.com"}),
    ):
        assert response.url.startswith("/accounts/2fa/on/")
    assert pages.get("/members/", headers={"HX-Request": "true"})["HX-Redirect"].startswith("/accounts/2fa/on/")
    assert pages.get("/o/globex/members/").status_code == 200


def test_a_recovery_code_works_once_and_guesses_are_throttled(acme):
    set_password("member")
    first, second, *_ = add_second_factor(sign_in("member"))

    def try_sign_in(*codes):
        client = sign_in("member")
        assert get_organization_slugs(client) == set()
        for code in codes:
            assert client.post("/accounts/2fa/", {"code": code} if code else {}).status_code < 500
        return bool(get_organization_slugs(client))

    assert [try_sign_in(None, first), try_sign_in(first), try_sign_in(*["000000"] * 5, second)] == [True, False, False]


def test_an_old_session_confirms_the_password_before_it_turns_the_second_factor_off(acme):
    set_password("member")
    add_second_factor(client := sign_in("member"))

    with time_machine.travel(timezone.now() + timedelta(hours=1)):
        response = client.post("/accounts/2fa/off/", follow=True)
        assert "Confirm that it is you" in response.text and Authenticator.objects.exists()
        client.post(response.redirect_chain[-1][0], {"password": PASSWORD})

    assert not Authenticator.objects.filter(user=User.objects.get(email="member@example.com")).exists()


def test_an_expired_sign_in_during_an_htmx_request_takes_the_tab_to_the_sign_in_page(acme, page):
    acme.sign_in(page, "admin", "/members/?role=reviewer")
    Session.objects.all().delete()

    page.get_by_label("Email address").fill("second")

    page.get_by_role("heading", name="Sign in").wait_for()
    assert parse_qs(urlsplit(page.url).query)["next"] == ["/o/acme/members/?role=reviewer"]
    assert page.get_by_role("navigation").count() == 0


def test_the_sweep_removes_sessions_that_have_expired(acme):
    acme.pages("member")
    with time_machine.travel(timezone.now() + timedelta(days=15)):
        admin = acme.pages("admin")
        run_cleanup_jobs()

    assert [session.pk for session in Session.objects.all()] == [admin.session.session_key]
