from uuid import uuid4

import pytest
from django.utils import timezone

from catalog.actions.agents import set_writes_stopped
from core.exceptions import UserFacingError
from policies.models import AutoApproval
from provisioning.apply import apply_file
from provisioning.export import export_organization

POLICY = {
    "name": "Small",
    "tool_codes": ["helpdesk.refund_order"],
    "when": "args.amount < 20",
    "allow": ["destructive"],
}
DENIAL = {"name": "Huge", "tool_codes": ["helpdesk.refund_order"], "when": "args.amount > 500", "effect": "deny"}


def build_test(amount, expected_verdict, **changes):
    call = {"member": "support@example.com", "tool": "helpdesk.refund_order"}
    arguments = {"ticket_id": 1, "amount": amount}
    return {"name": f"Refund of {amount}", **call, "arguments": arguments, "expect": expected_verdict} | changes


TESTS = [build_test(5, "run"), build_test(50, "hold"), build_test(900, "refuse", agent="helpdesk.assistant")]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_loosened_policy_fails_with_the_line_of_the_test_and_changes_nothing(acme, dry_run):
    assert "Policy tests: 3 passed." in acme.apply(auto_approvals=[POLICY], rules=[DENIAL], policy_tests=TESTS).notes

    with pytest.raises(UserFacingError) as raised:
        acme.apply(dry_run=dry_run, auto_approvals=[POLICY | {"when": "args.amount < 200"}])

    line_number = acme.path.read_text().splitlines().index('   "expect": "hold"') + 1
    assert raised.value.code == "policy_test_failed"
    assert f"line {line_number}" in str(raised.value)
    assert "expects hold, and the verdict is run. The policy “Small” approves it." in str(raised.value)
    assert AutoApproval.objects.get().when == POLICY["when"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"tool": "helpdesk.refund"}, "tool_not_found"),
        ({"member": "suport@example.com"}, "member_not_found"),
        ({"agent": "helper"}, "agent_not_found"),
        ({"arguments": {"amont": 5}}, "policy_test_arguments_invalid"),
    ],
)
def test_a_misspelled_test_does_not_pass_as_a_refusal(acme, changes, code):
    with pytest.raises(UserFacingError) as raised:
        acme.apply(policy_tests=[build_test(5, "refuse", **changes)])

    assert raised.value.code == code


def test_a_stop_switch_and_a_suspension_do_not_block_apply(acme):
    acme.apply(auto_approvals=[POLICY], rules=[DENIAL], policy_tests=TESTS)
    AutoApproval.objects.update(suspended_at=timezone.now(), rejected_call_id=uuid4())
    set_writes_stopped(acme.row, None, stopped=True, by=None)

    assert "Policy tests: 3 passed." in acme.apply().notes
    assert (acme.row.writes_stopped, AutoApproval.objects.get().state) == (True, "suspended")


def test_policy_tests_survive_export_until_the_file_drops_them(acme, tmp_path):
    acme.apply(auto_approvals=[POLICY], rules=[DENIAL], policy_tests=TESTS)
    (path := tmp_path / "export.yaml").write_text(export_organization(acme.row))

    changes = apply_file(path, dry_run=True)

    assert ("Policy tests: 3 passed." in changes.notes, changes.changes) == (True, [])
    acme.apply(policy_tests=[])
    assert "policy_tests" not in export_organization(acme.row)
