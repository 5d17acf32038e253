"""Compares the preflight and `invoke` with a reference model, over random organizations and changes."""

import itertools
import random
from collections import Counter
from fnmatch import fnmatchcase

import pytest

from accounts.models import Member, Organization, Role, User
from calls.models import Call
from catalog.models import Agent, OrgGrant, Permission, Server, Tool, UserGrant
from core.event_loop import run_coroutine
from gateway.invoke import invoke
from policies.callers import Caller, Route
from policies.models import Rule
from policies.preflight import list_allowed_tools, preflight
from policies.snapshot import get_snapshot

pytestmark = pytest.mark.both_databases

SERVERS, AGENTS, PEOPLE = ("crm", "pay"), ("a", "b", "c"), ("ann", "bob", "cy")
TOOLS = [f"{server}.{name}" for server in SERVERS for name in ("get", "put", "del")]
PATTERNS = [*TOOLS, *["*"] * 6, "crm.*", "pay.*", "*.get", "*.put"]
ROLES = [(name, server) for name in ("reviewer", "staff", "admin") for server in ("", "pay")]


def matches_patterns(patterns, code):
    return any(fnmatchcase(code, pattern) for pattern in patterns)


def get_roles(state, member_name, server):
    return {"user"} | {
        name for name, role_server in state["member", member_name]["roles"] if role_server in ("", server)
    }


def is_granted(state, member_name, name, code):
    agent, org, own = state["agent", name], state["grant", name], state["opt_in", (member_name, name)]
    return (
        (org["active"] and matches_patterns(org["allowed_tool_codes"], code))
        and agent["gated_by_feature"] in ("", *state["org", ""]["features"])
        and (own["active"] and (own["allowed_tool_codes"] is None or matches_patterns(own["allowed_tool_codes"], code)))
        and (agent["visibility"] == "platform" or "admin" in get_roles(state, member_name, ""))
        and (agent["active"] and agent["expose_to_mcp"] and matches_patterns(agent["tool_codes"], code))
    )


def get_expected_verdict(state, member_name, code, amount):
    """The verdict and its owner. `amount` is the call's one argument, or None in a listing."""
    server, tool, org = code.split(".")[0], state["tool", code], state["org", ""]
    owners = [name for name in AGENTS if is_granted(state, member_name, name, code)]
    has_permission = not tool["requires_permissions"] or get_roles(state, member_name, server) & set(
        state["permission", ""]["roles"]
    )
    usable = tool["active"] and state["server", server]["active"] and not tool["requires_thread"]
    if not (state["member", member_name]["active"] and usable and owners and has_permission):
        return "refuse", None

    def get_rank(name):
        size = sum(
            matches_patterns(state["agent", name]["tool_codes"], candidate) and state["tool", candidate]["active"]
            for candidate in TOOLS
        )
        return state["agent", name]["commit_mode"] == "auto", size, name

    owner, write = min(owners, key=get_rank), tool["declared_side_effects"] != "read"
    rules = [state["rule", name] for name in ("r", "s")]
    rules = [rule for rule in rules if rule["active"] and matches_patterns(rule["tool_codes"], code)]
    rules = [rule for rule in rules if not rule["when"] or amount == "many" or (amount or 0) > 5]
    needs = [(rule["role"] or "reviewer", rule["quorum"], bool(rule["role"]) or rule["quorum"] > 1) for rule in rules]
    needs += [("reviewer", 1, False)] * (write and state["agent", owner]["commit_mode"] == "hitl")
    for role, quorum, second in needs:
        people = [
            candidate
            for candidate in PEOPLE
            if state["member", candidate]["active"] and role in get_roles(state, candidate, server)
        ]
        if sum(candidate != member_name or not (second or org["second_person"]) for candidate in people) < quorum:
            return "refuse", None
    stopped = write and amount is not None and (org["writes_stopped"] or state["agent", owner]["writes_stopped"])
    withheld = needs and org["clients_without_prompt"] == "withhold"
    if stopped or withheld or any(rule["effect"] == "deny" for rule in rules):
        return "refuse", None
    return "hold" if needs else "run", owner


def generate_values(rng, kind):
    def choose_biased(usual, other):
        return usual if rng.random() < 0.9 else other

    active, patterns = (
        {"active": choose_biased(True, False)},
        rng.sample(PATTERNS, rng.choice([0, 2, 2, 3, 3, 3, 4, 4])),
    )
    return {
        "org": {"features": rng.choice([[], ["beta"]]), "second_person": rng.random() < 0.3}
        | {"writes_stopped": choose_biased(False, True), "clients_without_prompt": choose_biased("queue", "withhold")},
        "server": active,
        "permission": {"roles": rng.sample(["staff", "admin", "user"], rng.randint(0, 2))},
        "tool": active
        | {"declared_side_effects": rng.choice(["read", "write", "destructive"])}
        | {"requires_permissions": rng.choice([[], [], ["use"]]), "requires_thread": choose_biased(False, True)},
        "agent": active
        | {
            "tool_codes": patterns,
            "commit_mode": rng.choice(["hitl", "auto"]),
            "expose_to_mcp": choose_biased(True, False),
        }
        | {"visibility": choose_biased("platform", "private"), "gated_by_feature": choose_biased("", "beta")}
        | {"writes_stopped": choose_biased(False, True)},
        "member": active | {"roles": rng.sample(ROLES, rng.randint(0, 3))},
        "grant": {"active": rng.random() < 0.75, "allowed_tool_codes": patterns},
        "opt_in": active | {"allowed_tool_codes": rng.choice([None, patterns])},
        "rule": {"active": rng.random() < 0.5, "tool_codes": patterns[:1], "when": rng.choice(["", "args.amount > 5"])}
        | {
            "effect": rng.choice(["hold", "hold", "deny"]),
            "role": rng.choice(["", "staff"]),
            "quorum": choose_biased(1, 2),
        },
    }[kind]


def save_entry(org, address, kind, name, values):
    """Save one entry of `state` to the database."""

    def upsert_row(model_class, values=None, **key):
        return model_class.objects.update_or_create(org=org, **key, defaults=values or {})[0]

    match kind:
        case "org":
            Organization.objects.filter(pk=org.pk).update(**values)
        case "server":
            upsert_row(Server, values | {"kind": "http", "address": address, "host_approved": True}, code=name)
        case "permission":
            upsert_row(Permission, values, code="use", server=upsert_row(Server, code="crm"))
        case "tool":
            own = {"endpoint": {"method": "GET", "path": "/none"}, "input_schema": {"type": "object"}}
            upsert_row(
                Tool, values | own, code=name, mcp_name=name.replace(".", "_"), server=upsert_row(Server, code=name[:3])
            )
        case "agent":
            upsert_row(Agent, values, code=name)
        case "member":
            member = upsert_row(
                Member, {"active": values["active"], "user": User.objects.get_or_create_by_email(name)}, name=name
            )
            member.roles.update(active=False)
            for role, server in values["roles"]:
                upsert_row(Role, {"active": True}, member=member, name=role, server=server)
        case "grant":
            upsert_row(OrgGrant, values, agent=upsert_row(Agent, code=name))
        case "opt_in":
            upsert_row(
                UserGrant, values, member=upsert_row(Member, name=name[0]), agent=upsert_row(Agent, code=name[1])
            )
        case "rule":
            upsert_row(Rule, values, name=name)


PARTS = {"org": [""], "server": SERVERS, "permission": [""], "tool": TOOLS, "agent": AGENTS, "member": PEOPLE}
PARTS |= {"grant": AGENTS, "opt_in": list(itertools.product(PEOPLE, AGENTS)), "rule": ["r", "s"]}


@pytest.mark.parametrize("seed", range(3))
def test_the_real_path_agrees_with_the_model(helpdesk, seed):
    rng, outcome_counts = random.Random(seed), Counter()
    for number in range(6):
        org, state = Organization.objects.create(slug=f"org-{number}"), {}

        def apply_change(*parts, **forced):
            with org.change_atomically():
                for kind, name in parts:
                    state[kind, name] = generate_values(rng, kind) | forced
                    save_entry(org, helpdesk.url, kind, name, state[kind, name])
            return compare_verdicts(org, state, rng, outcome_counts)

        before = apply_change(*((kind, name) for kind, names in PARTS.items() for name in names))
        for part in rng.sample(list(state), 6):
            before = apply_change(part)
        for name in AGENTS:
            if state["agent", name]["commit_mode"] == "auto":
                before = apply_change(("grant", name), active=False)
                after = apply_change(("grant", name), active=True, allowed_tool_codes=["*"])
                assert [key for key in before if (before[key], after[key]) == ("hold", "run")] == []
                outcome_counts["held before an auto agent was enabled"] += "hold" in before.values()

    assert len(+outcome_counts) == 4, f"the random states did not reach every outcome: {outcome_counts}"


def compare_verdicts(org, state, rng, outcome_counts):
    """Compare every member, tool and amount with the model, make one real call, and return the real verdicts."""
    snapshot, verdicts = get_snapshot(org.pk), {}
    callers = {member.name: Caller(org.pk, member.pk, Route.MCP) for member in snapshot.all_members.values()}
    for member_name, caller in callers.items():
        listed = {verdict.tool.code: verdict.owner.code for verdict in list_allowed_tools(snapshot, caller)}
        assert listed == {
            code: owner for code in TOOLS if (owner := get_expected_verdict(state, member_name, code, None)[1])
        }
        assert all(is_granted(state, member_name, owner, code) for code, owner in listed.items())
        for code, amount in itertools.product(TOOLS, (1, 9, "many")):
            verdict = preflight(snapshot, caller, code, {"amount": amount})
            owner = None if verdict.action == "refuse" else verdict.owner.code
            assert (verdict.action, owner) == get_expected_verdict(state, member_name, code, amount), (
                member_name,
                code,
                amount,
                verdict.reason,
            )
            assert code in listed or verdict.action == "refuse"
            verdicts[member_name, code, amount] = verdict.action.value
    expected = rng.choice(sorted(set(verdicts.values())))
    member_name, code, amount = rng.choice([key for key, action in verdicts.items() if action == expected])
    answer = run_coroutine(
        invoke(snapshot, callers[member_name], code.replace(".", "_"), {"amount": amount, "n": rng.random()})
    )
    assert Call.objects.get(pk=answer.call_id).verdict == expected
    outcome_counts[expected] += 1
    return verdicts
