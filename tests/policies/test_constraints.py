"""Each field that a page shows as a constraint, changed alone, changes the next call here and in a second process."""

import asyncio
from collections import namedtuple
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from django.conf import settings
from django.db import connection

from accounts.models import Member, Organization, Role
from calls.models import Call
from catalog.forms import AgentForm
from catalog.models import Agent, OrgGrant, Permission, Server, Tool, UserGrant
from harness.clients import McpClient, create_rest_client
from harness.concurrency import wait_until
from harness.install import Install
from policies.forms import RuleForm
from policies.models import Rule
from tests.support.mcp_servers import Upstream, build_text_response, build_tool
from tests.support.provider import script_text, script_tool_calls

REFUND = "helpdesk.refund_order"
ROWS = {
    Organization: {},
    Server: {"code": "helpdesk"},
    Tool: {"code": REFUND},
    Permission: {"code": "helpdesk.order.refund"},
    Agent: {"code": "helpdesk.assistant"},
    OrgGrant: {},
    UserGrant: {"member__name": "support@example.com"},
    Member: {"name": "support@example.com"},
    Role: {"member__name": "support@example.com"},
    Rule: {},
}
HOUR = timedelta(hours=1)
HELD = "hold: 1 reviewer, 72h"
AUTO = {Agent: {"commit_mode": "auto"}}
RULED = AUTO | {Rule: {"active": True}}
WINDOWED = AUTO | {Rule: {"active": True, "window": HOUR, "window_limit": 4.5}}

Case = namedtuple("Case", "model field value after before given", defaults=(HELD, {}))
CASES = [
    Case(Organization, "features", ["beta"], HELD, "refuse: org_grant", {Agent: {"gated_by_feature": "beta"}}),
    Case(Organization, "clients_without_prompt", "withhold", "refuse: withheld"),
    Case(Organization, "second_person", True, "hold: 1 other reviewer, 72h"),
    Case(Organization, "members_confirm_own", True, "hold: 1 reviewer or self, 72h"),
    Case(Organization, "expires_after", HOUR, "hold: 1 reviewer, 1h"),
    Case(Organization, "writes_stopped", True, "refuse: stopped"),
    Case(Server, "active", False, "refuse: tool"),
    Case(Tool, "active", False, "refuse: tool"),
    Case(Tool, "declared_side_effects", "read", "run"),
    Case(Tool, "override_side_effects", "read", "run"),
    Case(Tool, "requires_permissions", ["unheard.of"], "refuse: permission"),
    Case(Tool, "requires_thread", True, "refuse: withheld"),
    Case(Tool, "input_schema", {"type": "object", "required": ["more"]}, "refuse: arguments"),
    Case(Permission, "roles", ["admin"], "refuse: permission"),
    Case(Permission, "added_roles", ["support"], HELD, "refuse: permission", {Permission: {"roles": []}}),
    Case(Agent, "active", False, "refuse: owner"),
    Case(Agent, "tool_codes", ["helpdesk.get_*"], "refuse: owner"),
    Case(Agent, "commit_mode", "auto", "run"),
    Case(Agent, "visibility", "private", "refuse: user_grant"),
    Case(Agent, "gated_by_feature", "beta", "refuse: org_grant"),
    Case(Agent, "expose_to_mcp", False, "refuse: owner"),
    Case(Agent, "writes_stopped", True, "refuse: stopped"),
    Case(OrgGrant, "active", False, "refuse: org_grant"),
    Case(OrgGrant, "allowed_tool_codes", [], "refuse: org_grant"),
    Case(UserGrant, "active", False, "refuse: user_grant"),
    Case(UserGrant, "allowed_tool_codes", [], "refuse: user_grant"),
    Case(Role, "active", False, "refuse: permission"),
    Case(Role, "server", "another", "refuse: permission"),
    Case(Rule, "active", True, HELD, "run", AUTO),
    Case(Rule, "tool_codes", ["helpdesk.get_*"], "run", HELD, RULED),
    Case(Rule, "when", "args.amount > 100", "run", HELD, RULED),
    Case(Rule, "effect", "deny", "refuse: rule", HELD, RULED),
    Case(Rule, "role", "operator", "hold: 1 other operator, 72h", HELD, RULED),
    Case(Rule, "quorum", 2, "hold: 2 other reviewer, 72h", HELD, RULED),
    Case(Rule, "second_person", True, "hold: 1 other reviewer, 72h", HELD, RULED),
    Case(Rule, "expires_after", HOUR, "hold: 1 reviewer, 1h", HELD, RULED),
    Case(Rule, "window_limit", 2, HELD, "run", WINDOWED),
    Case(Rule, "window_sum", "args.amount", HELD, "run", WINDOWED),
    Case(Rule, "window", HOUR, HELD, "run", AUTO | {Rule: {"active": True, "window": HOUR / 10**9, "window_limit": 1}}),
]
# Agent fields that a run reads: the new value, and a predicate over the last model request and the run.
RUN_CASES = {
    "model": ("other", lambda request, run: request.body["model"] == "other"),
    "temperature": (0.25, lambda request, run: request.body.get("temperature") == 0.25),
    "system_prompt": ("Be terse.", lambda request, run: "Be terse." in request.text),
    "provider_binding": ("missing", lambda request, run: "missing" in run.get("error", "")),
    "max_tokens_per_run": (1, lambda request, run: run["status"] == "over_budget"),
    "max_cost_usd_per_run": ("0.000001", lambda request, run: run["status"] == "over_budget"),
    "expose_to_workflow": (False, lambda request, run: "expose_to_workflow" in run.get("error", "")),
}


@pytest.fixture(scope="module")
def second_url(site, tmp_path_factory):
    """The address of another `serve`, on this process's database."""
    with Install.create(tmp_path_factory.mktemp("second")) as other:
        if url := other.env["DATABASE_URL"]:
            other.env["DATABASE_URL"] = urlsplit(url)._replace(path=f"/{connection.settings_dict['NAME']}").geturl()
        other.env |= {"COUNTERSIGN_DATA_DIR": str(settings.DATA_DIR), "COUNTERSIGN_URL": site}
        other.env["COUNTERSIGN_TICK_SECONDS"] = "600"
        other.start_web()
        yield other.url


def update_row(acme, model, /, **values):
    with acme.row.change_atomically():
        assert model.objects.filter(**ROWS[model]).update(**values) == 1


def call_and_format_verdict(url, token, amount):
    McpClient(url, token, mode="legacy").call("helpdesk_refund_order", ticket_id=1, amount=amount)
    call = Call.objects.latest("id")
    hold_texts = [
        f"{hold.quorum} {'other ' * hold.second_person}{hold.role}{' or self' * hold.own_confirmation}, "
        f"{round((call.expires_at - call.created_at) / HOUR)}h"
        for hold in call.holds
    ]
    return ": ".join(filter(None, [call.verdict, call.gate, *hold_texts]))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.model.__name__}.{case.field}")
def test_changing_one_field_changes_the_next_call_in_both_processes(acme, site, second_url, case):
    Rule.objects.create(org=acme.row, name="Refunds", tool_codes=[REFUND], effect="hold", active=False)
    for model, values in case.given.items():
        update_row(acme, model, **values)
    token = acme.token("support", "mcp")
    assert [call_and_format_verdict(site, token, 5), call_and_format_verdict(second_url, token, 6)] == [case.before] * 2

    update_row(acme, case.model, **{case.field: case.value})

    assert [call_and_format_verdict(second_url, token, 7), call_and_format_verdict(site, token, 8)] == [case.after] * 2


def test_suspending_a_member_ends_their_calls_in_both_processes(acme, site, second_url):
    def get_unauthorized_flags():
        return [
            create_rest_client(url, acme.token("support", "mcp")).post(f"{url}/mcp").status_code == 401
            for url in (site, second_url)
        ]

    assert get_unauthorized_flags() == [False, False]
    update_row(acme, Member, active=False)
    assert get_unauthorized_flags() == [True, True]


def test_cache_retry_and_timeout_change_how_the_second_process_sends(acme, second_url):
    def update_one(rows, **values):
        with acme.row.change_atomically():
            assert rows.update(**values) == 1

    def call_and_get_requests(name):
        before = len(crm.calls)
        assert not client.call(name).is_error
        return crm.calls[before:]

    async def respond_slowly(arguments):
        await asyncio.sleep(1.5)
        return build_text_response("Done.")

    with Upstream([build_tool("search", "read"), build_tool("send"), build_tool("slow", "read")]) as crm:
        crm.answers["slow"] = respond_slowly
        acme.apply(**crm.sections("crm", "auto"))
        client = McpClient(second_url, acme.token("member", "mcp"), mode="legacy")

        assert [len(call_and_get_requests("crm_search")) for _ in range(2)] == [1, 1]
        update_one(Tool.objects.filter(code="crm.search"), cache_seconds=600)
        assert [len(call_and_get_requests("crm_search")) for _ in range(2)] == [1, 0]
        acme.mcp("member").call("crm_send")  # through the first process
        assert [len(call_and_get_requests("crm_search")) for _ in range(2)] == [1, 0]

        assert list(call_and_get_requests("crm_send")[0].arguments) == []
        keyed = {"mode": "idempotency_key", "key_location": "argument", "key_name": "key"}
        update_one(Tool.objects.filter(code="crm.send"), override_retry=keyed)
        assert list(call_and_get_requests("crm_send")[0].arguments) == ["key"]

        assert call_and_get_requests("crm_slow")
        update_one(Server.objects.filter(code="crm"), timeout_seconds=1)
        assert client.call("crm_slow").is_error


@pytest.mark.parametrize("field", RUN_CASES)
def test_changing_one_field_changes_the_next_run_in_the_second_process(acme, second_url, provider, field):
    value, is_applied = RUN_CASES[field]
    provider.bind(acme, prices={"scripted-1": {"input": "3", "output": "15"}})
    update_row(acme, Agent, expose_to_workflow=True)
    api = create_rest_client(second_url, acme.token("support", "api"))

    def execute_run():
        provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("Done."))
        started = api.post("agents/helpdesk.assistant/runs", json={"prompt": "Go.", "tools": ["helpdesk.list_tickets"]})
        if not started.is_success:
            return {"status": None, "error": started.text}
        path = f"runs/{started.json()['id']}"
        wait_until(lambda: api.get(path).json()["status"] not in ("queued", "running"), 90)
        return api.get(path).json()

    before = execute_run()
    assert (before["status"], is_applied(provider.requests[-1], before)) == ("ok", False)
    update_row(acme, Agent, **{field: value})
    after = execute_run()
    assert is_applied(provider.requests[-1], after)


@pytest.mark.unit
def test_every_field_of_the_agent_and_rule_forms_has_a_case_or_is_a_label():
    labels = {"code", "name", "description", "kind", "product"}
    columns = {"within": "window", "sum": "window_sum", "over": "window_limit"}

    for model, form in ((Agent, AgentForm), (Rule, RuleForm)):
        covered = {case.field for case in CASES if case.model is model} | RUN_CASES.keys()
        assert {columns.get(name, name) for name in form.base_fields} - labels - covered == set()
