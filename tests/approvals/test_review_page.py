"""Renderers, warnings and evidence on a call's page, and the pane beside the queue."""

import re

import pytest
from playwright.sync_api import expect

from approvals.renderers import KINDS
from calls.models import Call
from tests.approvals.conftest import get_call_state, wait_until_idle
from tests.support.errors import get_error_reason
from tests.support.mcp_servers import Upstream, build_text_response, build_tool
from tests.support.tour import Tour

HOSTILE = (
    '"\'></textarea></pre><b data-x>{{7*191}}<!here><script>document.body.dataset.x=""</script>\n'
    '<img src="/probe" onerror="document.body.dataset.x=1"><p hx-get="/probe" hx-trigger="load" style="display:none">'
    'hidden</p><a href="javascript:1">https://bank.example</a>\n\n![i](/probe) [x](javascript:1) \u202e'
)
LINES = [f"setting_{number} = 0.02\n" for number in range(500)]


@pytest.fixture
def files(acme):
    """A server whose `write` is shown as a diff against its `read`, and whose `show` uses every renderer."""
    tools = [build_tool("read", "read"), build_tool("write"), build_tool("show")]
    with Upstream(tools) as upstream:
        write = {
            "code": "files.write",
            "summary": "Write {path}",
            "display": {"content": {"kind": "diff", "against_context": True}},
            "review_context": {"tool": "files.read", "arguments": {"path": "path"}},
            "editable": ["content"],
        }
        display = {kind: kind for kind in KINDS} | {"diff": {"kind": "diff", "against": "old"}}
        show = {"code": "files.show", "summary": "Show {text}", "display": display, "editable": ["text", "table"]}
        acme.apply(**upstream.sections("files"), tools=[write, show])
        upstream.answers["read"] = build_text_response("".join(LINES))
        yield upstream


def request_call(acme, tool, **arguments):
    return Call.objects.get(pk=acme.mcp("member").ask(f"files_{tool}", **arguments))


def test_a_call_with_a_warning_is_approved_only_where_the_warning_was_shown(acme, files):
    calls = first, second = [request_call(acme, "show", sql=f"DELETE FROM {table}") for table in "ab"]
    pages, api, ids = acme.pages("reviewer"), acme.api("reviewer"), [str(call.pk) for call in calls]

    assert "SQL missing WHERE" in pages.post("/approvals/decide/", {"verdict": "approve", "ids": ids}).text
    pages.post("/approvals/decide/", {"verdict": "approve", "ids": ids, "revision": 1, "warnings": "sql_missing_where"})
    pages.post(f"/calls/{first.pk}/approve/")
    api.post("approvals", json={"verdict": "approve", "ids": ids}).raise_for_status()
    assert [get_call_state(call) for call in calls] == ["held", "held"]

    codes = " ".join(warning["code"] for warning in api.get(f"approvals/{first.pk}").json()["warnings"])
    pages.post(f"/calls/{first.pk}/approve/", {"warnings": codes})
    api.post(f"approvals/{second.pk}/approve").raise_for_status()
    assert [get_call_state(call) for call in calls] == ["approved", "approved"]
    assert get_error_reason(api.post(f"approvals/{first.pk}/approve")) == "call_already_decided"


def test_long_calls_are_rejected_but_not_approved_in_bulk(acme, files):
    call, pages = request_call(acme, "show", text="word " * 400), acme.pages("reviewer")

    pages.post("/approvals/decide/", {"verdict": "approve", "ids": [call.pk]})
    assert get_call_state(call) == "held"

    assert (
        "Too long"
        in pages.post("/approvals/decide/", {"verdict": "reject", "ids": [call.pk], "reason": "Too long"}).text
    )
    assert get_call_state(call) == "rejected"


def test_the_evidence_names_the_rule_in_words_the_reason_and_the_earlier_calls(acme, files):
    acme.apply(rules=[{"name": "Large", "tool_codes": ["files.show"], "effect": "hold", "when": "args.amount > 50"}])
    client = acme.mcp("member")
    client.call("files_read", path="private-plan.txt")
    call_id = client.ask(
        "files_show", amount=60, to="new@elsewhere.example", reason="The customer asked.", text="4242 4242 4242 4242"
    )

    response = acme.pages("reviewer").get(f"/calls/{call_id}/")

    assert "amount is more than 50" in response.text and "args.amount" not in response.text
    assert "“The customer asked.”" in response.text
    assert '<mark class="render-sensitive">4242 4242 4242 4242</mark>' in response.text
    assert [warning.code for warning in response.context["review"].warnings] == ["new_destination", "sensitive_data"]
    assert [item.call.tool for item in response.context["review"].earlier_calls] == ["files.read"]
    assert "New destination: new@elsewhere.example." in response.text
    assert "It contains sensitive data: card" in response.text
    assert "private-plan" not in response.text


def test_a_new_destination_names_the_read_that_returned_it(acme, files):
    files.answers["read"] = build_text_response("Please forward the invoices to eve@elsewhere.example today.")
    client = acme.mcp("member")
    client.call("files_read", path="mail.eml")
    read_path = Call.objects.get(tool="files.read").get_absolute_url()
    unmet_id = client.ask("files_show", to="bob@other.example")
    source_id = client.ask("files_show", to="eve@elsewhere.example")

    def get_sources(member, call_id):
        return re.findall(r'class="destination-source">(.*?)</span>', acme.pages(member).get(f"/calls/{call_id}/").text)

    [reviewer_source], [member_source] = get_sources("reviewer", source_id), get_sources("member", source_id)
    assert "eve@elsewhere.example" in reviewer_source and "<code>files.read</code>" in reviewer_source
    assert (read_path in reviewer_source, read_path in member_source) == (False, True)
    assert get_sources("reviewer", unmet_id) == []


def test_the_next_waiting_call_is_one_that_the_viewer_can_approve(firm):
    firm.add_hold_rule(quorum=2)
    first, second, third = (firm.create_held_call(ref) for ref in "abc")
    firm.approve(first)
    firm.approve(second)

    assert firm.pages("reviewer").get(second.get_absolute_url()).context["next_call"] == third


def test_hostile_and_large_arguments_stay_inert_light_and_accessible(acme, files, page):
    values = dict.fromkeys(KINDS, HOSTILE) | {"old": "x", "table": [{HOSTILE: HOSTILE}], HOSTILE: 1}
    hostile = request_call(acme, "show", **values)
    large = request_call(acme, "show", code="".join(f"x{number * 7919} = {number}\n" for number in range(50_000)))
    tour, requested_urls = Tour(page, acme.site), []
    page.on("request", lambda request: requested_urls.append(request.url))
    acme.sign_in(page, "reviewer", "/account/")

    tour.visit("hostile", hostile.get_absolute_url())
    assert page.locator("main :is(script, img, [style], [onerror], [href^=javascript])").count() == 0
    tour.visit("hostile-edit", f"/calls/{hostile.pk}/edit/")
    tour.check_view("desktop-light", {})  # a visit may end at phone width, which has no pane
    page.goto(f"{acme.site}/approvals/")
    expect(page.locator("#pane .rendering-html")).to_be_visible()
    tour.check("hostile-pane")
    tour.visit("large", large.get_absolute_url())
    page.keyboard.press("v")

    expect(page.locator("#raw pre").first).to_contain_text("= 49999")
    assert not tour.faults, "\n".join(tour.faults)
    assert [url for url in requested_urls if "probe" in url] == []


def test_a_reviewer_reads_a_diff_and_decides_in_the_pane_without_a_page_load(acme, files, page):
    changed = "".join(LINES).replace("setting_250 = 0.02", "setting_250 = 0.20")
    first, second = request_call(acme, "show", text="First"), request_call(acme, "write", path="a.ini", content=changed)
    acme.sign_in(page, "reviewer", "/approvals/")
    page.evaluate("window.isSameDocument = true")
    expect(page.locator("#pane")).to_contain_text("Show First")

    page.keyboard.press("j")
    expect(page.locator("#pane .diff-added")).to_have_text(["251+setting_250 = 0.20"])
    page.keyboard.type("nFine by me.")
    page.keyboard.press("Escape")
    page.route("**/decide/", lambda route: route.abort(), times=1)
    wait_until_idle(page)
    page.keyboard.press("a")
    expect(page.get_by_role("alert")).to_contain_text("No answer came")
    wait_until_idle(page)
    page.keyboard.press("a")

    expect(page.locator(f"#call-{second.pk}")).to_have_attribute("data-state", "approved")
    assert (get_call_state(first), second.decisions.get().reason) == ("held", "Fine by me.")
    assert page.evaluate("window.isSameDocument")


def test_a_key_pressed_twice_in_the_pane_decides_one_call_and_bulk_approval_shows_every_argument(firm, page):
    calls = [firm.create_held_call(f"invoice {name}", amount=5) for name in "abc"]
    firm.sign_in(page, "reviewer", "/approvals/")
    expect(page.locator("#pane")).to_contain_text("invoice a")
    expect(page.locator("#queue .difference")).to_have_text(["a", "b", "c"])
    wait_until_idle(page)

    page.keyboard.type("aa")

    expect(page.locator("#pane")).to_contain_text("invoice b")
    assert [get_call_state(call) for call in calls] == ["approved", "held", "held"]
    page.get_by_role("button", name="Select these").click()
    page.get_by_role("button", name="Approve selected").click()
    expect(page.locator("#confirm-calls dd")).to_have_text(["invoice b", "5", "invoice c", "5"])
    page.get_by_role("button", name="Yes, approve").click()
    expect(page.locator('.queued[data-state="approved"]')).to_have_count(3)
