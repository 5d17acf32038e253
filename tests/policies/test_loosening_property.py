"""Random admin changes through pages, REST and commands, checked against the real preflight on concrete calls."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import product

import pytest
from django.core.management import CommandError
from django.urls import reverse

from harness.confirmation import (
    HEADER,
    create_unconfirming_client,
    find_digest,
    is_confirmation_page,
    submit_confirmation,
)
from policies.callers import Caller, Route
from policies.gates import Gate
from policies.models import Rule
from policies.preflight import Action, preflight
from policies.snapshot import get_snapshot
from provisioning.drift import compute_drift
from provisioning.models import Declaration
from tests.support.files import UNREACHABLE_URL, build_manifest, run_command, write_file
from tests.support.mcp_servers import Upstream, build_tool

ROUND_COUNT = 8
MEMBERS = ["ann", "bob"]
AGENTS = ["first", "second", "third"]
TOOLS = ["crm.pay", "crm.send", "shop.order", "shop.refund"]
AMOUNTS = [5, 150, 5000]
CONDITIONS = [
    "",
    "has(args.amount) && args.amount > 100",
    "has(args.amount) && args.amount > 1000",
    "has(args.amount) && args.amount < 100",
    '!("finance" in member.roles)',
    'agent.code == "first"',
    'agent.commit_mode == "auto"',
    'tool.side_effects == "destructive"',
    'tool.code.endsWith("pay") || member.name.startsWith("ann")',
    'member.name.startsWith("bob") && has(args.amount) && args.amount > 100',
]


def get_verdicts(org):
    """The verdict on each concrete call. The amount is sent under whichever name the tool's schema gives it."""
    current, verdicts = get_snapshot(org.row.pk), {}
    routes = [(Route.MCP, None), (Route.API, None), *((Route.CHAT, agent) for agent in AGENTS)]
    members = [member for member in current.members.values() if member.name.partition("@")[0] in MEMBERS]
    for member, (route, agent), code, amount, total in product(members, routes, TOOLS, AMOUNTS, (0, 5)):
        arguments = dict.fromkeys(current.tools[code].input_schema["properties"], amount)
        caller = Caller(current.org.pk, member.pk, route, agent=agent)
        verdict = preflight(current, caller, code, arguments, {rule.pk: total for rule in current.rules})
        verdicts[member.name, code, route, agent, amount, total] = verdict
    return verdicts


def count_approvals(verdict):
    """For each role, the approvals needed in all, from a holder of the role, and from someone but the requester."""
    counts = Counter()
    for hold in verdict.holds:
        is_self_service = hold.own_confirmation and not hold.second_person
        counts |= {
            (hold.role, "all"): hold.quorum,
            (hold.role, "by a role holder"): int(not is_self_service),
            (hold.role, "by a second person"): int(hold.second_person),
        }
    return counts


def is_looser(before, after):
    if after.action == Action.REFUSE:
        return False
    return before.gate == Gate.RULE or bool(count_approvals(before) - count_approvals(after))


class RandomAdmin:
    """Each `change_…` method makes one random change, confirming it if asked to."""

    def __init__(self, org, upstream, directory, seed):
        self.org, self.upstream, self.directory, self.random = org, upstream, directory, random.Random(seed)
        self.api = {who: create_unconfirming_client(org, who) for who in ("admin", *MEMBERS)}
        self.pages = {who: org.pages(who) for who in ("admin", *MEMBERS)}
        self.loosening_routes = set()

    def pick(self, *options):
        return self.random.choice(options)

    def pick_patterns(self):
        return self.pick(["*"], ["*"], ["crm.*"], ["shop.*"], self.random.sample(TOOLS, 3), [self.pick(*TOOLS)])

    def pick_rule(self, name):
        rule = {"name": name, "tool_codes": self.pick_patterns(), "when": self.pick(*CONDITIONS), "effect": "hold"}
        window = self.pick({}, {}, {}, {"window": {"within": "1h", "over": self.pick(3, 9)}})
        effect = self.pick({}, {"effect": "deny"}, {"quorum": 2}, {"role": "operator"}, {"second_person": True})
        return rule | window | effect

    @contextmanager
    def check_change(self, route):
        """Yield a function that records what a confirmation named, and then compare that with the verdicts."""
        before, revision, named = get_verdicts(self.org), self.org.row.revision, defaultdict(set)

        def record_named(tools, members):
            assert self.org.row.revision == revision, "the change was saved before it was confirmed"
            for code in tools:
                named[code].update(members)

        yield record_named
        for call, after in get_verdicts(self.org).items():
            if is_looser(before[call], after):
                member, code, *_ = call
                assert member in named[code], (route, call, before[call], after)
                self.loosening_routes.add(route)

    def send_rest(self, method, path, body=None, who="admin", **options):
        with self.check_change("rest") as record_named:
            response = self.api[who].request(method, path, json=body, **options)
            assert response.status_code < 500
            if response.status_code == 409 and (error := response.json()["error"])["code"] == "confirmation_required":
                for each in error["loosened"]:
                    record_named(each["tools"], each["members"])
                headers = {HEADER: error["digest"]}
                self.api[who].request(method, path, json=body, headers=headers, **options).raise_for_status()

    def submit_form(self, url_name, args, fields=None, who="admin"):
        with self.check_change("page") as record_named:
            response = self.pages[who].post(reverse(url_name, args=args), fields)
            if is_confirmation_page(response):
                for each in response.context["loosenings"]:
                    assert all(code in response.text for code in each.tools)
                    record_named(each.tools, each.members)
                assert submit_confirmation(self.pages[who], response).status_code == 302

    def run_command(self, *args):
        with self.check_change("command") as record_named:
            try:
                run_command(*args)
            except CommandError as error:
                if digest := find_digest(error):
                    for line in str(error).splitlines()[1:-1]:
                        members = [f"{who}@example.com" for who in MEMBERS if f"{who}@example.com" in line]
                        record_named([line.removeprefix("! ").partition(":")[0]], members)
                    run_command(*args, "--expect", digest)

    def use_pages(self):
        return self.random.random() < 0.5

    def change_grant(self):
        agent, patterns, is_disabling = self.pick(*AGENTS), self.pick_patterns(), self.random.random() < 0.25
        if not self.use_pages():
            self.send_rest(
                "DELETE" if is_disabling else "PUT", f"agents/{agent}/grant", {"allowed_tool_codes": patterns}
            )
        elif is_disabling:
            self.submit_form("disable_agent", [agent])
        else:
            self.submit_form("agent", [agent], {"allowed": "\n".join(patterns), "save": ""})

    def change_opt_in(self):
        agent, who, patterns = self.pick(*AGENTS), self.pick(*MEMBERS), self.pick_patterns()
        is_leaving = self.random.random() < 0.25
        if not self.use_pages():
            self.send_rest(
                "DELETE" if is_leaving else "PUT", f"agents/{agent}/opt-in", {"allowed_tool_codes": patterns}, who
            )
        elif is_leaving:
            self.submit_form("opt_out", [agent], who=who)
        else:
            self.submit_form("own_tools", [agent], {"allowed": "\n".join(patterns), "save": ""}, who)

    def change_agent(self):
        values = {
            "commit_mode": self.pick("hitl", "auto"),
            "tool_codes": self.pick(["*"], self.pick_patterns()),
            "visibility": self.pick(*["platform"] * 5, "private"),
            "gated_by_feature": self.pick("", "", "", "beta"),
            "active": self.random.random() < 0.9,
            "expose_to_mcp": self.random.random() < 0.9,
        }
        if self.use_pages():
            self.submit_form(
                "edit_agent", [self.pick(*AGENTS)], values | {"tool_codes": "\n".join(values["tool_codes"])}
            )
        else:
            self.send_rest("PATCH", f"agents/{self.pick(*AGENTS)}", values)

    def change_rule(self):
        rule, is_switching = self.pick(*Rule.objects.order_by("name")), self.random.random() < 0.3
        definition, use_pages = self.pick_rule(rule.name), self.use_pages()
        if is_switching and use_pages:
            self.submit_form("switch_rule", [rule.pk], {} if rule.active else {"on": ""})
        elif is_switching:
            self.send_rest("PATCH", f"rules/{rule.pk}", {"active": not rule.active})
        elif use_pages:
            window = definition.pop("window", {})
            fields = definition | window | {"tool_codes": "\n".join(definition["tool_codes"])}
            self.submit_form("rule", [rule.pk], fields | {"save": ""})
        else:
            self.send_rest("PUT", f"rules/{rule.pk}", definition)

    def change_override(self):
        code, side_effects = self.pick(*TOOLS), self.pick("read", "write", "destructive", None)
        if self.use_pages():
            self.submit_form("override_tools", [], {"tools": code, "side_effects": side_effects or "declared"})
        else:
            self.send_rest("PATCH", f"tools/{code}", {"side_effects": side_effects})

    def change_role(self):
        member, role, is_giving = self.org.member(self.pick(*MEMBERS)), self.pick("finance", "admin"), self.pick(0, 1)
        if self.use_pages():
            self.submit_form("member" if is_giving else "take_role", [member.pk], {"role": role})
        else:
            self.send_rest("PUT" if is_giving else "DELETE", f"members/{member.name}/roles/{role}")

    def change_settings(self):
        values = {name: self.pick(True, False) for name in ("second_person", "members_confirm_own")}
        if self.use_pages():
            required = {"name": "Acme", "expires_after": "72h", "clients_without_prompt": "queue"}
            self.submit_form("org_settings", [], values | required)
        else:
            self.send_rest("PATCH", "organization", values | {"features": self.pick([], ["beta"])})

    def change_accepted_definition(self):
        self.upstream.tools = define_upstream_tools(self.pick("read", "write"), self.pick("amount", "amount", "total"))
        self.send_rest("POST", "servers/crm/sync")
        if self.use_pages():
            self.submit_form("accept_changes", ["crm", 2**31 - 1])
        else:
            self.send_rest("POST", "servers/crm/changes/accept", {"up_to": 2**31 - 1})

    def change_manifest(self):
        content = define_manifest(self.pick("read", "write", "destructive"), self.pick("amount", "amount", "total"))
        path = write_file(self.directory / "shop.json", content)
        if self.pick(True, False):
            self.run_command("publish", path, "--org", "acme")
        else:
            self.send_rest("POST", "publish", files={"file": ("shop.json", path.read_bytes())})

    def change_file(self):
        self.org.file["rules"] = [self.pick_rule(name) for name in ("A", "B") if self.random.random() < 0.8]
        self.pick(*self.org.file["agents"])["commit_mode"] = self.pick("hitl", "auto")
        self.pick(*self.org.file["grants"])["allowed_tool_codes"] = self.pick_patterns()
        self.org.write()
        self.run_command("apply", self.org.path)

    def change_by_reconciling(self):
        self.run_command("apply", self.org.path)
        if disputes := compute_drift(Declaration.objects.filter(is_drifted=True)):
            pk = self.pick(*sorted(disputes, key=lambda each: each.subject)).declaration.pk
            if self.use_pages():
                self.submit_form("reconcile_file_mismatch", [pk], {"keep": "file"})
            else:
                self.send_rest("POST", f"file-mismatches/{pk}/reconcile", {"keep": "file"})


def define_schema(argument):
    return {"type": "object", "properties": {argument: {"type": "number"}}}


def define_upstream_tools(side_effects, argument):
    return [
        build_tool("pay", side_effects, inputSchema=define_schema(argument)),
        build_tool("send", inputSchema=define_schema("amount")),
    ]


def define_manifest(side_effects, argument):
    def define_tool(name, side_effects, schema):
        endpoint, reference = {"method": "POST", "path": f"/{name}"}, f"app://shop/schemas/{schema}"
        return {
            "code": f"shop.{name}",
            "side_effects": side_effects,
            "endpoint": endpoint,
            "input_schema_ref": reference,
        }

    return build_manifest(
        define_tool("order", "write", "Order"),
        define_tool("refund", side_effects, "Refund"),
        schemas={"Order": define_schema("amount"), "Refund": define_schema(argument)},
    )


@pytest.mark.parametrize("seed", range(3))
def test_every_call_that_loses_an_approval_or_a_denial_was_named(acme, tmp_path, seed):
    with Upstream(define_upstream_tools("write", "amount")) as upstream:
        shop = write_file(tmp_path / "original.json", define_manifest("destructive", "amount"))
        run_command("publish", shop, "--org", "acme", "--address", UNREACHABLE_URL)
        acme.apply(
            servers=[{"code": "crm", "url": upstream.url}],
            agents=[
                {"code": code, "tool_codes": ["*"], "commit_mode": commit_mode, "expose_to_mcp": True}
                for code, commit_mode in zip(AGENTS, ("hitl", "auto", "auto"), strict=True)
            ],
            grants=[{"agent": code, "allowed_tool_codes": ["*"]} for code in AGENTS],
            members=[
                {"email": "admin@example.com", "roles": ["admin", "operator"]},
                *({"email": f"{who}@example.com", "roles": ["reviewer"]} for who in ("reviewer", "second")),
                *({"email": f"{who}@example.com", "agents": AGENTS} for who in MEMBERS),
            ],
            service_accounts=[],
            rules=[{"name": "A", "tool_codes": ["*"], "when": CONDITIONS[1], "effect": "hold"}],
        )
        admin = RandomAdmin(acme, upstream, tmp_path, seed)
        changes = [getattr(admin, name) for name in vars(RandomAdmin) if name.startswith("change_")]
        for _ in range(ROUND_COUNT):
            for change in admin.random.sample(changes, len(changes)):
                change()

    assert admin.loosening_routes == {"rest", "page", "command"}
