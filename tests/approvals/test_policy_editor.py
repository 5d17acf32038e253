"""The policy pages, the condition builder, replay, suggestions and proposals."""

import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from playwright.sync_api import expect

from accounts.models import AuditEvent
from approvals import policy_replay
from approvals.actions import approve_call, reject_call
from approvals.models import PolicyProposal
from calls.models import Call
from catalog.models import Tool
from harness.confirmation import create_unconfirming_client, is_confirmation_page, submit_confirmation
from policies.models import AutoApproval, Rule
from tests.support.errors import get_error_reason
from tests.support.html_forms import parse_page

SMALL_REFUNDS = {
    "name": "Small refunds",
    "tool_codes": ["helpdesk.refund_order"],
    "when": "args.amount <= 20",
    "allow": ["destructive"],
    "sample_percent": 0,
}


def request_refund(acme, amount, ticket_id=1):
    acme.mcp("support").call("helpdesk_refund_order", ticket_id=ticket_id, amount=amount)
    return Call.objects.latest("id")


def decide_refunds(acme, approved=(), rejected=()):
    """Return the rejected calls."""
    reviewer, first_ticket = acme.member("reviewer"), Call.objects.count() + 1
    calls = [request_refund(acme, amount, first_ticket + index) for index, amount in enumerate([*approved, *rejected])]
    for index, call in enumerate(calls):
        (approve_call if index < len(approved) else reject_call)(call, by=reviewer)
    return calls[len(approved) :]


def get_replay(acme, **changes):
    return acme.api("admin").post("auto-approvals/check", json=SMALL_REFUNDS | changes).json()["replay"]


def get_suggestions(acme):
    return acme.api("admin").get("auto-approvals/suggestions").json()["items"]


def test_replay_counts_covered_decisions_and_lists_the_rejected_call(acme):
    rejected, _ = decide_refunds(acme, approved=[5, 10, 20, 21], rejected=[15, 90])
    request_refund(acme, 1, ticket_id=99)

    replay = get_replay(acme)

    assert replay["summary"] == "It would have covered 3 approved calls and 1 rejected."
    assert (replay["calls"], replay["saved_per_week"], replay["mismatches"]) == (6, 3, {"condition": 1})
    assert replay["objections"] == [{"id": str(rejected.pk), "tool": "helpdesk.refund_order", "outcome": "rejected"}]
    assert get_replay(acme, allow=[])["mismatches"] == {"destructive": 4}
    limited = get_replay(acme, limit={"calls": 2})
    assert (limited["approved"], limited["over_limit"], limited["rejected"]) == (2, 1, 1)
    assert not AutoApproval.objects.exists()


def test_checking_a_policy_warns_only_if_expires_on_is_in_the_past(acme):
    def get_warnings(expires_on):
        body = SMALL_REFUNDS | {"expires_on": expires_on}
        return acme.api("admin").post("auto-approvals/check", json=body).json()["warnings"]

    assert get_warnings("2999-01-01") == []
    (warning,) = get_warnings("2020-01-01")
    assert "2020-01-01" in warning


def test_replay_leaves_out_calls_that_a_rule_still_holds(acme):
    acme.apply(
        rules=[{"name": "Over 7", "tool_codes": ["*"], "when": "has(args.amount) && args.amount > 7", "effect": "hold"}]
    )
    decide_refunds(acme, approved=[5, 10])
    assert get_replay(acme)["approved"] == 1

    acme.apply(rules=[])

    assert get_replay(acme)["approved"] == 2


def test_replay_uses_the_original_arguments_of_a_corrected_call(acme):
    decide_refunds(acme, approved=[50])
    edit = {"revision": 2, "member": "reviewer", "at": "", "changed_paths": ["amount"]}
    Call.objects.update(edit_count=1, edit_data=[edit | {"previous_arguments": {"ticket_id": 1, "amount": 5}}])

    replay = get_replay(acme)

    assert (replay["approved"], replay["corrected"], len(replay["objections"])) == (0, 1, 1)


def test_replay_is_bounded_and_newer_approvals_cannot_hide_a_rejection(acme, monkeypatch):
    decide_refunds(acme, rejected=[4])
    decide_refunds(acme, approved=[1, 2, 3, 5])
    monkeypatch.setattr(policy_replay, "MAX_LOADED_CALLS", 2)

    replay = get_replay(acme)

    assert (replay["approved"], replay["rejected"], replay["complete"]) == (2, 1, False)


def test_a_suggestion_needs_many_approvals_and_no_rejection_inside_it(acme):
    decide_refunds(acme, approved=range(2, 11), rejected=[80])
    assert get_suggestions(acme) == []

    decide_refunds(acme, approved=[12.5])

    (suggestion,) = get_suggestions(acme)
    assert suggestion["definition"] == {
        "name": "Routine calls to helpdesk.refund_order",
        "tool_codes": ["helpdesk.refund_order"],
        "when": "args.amount >= 2 && args.amount <= 12.5",
        "agents": ["helpdesk.assistant"],
        "members": ["support@example.com"],
        "allow": ["destructive"],
    }
    assert (suggestion["replay"]["approved"], suggestion["replay"]["saved_per_week"]) == (10, 10)
    assert not AutoApproval.objects.exists()

    decide_refunds(acme, rejected=[6])

    assert get_suggestions(acme) == []


def test_a_saved_suggestion_covers_calls_and_is_no_longer_suggested(acme):
    decide_refunds(acme, approved=range(1, 11))
    definition = get_suggestions(acme)[0]["definition"] | {"sample_percent": 0}
    assert create_unconfirming_client(acme, "admin").post("auto-approvals", json=definition).status_code == 409

    acme.api("admin").post("auto-approvals", json=definition).raise_for_status()

    assert [request_refund(acme, amount, 50).is_approved_by_policy for amount in (7, 11)] == [True, False]
    assert get_suggestions(acme) == []
    assert get_replay(acme)["automatic"] == 1


def test_the_list_costs_the_same_queries_for_any_history(acme):
    admin = acme.pages("admin")

    def count_queries():
        admin.get("/policies/")
        with CaptureQueriesContext(connection) as queries:
            assert admin.get("/policies/").status_code == 200
        return len(queries)

    acme.apply(auto_approvals=[SMALL_REFUNDS | {"when": "args.amount < 1"}])
    initial_count = count_queries()
    decide_refunds(acme, approved=range(1, 11), rejected=[50])
    acme.apply(auto_approvals=[SMALL_REFUNDS | {"name": name, "when": "args.amount < 1"} for name in "abc"])

    assert count_queries() == initial_count <= 16


def test_the_list_shows_usage_owner_suspension_and_changed_tools(acme):
    policy_id = acme.api("admin").post("auto-approvals", json=SMALL_REFUNDS).json()["id"]
    call, admin = request_refund(acme, 5), acme.pages("admin")
    with acme.row.change_atomically():
        AutoApproval.objects.update(suspended_at=timezone.now(), rejected_call_id=call.pk)
        Tool.objects.filter(code="helpdesk.refund_order").update(description="Changed")

    response = admin.get("/policies/")

    for text in ("Approved 1 call and sampled 0", "admin@example.com answers for it", "Suspended", "new or changed"):
        assert text in response.text
    assert "/switch/" not in acme.pages("auditor").get("/policies/").text
    form = next(form for form in parse_page(response).forms if "confirm-tools" in form.action)
    assert form.submit(admin).status_code == 302
    submit_confirmation(admin, admin.post(f"/policies/{policy_id}/switch/", {"on": ""}))
    assert request_refund(acme, 6).is_approved_by_policy


def test_the_list_warns_of_a_policy_that_cannot_cover_its_tool(acme):
    admin = acme.pages("admin")
    acme.apply(auto_approvals=[SMALL_REFUNDS | {"allow": []}])
    assert "allow: [destructive]" in admin.get("/policies/").text

    acme.apply(auto_approvals=[SMALL_REFUNDS])

    assert "does not cover" not in admin.get("/policies/").text


def test_the_recipe_for_small_amounts_excludes_negative_amounts(acme):
    form = acme.pages("admin").get("/policies/new/?start=amount").context["form"]

    assert form["when"].value() == "args.amount >= 0 && args.amount <= 20"


def test_the_page_of_a_call_names_the_policy_that_approved_or_sampled_it(acme):
    acme.apply(auto_approvals=[SMALL_REFUNDS])
    covered, uncovered = request_refund(acme, 5), request_refund(acme, 30)
    acme.apply(auto_approvals=[SMALL_REFUNDS | {"sample_percent": 100}])
    sampled, admin = request_refund(acme, 6), acme.pages("admin")

    assert "Approved without a person by “Small refunds”" in admin.get(f"/calls/{covered.pk}/").text
    assert "Rejecting this call suspends the policy" in admin.get(f"/calls/{sampled.pk}/").text
    assert "call-policy" not in admin.get(f"/calls/{uncovered.pk}/").text
    assert "/propose-policy/" in acme.pages("reviewer").get(f"/calls/{uncovered.pk}/").text


def test_a_saved_policy_comes_back_unchanged_through_the_editor(acme):
    expires_on = str(timezone.now().date() + timedelta(days=9))
    extras = {"members": ["support@example.com"], "limit": {"calls": 7, "within": "90m"}, "expires_on": expires_on}
    policy_id = acme.api("admin").post("auto-approvals", json=SMALL_REFUNDS | extras).json()["id"]
    admin, before = acme.pages("admin"), list(AutoApproval.objects.values())
    form = next(form for form in parse_page(admin.get(f"/policies/{policy_id}/")).forms if "save" in form.values)

    assert form.submit(admin).status_code == 302

    assert list(AutoApproval.objects.values()) == before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("when", "args.amont < 5"),
        ("agents", "nobody"),
        ("members", "x@example.com"),
        ("calls", "0"),
        ("within", "soon"),
    ],
)
def test_the_editor_shows_an_error_at_its_field(acme, field, value):
    response = acme.pages("admin").post("/policies/new/", SMALL_REFUNDS | {field: value, "save": ""})

    assert list(response.context["form"].errors) == [field]
    assert not AutoApproval.objects.exists()


def test_a_reviewer_proposes_and_only_an_admin_saves(acme):
    call, admin = request_refund(acme, 12), acme.pages("admin")
    body = {"call_id": str(call.pk), "note": "Shipping costs"}
    assert get_error_reason(acme.api("support").post("policy-proposals", json=body)) == "not_decider"

    proposal = acme.api("reviewer").post("policy-proposals", json=body).json()

    assert proposal["definition"]["when"] == "args.amount >= 0 && args.amount <= 12"
    assert acme.api("second").post("policy-proposals", json=body).status_code == 409
    assert (Call.objects.get().state, AutoApproval.objects.count()) == ("held", 0)
    assert "1 proposed policy" in admin.get("/").text
    editor = admin.get(f"/policies/new/?proposal={proposal['id']}")
    response = next(form for form in parse_page(editor).forms if "save" in form.values).submit(admin)
    assert is_confirmation_page(response)
    assert PolicyProposal.objects.exists()
    submit_confirmation(admin, response)
    assert (AutoApproval.objects.get().when, PolicyProposal.objects.count()) == (proposal["definition"]["when"], 0)
    assert AuditEvent.objects.get(action="policy_proposal.accepted").actor == "admin@example.com"


def test_a_declined_proposal_leaves_no_policy(acme):
    acme.pages("reviewer").post(f"/calls/{request_refund(acme, 12).pk}/propose-policy/")
    (proposal,) = acme.api("admin").get("policy-proposals").json()["items"]

    assert acme.api("admin").delete(f"policy-proposals/{proposal['id']}").status_code == 204

    assert (PolicyProposal.objects.count(), AutoApproval.objects.count()) == (0, 0)


def add_check(page, field, operator, value=None):
    page.get_by_role("button", name="Add a check").click()
    page.get_by_label("Field", exact=True).last.select_option(label=field)
    page.get_by_label("Operator").last.select_option(label=operator)
    if value is not None:
        page.get_by_label("Value", exact=True).last.fill(value)


def test_an_admin_builds_replays_and_saves_a_policy_without_typing_cel(acme, slow_page):
    page, (rejected,) = slow_page, decide_refunds(acme, approved=[5, 10], rejected=[15])
    acme.sign_in(page, "admin", "/policies/new/")
    page.get_by_label("Name", exact=True).fill("Small refunds")
    page.get_by_label("helpdesk.refund_order").check()
    page.get_by_label("destructive tools").check()

    add_check(page, "amount", "is at most", "20")

    expect(page.get_by_label("Condition")).to_have_value("args.amount <= 20")
    preview = page.locator("#rule-preview")
    expect(preview).to_contain_text("would have covered 2 approved calls and 1 rejected")
    expect(preview.get_by_role("link")).to_have_attribute("href", re.compile(str(rejected.pk)))
    page.get_by_label("Value", exact=True).fill("ten")
    save_button = page.get_by_role("button", name="Save the policy")
    save_button.press("Enter")  # the preview can move the button, which then ignores a click
    expect(page.get_by_label("Value", exact=True)).to_be_focused()
    page.get_by_label("Value", exact=True).fill("10")
    save_button.press("Enter")
    page.get_by_role("button", name="Save and allow fewer approvals").click()
    expect(page.get_by_role("status")).to_contain_text("is saved")
    assert AutoApproval.objects.get().when == "args.amount <= 10"


def test_back_from_the_confirmation_restores_the_checkboxes(acme, page):
    acme.sign_in(page, "admin", "/policies/new/?start=amount")
    page.get_by_label("destructive tools").check()
    page.get_by_role("button", name="Save the policy").click()
    expect(page.get_by_role("button", name="Save and allow fewer approvals")).to_be_visible()

    page.go_back()

    expect(page.get_by_label("destructive tools")).to_be_checked()


def test_the_builder_and_the_cel_of_a_rule_follow_each_other(acme, page):
    acme.sign_in(page, "admin", "/rules/new/?tool=helpdesk.*")
    page.get_by_label("Name", exact=True).fill("Built")
    condition, text = page.get_by_label("Condition"), 'a && "b" \\ {value} $&'

    add_check(page, "body", "contains", text)
    add_check(page, "Member", "is one of", "a@example.com, b@example.com")

    source = r'has(args.body) && args.body.contains("a && \"b\" \\ {value} $&")'
    source += ' && member.name in ["a@example.com", "b@example.com"]'
    expect(condition).to_have_value(source)
    page.get_by_role("button", name="Save the rule").click()
    page.get_by_role("link", name="Built").click()
    assert Rule.objects.get().when == source
    expect(page.get_by_label("Value", exact=True)).to_have_count(2)
    expect(page.get_by_label("Value", exact=True).first).to_have_value(text)

    condition.fill('tool.server == "a" || tool.server == "b"')
    expect(page.locator("#custom-condition")).to_be_visible()
    add_check(page, "Sensitive data", "is not empty")

    expect(condition).to_have_value('(tool.server == "a" || tool.server == "b") && size(call.sensitive_data) > 0')


def test_a_preview_does_not_save_while_the_save_button_has_focus(acme, page):
    acme.sign_in(page, "admin", "/policies/new/?start=amount")
    expect(page.locator("#rule-preview")).to_contain_text("Small amounts")
    page.get_by_role("button", name="Save the policy").focus()

    with page.expect_response(lambda response: response.request.method == "POST"):
        page.get_by_label("Name", exact=True).dispatch_event("input")

    assert not AutoApproval.objects.exists()
