"""A decision applies to the call that the reviewer chose, despite double taps, Back and latency."""

import pytest
from playwright.sync_api import expect

from tests.approvals.conftest import LIST_ONLY_WIDTH, get_call_state, wait_until_idle
from tests.support.dispatch import dispatch_approved_calls

# Playwright's own input methods can take longer than a double tap under load, so the page makes the second click.
CLICK_AGAIN = """(control, otherSelector) => control.addEventListener("click", () => setTimeout(() => {
    const other = document.querySelector(otherSelector), {x, y} = other.getBoundingClientRect();
    const options = {bubbles: true, cancelable: true, detail: 1, clientX: x + 5, clientY: y + 5};
    other.dispatchEvent(new MouseEvent("click", options));
    document.body.dataset.clickedAgain = "";
}, 100), {once: true})"""


def double_tap(control, other_selector):
    """Press `control`, and 100 ms later the control at `other_selector`, as if that were now under the pointer."""
    control.evaluate(CLICK_AGAIN, other_selector)
    control.tap() if control.page.evaluate("navigator.maxTouchPoints") else control.click()
    control.page.locator("[data-clicked-again]").wait_for()


def locate_row(page, call):
    return page.locator(f"#call-{call.pk}")


@pytest.fixture(autouse=True)
def narrow_window(request):
    """These tests press the buttons of the queue's rows, which the pane replaces in a wide window."""
    page = request.getfixturevalue("slow_page" if "slow_page" in request.fixturenames else "page")
    page.set_viewport_size(page.viewport_size | {"width": min(page.viewport_size["width"], LIST_ONLY_WIDTH)})


@pytest.fixture
def destructive_call(firm):
    firm.apply(tools=[{"code": "bank.unsafe", "side_effects": "destructive"}])
    return firm.create_held_call("d", "unsafe")


def test_the_selection_stays_on_its_call_after_back(firm, slow_page):
    calls = first, second, _, fourth = [firm.create_held_call(ref) for ref in "abcd"]
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    locate_row(slow_page, first).get_by_role("button", name="Approve").click()
    expect(locate_row(slow_page, first)).to_have_attribute("data-state", "approved")
    locate_row(slow_page, second).get_by_role("checkbox").check()
    with slow_page.expect_navigation():
        locate_row(slow_page, fourth).get_by_role("link").click()

    slow_page.go_back()
    slow_page.get_by_role("button", name="Approve selected").click()

    expect(slow_page.locator("#status-message")).to_have_text("Approved 1 call.")
    assert [get_call_state(call) for call in calls] == ["approved", "approved", "held", "held"]


def test_select_all_does_not_cover_a_call_that_arrived_before_back(firm, slow_page):
    first = firm.create_held_call("a")
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    slow_page.get_by_label("Select all").check()
    with slow_page.expect_navigation():
        locate_row(slow_page, first).get_by_role("link").click()
    second = firm.create_held_call("b")

    slow_page.go_back()
    slow_page.get_by_role("button", name="Approve selected").click()

    expect(slow_page.locator("#status-message")).to_contain_text("Approved")
    assert [get_call_state(first), get_call_state(second)] == ["approved", "held"]


@pytest.mark.parametrize(("button", "expected"), [("Not now", "held"), ("Reject and tell the agent", "rejected")])
def test_a_double_tap_in_a_dialog_does_not_press_the_button_behind_it(firm, slow_page, button, expected):
    first, second = firm.create_held_call("a"), firm.create_held_call("b")
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    locate_row(slow_page, first).get_by_role("button", name="Give a reason").click()

    double_tap(slow_page.get_by_role("button", name=button), f'#call-{second.pk} [data-action="approve"]')

    wait_until_idle(slow_page)
    assert [get_call_state(first), get_call_state(second)] == [expected, "held"]


def test_a_double_tap_does_not_confirm_the_dialog_that_it_opens(firm, destructive_call, slow_page):
    firm.sign_in(slow_page, "reviewer", "/approvals/")

    double_tap(slow_page.get_by_role("button", name="Approve and run…"), '#confirm-dialog [value="yes"]')

    wait_until_idle(slow_page)
    assert get_call_state(destructive_call) == "held"
    slow_page.get_by_role("button", name="Yes, approve").click()
    expect(locate_row(slow_page, destructive_call)).to_have_attribute("data-state", "approved")


def test_enter_held_down_does_not_confirm_the_dialog_that_it_opens(firm, destructive_call, slow_page):
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    wait_until_idle(slow_page)
    slow_page.get_by_role("button", name="Approve and run…").focus()

    slow_page.keyboard.down("Enter")
    wait_until_idle(slow_page)
    slow_page.keyboard.down("Enter")  # a second keydown without a keyup is an auto-repeat

    wait_until_idle(slow_page)
    assert get_call_state(destructive_call) == "held"
    expect(slow_page.get_by_role("button", name="Yes, approve")).to_be_focused()


def test_enter_pressed_twice_does_not_confirm_the_dialog_that_it_opens(firm, destructive_call, slow_page):
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    wait_until_idle(slow_page)
    slow_page.get_by_role("button", name="Approve and run…").focus()

    slow_page.keyboard.type("\n\n")

    wait_until_idle(slow_page)
    assert get_call_state(destructive_call) == "held"
    expect(slow_page.get_by_role("button", name="Yes, approve")).to_be_focused()


def test_a_shortcut_pressed_twice_decides_one_call(firm, slow_page):
    calls = firm.create_held_call("a"), firm.create_held_call("b")
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    wait_until_idle(slow_page)

    slow_page.keyboard.type("jaa")

    wait_until_idle(slow_page)
    assert [get_call_state(call) for call in calls] == ["approved", "held"]


def test_a_button_that_has_just_moved_ignores_a_click(firm, slow_page):
    first, second = firm.create_held_call("a"), firm.create_held_call("b")
    firm.sign_in(slow_page, "reviewer", "/approvals/")
    locate_row(slow_page, first).get_by_role("button", name="Reject", exact=True).click()
    wait_until_idle(slow_page)

    double_tap(slow_page.get_by_role("button", name="Hide decided"), f'#call-{second.pk} [data-action="approve"]')

    wait_until_idle(slow_page)
    assert get_call_state(second) == "held"


def test_a_second_click_does_not_resolve_the_next_unknown_call(firm, bank, slow_page):
    bank.plan["a"], bank.plan["b"] = ["drop"], ["drop"]
    calls = [firm.create_approved_call(ref, "unsafe") for ref in "ab"]
    for call in calls:
        dispatch_approved_calls(call)
    firm.sign_in(slow_page, "reviewer", "/approvals/unknown/")
    slow_page.add_init_script("""addEventListener("DOMContentLoaded", () => {
        const button = document.querySelector('[value="happened"]');
        button?.form.addEventListener("submit", () => (sessionStorage.submitted = "true"));
        button?.dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true, detail: 1}));
    })""")

    with slow_page.expect_navigation():
        slow_page.get_by_role("button", name="It happened").first.click()

    assert slow_page.evaluate("sessionStorage.submitted") is None
    assert sorted(get_call_state(call) for call in calls) == ["succeeded", "unknown"]


def test_a_click_on_any_word_of_a_bulk_button_presses_it(firm, page):
    call = firm.create_held_call()
    firm.sign_in(page, "reviewer", "/approvals/")
    page.get_by_label("Select all").check()

    page.get_by_role("button", name="Approve selected").get_by_text("selected").click()

    expect(locate_row(page, call)).to_have_attribute("data-state", "approved")
