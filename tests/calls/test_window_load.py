"""Window rules over a large ledger."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from calls.admission import admit_call
from calls.models import Call
from harness.clients import get_state
from policies.callers import Caller, Route
from policies.rules import RuleEvaluator
from policies.snapshot import get_snapshot
from tests.support.catalogs import create_past_call, enable_auto_commit

pytestmark = pytest.mark.both_databases

REFUND = "helpdesk.refund_order"


def build_rule(limit):
    window = {"within": "7d", "sum": "args.amount", "over": limit}
    return {"name": "Weekly", "tool_codes": [REFUND], "effect": "hold", "window": window}


def seed_refunds(acme, call_count, who="support"):
    """Refunds of 1, spread over the last six days."""
    member, now, interval = acme.member(who), timezone.now(), timedelta(days=6) / call_count
    values = {"tool": REFUND, "side_effects": "destructive", "arguments_text": '{"ticket_id":1,"amount":1}'}
    Call.objects.bulk_create(create_past_call(member, now - interval * index, **values) for index in range(call_count))


def request_refund(acme, amount, who="support"):
    return get_state(acme.mcp(who).call("helpdesk_refund_order", ticket_id=1, amount=amount))


def test_the_stop_switch_and_other_members_calls_answer_while_a_window_is_being_filled(acme, worker, monkeypatch):
    enable_auto_commit(acme)
    seed_refunds(acme, 1200)
    admin, support_id, judge = acme.api("admin"), acme.member("support").pk, RuleEvaluator.evaluate_rule
    acme.token("support", "mcp")
    fill_started, fill_released = threading.Event(), threading.Event()

    def judge_after_release(subject, rule, total):
        if subject.member_id == support_id and subject.arguments["amount"] == 1:
            fill_started.set()
            fill_released.wait(60)
        return judge(subject, rule, total)

    monkeypatch.setattr(RuleEvaluator, "evaluate_rule", judge_after_release)
    with ThreadPoolExecutor(2) as pool:
        try:
            saving = pool.submit(acme.api("admin").post, "rules", json=build_rule(1201))
            assert fill_started.wait(30)
            for stopped in (True, False):
                assert admin.put("stop", json={"stopped": stopped}, timeout=10).json()["stopped"] is stopped
            assert saving.result(10).status_code == 201
            call_during_fill = pool.submit(request_refund, acme, 2)
            assert request_refund(acme, 2, "admin") == "succeeded"
        finally:
            fill_released.set()

        assert call_during_fill.result() == "held"


@pytest.mark.skipif(connection.vendor != "sqlite", reason="It counts SQLite's virtual machine instructions")
def test_the_database_work_of_a_call_does_not_grow_with_the_window(acme):
    enable_auto_commit(acme)
    seed_refunds(acme, 500, "admin")
    seed_refunds(acme, 5000)
    acme.apply(rules=[build_rule(1e6)])

    def count_instructions(who):
        assert request_refund(acme, 1, who) == "succeeded"
        member, instructions = acme.member(who), []
        caller = Caller(member.org_id, member.pk, Route.API, "token:0", agent="helpdesk.assistant")
        get_snapshot(member.org_id)
        connection.connection.set_progress_handler(lambda: instructions.append(None), 1)
        try:
            admit_call(caller, REFUND, {"ticket_id": 1, "amount": 2}, "{}", None, lambda *_: False)
        finally:
            connection.connection.set_progress_handler(None, 1)
        return len(instructions)

    assert count_instructions("support") < 1.5 * count_instructions("admin")
