"""A Chromium tab that opens pages and records the defects of control.

If SCREENSHOTS names a directory, each page is also traversed with the Tab key, checked against all axe rules in all
four views, and saved there once per view.
"""

import os
from pathlib import Path
from urllib.parse import urlsplit

from django.urls import resolve

from core.organization_urls import remove_organization_prefix
from harness.prerequisites import ROOT, require_present

SCREENSHOTS = os.environ.get("SCREENSHOTS")
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
VIEWS = {
    "phone-dark": (PHONE, "dark"),
    "phone-light": (PHONE, "light"),
    "desktop-dark": (DESKTOP, "dark"),
    "desktop-light": (DESKTOP, "light"),
}
# Without screenshots: the rules whose result depends on width or colour in one view, and the rest in another.
QUICK_AXE_OPTIONS = {
    "phone-dark": {"runOnly": ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]},
    "desktop-light": {},
}
MAX_PAGE_BYTES = 150_000

RUN_AXE_SCRIPT = """async options => {
    // axe skips the contrast of a control that the input guard has disabled for the moment.
    for (const control of document.querySelectorAll("[aria-disabled]")) control.ariaDisabled = null;
    const {violations} = await axe.run({...options, resultTypes: ["violations"], preload: false});
    return violations.map(({id, nodes}) => `${id} at ${nodes.slice(0, 3).map(node => node.target).join(", ")}`);
}"""
# One script, because each Playwright call costs more than all of it. A cached file still reports its compressed size.
READ_PAGE_SCRIPT = """async () => {
    while (document.querySelector(".htmx-request")) await new Promise(requestAnimationFrame);
    const loaded = ["navigation", "resource"].flatMap(type => performance.getEntriesByType(type));
    const weight = loaded.reduce((sum, entry) => sum + entry.encodedBodySize, 0);
    return [document.body.innerText, !!document.querySelector("[data-x]"), weight];
}"""
# Removes a control from `unreached` once it has had the focus with a visible outline and nothing covering it.
WATCH_FOCUS_SCRIPT = """() => {
    const scope = document.querySelector("dialog[open]") ?? document;
    window.unreached = new Set([...scope.querySelectorAll("a[href], button, input, select, textarea, summary")]
        .filter(control => control.checkVisibility({visibilityProperty: true}))
        .filter(control => !control.matches(":disabled, [type=radio]:not(:checked)")));
    document.onkeyup = () => {
        const focused = document.activeElement, box = focused.getClientRects()[0];
        const onTop = box && document.elementFromPoint(box.x + Math.min(box.width / 2, 8), box.y + box.height / 2);
        const marked = getComputedStyle(focused).outlineStyle !== "none";
        if (marked && (focused.contains(onTop) || onTop?.contains(focused))) unreached.delete(focused);
    };
    return unreached.size + 3 * scope.querySelectorAll("[type=date]").length + 4;
}"""


class Tour:
    def __init__(self, page, site):
        axe = ROOT / "tests/node_modules/axe-core/axe.min.js"
        require_present(axe.exists(), "axe-core is not installed")
        self.page, self.site, self.view = page, site, ""
        self.name, self.faults, self.seen, self.texts, self.error_pages = "", [], set(), {}, set()
        page.add_init_script(path=axe)
        page.set_default_timeout(60_000)
        page.on("console", self.handle_console_message)
        page.on(
            "request",
            lambda request: (
                request.url.startswith((site, "data:"))
                or self.record_faults(f"loads the external resource {request.url}")
            ),
        )

    def record_faults(self, *faults):
        self.faults += [f"{self.name}: {fault}" for fault in faults]

    def handle_console_message(self, message):
        # At the verbose level Chromium treats every API key field as a sign-in form, and logs advice about it.
        path = remove_organization_prefix(message.location["url"].removeprefix(self.site))
        if message.type != "verbose" and path not in self.error_pages:
            self.record_faults(f"console message: {message.text}")

    def visit(self, name, path, status=200):
        self.name = name
        if status != 200:
            self.error_pages.add(remove_organization_prefix(path))  # Chromium logs the status of each
        if (actual_status := self.page.goto(self.site + path).status) != status:
            self.record_faults(f"status is {actual_status}, expected {status}")
        self.check(name)

    def send(self, name, path, button, /, **fields):
        """Fill in a page's form, and check the page that answers it."""
        self.page.goto(self.site + path)
        for field, value in fields.items():
            self.page.locator(f"main [name={field}]").fill(value)
        self.press(name, button)

    def press(self, name, button):
        """Check the page that a button leads to."""
        self.name = name
        with self.page.expect_navigation():
            self.page.get_by_role("button", name=button).first.press("Enter")
        self.check(name)

    def check(self, name):
        page, self.name = self.page, name
        page.wait_for_load_state()
        self.texts[name], has_markup, byte_count = page.evaluate(READ_PAGE_SCRIPT)
        self.seen.add(resolve(remove_organization_prefix(urlsplit(page.url).path)).func)
        if has_markup or "1337<!here>" in self.texts[name]:
            self.record_faults("text became markup, or was evaluated")
        if byte_count > MAX_PAGE_BYTES:
            self.record_faults(f"page size is {byte_count} bytes, over {MAX_PAGE_BYTES}")
        for view in VIEWS if SCREENSHOTS else sorted(QUICK_AXE_OPTIONS, key=lambda view: view != self.view):
            self.check_view(view, {} if SCREENSHOTS else QUICK_AXE_OPTIONS[view])
        if SCREENSHOTS:
            self.check_tab_focus()

    def check_view(self, view, options):
        size, scheme = VIEWS[view]
        if view != self.view:
            self.view = view
            self.page.set_viewport_size(size)
            self.page.emulate_media(color_scheme=scheme)
        self.record_faults(*(f"{view}: {fault}" for fault in self.page.evaluate(RUN_AXE_SCRIPT, options)))
        if self.page.evaluate("document.documentElement.scrollWidth") > size["width"]:
            self.record_faults(f"{view}: the page scrolls horizontally")
        if SCREENSHOTS:
            self.page.screenshot(path=Path(SCREENSHOTS, view, f"{self.name}.png"), full_page=True)

    def check_tab_focus(self):
        for _ in range(self.page.evaluate(WATCH_FOCUS_SCRIPT)):
            self.page.keyboard.press("Tab")
        unreached_controls = self.page.evaluate(
            "[...unreached].slice(0, 3).map(control => control.outerHTML.slice(0, 100))"
        )
        self.record_faults(*(f"Tab does not show the focus on {control}" for control in unreached_controls))
