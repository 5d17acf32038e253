"""`effect_key`: a second call with the same values is held and linked to the first."""

from datetime import timedelta

import pytest
from django.utils import timezone

from calls.models import Call
from harness.concurrency import run_concurrently
from tests.support.dispatch import dispatch_approved_calls
from tests.support.mcp_servers import Upstream, build_text_response, build_tool

pytestmark = pytest.mark.both_databases


@pytest.fixture
def shop(acme):
    with Upstream([build_tool("refund")]) as upstream:
        acme.apply(**upstream.sections("shop", "auto"), tools=[{"code": "shop.refund", "effect_key": ["order"]}])
        yield upstream


def request_refund(acme, who, **arguments):
    acme.mcp(who).call("shop_refund", **arguments)
    return Call.objects.order_by("id").last()


def test_a_repeat_by_another_member_is_held_linked_and_can_be_approved(acme, shop):
    first = request_refund(acme, "member", order=7, amount=5)
    other = request_refund(acme, "admin", order=8, amount=5)
    repeat = request_refund(acme, "admin", order="7 ", amount=6)
    assert [call.state for call in (first, other, repeat)] == ["succeeded", "succeeded", "held"]
    assert acme.api("reviewer").get(f"calls/{repeat.pk}").json()["repeated_call_id"] == str(first.pk)

    acme.api("reviewer").post(f"approvals/{repeat.pk}/approve", json={}).raise_for_status()
    dispatch_approved_calls(repeat)
    assert [call.arguments["order"] for call in shop.calls] == [7, 8, "7 "]


@pytest.mark.parametrize(
    ("values", "state"),
    [
        ({"state": "rejected"}, "succeeded"),
        ({"state": "failed"}, "succeeded"),
        ({"state": "unknown"}, "held"),
        ({"age_days": 29}, "held"),
        ({"age_days": 31}, "succeeded"),
    ],
)
def test_only_a_recent_call_that_may_have_had_its_effect_counts(acme, shop, values, state):
    first = request_refund(acme, "member", order=7)
    finished_at = timezone.now() - timedelta(days=values.get("age_days", 0))
    Call.objects.filter(pk=first.pk).update(state=values.get("state", first.state), finished_at=finished_at)
    assert request_refund(acme, "admin", order=7).state == state


def test_a_tool_error_may_have_had_its_effect(acme, shop):
    shop.answers["refund"] = build_text_response("Refunded, but the receipt failed.", isError=True)
    assert [request_refund(acme, who, order=7).state for who in ("member", "admin")] == ["failed", "held"]


def test_an_advance_approval_does_not_cover_a_repeat(acme, shop):
    acme.apply(**shop.sections("shop", "hitl"))
    body = {"member": "member@example.com", "tool": "shop.refund", "hours": 1}
    acme.api("reviewer").post("advance-approvals", json=body).raise_for_status()
    assert [request_refund(acme, "member", order=7, amount=n).state for n in (1, 2)] == ["succeeded", "held"]


def test_of_simultaneous_calls_by_two_members_one_runs(acme, shop):
    clients = [acme.mcp("member"), acme.mcp("admin")]
    for order in range(10):
        run_concurrently(
            *(lambda client=client, order=order: client.call("shop_refund", order=order) for client in clients)
        )
    assert [call.arguments["order"] for call in shop.calls] == list(range(10))
    assert Call.objects.filter(state="held", repeated_call_id__isnull=False).count() == 10
