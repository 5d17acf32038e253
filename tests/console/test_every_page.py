"""Every page, found from the URL configuration, as Chromium shows it.

With SCREENSHOTS naming a folder the texts are ordinary ones, and `Tour` looks closer and saves each page there.
"""

import csv
import io
import json
from urllib.parse import urlsplit

import pytest
from django.conf import settings as django_settings
from django.test import override_settings
from django.urls import resolve
from django.utils import timezone

from accounts.actions.organizations import get_first_account_url
from accounts.models import User
from core.organization_urls import remove_organization_prefix
from harness.organization import Org
from harness.routes import PARAMETER, iterate_page_routes
from tests.support.mcp_servers import Upstream
from tests.support.oauth import send_request
from tests.support.people import PASSWORD, add_second_factor, set_password, sign_in
from tests.support.provider import script_structured_output
from tests.support.showcase import EVERY_ROLE, Showcase
from tests.support.tour import SCREENSHOTS, Tour

HOSTILE = "=1+1 \"'></textarea></title><b data-x>{%x%}{{7*191}}<!here>\n"
# Routes with a parameter that answer a GET, but never with a page of their own, or only for an editable
# call, whose page tests/approvals/test_review_page.py checks.
NOT_PAGES = {
    "call_context",
    "raw_call",
    "edit_call",
    "credential_callback",
    "openid_connect_login",
    "openid_connect_callback",
}


def add_hostile_prefix(text):
    return text if SCREENSHOTS else HOSTILE + text


def list_get_routes():
    return [route for route in iterate_page_routes() if route.method == "GET"]


def get_page(client, path):
    """Follow only the redirect that adds the organization's prefix to `path`."""
    response = client.get(path)
    location = response.get("Location", "")
    return client.get(location) if location != path and remove_organization_prefix(location) == path else response


def find_parameterless_pages(client):
    """Return the path of each page whose URL has no parameter, by a name derived from the path."""
    responses = {
        route.pattern: get_page(client, route.pattern)
        for route in list_get_routes()
        if not PARAMETER.search(route.pattern)
    }
    return {
        path.strip("/").replace("/-", "").replace("/", "-") or "overview": path
        for path, response in responses.items()
        if response.status_code == 200 and not response.streaming and response.text.startswith("<!DOCTYPE html>")
    }


def find_unvisited_routes(client, seen):
    matches = {route.path(): resolve(route.path()) for route in list_get_routes() if PARAMETER.search(route.pattern)}
    return [
        match.route
        for path, match in matches.items()
        if match.func not in seen and match.url_name not in NOT_PAGES
        if not match.route.startswith("ping/")  # a job's check-in, which has no page
        if get_page(client, path).status_code != 405
    ]


@pytest.fixture
def crm():
    with Upstream() as server:
        yield server


def sign_in_with_the_form(tour):
    tour.visit("sign-in", "/accounts/login/")
    tour.page.get_by_label("Email").fill("admin@example.com")
    tour.page.get_by_label("Password").fill(PASSWORD)
    with tour.page.expect_navigation():
        tour.page.get_by_role("button", name="Sign in").press("Enter")


def send_forms(tour, paths_by_name, receiver, provider):
    """Visit the pages that are reached only by submitting a form or pressing a key."""
    tour.send("token-issued", "/account/", "Issue a token", label="Laptop")
    tour.send("channel-added", "/notifications/new/", "Add the channel", name="siem", url=receiver)
    tour.press("channel-tested", "Send a test message")
    tour.send("settings-refused", "/settings/", "Save the settings", expires_after="soon")
    tour.send("agent-refused", "/agents/-/new/", "Make the agent", code="Sales assistant", tool_codes="crm/*/*")
    draft = {"name": add_hostile_prefix("Ticket count"), "agent": "helpdesk.assistant", "schedule": "30 8 * * 1-5"}
    draft |= {
        "timezone": "UTC",
        "required_tools": ["helpdesk.list_tickets"],
        "prompt": add_hostile_prefix("Count them."),
    }
    provider.script(script_structured_output(draft))
    tour.send("standing-agent-drafted", "/standing-agents/-/new/", "Draft it", sentence="Count the tickets at 8:30")
    tour.page.get_by_text("Edit as YAML or JSON").click()
    tour.page.get_by_label("fixed steps").fill("- {tool: helpdesk.list_tickets, arguments: {status: open}}")
    tour.page.locator(".step-card").wait_for()
    tour.press("standing-agent-refused", "Dry run and arm")
    tour.send("published", paths_by_name["publish-diff"], "Publish")
    tour.page.goto(f"{tour.site}/approvals/")
    tour.page.keyboard.press("?")
    tour.check("approvals-keys")


def visit_error_pages(tour):
    tour.visit("not-found", "/agents/nobody/", 404)
    with override_settings(DATA_UPLOAD_MAX_NUMBER_FIELDS=1):
        tour.visit("bad-request", "/search/?q=a&q=b", 400)
    tour.page.goto(f"{tour.site}/settings/")
    tour.page.context.clear_cookies(name=django_settings.CSRF_COOKIE_NAME)
    tour.error_pages.add("/settings/")
    tour.press("out-of-date", "Save the settings")
    assert "takes at most 1." in tour.texts["bad-request"] and "out of date" in tour.texts["out-of-date"]


@pytest.mark.timeout(1200)
def test_every_page_is_accessible_light_and_keeps_text_as_text(acme, crm, provider, page, settings):
    tour = Tour(page, acme.site)
    tour.visit("first-account", urlsplit(get_first_account_url()).path)
    paths_by_name = Showcase(acme, crm, provider, add_hostile_prefix).fill()
    settings.MAIL_IS_SET = True  # a password can then be reset
    set_password("admin")
    admin = sign_in("admin")

    tour.visit("invitation", paths_by_name.pop("invitation"))
    tour.visit("invitation-gone", "/invitations/gone/", 404)
    tour.visit("reset-link-gone", "/accounts/password/reset/1/gone/")
    sign_in_with_the_form(tour)
    for name, path in (find_parameterless_pages(admin) | paths_by_name).items():
        tour.visit(name, path)
    send_forms(tour, paths_by_name, crm.url, provider)
    visit_error_pages(tour)

    admin = sign_in("admin")  # adding a second factor takes a recent sign-in
    recovery_codes = add_second_factor(admin)
    page.goto("about:blank")  # a page that refreshes itself would go to the sign-in page on its own
    page.context.clear_cookies()
    sign_in_with_the_form(tour)
    tour.check("second-factor")
    page.get_by_label("Code").fill(recovery_codes[0])
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Overview").wait_for()
    for name, path in find_parameterless_pages(admin).items():
        if name not in tour.texts:
            tour.visit(name, path)

    page.goto("about:blank")
    acme.sign_in(page, "member", "/account/")
    tour.visit("forbidden", "/settings/", 403)
    settings.OIDC_ISSUER, settings.OIDC_NAME = "https://id.example", "Acme ID"
    User.objects.filter(email="member@example.com").update(provider_signed_in_at=timezone.now())
    tour.visit("account-with-provider", "/account/")
    assert "You sign in with Acme ID" in tour.texts["account-with-provider"]

    assert not tour.faults, "\n".join(tour.faults)
    assert find_unvisited_routes(admin, tour.seen) == []
    page_names = ("approvals", "call-succeeded", "call-rejected", "tool", "agent", "rules", "run", "thread", "consent")
    assert [name for name in page_names if add_hostile_prefix("").strip() not in tour.texts[name]] == []


@pytest.mark.skipif(not SCREENSHOTS, reason="SCREENSHOTS is not set")
@pytest.mark.timeout(600)
def test_every_page_of_an_empty_organization_is_accessible(site, tmp_path, page):
    org = Org(site, tmp_path, {"org": "acme", "members": [{"email": "admin@example.com", "roles": EVERY_ROLE}]})
    org.apply()
    tour = Tour(page, site)
    org.sign_in(page, "admin")

    for name, path in find_parameterless_pages(org.pages("admin")).items():
        tour.visit(f"empty-{name}", path)

    assert not tour.faults, "\n".join(tour.faults)


def test_exports_keep_text_as_text(acme, crm, provider):
    Showcase(acme, crm, provider, lambda text: HOSTILE + text).fill()
    cookies = {name: cookie.value for name, cookie in acme.pages("admin").cookies.items()}

    def download_text(path):
        return (
            send_request("GET", f"{acme.site}/o/acme{path}", cookies=cookies)
            .raise_for_status()
            .content.decode("utf-8-sig")
        )

    for name in ("calls", "writes", "audit-log"):
        head, *rows = csv.reader(io.StringIO(download_text(f"/exports/{name}.csv"), newline=""))
        lines = [json.loads(line) for line in download_text(f"/exports/{name}.jsonl").splitlines()]
        cells = [cell for row in rows for cell in row]
        assert {len(row) for row in rows} == {len(head)} and len(rows) == pytest.approx(len(lines), abs=1)
        assert any("<b data-x>" in cell for cell in cells) and "<b data-x>" in str(lines)
        assert [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))] == []
