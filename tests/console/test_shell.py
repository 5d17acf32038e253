"""What all pages share: the navigation, the focus, times, and forms that are refused."""

from datetime import timedelta

import pytest
from django.utils import timezone
from django.utils.html import strip_tags
from playwright.sync_api import expect

from console.templatetags.display import format_relative_time, insert_word_breaks
from tests.schedules.test_scheduler import BRIEFING
from tests.support.showcase import EVERY_ROLE
from tests.support.tour import PHONE


def get_current_links(page):
    return page.get_by_role("navigation", name="Main").locator("[aria-current]")


def test_the_whole_navigation_fits_a_laptops_screen(acme, globex, page):
    acme.apply(members=[{"email": "admin@example.com", "roles": EVERY_ROLE}])
    page.set_viewport_size({"width": 1280, "height": 720})
    acme.sign_in(page, "admin")

    expect(page.get_by_role("button", name="Sign out")).to_be_in_viewport(ratio=1)


def test_a_page_marks_the_section_that_it_belongs_to(acme, page):
    held = acme.mcp("admin").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    acme.sign_in(page, "admin")

    for path, section in [(f"/calls/{held}/", "Approvals"), ("/publish/", "Servers"), ("/status/", "Settings")]:
        page.goto(acme.site + path)
        expect(get_current_links(page)).to_contain_text(section)

    acme.sign_in(page, "operator", "/status/")
    expect(get_current_links(page)).to_contain_text("Status")


def test_a_small_form_that_is_refused_keeps_what_was_typed(acme, page):
    acme.sign_in(page, "admin", "/servers/helpdesk/")
    roles = page.get_by_label("More roles that hold helpdesk.ticket.reply")

    roles.fill("sales, back office!")
    roles.press("Enter")

    expect(page.get_by_role("status").filter(has_text="office!")).to_be_visible()
    expect(roles).to_have_value("sales, back office!")
    expect(page.get_by_label("More roles that hold helpdesk.order.refund")).to_be_empty()


def test_a_form_that_is_refused_goes_on_at_the_field_to_put_right(acme, page):
    acme.sign_in(page, "admin", "/settings/")
    expires = page.get_by_label("A held call expires after")

    expires.fill("soon")
    page.get_by_role("button", name="Save the settings").press("Enter")

    expect(expires).to_be_focused()


def test_a_page_that_refreshes_itself_keeps_the_focus_and_what_was_opened(acme, page):
    held = acme.mcp("admin").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    acme.sign_in(page, "reviewer", f"/calls/{held}/")
    summary = page.get_by_text("The exact request")
    summary.press("Enter")

    acme.api("second").post(f"approvals/{held}/approve").raise_for_status()

    expect(page.get_by_text("It is about to be sent.")).to_be_visible(timeout=15_000)
    expect(summary).to_be_focused()
    expect(page.get_by_text("Authorization: Bearer ***")).to_be_visible()


def test_a_list_that_filters_a_page_waits_for_enter_and_keeps_the_focus(acme, page):
    acme.apply(standing_agents=[BRIEFING])
    acme.sign_in(page, "operator", "/standing-agents/")
    show = page.get_by_label("Show")
    show.focus()

    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):  # the first opens the list
        page.keyboard.press(key)

    page.wait_for_url("**only=paused")
    expect(show).to_be_focused()


def test_on_a_phone_filters_are_folded_away_until_one_is_set(acme, page):
    acme.mcp("admin").call("helpdesk_list_tickets")
    page.set_viewport_size(PHONE)
    acme.sign_in(page, "admin", "/calls/")
    expect(page.get_by_label("State")).to_be_hidden()

    page.get_by_role("button", name="Filters").click()
    page.get_by_label("State").select_option("failed")
    page.get_by_role("button", name="Filter", exact=True).click()

    expect(page.get_by_text("No call matches")).to_be_visible()
    expect(page.get_by_label("State")).to_be_visible()


@pytest.mark.unit
def test_a_code_may_wrap_between_its_parts_and_stays_text():
    assert insert_word_breaks("crm.add_note/<b>") == "crm.<wbr>add_<wbr>note/&lt;b&gt;"


@pytest.mark.unit
@pytest.mark.parametrize(
    ("span", "words"),
    [
        (timedelta(hours=72), "in 3 days"),
        (timedelta(hours=23, minutes=45), "in 1 day"),
        (timedelta(minutes=-100), "2 hours ago"),
        (timedelta(days=-90), "3 months ago"),
    ],
)
def test_a_span_of_time_is_rounded(span, words):
    assert strip_tags(format_relative_time(timezone.now() + span)).split() == words.split()
