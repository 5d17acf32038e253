"""The queue and a call's page, in Chromium."""

from playwright.sync_api import expect

from calls.models import Call
from harness.concurrency import wait_until
from tests.approvals.conftest import LIST_ONLY_WIDTH, get_call_state, wait_until_idle


def type_when_idle(page, text):
    wait_until_idle(page)
    page.keyboard.type(text)


def test_a_reviewer_clears_twenty_calls_by_keyboard_alone(firm, bank, worker, page):
    firm.apply(tools=[{"code": "bank.unsafe", "side_effects": "destructive"}])
    calls = [firm.create_held_call(f"{number:02}", "unsafe" if number == 19 else "keyed") for number in range(20)]
    page.set_viewport_size({"width": LIST_ONLY_WIDTH, "height": 800})
    firm.sign_in(page, "reviewer", "/approvals/")
    keys = page.keyboard

    keys.press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()
    keys.press("Escape")
    for shortcut in ["ja", *"a" * 9, "r", "eToo large, as I said.\n", "xjxjxA", "jjjja"]:
        type_when_idle(page, shortcut)
    expect(page.get_by_role("dialog", name="Approve “Pay (unsafe)”?")).to_be_visible()
    assert get_call_state(calls[19]) == "held"
    type_when_idle(page, "\n")
    expect(page.locator('.queued[data-state="held"]')).to_have_count(4)
    type_when_idle(page, "*Ah")

    wait_until(lambda: Call.objects.filter(state="succeeded").count() == 18)
    assert sorted(bank.arrivals) == [f"{number:02}" for number in range(20) if number not in (10, 11)]
    assert (get_call_state(calls[11]), calls[11].reason) == ("rejected", "Too large, as I said.")
    expect(page.locator('.queued[data-state="held"]')).to_have_count(0)
    keys.press("h")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()


def test_a_refresh_moves_no_row_clears_no_typing_and_adds_nothing_to_a_selection(firm, page):
    first, second, third = (firm.create_held_call(ref) for ref in "abc")
    page.set_viewport_size({"width": 390, "height": 800})
    firm.sign_in(page, "reviewer", "/approvals/")
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Reject selected").click()
    page.get_by_label("Reason").fill("Not today")
    bounding_box = page.locator(f"#call-{third.pk}").bounding_box()

    firm.approve(first, "second")
    new_call = firm.create_held_call("d")

    expect(page.locator(f"#call-{first.pk}")).to_contain_text("Approved by second@example.com")
    expect(page.locator(f"#call-{new_call.pk}")).to_be_attached()
    assert page.locator(f"#call-{third.pk}").bounding_box() == bounding_box
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("button", name="Reject and tell the agent").click()
    expect(page.get_by_role("alert")).to_contain_text("already approved by second@example.com")
    assert [get_call_state(call) for call in (first, second, third, new_call)] == [
        "approved",
        "rejected",
        "rejected",
        "held",
    ]
    assert third.reason == "Not today"


def test_a_calls_page_shows_its_context_and_follows_it_to_the_result(acme, helpdesk, worker, page):
    call_id = acme.mcp("support").ask("helpdesk_refund_order", ticket_id=1, amount=40)
    acme.sign_in(page, "reviewer", f"/calls/{call_id}/")
    expect(page.locator("#context")).to_contain_text("a@example.org")
    page.once("dialog", lambda question: question.accept())

    page.get_by_role("button", name="Approve and run").click()

    expect(page.locator("section", has_text="Result")).to_contain_text("refunded")
    assert helpdesk.tickets[0].refunded == 40
