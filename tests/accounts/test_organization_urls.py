"""A page acts on the organization in its URL, whichever organization another tab has opened."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
from django.test import Client
from playwright.sync_api import expect

from accounts.models import Invitation
from calls.models import Call
from schedules.models import Finding
from tests.support.people import set_password, sign_in


def hold_reply(org, body):
    return org.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body=body)


def create_browser_client(org, username):
    """Return a signed-in client that sends each path unchanged, unlike `Org.pages`."""
    client = Client()
    client.force_login(org.member(username).user)
    return client


def open_menu(page):
    if (menu_button := page.get_by_role("button", name="Menu")).is_visible():
        menu_button.click()


def open_globex_in_second_tab(page):
    second_tab = page.context.new_page()
    second_tab.goto(page.url)
    open_menu(second_tab)
    with second_tab.expect_navigation():
        second_tab.get_by_role("combobox", name="Organization").select_option("globex")
    second_tab.close()


def test_the_queue_keeps_its_organization_when_another_tab_switches(acme, globex, slow_page):
    acme_call_id, globex_call_id = hold_reply(acme, "From Acme"), hold_reply(globex, "From Globex")
    acme.sign_in(slow_page, "reviewer", "/approvals/")

    open_globex_in_second_tab(slow_page)
    hold_reply(acme, "Arrived later")

    expect(slow_page.locator(".queued")).to_contain_text(["From Acme", "Arrived later"], timeout=15_000)
    slow_page.get_by_role("button", name="Approve and run").first.click()
    slow_page.locator('.queued[data-state="approved"]').wait_for()
    assert [Call.objects.get(pk=pk).state for pk in (acme_call_id, globex_call_id)] == ["approved", "held"]


def test_an_export_keeps_its_organization_when_another_tab_switches(acme, globex, slow_page):
    acme_call_id, globex_call_id = hold_reply(acme, "From Acme"), hold_reply(globex, "From Globex")
    acme.sign_in(slow_page, "auditor", "/calls/")
    export_url = slow_page.locator('a[href*="calls.csv"]').evaluate("link => link.href")

    open_globex_in_second_tab(slow_page)

    exported = slow_page.request.get(export_url).text()
    assert (str(acme_call_id) in exported, str(globex_call_id) in exported) == (True, False)


def test_sign_out_works_after_another_tab_switches(acme, globex, slow_page):
    acme.sign_in(slow_page, "member", "/tools/")
    open_globex_in_second_tab(slow_page)

    open_menu(slow_page)
    with slow_page.expect_navigation():
        slow_page.get_by_role("button", name="Sign out").click()

    assert urlsplit(slow_page.url).path == "/accounts/login/"
    slow_page.goto(f"{acme.site}/o/globex/")
    assert urlsplit(slow_page.url).path == "/accounts/login/"


def test_a_required_second_factor_leaves_other_organizations_reachable(acme, globex, slow_page):
    acme.api("admin").patch("organization", json={"require_second_factor": True}).raise_for_status()
    acme.sign_in(slow_page, "member")
    slow_page.get_by_role("heading", name="Set up a second factor").wait_for()

    slow_page.get_by_role("link", name="Globex").click(timeout=5_000)

    slow_page.wait_for_url(f"{acme.site}/o/globex/")


@pytest.mark.parametrize("path", ["/", "/approvals/", "/calls/", "/agents/helpdesk.assistant/", "/findings/"])
def test_every_url_in_a_page_names_its_organization(acme, globex, path):
    hold_reply(globex, "From Globex")
    Finding.objects.create(org=globex.row, kind=Finding.Kind.FILE_MISMATCH, subject="a", link="/publish/mismatches/")

    html = create_browser_client(globex, "admin").get(f"/o/globex{path}").text

    urls = re.findall(r'(?:href|action|hx-get|hx-post|data-changes|data-decide)="(/[^"]*)"', html)
    assert len(urls) > 15
    assert [url for url in urls if not url.startswith(("/o/globex/", "/static/"))] == []


def test_a_link_with_the_org_parameter_redirects_through_sign_in(acme, globex):
    call_id = hold_reply(globex, "From Globex")
    set_password("reviewer")
    link = f"/calls/{call_id}/?org=globex&a=1"

    assert parse_qs(urlsplit(Client().get(link).url).query) == {"next": [link]}
    response = sign_in("reviewer").get(link, follow=True)

    assert response.redirect_chain == [(f"/o/globex/calls/{call_id}/?a=1", 302)]
    assert "From Globex" in response.text


def test_a_path_without_an_organization_redirects_to_the_last_page_opened(acme, globex):
    client = create_browser_client(acme, "admin")
    assert client.get("/members/?q=a").url == "/o/acme/members/?q=a"

    client.get("/o/globex/")
    client.get("/o/acme/counts/", headers={"HX-Request": "true"})

    assert client.get("/members/?q=a").url == "/o/globex/members/?q=a"


def test_a_post_or_fragment_without_an_organization_is_refused(acme, globex):
    client = create_browser_client(acme, "admin")

    for path in ("/members/invite/", "/members/invite/?org=acme"):
        assert client.post(path, {"email": "new@example.com"}).status_code == 403
    fragment = client.get("/counts/", headers={"HX-Request": "true"})

    assert not Invitation.objects.filter(email="new@example.com").exists()
    assert (fragment["HX-Refresh"], fragment.content) == ("true", b"")


@pytest.mark.parametrize("path", ["/o/{slug}/members/", "/members/?org={slug}"])
def test_another_organization_answers_like_one_that_does_not_exist(acme, globex, path):
    globex.member("admin").delete()
    client = create_browser_client(acme, "admin")

    existing, missing = (client.get(path.format(slug=slug)) for slug in ("globex", "initech"))

    assert (existing.status_code, existing.text) == (403, missing.text)
    assert "/o/" not in missing.text


def test_routes_outside_any_organization_have_one_url(acme):
    client = create_browser_client(acme, "admin")
    authorization = {"Authorization": f"Bearer {acme.token('admin', 'api')}"}

    assert client.get("/o/acme/api/v1/docs").url == "/api/v1/docs"
    assert client.get("/o/globex/api/v1/calls", headers=authorization).status_code == 404
    invited = client.post("/o/acme/members/invite/", {"email": "new@example.com"}, follow=True)
    assert f"{acme.site}/invitations/" in invited.text
