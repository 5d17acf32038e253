import re
import subprocess

import pytest
from playwright.sync_api import expect

from harness.concurrency import wait_until
from harness.install import Install


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    install = Install(tmp_path_factory.mktemp("demo"))
    install.launch = subprocess.Popen  # exactly as a visitor starts and stops it
    process = install.start_web("demo")
    wait_until(lambda: "The demo is ready" in install.output(), 60)
    yield install
    process.terminate()
    assert process.wait(30) == 0


def sign_in(page, demo, email):
    page.goto(demo.url)
    page.get_by_label("Email").fill(email)
    page.get_by_label("Password").fill(re.search(rf"{email} +(\w+)\n", demo.output())[1])
    page.get_by_role("button", name="Sign in").click()


def open_section(page, section):
    page.get_by_role("navigation", name="Main").get_by_role("link", name=re.compile(f"^{section}")).click()


def test_a_reviewer_approves_a_reply_that_appears_once_in_the_helpdesk(demo, page):
    sign_in(page, demo, "reviewer@example.com")
    open_section(page, "Approvals")
    expect(page).to_have_title(re.compile(r"^\(5\) Approvals"))

    page.get_by_role("listitem").filter(has_text="Your tent").click()
    expect(page.locator("#pane")).to_contain_text("Your tent left")
    page.locator("#pane").get_by_role("button", name="Approve and run").dblclick()

    expect(page).to_have_title(re.compile(r"^\(4\) Approvals"))
    desk = re.search(r"Helpdesk: (\S+)", demo.output())[1]
    wait_until(lambda: page.goto(desk) and page.locator("blockquote").count())
    expect(page.locator("blockquote")).to_have_text([re.compile("Your tent left our warehouse")])


def test_a_reviewer_sees_a_diff_a_new_destination_and_an_edit(demo, page):
    sign_in(page, demo, "reviewer@example.com")
    open_section(page, "Approvals")
    pane = page.locator("#pane")

    page.locator(".queued").filter(has_text="Update a help page").click()
    expect(pane.locator("ins")).to_have_text(["300"])
    page.locator(".queued").filter(has_text="Send an invoice").click()
    expect(pane.locator(".destination-source")).to_be_visible()
    expect(pane.locator(".destination-source")).to_contain_text(re.compile("billing@northwind.example.*List tickets"))
    pane.get_by_role("link", name="Send the invoice of order 1040").click()

    expect(page.get_by_role("heading", name="Edited by finance@example.com")).to_be_visible()


def test_an_admin_enables_an_agent_and_opts_in(demo, page):
    sign_in(page, demo, "admin@example.com")
    open_section(page, "Agents")
    page.get_by_role("link", name="Autoresponder").click()

    page.get_by_role("button", name="Enable").click()
    page.get_by_role("button", name="Save and allow fewer approvals").click()  # its writes need no approval
    page.get_by_role("button", name="Opt in").click()

    expect(page.get_by_role("heading", level=1)).to_contain_text("Enabled")
    expect(page.get_by_role("button", name="Opt out")).to_be_visible()


def test_an_operator_clears_the_mismatch(demo, page):
    sign_in(page, demo, "operator@example.com")
    open_section(page, "Standing agents")
    briefing = page.get_by_role("row").filter(has_text="Morning briefing")
    expect(briefing.locator("time").first).to_contain_text("13:05")
    expect(briefing).to_contain_text("Declared: At 13:00")

    briefing.get_by_role("link", name="Reconcile").click()
    page.get_by_role("button", name="Use the declared time").click()

    open_section(page, "Standing agents")
    expect(briefing.locator("time").first).to_contain_text("13:00")
    expect(briefing).not_to_contain_text("Mismatch")


def test_an_admin_finds_a_suggested_policy(demo, page):
    sign_in(page, demo, "admin@example.com")
    open_section(page, "Rules")

    page.get_by_role("link", name="Policies").click()

    suggestion = page.get_by_role("listitem").filter(has_text="args.amount >= 3.5 && args.amount <= 7.5")
    expect(suggestion).to_contain_text("13 approved calls and 0 rejected")
