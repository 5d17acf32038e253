from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from calls.models import Call
from catalog.models import Server, Tool
from core.exceptions import UserFacingError
from harness.clients import get_state, get_text
from policies.models import Rule
from policies.rule_validation import validate_rule
from tests.support.catalogs import create_past_call, enable_auto_commit
from tests.support.errors import get_error_reason, raises_error

pytestmark = pytest.mark.both_databases

REFUNDS = {"name": "Refunds", "tool_codes": ["helpdesk.refund_order"], "effect": "hold"}
HOURLY = REFUNDS | {"window": {"within": "1h", "sum": "args.amount", "over": 100}}


def create_rule(acme, rule):
    return acme.api("admin").post("rules", json=rule).raise_for_status().json()


def request_refund(acme, amount, who="support"):
    return acme.mcp(who).call("helpdesk_refund_order", ticket_id=1, amount=amount)


def test_five_refunds_of_99_at_once_do_not_slip_under_a_limit_of_100(acme, helpdesk):
    enable_auto_commit(acme)
    create_rule(acme, HOURLY)
    acme.token("support", "mcp")

    with ThreadPoolExecutor(5) as pool:
        states = list(pool.map(lambda cents: get_state(request_refund(acme, 99 + cents / 100)), range(5)))

    assert sorted(states) == ["held"] * 4 + ["succeeded"]
    assert helpdesk.tickets[0].refunded < 100
    assert get_state(request_refund(acme, 99, "admin")) == "succeeded"


@pytest.mark.parametrize("entry_point", ["rest", "file"])
def test_a_new_window_counts_the_calls_that_are_already_in_it(acme, entry_point):
    enable_auto_commit(acme)
    large = {"tool": "helpdesk.refund_order", "side_effects": "destructive", "arguments_text": '{"amount":500}'}
    create_past_call(acme.member("support"), timezone.now() - timedelta(minutes=61), **large).save()
    create_past_call(acme.member("support"), **large, state="rejected").save()
    request_refund(acme, 60)

    create_rule(acme, HOURLY) if entry_point == "rest" else acme.apply(rules=[HOURLY])

    assert [get_state(request_refund(acme, amount)) for amount in (40, 1)] == ["succeeded", "held"]


def test_a_window_that_was_off_counts_what_happened_meanwhile(acme):
    enable_auto_commit(acme)
    path = f"rules/{create_rule(acme, HOURLY)['id']}"
    acme.api("admin").patch(path, json={"active": False})
    assert get_state(request_refund(acme, 101)) == "succeeded"

    acme.api("admin").patch(path, json={"active": True})

    assert get_state(request_refund(acme, 1)) == "held"


def test_a_looping_agent_is_stopped(acme):
    create_rule(acme, {"name": "Loop", "tool_codes": ["*"], "window": {"within": "1h", "over": 3}, "effect": "deny"})

    results = [acme.mcp("member").call("helpdesk_list_tickets") for _ in range(4)]

    assert [result.is_error for result in results] == [False, False, False, True]
    assert "the number of calls within 1h is over 3" in get_text(results[-1])


@pytest.mark.usefixtures("decision_route")
def test_a_rule_never_takes_the_reviewer_or_the_deadline_from_a_hitl_write(acme):
    replies = {"name": "Replies", "tool_codes": ["helpdesk.reply_to_ticket"], "effect": "hold"}
    create_rule(acme, replies | {"role": "operator", "expires_after": "30d"})
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    assert Call.objects.get().expires_at < timezone.now() + timedelta(hours=73)

    after = [acme.api(who).post(f"approvals/{call_id}/approve").json()["state"] for who in ("operator", "reviewer")]

    assert after == ["held", "approved"]


@pytest.mark.parametrize(
    ("when", "body"),
    [
        ('args.body.contains("secret")', "\0 secret"),
        ("int(args.body) > 5", "no number"),
        ('args.body.split("").exists(a, args.body.split("").exists(b, a != b))', "x" * 300),
    ],
    ids=["hidden behind a NUL", "an error", "too many iterations"],
)
def test_a_rule_that_cannot_judge_a_call_matches_it(acme, when, body):
    create_rule(acme, {"name": "Replies", "tool_codes": ["helpdesk.reply_to_ticket"], "when": when, "effect": "deny"})

    assert "denies it" in get_text(acme.mcp("support").call("helpdesk_reply_to_ticket", ticket_id=1, body=body))


ORDER = {"type": "object", "required": ["total"], "properties": {"total": {"type": "number"}}}
SCHEMAS = {
    "pay": {
        "required": ["amount", "order"],
        "properties": {"amount": {"type": "number"}, "note": {"type": "string"}, "order": {"$ref": "#/$defs/o"}},
        "$defs": {"o": ORDER},
    },
    "void": {"required": ["id"], "properties": {"id": {"type": "string"}, "again": {"anyOf": [{"$ref": "#"}]}}},
}


def validate_condition(when, tools="shop.*", **values):
    shop = [
        Tool(code=f"shop.{name}", server=Server(code="shop"), input_schema=schema) for name, schema in SCHEMAS.items()
    ]
    return " ".join(validate_rule(Rule(name="R", tool_codes=[tools], when=when, **values), shop))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("when", "tools", "code", "message"),
    [
        (
            "args.amount > 100",
            "shop.*",
            "rule_argument_missing",
            r"args.amount is missing from shop.void. Put has\(args.amount\)",
        ),
        ("args['amout'] > 100", "shop.pay", "rule_argument_unknown", "Did you mean 'amount'"),
        ("args.order.totl > 1", "shop.pay", "rule_argument_unknown", "args.order.totl"),
        ("args.amount > '100'", "shop.pay", "rule_evaluation_failed", "shop.pay"),
        ("args.amount * 2 > 100", "shop.pay", "rule_evaluation_failed", r"double\("),
        ("args.order.total", "shop.pay", "expression_type_mismatch", "true or false"),
        ("args.id.matches('(')", "shop.void", "rule_evaluation_failed", "regular expression"),
        ("member.email == ''", "shop.*", "rule_variable_unknown", "member has name, roles"),
    ],
)
def test_a_condition_that_does_not_fit_a_schema_is_refused(when, tools, code, message):
    with raises_error(code, match=message):
        validate_condition(when, tools)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("when", "tools", "warning"),
    [
        ("has(args.amount) && args.amount > 100", "shop.*", ""),
        ("'order' in args && args.order.total > 100", "shop.*", ""),
        ("args.id.startsWith('args.nope') // args.neither", "shop.void", ""),
        ("has(args.again) && args.again.id == 'x'", "shop.void", ""),
        ("size(args.note) > 5", "shop.pay", "args.note is optional in shop.pay"),
        ("has(args.amout) && args.amout > 1", "shop.*", "Did you mean 'amount'"),
        ("true", "crm.*", "matches no tool yet"),
    ],
)
def test_a_condition_that_fits_passes_with_at_most_a_warning(when, tools, warning):
    warnings = validate_condition(when, tools)

    assert warning in warnings
    assert bool(warnings) == bool(warning)


def test_a_file_and_the_api_get_the_same_check(acme):
    invalid_rule = REFUNDS | {"tool_codes": ["helpdesk.*"], "when": "args.amount > 100"}

    assert get_error_reason(acme.api("admin").post("rules", json=invalid_rule)) == "rule_argument_missing"
    with pytest.raises(UserFacingError, match=r"line \d+: rules\[0\].*is missing from"):
        acme.apply(rules=[invalid_rule])
    assert not Rule.objects.exists()


def create_refund_history(acme):
    """Refunds of 60, 60 and 500 in one hour, 60 a day later, and one that is too old to be replayed."""
    for hours, amount in [(200, 900), (50, 60), (49.9, 60), (49.8, 500), (20, 60)]:
        values = {"tool": "helpdesk.refund_order", "arguments_text": f'{{"ticket_id":1,"amount":{amount}}}'}
        create_past_call(acme.member("support"), timezone.now() - timedelta(hours=hours), **values).save()


def test_a_rule_is_replayed_against_last_weeks_calls_without_being_saved(acme):
    create_refund_history(acme)

    def get_replay_summary(rule):
        return acme.api("admin").post("rules/check", json=rule).json()["replay"]["summary"]

    assert get_replay_summary(HOURLY) == "Of last week's 4 calls, 2 would have been held."
    assert get_replay_summary(REFUNDS | {"when": "args.amount > 100", "effect": "deny"}).endswith(
        "1 would have been denied."
    )
    assert not Rule.objects.exists()


def test_the_editor_checks_and_replays_as_one_types_and_then_saves(acme, page):
    create_refund_history(acme)
    acme.sign_in(page, "admin", "/rules/new/")
    page.get_by_label("Name").fill("Large refunds")
    page.get_by_label("Tools").fill("helpdesk.*")

    page.get_by_label("Condition").fill("args.amount >")
    expect(page.locator("#errors-when")).to_contain_text("This is not a valid expression")
    page.get_by_label("Condition").fill("args.amount > 100")
    expect(page.locator("#errors-when")).to_contain_text("Put has(args.amount)")
    page.get_by_label("Condition").fill("has(args.amount) && args.amount > 100")
    expect(page.locator("#rule-preview")).to_contain_text("Of last week's 4 calls, 1 would have been held.")
    page.get_by_role("button", name="Save the rule").click()

    expect(page.get_by_role("status")).to_contain_text("“Large refunds” is saved")
    page.get_by_role("link", name="Large refunds").click()
    expect(page.locator("#rule-preview")).to_contain_text("1 would have been held.")


def test_a_saved_rule_comes_back_unchanged_through_the_editor_and_the_api(acme):
    rule = create_rule(acme, HOURLY | {"role": "operator", "expires_after": "90m", "when": "args.ticket_id != 7"})
    admin, before = acme.pages("admin"), list(Rule.objects.values())
    form = admin.get(f"/rules/{rule['id']}/").context["form"]

    assert admin.post(f"/rules/{rule['id']}/", form.data | {"save": ""}).status_code == 302
    acme.api("admin").put(f"rules/{rule['id']}", json=rule["definition"]).raise_for_status()

    assert list(Rule.objects.values()) == before
    response = acme.api("admin").post("rules", json=HOURLY | {"name": "refunds"})
    assert (response.status_code, get_error_reason(response)) == (409, "rule_name_taken")
