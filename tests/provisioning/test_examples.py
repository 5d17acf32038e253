"""The files that the manual shows."""

import re

from core.documents import Document
from harness.organization import Org
from harness.prerequisites import ROOT
from provisioning.apply import apply_file
from schedules.models import StandingAgent
from tests.support.files import UNREACHABLE_URL, create_recording_app, grant_to_member, run_command, write_file
from tests.support.provider import script_text, script_tool_calls

DOCS = ROOT / "docs"


def get_code_blocks(page, language="yaml"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_rules_standing_agent_budget_and_steps_in_the_manual_are_accepted(acme, provider):
    shown = [block for page in ("rules.md", "operators.md", "models.md") for block in get_code_blocks(page)]
    rules, prompted, budget, steps = (Document("manual", block).data for block in shown)
    tools = [step["tool"] for step in steps["steps"]]
    fixed = {name: prompted[name] for name in ("agent", "run_as", "schedule")} | steps
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("One is open."))
    channel = {"name": prompted["channel"], "kind": "chat", "url": UNREACHABLE_URL}
    acme.api("admin").post("channels", json=channel).raise_for_status()

    acme.apply(
        agents=[{"code": "thrifty", "tool_codes": ["helpdesk.*"], **budget}],
        standing_agents=[prompted, {"code": "replies", "required_tools": tools, **fixed}],
        **rules,
    )

    assert list(StandingAgent.objects.values_list("armed", "unarmed_reason")) == [(True, "")] * 2


def test_the_examples_apply_publish_and_work(site, helpdesk, tmp_path, monkeypatch):
    with create_recording_app() as stock:
        for name, value in {"HELPDESK_URL": helpdesk.url, "STOCK_URL": stock.url, "STOCK_KEY": "key"}.items():
            monkeypatch.setenv(name, value)
        apply_file(DOCS / "examples/org.yaml")
        admin = Org(site, tmp_path, {"org": "acme"}).mcp("admin")
        admin.call("stock_get_level", sku="A1")
        admin.ask("stock_set_level", sku="A1", count=3)
    assert [(request.line, request.headers["x-api-key"]) for request in stock.requests] == [("GET /items/A1", "key")]

    run_command("publish", DOCS / "examples/ticket-digest", "--org", "acme")
    assert StandingAgent.objects.get().armed

    first = get_code_blocks("app-authors.md")[0]
    printed = run_command(
        "publish", write_file(tmp_path / "app.manifest.yaml", first), "--org", "acme", "--address", UNREACHABLE_URL
    )
    assert "+ tool notes.add" in printed
    assert "Advice" not in printed


def test_the_guides_python_checks_the_token_that_its_manifest_is_sent(acme, tmp_path):
    shown = {}
    exec(get_code_blocks("app-authors.md", "python")[0].replace("http://127.0.0.1:8000", acme.site), shown)
    notes = Document(
        "manual", get_code_blocks("app-authors.md")[0].replace("side_effects: write", "side_effects: read")
    ).data
    del notes["spec"]["ai"]["tools"][0]["approval_retry"]

    with create_recording_app() as app:
        grant_to_member(acme, {"code": "notes", "manifest": notes, "address": app.url}).call("notes_add", text="Hello")

    claims = shown["claims"](app.requests[0].headers["authorization"])
    assert (claims["org"], claims["sub"]) == ("acme", "member@example.com")
