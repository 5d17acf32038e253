"""A change after which a call needs fewer approvals names that call before it is saved."""

import pytest
from django.core.management import CommandError
from django.urls import reverse

from accounts.models import AuditEvent
from calls.models import Call
from catalog.models import Agent, OrgGrant, Tool
from harness.confirmation import (
    HEADER,
    create_unconfirming_client,
    find_digest,
    is_confirmation_page,
    submit_confirmation,
)
from harness.organization import MANIFEST
from policies.models import Rule
from provisioning.models import Declaration
from tests.support.files import UNREACHABLE_URL, build_manifest, run_command, write_file
from tests.support.mcp_servers import Upstream, build_tool

HITL, AUTO = "helpdesk.assistant", "refunder"
REFUND = "helpdesk.refund_order"
LARGE_REFUNDS = {"name": "Large", "tool_codes": [REFUND], "when": "has(args.amount) && args.amount > 100"}


@pytest.fixture
def org(acme):
    """`support` has opted into a `hitl` agent and an `auto` agent that both have the refund tool."""
    for member in acme.file["members"]:
        if member["email"] == "support@example.com":
            member["agents"] = [HITL, AUTO]
    acme.apply(
        agents=[{"code": AUTO, "tool_codes": [REFUND], "commit_mode": "auto", "expose_to_mcp": True}],
        grants=[*acme.file["grants"], {"agent": AUTO, "allowed_tool_codes": [REFUND]}],
    )
    return acme


def request_refund(org, amount=5):
    org.mcp("support").call("helpdesk_refund_order", ticket_id=1, amount=amount)
    return Call.objects.latest("id").state


@pytest.mark.parametrize(
    ("who", "method", "path", "body"),
    [
        ("admin", "DELETE", f"agents/{HITL}/grant", None),
        ("admin", "PUT", f"agents/{HITL}/grant", {"allowed_tool_codes": ["helpdesk.get_ticket"]}),
        ("admin", "PATCH", f"agents/{HITL}", {"active": False}),
        ("admin", "PATCH", f"tools/{REFUND}", {"side_effects": "read"}),
        ("support", "DELETE", f"agents/{HITL}/opt-in", None),
    ],
)
def test_rest_refuses_a_loosening_until_its_digest_is_confirmed(org, who, method, path, body):
    client = create_unconfirming_client(org, who)
    response = client.request(method, path, json=body, headers={HEADER: "0" * 32})

    assert (response.status_code, request_refund(org)) == (409, "held")
    error = response.json()["error"]
    assert error["code"] == "confirmation_required"
    assert [(each["tools"], "support@example.com" in each["members"]) for each in error["loosened"]] == [
        ([REFUND], True)
    ]
    client.request(method, path, json=body, headers={HEADER: error["digest"]}).raise_for_status()
    assert request_refund(org, 6) not in ("held", "refused")
    assert AuditEvent.objects.get(action="approvals.loosened").actor == f"{who}@example.com"


def test_a_member_who_opts_out_confirms_and_returns_to_the_agent_page(org, page):
    org.sign_in(page, "support", reverse("agent", args=[HITL]))
    agent_url = page.url
    page.get_by_role("button", name="Opt out").click()
    page.get_by_role("heading", name="Let 1 tool run with fewer approvals?").wait_for(timeout=5000)
    assert REFUND in page.locator("main").inner_text()
    assert request_refund(org) == "held"

    page.get_by_role("button", name="Save and allow fewer approvals").click()

    page.get_by_role("button", name="Opt in with these tools").wait_for()
    assert (page.url, request_refund(org, 6)) == (agent_url, "succeeded")


def test_a_confirmation_does_not_cover_calls_that_it_did_not_show(org):
    admin = org.pages("admin")
    shown = admin.post(reverse("disable_agent", args=[HITL]))
    assert is_confirmation_page(shown)
    org.api("admin").put(f"agents/{AUTO}/opt-in", json={}).raise_for_status()

    shown_again = submit_confirmation(admin, shown)

    assert "admin@example.com, support@example.com" in shown_again.text
    assert OrgGrant.objects.get(agent__code=HITL).active
    assert submit_confirmation(admin, shown_again).status_code == 302
    assert not OrgGrant.objects.get(agent__code=HITL).active


def test_reconciling_an_agent_back_to_auto_is_confirmed(org):
    org.api("admin").patch(f"agents/{AUTO}", json={"commit_mode": "hitl"}).raise_for_status()
    org.apply()
    admin, url = (
        org.pages("admin"),
        reverse("reconcile_file_mismatch", args=[Declaration.objects.get(is_drifted=True).pk]),
    )

    shown = admin.post(url, {"keep": "file"})

    assert Agent.objects.get(code=AUTO).commit_mode == "hitl"
    submit_confirmation(admin, shown)
    assert Agent.objects.get(code=AUTO).commit_mode == "auto"


def test_apply_refuses_a_loosening_until_it_is_given_the_digest(org):
    org.file["grants"] = org.file["grants"][1:]
    org.write()

    with pytest.raises(CommandError, match=REFUND) as refusal:
        run_command("apply", org.path)

    assert request_refund(org) == "held"
    run_command("apply", org.path, "--expect", find_digest(refusal.value))
    assert request_refund(org, 6) == "succeeded"


@pytest.mark.parametrize(
    ("change", "is_loosening"),
    [
        ({"when": "has(args.amount) && args.amount > 50"}, False),
        ({"when": ""}, False),
        ({"effect": "deny", "quorum": 1}, False),
        ({"name": "Renamed"}, False),
        ({"when": "has(args.amount) && args.amount > 500"}, True),
        ({"quorum": 1}, True),
        ({"role": "operator"}, True),
        ({"tool_codes": ["helpdesk.reply_to_ticket"]}, True),
    ],
)
def test_only_a_rule_change_that_loosens_needs_confirmation(acme, change, is_loosening):
    admin, rule = create_unconfirming_client(acme, "admin"), LARGE_REFUNDS | {"effect": "hold", "quorum": 2}
    rule_id = admin.post("rules", json=rule).json()["id"]

    assert admin.put(f"rules/{rule_id}", json=rule | change).status_code == (409 if is_loosening else 200)


def test_publishing_a_renamed_argument_that_a_rule_tests_is_refused(org, tmp_path):
    org.apply(rules=[LARGE_REFUNDS | {"effect": "deny"}])
    renamed = write_file(tmp_path / "app.yaml", MANIFEST.read_text().replace("amount", "total"))

    with pytest.raises(CommandError, match=r"“Large” tests for args\.amount"):
        run_command("publish", renamed, "--org", "acme")

    assert "amount" in Tool.objects.get(code=REFUND).input_schema["properties"]
    both = LARGE_REFUNDS | {"when": f"{LARGE_REFUNDS['when']} || has(args.total) && args.total > 100", "effect": "deny"}
    org.api("admin").put(f"rules/{Rule.objects.get().pk}", json=both).raise_for_status()
    with pytest.raises(CommandError, match="schema changes") as refusal:
        run_command("publish", renamed, "--org", "acme")
    run_command("publish", renamed, "--org", "acme", "--expect", find_digest(refusal.value))
    org.mcp("support").call("helpdesk_refund_order", ticket_id=1, total=5000)
    assert Call.objects.get().gate == "rule"


def test_accepting_a_renamed_argument_that_a_rule_tests_is_refused(acme):
    def define_tool(argument):
        return build_tool("pay") | {"inputSchema": {"type": "object", "properties": {argument: {"type": "number"}}}}

    with Upstream([define_tool("amount")]) as server:
        acme.apply(**server.sections("crm"), rules=[LARGE_REFUNDS | {"tool_codes": ["crm.*"], "effect": "deny"}])
        server.tools = [define_tool("total")]
        admin = acme.api("admin")
        admin.post("servers/crm/sync").raise_for_status()

    response = admin.post("servers/crm/changes/accept", json={"up_to": 2**31 - 1})

    assert (response.status_code, list(Tool.objects.get(code="crm.pay").input_schema["properties"])) == (
        422,
        ["amount"],
    )


def test_a_tool_that_is_renamed_out_of_its_rule_is_named(org, tmp_path):
    org.apply(rules=[LARGE_REFUNDS | {"effect": "deny"}])
    renamed = write_file(tmp_path / "app.yaml", MANIFEST.read_text().replace("refund_order", "pay_back"))

    with pytest.raises(CommandError, match=r"helpdesk\.pay_back: the rule “Large” no longer covers it"):
        run_command("publish", renamed, "--org", "acme")


def test_apply_names_the_tools_that_a_first_listing_marks_read_only(acme):
    with Upstream([build_tool("search", "read"), build_tool("purge", "read"), build_tool("send")]) as server:
        acme.file |= server.sections("crm") | {"tools": [{"code": "crm.purge", "side_effects": "write"}]}
        acme.write()
        lines = run_command("apply", acme.path, "--dry-run").splitlines()

    assert [line.rpartition(": ")[2] for line in lines if "readOnlyHint" in line] == ["crm.search"]


def test_enabling_a_disabled_agent_offers_its_earlier_tools(acme):
    api, url = acme.api("admin"), reverse("agent", args=[HITL])
    api.put(f"agents/{HITL}/grant", json={"allowed_tool_codes": ["helpdesk.get_ticket"]}).raise_for_status()
    api.delete(f"agents/{HITL}/grant").raise_for_status()

    assert acme.pages("admin").get(url).context["picker"].patterns == ["helpdesk.get_ticket"]


def test_opting_in_again_keeps_the_earlier_tools(acme):
    api, pages = acme.api("member"), acme.pages("member")
    api.put(f"agents/{HITL}/opt-in", json={"allowed_tool_codes": ["helpdesk.get_ticket"]}).raise_for_status()
    api.delete(f"agents/{HITL}/opt-in").raise_for_status()
    assert pages.get(reverse("agent", args=[HITL])).context["picker"].patterns == ["helpdesk.get_ticket"]

    pages.post(reverse("opt_in", args=[HITL]))

    assert api.get(f"agents/{HITL}/opt-ins").json()["items"][0]["allowed_tool_codes"] == ["helpdesk.get_ticket"]


def test_an_agent_that_a_manifest_lists_again_returns_disabled_and_announced(acme, tmp_path):
    def publish_agents(*agents):
        file = write_file(tmp_path / "shop.json", build_manifest({"code": "shop.order"}, agents=list(agents)))
        return run_command("publish", file, "--org", "acme", "--address", UNREACHABLE_URL)

    agent, admin = {"code": "shop.bot", "tool_codes": ["shop.*"], "expose_to_mcp": True}, acme.api("admin")
    publish_agents(agent)
    admin.put("agents/shop.bot/grant", json={"allowed_tool_codes": ["shop.*"]}).raise_for_status()
    acme.api("member").put("agents/shop.bot/opt-in", json={}).raise_for_status()
    publish_agents()

    output = publish_agents(agent)

    assert "shop_order" not in acme.mcp("member").tools()
    assert admin.get("agents/shop.bot").json()["enabled"] is False
    assert "+ agent shop.bot (restored)" in output
    assert "member@example.com" in output


@pytest.mark.parametrize(("effect", "state"), [("hold", "held"), ("deny", "refused")])
@pytest.mark.parametrize("is_usable", [True, False], ids=["usable schema", "unusable schema"])
def test_a_rule_matches_a_tool_that_a_sync_made_stricter_until_an_admin_confirms(acme, effect, state, is_usable):
    def sync_and_call(number):
        admin.post("servers/crm/sync").raise_for_status()
        acme.mcp("member").call("crm_send", n=number)
        return Call.objects.latest("id").state

    admin = create_unconfirming_client(acme, "admin")
    rule = {"name": "Writes", "tool_codes": ["crm.*"], "when": 'tool.side_effects == "write"', "effect": effect}
    unusable = {"inputSchema": {"type": "object", "properties": {"a": {"type": "text"}}}}
    with Upstream([build_tool("send", "write")]) as crm:
        acme.apply(**crm.sections("crm", "auto"), rules=[rule])
        crm.tools = [build_tool("send", "destructive", **({} if is_usable else unusable))]
        assert sync_and_call(1) == state
        assert Tool.objects.get(code="crm.send").side_effects == "destructive"

        crm.tools = [build_tool("send", "destructive")]
        assert sync_and_call(2) == state
        body = {"ids": [change["id"] for change in admin.get("servers/crm/changes").json()["items"]]}
        error = admin.post("servers/crm/changes/accept", json=body).json()["error"]
        assert (error["code"], error["loosened"][0]["tools"]) == ("confirmation_required", ["crm.send"])
        assert sync_and_call(3) == state

        admin.post("servers/crm/changes/accept", json=body, headers={HEADER: error["digest"]}).raise_for_status()
        assert sync_and_call(4) == "succeeded"
