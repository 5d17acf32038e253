"""The standing agent form: the step builder, references, derived codes and failed drafts."""

import json
import re

import pytest
from playwright.sync_api import expect

from catalog.models import Tool
from catalog.schemas import InputSchema
from schedules.models import StandingAgent
from schedules.step_builder import MAX_NESTED_FIELDS, build_field_tree, parse_steps
from tests.runs.support import GET, LIST, REPLY, build_step
from tests.schedules.test_creation import MINE, NEW
from tests.support.provider import provider, script_error  # noqa: F401

FORM = {"agent": MINE["agent"], "schedule": "@daily", "timezone": "UTC", "required_tools": LIST}
REFERENCE = "{{ steps.1.tickets.0.id }}"


def get_step(page, number):
    return page.get_by_role("listitem", name=f"Step {number}")


def press_button(scope, name):
    button = scope.get_by_role("button", name=name)
    button.focus()
    expect(button).to_be_enabled()
    button.press("Enter")


def add_step(page, tool):
    press_button(page, "Add a step")
    expect(page.locator(".step-card").last.get_by_label("Tool", exact=True)).to_be_focused()
    page.keyboard.type(tool)
    expect(page.locator(".step-card").last.get_by_label("Tool", exact=True)).to_have_value(tool)
    expect(page.locator(".step-card").last.locator(".helptext").first).to_be_visible()


def read_steps(page):
    return json.loads(page.locator("#id_steps").input_value())


@pytest.mark.parametrize("width", [1280, 375])
def test_steps_are_built_reordered_and_removed_by_keyboard(acme, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    acme.sign_in(page, "admin", NEW)
    page.get_by_label("Name", exact=True).fill("Reply")
    for tool in (GET, LIST, REPLY):
        add_step(page, tool)
    get_step(page, 2).get_by_label("status").first.select_option("open")
    get_step(page, 3).get_by_role("textbox", name="body").press_sequentially("Hello: {you}\n12")
    press_button(get_step(page, 3), "Use a result… for ticket_id")
    page.keyboard.type("tickets.0.id")
    press_button(page, "Insert")
    expect(get_step(page, 3).get_by_role("textbox", name="ticket_id")).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert get_step(page, 3).bounding_box()["width"] > 280

    press_button(page, "Move up step 3")
    expect(page.locator(".toasts")).to_contain_text("Step 3 uses the result of step 2")
    press_button(page, "Move down step 1")
    assert [step["tool"] for step in read_steps(page)] == [LIST, GET, REPLY]
    press_button(page, "Remove step 2")
    press_button(page, "Dry run and arm")

    expect(page.get_by_role("heading", level=1)).to_contain_text("Reply")
    standing_agent = StandingAgent.objects.get()
    assert standing_agent.required_tools == [LIST, REPLY]
    assert standing_agent.steps == [
        build_step(LIST, status="open"),
        build_step(REPLY, ticket_id=REFERENCE, body="Hello: {you}\n12"),
    ]


def test_nested_fields_are_edited_without_changing_other_values(acme, page):
    line = {"type": "object", "properties": {"count": {"type": "integer"}}}
    properties = {"lines": {"type": "array", "items": line}, "urgent": {"type": "boolean"}, "id": {"type": "integer"}}
    with acme.row.change_atomically():
        Tool.objects.filter(code=LIST).update(input_schema={"type": "object", "properties": properties})
    stored = {"id": 2**63 + 1, "extra": {"empty": [], "text": "12", "none": None}, "blank": ""}
    acme.sign_in(page, "admin", NEW)
    page.get_by_text("Edit as YAML or JSON").click()
    page.get_by_label("fixed steps").fill("- tool: [")
    expect(page.locator("#step-status")).to_contain_text("line 1")
    expect(page.get_by_role("button", name="Add a step")).to_be_disabled()
    page.get_by_label("fixed steps").fill(json.dumps([build_step(LIST, **stored)]))

    press_button(page, "Add an item to lines")
    page.keyboard.type("x")
    assert "whole number" in page.evaluate("document.activeElement.validationMessage")
    page.get_by_role("textbox", name="count").fill("3")
    page.get_by_label("urgent").select_option("false")

    assert read_steps(page) == [build_step(LIST, **stored, lines=[{"count": 3}], urgent=False)]


def test_fields_follow_references_and_are_bounded_for_a_recursive_schema():
    node = {"type": "object", "properties": {f"child{n}": {"$ref": "#/$defs/node"} for n in range(30)}}
    properties = {"tree": {"$ref": "#/$defs/node"}, "size": {"anyOf": [{"enum": [1, 2]}, {"type": "null"}]}}

    root = build_field_tree(InputSchema({"properties": properties, "required": ["tree"], "$defs": {"node": node}}))

    tree, size = root["fields"]
    assert (tree["required"], len(tree["fields"]), size["required"], size["options"]) == (True, 30, False, ["1", "2"])
    assert json.dumps(root).count('"name"') <= MAX_NESTED_FIELDS + 30


def test_only_declarable_tools_are_described(acme):
    values = FORM | {"steps": json.dumps([{"tool": "helpdesk/list_tickets"}, {"tool": REPLY}])}

    description = acme.pages("member").post("/standing-agents/-/steps/", values).json()

    assert [step["tool"] for step in description["steps"]] == [LIST, REPLY]
    assert list(description["tools"]) == [LIST]


@pytest.mark.parametrize("value", [REFERENCE, f"{REFERENCE} is late", f"Ticket {REFERENCE}"])
def test_a_reference_needs_no_quotes(value):
    text = f"- tool: a\n  arguments:\n    plain: {value}\n    nested: {{list: [{value}], quoted: '{value}'}}"

    assert parse_steps(text) == [build_step("a", plain=value, nested={"list": [value], "quoted": value})]


def test_a_name_in_any_script_gets_its_own_code(acme):
    names = ["朝の報告", "Утренний отчёт", "Отчёт 2", "Сводка 2", "Café report"]
    for name in names:
        assert acme.pages("admin").post(NEW, FORM | {"name": name, "steps": f"- tool: {LIST}"}).status_code == 302

    codes = dict(StandingAgent.objects.values_list("name", "code"))
    assert (len(codes), codes["Café report"]) == (len(names), "cafe-report")
    assert re.fullmatch(r"standing-agent-[0-9a-f]{6}", codes["朝の報告"])


def test_a_failed_draft_keeps_the_form(acme, page, provider):  # noqa: F811
    provider.bind(acme)
    provider.script(script_error(400))
    acme.sign_in(page, "admin", NEW)
    page.get_by_label("Name", exact=True).fill("Half done")
    page.get_by_label("Schedule", exact=True).fill("5 4 * * *")
    add_step(page, LIST)
    page.get_by_label("Say it in one sentence").fill("Count the tickets")
    page.keyboard.press("Enter")

    expect(page.get_by_text("did not take the request")).to_be_visible(timeout=60_000)
    expect(page.get_by_label("Name", exact=True)).to_have_value("Half done")
    expect(page.get_by_label("Schedule", exact=True)).to_have_value("5 4 * * *")
    expect(get_step(page, 1).get_by_label("Tool", exact=True)).to_have_value(LIST)
    expect(page.locator(f"#picker [value='{LIST}']")).to_be_checked()
