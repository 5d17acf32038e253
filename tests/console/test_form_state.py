"""Neither a slow response nor Back changes what a member has entered."""

from playwright.sync_api import expect

from catalog.models import UserGrant
from tests.support.catalogs import add_tools


def wait_for_responses(page):
    page.wait_for_selector(".htmx-request", state="detached", strict=False)


def get_checked_values(page, name):
    return page.locator(f"[name={name}]:checked").evaluate_all("boxes => boxes.map(box => box.value)")


def hold_next_request(page, action):
    """Run `action` and return the htmx request that it causes, paused until the caller continues it."""
    routes = []
    page.route(lambda url: "/counts/" not in url, lambda route: routes.append(route), times=1)
    action()
    while not routes:
        page.wait_for_timeout(20)
    return routes[0]


def test_unticking_eight_tools_quickly_loses_no_tick(acme, slow_page):
    add_tools(acme.row, "crm", {f"tool_{index}": {"declared_side_effects": "read"} for index in range(10)})
    acme.apply(
        agents=[{"code": "wide", "tool_codes": ["crm.*"]}], grants=[{"agent": "wide", "allowed_tool_codes": ["crm.*"]}]
    )
    acme.sign_in(slow_page, "member", "/agents/wide/")

    # Each tick is made just as the response to the previous one arrives.
    slow_page.evaluate("""() => new Promise(resolve => {
        let index = 0;
        const untickNext = () => index < 8 ? document.getElementById(`tick-crm.tool_${index++}`).click() : resolve();
        document.querySelector("main form.with-aside").addEventListener("htmx:beforeOnLoad", untickNext);
        untickNext();
    })""")

    expect(slow_page.locator("#unlocked")).to_contain_text("2 tools")
    assert get_checked_values(slow_page, "tick") == ["crm.tool_8", "crm.tool_9"]
    with slow_page.expect_navigation():
        slow_page.get_by_role("button", name="Opt in with these tools").click()
    assert UserGrant.objects.get(agent__code="wide").allowed_tool_codes == ["crm.tool_8", "crm.tool_9"]


def test_a_response_between_press_and_release_loses_no_tick(acme, slow_page):
    acme.sign_in(slow_page, "member", "/agents/helpdesk.assistant/")
    route = hold_next_request(slow_page, slow_page.get_by_role("checkbox", name="helpdesk.get_ticket").uncheck)
    checkbox = slow_page.get_by_role("checkbox", name="helpdesk.list_tickets")
    checkbox.hover()

    slow_page.mouse.down()
    route.continue_()
    wait_for_responses(slow_page)
    slow_page.mouse.up()

    expect(checkbox).not_to_be_checked()
    expect(slow_page.locator("#allowed")).to_have_value("helpdesk.refund_order\nhelpdesk.reply_to_ticket\n")


def test_a_search_response_keeps_a_tool_ticked_meanwhile_for_a_standing_agent(acme, slow_page):
    acme.sign_in(slow_page, "admin", "/standing-agents/-/new/")
    route = hold_next_request(slow_page, lambda: slow_page.get_by_label("Search the tools").fill("refund"))

    slow_page.get_by_role("checkbox", name="helpdesk.get_ticket").check()
    route.continue_()

    expect(slow_page.get_by_role("checkbox", name="helpdesk.list_tickets")).to_have_count(0)
    assert get_checked_values(slow_page, "required_tools") == ["helpdesk.get_ticket"]


def test_a_search_response_keeps_an_override_entered_meanwhile(acme, slow_page):
    acme.sign_in(slow_page, "admin", "/tools/")
    route = hold_next_request(slow_page, lambda: slow_page.locator("#q").fill("get_ticket"))

    slow_page.get_by_label("Select helpdesk.get_ticket").check()
    slow_page.locator("#overrides [name=side_effects]").select_option("destructive")
    route.continue_()

    expect(slow_page.locator("[name=tools]")).to_have_count(1)
    assert get_checked_values(slow_page, "tools") == ["helpdesk.get_ticket"]
    expect(slow_page.locator("#overrides [name=side_effects]")).to_have_value("destructive")
    expect(slow_page.get_by_role("button", name="Override the selected tools")).to_be_visible()


def test_a_selected_tool_stays_selected_after_back_when_the_list_has_grown(acme, slow_page):
    acme.sign_in(slow_page, "admin", "/tools/")
    slow_page.get_by_label("Select helpdesk.get_ticket").check()
    slow_page.goto(f"{acme.site}/o/acme/agents/")
    add_tools(acme.row, "crm", {"search": {"declared_side_effects": "read"}})

    slow_page.go_back()

    expect(slow_page.get_by_label("Select helpdesk.get_ticket")).to_be_checked()
    assert get_checked_values(slow_page, "tools") == ["helpdesk.get_ticket"]


def test_a_preview_of_a_grant_omits_the_focused_save_button(acme, page):
    acme.sign_in(page, "admin", "/agents/helpdesk.assistant/")
    save_button = page.get_by_role("button", name="Save the tools")
    save_button.focus()

    with page.expect_request(lambda request: request.method == "POST") as preview:
        save_button.dispatch_event("input")

    assert "&save=" not in f"&{preview.value.post_data}"
