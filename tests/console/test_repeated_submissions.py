"""A form that is submitted again has no second effect, and gets the response to its first submission."""

import re
from copy import deepcopy
from datetime import timedelta
from functools import partial
from threading import Event
from urllib.parse import urlsplit

import httpx2
import pytest
from django.db import connection
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from accounts.actions import invitations
from accounts.models import Invitation, Member, Token
from approvals.models import AdvanceApproval
from harness.concurrency import run_concurrently, wait_until
from runs.engine import advance_run
from runs.models import Run
from tests.schedules.test_scheduler import BRIEFING
from tests.support.html_forms import open_form
from tests.support.people import (
    PASSWORD,
    mailbox,  # noqa: F401
)
from tests.support.periodic_jobs import run_cleanup_jobs

TOKEN_LABEL = "Laptop"


def open_token_form(client):
    return open_form(client, reverse("connect"), "Make a token").fill(label=TOKEN_LABEL)


def count_tokens():
    return Token.objects.filter(label=TOKEN_LABEL).count()


def get_secret(response):
    return re.search(r"cs_mcp_[\w-]{30,}", response.text)[0]


def double_click(page, label):
    """Click twice 150 ms apart, so that the second click cancels the request of the first."""
    button = page.get_by_role("button", name=label).first
    button.click(trial=True)
    button.evaluate(
        """button => {
            document.body.dataset.submitted = "";
            button.click();
            setTimeout(() => button.click(), 150);
        }"""
    )
    page.locator("body:not([data-submitted]) h1").wait_for()


def make_token(page):
    page.get_by_label("Client's name").evaluate("input => input.closest('details').open = true")
    page.get_by_label("Client's name").fill(TOKEN_LABEL)
    double_click(page, "Make a token")


def test_double_click_on_run_now_starts_one_run(acme, slow_page):
    acme.apply(standing_agents=[BRIEFING])
    acme.sign_in(slow_page, "operator", reverse("standing_agent", args=["briefing"]))

    double_click(slow_page, "Run now")

    (run,) = Run.objects.filter(dry=False)
    assert str(run.pk) in slow_page.url


def test_run_now_is_not_repeated_after_its_run_has_finished(acme):
    acme.apply(standing_agents=[BRIEFING])
    client = acme.pages("operator")
    form = open_form(client, reverse("standing_agent", args=["briefing"]), "Run now")
    form.submit(client)
    advance_run(Run.objects.get(dry=False).pk)

    form.submit(client)

    assert Run.objects.filter(dry=False).count() == 1


def test_double_click_on_approve_ahead_creates_one_approval(acme, slow_page):
    acme.sign_in(slow_page, "reviewer", reverse("advance_approvals"))
    slow_page.locator("main [name=member]").fill("support@example.com")
    slow_page.locator("main [name=tool]").fill("helpdesk.reply_to_ticket")

    double_click(slow_page, "Let these calls run")

    assert AdvanceApproval.objects.count() == 1


def test_double_click_on_invite_and_on_join_admits_the_member(acme, slow_page, mailbox):  # noqa: F811
    acme.sign_in(slow_page, "admin", reverse("invite"))
    slow_page.locator("main [name=email]").fill("new@example.com")

    double_click(slow_page, "Mail the invitation")

    assert (len(mailbox), Invitation.objects.count()) == (1, 1)
    slow_page.goto("about:blank")
    slow_page.context.clear_cookies()
    slow_page.goto(acme.site + urlsplit(mailbox.link()).path)
    slow_page.get_by_label("Choose a password").fill(PASSWORD)

    double_click(slow_page, "Join")

    assert slow_page.locator("h1").inner_text() == "Overview"


def test_reload_shows_the_same_token_and_back_allows_another(acme, slow_page):
    acme.sign_in(slow_page, "member", reverse("connect"))
    make_token(slow_page)
    shown = slow_page.locator("#secret").inner_text()

    slow_page.reload()

    assert (count_tokens(), slow_page.locator("#secret").inner_text()) == (1, shown)
    slow_page.go_back()
    make_token(slow_page)
    assert count_tokens() == 2


def test_page_restored_from_the_back_forward_cache_is_a_new_submission(acme, page):
    acme.sign_in(page, "member", reverse("connect"))

    page.get_by_label("Client's name").evaluate(
        """async (input, label) => {
            input.value = label;
            const submit = () => fetch(input.form.action, { method: "POST", body: new FormData(input.form) });
            await submit();
            // Playwright disables that cache, so send the event of a restored page.
            dispatchEvent(new PageTransitionEvent("pageshow", { persisted: true }));
            await submit();
            await submit();
        }""",
        TOKEN_LABEL,
    )

    assert count_tokens() == 2


@pytest.mark.both_databases
def test_concurrent_submissions_have_one_effect_and_one_response(acme):
    client = acme.pages("member")
    form, clients = open_token_form(client), [Client() for _ in range(4)]
    for other in clients:
        other.cookies = deepcopy(client.cookies)

    responses = run_concurrently(*(partial(form.submit, other) for other in clients))

    assert (count_tokens(), len({get_secret(response) for response in responses})) == (1, 1)


def test_submission_completes_after_the_browser_cancels_its_request(acme, monkeypatch):
    link = acme.api("admin").post("invitations", json={"email": "new@example.com"}).json()["link"]
    client, disconnected, accept = Client(), Event(), invitations.accept_invitation
    form = open_form(client, urlsplit(link).path, "Join").fill(password=PASSWORD)
    monkeypatch.setattr(
        invitations, "accept_invitation", lambda *args, **kwargs: disconnected.wait(30) and accept(*args, **kwargs)
    )
    cookies = {name: cookie.value for name, cookie in client.cookies.items()}

    with httpx2.Client(base_url=acme.site, cookies=cookies, follow_redirects=True, trust_env=False) as http:
        with pytest.raises(httpx2.ReadTimeout):
            http.post(urlsplit(link).path, data=form.values, timeout=httpx2.Timeout(30, read=0.3))
        http.get("/healthz")  # the server has handled the disconnect once it answers a later request
        disconnected.set()
        wait_until(Member.objects.filter(name="new@example.com").exists)
        response = http.post(urlsplit(link).path, data=form.values, timeout=30)

    assert (response.status_code, "<h1>Overview" in response.text) == (200, True)


def test_join_is_replayed_after_it_rotated_the_cookies(acme):
    link = acme.api("admin").post("invitations", json={"email": "new@example.com"}).json()["link"]
    client = Client(enforce_csrf_checks=True)
    form = open_form(client, urlsplit(link).path, "Join").fill(password=PASSWORD)

    first, second = form.submit(client), form.submit(client)

    assert (second.status_code, second.get("Location")) == (302, first["Location"])


def test_other_values_or_a_new_rendering_are_new_submissions(acme):
    client = acme.pages("member")
    form = open_token_form(client)

    form.fill(label="").submit(client)
    form.submit(client)
    form.fill(label="Desktop").submit(client)
    open_token_form(client).submit(client)

    assert sorted(Token.objects.values_list("label", flat=True)) == ["Desktop", TOKEN_LABEL, TOKEN_LABEL]


def test_forbidden_submission_can_be_retried(acme):
    client, admin, role = acme.pages("support"), acme.api("admin"), "members/support@example.com/roles/admin"
    admin.put(role).raise_for_status()
    form = open_form(client, reverse("stop"), "Stop")
    admin.delete(role).raise_for_status()
    assert form.submit(client).status_code == 403
    admin.put(role).raise_for_status()

    form.submit(client)

    assert acme.row.writes_stopped


def test_response_is_not_replayed_after_sign_out(acme):
    client = acme.pages("member")
    form = open_token_form(client)
    secret = get_secret(form.submit(client))
    open_form(client, reverse("connect"), "Sign out").submit(client, follow=True)

    response = form.submit(client)

    assert (response.status_code, secret in response.text, count_tokens()) == (409, False, 1)


def test_stored_response_is_encrypted_and_erased_but_the_submission_is_remembered(acme, monkeypatch):
    def read_rows():
        with connection.cursor() as cursor:
            cursor.execute("SELECT response FROM console_submission")
            return [response for (response,) in cursor.fetchall()]

    client, now = acme.pages("member"), timezone.now()
    form = open_token_form(client)
    secret = get_secret(form.submit(client))
    (stored,) = read_rows()
    assert stored and secret not in stored

    monkeypatch.setattr(timezone, "now", lambda: now + timedelta(minutes=10))
    run_cleanup_jobs()
    response = form.submit(client)

    assert (read_rows(), response.status_code, secret in response.text, count_tokens()) == ([""], 409, False, 1)
    monkeypatch.setattr(timezone, "now", lambda: now + timedelta(days=15))
    run_cleanup_jobs()
    assert read_rows() == []


def test_ending_one_of_two_advance_approvals_says_that_the_other_is_in_force(acme):
    body, client = {"member": "support@example.com", "tool": "helpdesk.reply_to_ticket"}, acme.pages("reviewer")
    for hours in (1, 2):
        acme.api("reviewer").post("advance-approvals", json=body | {"hours": hours}).raise_for_status()

    pages = [open_form(client, reverse("advance_approvals"), "End now").submit(client, follow=True) for _ in range(2)]

    assert ["wait in the queue again" in page.text for page in pages] == [False, True]
