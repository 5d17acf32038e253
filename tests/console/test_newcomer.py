"""Onboarding from an empty data directory to the first approved write, using only the overview and a keyboard."""

import re

import pytest
from playwright.sync_api import expect

from harness.clients import McpClient
from harness.concurrency import wait_until
from tests.support.mcp_servers import Upstream, build_tool


def focus_with_tab(target):
    """Press Tab until `target` has the focus."""
    target.wait_for()
    target.page.wait_for_load_state()
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            return
        target.page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


def press_with_keyboard(target):
    focus_with_tab(target)
    target.page.keyboard.press("Enter")


def fill_with_keyboard(page, fields):
    for label, text in fields.items():
        focus_with_tab(page.get_by_label(label, exact=True))
        page.keyboard.type(text)


def take_next_step(page, action):
    press_with_keyboard(page.get_by_role("link", name="Overview"))
    press_with_keyboard(page.get_by_role("listitem").filter(has_text="Next").get_by_role("link", name=action))


@pytest.mark.timeout(600)
@pytest.mark.unmigrated
def test_a_newcomer_gets_to_a_first_approved_write_by_keyboard(install, page):
    install.start()
    page.goto(wait_until(lambda: re.search(r"http\S+/welcome/\S+", install.output()))[0])
    fill_with_keyboard(
        page, {"Organization": "Acme", "Your email address": "me@example.com", "Password": "a long phrase"}
    )
    page.keyboard.press("Enter")

    with Upstream([build_tool("search", "read"), build_tool("add_note", title="Add a note")]) as crm:
        press_with_keyboard(page.get_by_role("link", name="Add a server"))
        fill_with_keyboard(page, {"Code": "crm", "Address": crm.url})
        page.keyboard.press("Enter")
        press_with_keyboard(page.get_by_role("button", name="Accept all 2"))
        page.get_by_text("your MCP client has these tools").wait_for()

        take_next_step(page, "Connect")
        press_with_keyboard(page.get_by_text("A client that cannot sign in"))
        fill_with_keyboard(page, {"Client's name": "My editor"})
        page.keyboard.press("Enter")
        McpClient(install.url, page.locator("#secret").inner_text()).ask("crm_add_note", note="Hello")

        take_next_step(page, "Open the approvals")
        assert crm.calls == []
        press_with_keyboard(page.get_by_role("button", name="Approve and run"))
        expect(page.get_by_role("listitem")).to_contain_text("Succeeded", timeout=60_000)
        assert [(call.name, call.arguments) for call in crm.calls] == [("add_note", {"note": "Hello"})]

    press_with_keyboard(page.get_by_role("link", name="Overview"))
    expect(page.get_by_role("heading", name="Nothing needs you")).to_be_visible()
