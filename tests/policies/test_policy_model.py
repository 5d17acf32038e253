"""Properties of auto-approval policies: the preflight and `invoke` against reference models, and concurrent limits."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date

import pytest

from accounts.models import Organization
from approvals.actions import approve_call, reject_call
from approvals.advance_approvals import create_advance_approval
from calls.models import Call
from catalog.models import Tool
from core.durations import parse_duration
from core.event_loop import run_coroutine
from gateway.invoke import invoke
from harness.bank import issue_tokens
from harness.clients import create_rest_client
from harness.servers import find_free_port
from policies.actions import collect_definition_digests
from policies.callers import Caller, Route
from policies.inspection import CallInspection
from policies.models import AutoApproval
from policies.preflight import CallHistory, preflight
from policies.snapshot import get_snapshot
from tests.policies import test_preflight_model as base_model
from tests.support.mail import CARD_NUMBER, MAIL_POLICY

pytestmark = pytest.mark.both_databases

TODAY = date(2030, 1, 2)
ALLOWANCES = ("destructive", "new_destinations", "sensitive_data")
NOTES = {"": None, "new@example.org": "new_destinations", "known@example.org": None, CARD_NUMBER: "sensitive_data"}
# Few wholly random organizations let a write reach the `hitl` hold.
PERMISSIVE = {
    "org": {"clients_without_prompt": "queue", "writes_stopped": False},
    "server": {"active": True},
    "agent": {"tool_codes": ["*"], "commit_mode": "hitl", "visibility": "platform"},
    "opt_in": {"allowed_tool_codes": None},
    "grant": {"allowed_tool_codes": ["*"]},
    "member": {"roles": [("reviewer", ""), ("staff", "")]},
    "tool": {"requires_permissions": []},
}


def generate_policy(rng):
    return {
        "active": rng.random() < 0.9,
        "tool_codes": rng.sample(base_model.PATTERNS, 2),
        "when": rng.choice(["", "true", "args.amount < 5"]),
        "agents": rng.choice([[], [], ["a"]]),
        "members": rng.choice([[], [], ["ann"]]),
        "allow": rng.sample(ALLOWANCES, rng.randint(0, 3)),
        "limit_calls": rng.choice([1, 2, 5, 5, 5]),
        "sample_percent": rng.choice([0, 0, 5, 100]),
        "expires_on": rng.choice([None, None, TODAY, date(2030, 1, 1)]),
    }


def get_expected_action(state, policies, declaring_codes, member_name, code, amount, note):
    """The reference model. Each policy has covered one call already, and the sample value is 50."""
    action, owner = base_model.get_expected_verdict(state, member_name, code, amount)
    rules = (state["rule", name] for name in ("r", "s"))
    if action != "hold" or any(
        rule["active"] and base_model.matches_patterns(rule["tool_codes"], code) and (not rule["when"] or amount != 1)
        for rule in rules
    ):
        return action
    needed = {NOTES[note], state["tool", code]["declared_side_effects"]}.intersection(ALLOWANCES)
    for policy in policies:
        if (
            policy["active"]
            and base_model.matches_patterns(policy["tool_codes"], code)
            and {"": code in declaring_codes, "true": True, "args.amount < 5": amount == 1}[policy["when"]]
            and owner in (policy["agents"] or [owner])
            and member_name in (policy["members"] or [member_name])
            and needed <= set(policy["allow"])
            and policy["expires_on"] in (None, TODAY)
            and policy["limit_calls"] > 1
        ):
            return "hold" if policy["sample_percent"] > 50 else "run"
    return "hold"


def test_no_policy_changes_a_refusal_or_satisfies_the_hold_of_a_rule():
    rng, transitions = random.Random(1), Counter()
    for number in range(25):
        org, state = Organization.objects.create(slug=f"org-{number}"), {}
        policies, declaring_codes = [generate_policy(rng) for _ in range(5)], rng.sample(base_model.TOOLS, 3)
        with org.change_atomically():
            for kind, name in ((kind, name) for kind, names in base_model.PARTS.items() for name in names):
                state[kind, name] = base_model.generate_values(rng, kind) | (
                    PERMISSIVE.get(kind, {}) if number % 4 else {}
                )
                base_model.save_entry(org, "http://127.0.0.1:9", kind, name, state[kind, name])
            Tool.objects.filter(org=org, code__in=declaring_codes).update(override_metadata={"destinations": []})
        with org.change_atomically():
            digests = collect_definition_digests(get_snapshot(org.pk), ["*"])
            rows = [
                AutoApproval.objects.create(org=org, name=str(index), confirmed_definitions=digests, **values)
                for index, values in enumerate(policies)
            ]
        snapshot = get_snapshot(org.pk)
        for member, code, amount, note in itertools.product(
            snapshot.all_members.values(), base_model.TOOLS, (1, 9, "many"), NOTES
        ):
            caller, arguments = Caller(org.pk, member.pk, Route.MCP), {"amount": amount, "note": note}
            inspection = CallInspection(org, snapshot.tools[code], arguments, {"email:known@example.org"})
            history = CallHistory(inspection, TODAY, {row.pk: 1 for row in rows}, sample_value=50)
            verdict = preflight(snapshot, caller, code, arguments, history=history)
            plain = preflight(snapshot, replace(caller, allows_policies=False), code, arguments, history=history)

            case = (member.name, code, amount, note)
            assert verdict.action == get_expected_action(state, policies, declaring_codes, *case), (number, case)
            assert plain.action == base_model.get_expected_verdict(state, member.name, code, amount)[0]
            if plain.action == "refuse" or plain.rules:
                assert (verdict.gate, verdict.reason, verdict.holds) == (plain.gate, plain.reason, plain.holds)
            transitions[plain.action.value, verdict.action.value, bool(plain.rules)] += 1

    reached = {("hold", "run", False), ("hold", "hold", False), ("hold", "hold", True), ("refuse", "refuse", True)}
    assert min(transitions[key] for key in reached) >= 50, transitions


@pytest.mark.parametrize("seed", range(2))
def test_only_a_persons_approval_makes_a_destination_known(mail, seed):
    mail.apply(auto_approvals=[MAIL_POLICY | {"when": "args.body.startsWith('policy')", "allow": ["new_destinations"]}])
    members = {who: mail.member(who) for who in ("support", "reviewer", "robot", "second")}
    for who in ("support", "reviewer"):
        create_advance_approval(
            members[who], "mail.send", parse_duration("1h"), {"body": "ahead"}, by=members["second"]
        )
    rng, known, snapshot = random.Random(seed), set(), get_snapshot(mail.row.pk)
    for index in range(45):
        who, address = rng.choice(["support", "reviewer", "robot"]), f"user{rng.randrange(6)}@example.org"
        event = rng.choice(["policy", "ahead", "approve", "approve", "reject", "link"])
        arguments = {"to": address, "body": "ahead" if event == "ahead" else f"{event} {index}"}
        if event == "link":
            arguments = {"to": "ann@trusted.example", "body": f"Write to mailto:{address} about {index}"}
        caller = Caller(snapshot.org.pk, members[who].pk, Route.MCP, connection=f"token:{index}")

        call = Call.objects.get(pk=run_coroutine(invoke(snapshot, caller, "mail.send", arguments)).call_id)

        is_known = not known.isdisjoint({(address, None), (address, who)})
        assert call.new_destinations == (None if is_known else [address]), (index, event, who)
        assert (call.state == "held") == (who != "robot" and event not in ("policy", "ahead"))
        if call.state == "held":
            (reject_call if event == "reject" else approve_call)(call, by=members["reviewer"])
            if event == "approve":
                known.add((address, who if who == "reviewer" else None))
    assert known


def test_the_limit_holds_under_concurrent_calls_to_two_processes(install, mailbox):
    policy = MAIL_POLICY | {"limit": {"within": "1h", "calls": 7}}
    install.apply(mailbox.build_org_file(install.folder) | {"auto_approvals": [policy]})
    ports = [install.port, find_free_port()]
    for port in ports:
        install.start_web("serve", "--no-worker", port=port)
    (token,) = issue_tokens(install, ("acme", "support", "api"))

    def send_mail(index):
        arguments = {"to": "ann@trusted.example", "body": str(index)}
        with create_rest_client(f"http://127.0.0.1:{ports[index % 2]}", token) as api:
            return api.post("calls", json={"agent": "mail.clerk", "tool": "mail.send", "arguments": arguments}).json()

    with ThreadPoolExecutor(12) as pool:
        states = Counter(response["state"] for response in pool.map(send_mail, range(24)))

    assert (states, len(mailbox.sent)) == ({"succeeded": 7, "held": 17}, 7)
