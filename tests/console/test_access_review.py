from datetime import timedelta

from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts.models import Organization, Token
from approvals.models import Decision
from catalog.models import OrgGrant, UserGrant
from console.access_review import build_access_review
from policies.models import AutoApproval
from tests.approvals.test_policy_editor import SMALL_REFUNDS, decide_refunds, request_refund
from tests.support.errors import get_error_reason


def get_review(acme):
    return acme.api("admin").get("access-review").json()


def get_unused(acme, kind):
    return {item["name"]: item for item in get_review(acme)["unused"] if item["kind"] == kind}


def narrow_access(acme, item):
    return acme.api("admin").post("access-review/narrow", json={"key": item["key"]})


def test_the_review_counts_asked_and_saved_approvals_and_decision_times(acme):
    acme.apply(auto_approvals=[SMALL_REFUNDS])
    decide_refunds(acme, approved=[30, 40], rejected=[50])
    request_refund(acme, 5)
    for decision, seconds in zip(Decision.objects.all(), (10, 60, 600), strict=True):
        Decision.objects.filter(pk=decision.pk).update(at=decision.call.created_at + timedelta(seconds=seconds))

    review = get_review(acme)

    assert [(item["asked"], item["saved"]) for item in review["intervals"]] == [(0, 0)] * 9 + [(3, 1)]
    assert (review["asked"], review["saved"], review["median_seconds"]) == (3, 1, 60)
    assert review["costly_tools"] == [
        {"tool": "helpdesk.refund_order", "asked": 3, "rejected": 1, "expired": 0, "median_seconds": 60}
    ]
    assert get_unused(acme, "policy") == {}


def test_narrowing_keeps_the_used_tools_and_their_review_context(acme):
    assert get_unused(acme, "tools")["helpdesk.assistant"]["action"] == "Disable the agent"
    request_refund(acme, 30)
    item = get_unused(acme, "tools")["helpdesk.assistant"]
    assert item["tools"] == ["helpdesk.list_tickets", "helpdesk.reply_to_ticket"]

    assert acme.pages("admin").post("/access-review/narrow/", {"key": item["key"]}).status_code == 302

    assert OrgGrant.objects.get().allowed_tool_codes == ["helpdesk.get_ticket", "helpdesk.refund_order"]
    assert get_unused(acme, "tools") == {}


def test_what_was_used_after_the_review_is_not_narrowed(acme):
    tools, opt_ins = get_unused(acme, "tools"), get_unused(acme, "opt_in")
    request_refund(acme, 30)

    for item in (tools["helpdesk.assistant"], opt_ins["support@example.com in helpdesk.assistant"]):
        assert get_error_reason(narrow_access(acme, item)) == "stale_review"

    assert not OrgGrant.objects.filter(active=False).exists()
    assert not UserGrant.objects.filter(active=False).exists()


def test_an_unused_opt_in_token_and_policy_are_each_removed_in_one_request(acme):
    acme.apply(auto_approvals=[SMALL_REFUNDS])
    acme.token("member", "mcp")
    acme.token("admin", "api")
    Token.objects.update(created_at=timezone.now() - timedelta(days=40))
    acme.token("second", "mcp")
    (token,), (policy,) = (get_unused(acme, kind).values() for kind in ("token", "policy"))

    for item in (token, policy, get_unused(acme, "opt_in")["member@example.com in helpdesk.assistant"]):
        narrow_access(acme, item).raise_for_status()

    assert Token.objects.exclude(revoked_at=None).get().member == acme.member("member")
    assert UserGrant.objects.get(active=False).member == acme.member("member")
    assert AutoApproval.objects.get().state == "off"


def test_what_a_standing_agent_declares_counts_as_used(acme):
    yearly = {"code": "yearly", "agent": "helpdesk.assistant", "run_as": "briefings", "schedule": "0 0 1 1 *"}
    tool = "helpdesk.reply_to_ticket"
    steps = [{"tool": tool, "arguments": {"ticket_id": 1, "body": "Happy new year"}}]
    acme.apply(standing_agents=[yearly | {"required_tools": [tool], "steps": steps}])

    assert tool not in get_unused(acme, "tools")["helpdesk.assistant"]["tools"]
    assert "briefings in helpdesk.assistant" not in get_unused(acme, "opt_in")


def test_the_period_ends_at_the_retention_and_the_query_count_is_constant(acme):
    Organization.objects.update(retention_days=10)
    decide_refunds(acme, approved=[1, 2, 3])
    org = acme.row

    with CaptureQueriesContext(connection) as queries:
        review = build_access_review(org, 90)

    assert (review.days, review.asked, len(queries)) == (10, 3, 8)
