"""Policies and destinations in the organization file, REST and the pages, and what asks for a confirmation."""

from datetime import timedelta

import pytest
import time_machine
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone
from ruamel.yaml import YAML
from sqlglot.parser import Parser

from accounts.models import AuditEvent
from calls.models import Call
from core.compat import create_bounded_sql_parser
from core.exceptions import UserFacingError
from harness.confirmation import create_unconfirming_client, is_confirmation_page, submit_confirmation
from policies.destinations import delete_expired_destinations
from policies.grant_preview import preview_grant
from policies.models import AutoApproval, KnownDestination
from policies.snapshot import get_snapshot
from provisioning.export import export_organization
from schedules.models import Finding
from tests.support.mail import MAIL_POLICY

pytestmark = pytest.mark.both_databases

EVE = "eve@other.example"
SEND = {"code": "mail.send", "destinations": ["to"]}
BASE_POLICY = MAIL_POLICY | {
    "when": "size(args.body) < 100",
    "members": ["support@example.com"],
    "limit": {"within": "1h", "calls": 10},
    "sample_percent": 10,
    "expires_on": "2099-01-01",
}
HOLD_RULE = {"name": "Urgent", "tool_codes": ["mail.send"], "when": "args.body == 'urgent'", "effect": "hold"}


def test_only_an_approval_by_a_person_makes_a_destination_known(mail):
    mail.apply(auto_approvals=[MAIL_POLICY | {"when": "args.body == 'policy'", "allow": ["new_destinations"]}])
    advance = {"member": "support@example.com", "tool": "mail.send", "hours": 1, "arguments": {"body": "ahead"}}
    mail.api("reviewer").post("advance-approvals", json=advance).raise_for_status()

    states = [mail.send(EVE, "policy")["state"], mail.send(EVE, "ahead")["state"], mail.send(EVE, who="robot")["state"]]
    mail.reject(mail.send(EVE, "rejected"))
    mail.approve(mail.send("ann@trusted.example", f"See mailto:{EVE} and https://other.example/page"))

    assert states == ["succeeded"] * 3
    assert [row.value for row in KnownDestination.objects.all()] == ["ann@trusted.example"]
    mail.approve(mail.send(EVE, "approved"))
    assert mail.send(f"Eve <{EVE.upper()}>", "next", who="reviewer")["new_destinations"] == []


def test_approving_ones_own_call_makes_a_destination_known_for_oneself_only(mail):
    mail.approve(mail.send(EVE, who="reviewer"))

    assert mail.send(EVE, "again", who="reviewer")["new_destinations"] == []
    assert mail.send(EVE, "again")["new_destinations"] == [EVE]


def test_a_destination_is_new_again_once_forgotten_or_after_90_days(mail):
    mail.apply(auto_approvals=[MAIL_POLICY])
    mail.approve(mail.send(f"{EVE}, bob@other.example"))
    admin = mail.api("admin")
    (item,) = admin.get("known-destinations", params={"q": "eve"}).json()["items"]
    assert mail.send(EVE, "known")["state"] == "succeeded"

    admin.delete(f"known-destinations/{item['id']}").raise_for_status()

    assert mail.send(EVE, "forgotten")["state"] == "held"
    with time_machine.travel(timezone.now() + timedelta(days=91)):
        assert mail.send("bob@other.example")["state"] == "held"
        delete_expired_destinations()
    assert not KnownDestination.objects.exists()


def test_a_rule_on_new_destinations_sees_what_is_known(mail):
    mail.approve(mail.send(EVE))
    mail.apply(rules=[HOLD_RULE | {"when": "size(call.new_destinations) > 0", "effect": "deny"}])

    results = [mail.mcp("robot").call("mail_send", to=to, body="") for to in (EVE, "bob@other.example")]

    assert [result.is_error for result in results] == [False, True]
    assert Call.objects.latest("id").gate == "rule"


def test_rejecting_a_sampled_call_suspends_the_policy_with_a_finding(mail):
    mail.apply(auto_approvals=[MAIL_POLICY | {"sample_percent": 100}])
    admin = mail.api("admin")
    mail.reject(mail.send(EVE))
    assert admin.get("auto-approvals").json()["items"][0]["active"]  # that call was not a sample

    mail.reject(mail.send("ann@trusted.example"))
    mail.apply(auto_approvals=[MAIL_POLICY])

    (item,) = admin.get("auto-approvals").json()["items"]
    assert (item["active"], item["state"]) == (False, "suspended")
    assert mail.send("ann@trusted.example", "suspended")["state"] == "held"
    assert [(row.kind, row.subject) for row in Finding.objects.filter_open()] == [("suspended_policy", "Mail")]
    resume = {"url": f"auto-approvals/{item['id']}", "json": {"active": True}}
    assert create_unconfirming_client(mail, "admin").patch(**resume).status_code == 409
    admin.patch(**resume).raise_for_status()
    assert mail.send("ann@trusted.example", "resumed")["state"] == "succeeded"
    assert not Finding.objects.filter_open().exists()


def test_rest_creates_a_policy_only_when_confirmed_and_deletes_it(mail):
    unconfirmed = create_unconfirming_client(mail, "admin").post("auto-approvals", json=MAIL_POLICY)
    assert (unconfirmed.json()["error"]["code"], AutoApproval.objects.count()) == ("confirmation_required", 0)

    created = mail.api("admin").post("auto-approvals", json=MAIL_POLICY).json()
    call = mail.send("ann@trusted.example")
    mail.api("admin").delete(f"auto-approvals/{created['id']}").raise_for_status()

    assert (created["definition"], created["owner"]) == (MAIL_POLICY, "admin@example.com")
    assert mail.api("admin").get(f"calls/{call['id']}").json()["policy"]["name"] == "Mail"
    assert mail.send("ann@trusted.example", "again")["state"] == "held"


def test_loosening_names_every_change_that_lets_more_calls_run_and_no_other(mail):
    mail.apply(auto_approvals=[BASE_POLICY], rules=[HOLD_RULE])
    base = dict(mail.file)

    def change_policy(**values):
        return {"auto_approvals": [BASE_POLICY | values]}

    looser = [
        change_policy(when="size(args.body) < 200"),
        change_policy(when=""),
        change_policy(members=[]),
        change_policy(limit={"within": "1h", "calls": 11}),
        change_policy(limit={"within": "30m", "calls": 10}),
        change_policy(sample_percent=9),
        change_policy(expires_on=None),
        change_policy(allow=["sensitive_data"]),
        {"auto_approvals": [BASE_POLICY, BASE_POLICY | {"name": "Second"}]},
        {"trusted_destinations": ["*@trusted.example", "*@other.example"]},
        {"tools": [SEND | {"destinations": []}]},
        {"tools": [SEND | {"read_when": "args.body == ''"}]},
        {"rules": []},
        {"servers": [base["servers"][0] | {"address": base["servers"][0]["address"] + "/v2"}]},
    ]
    not_looser = [
        {},
        change_policy(when="size(args.body) < 50"),
        change_policy(limit={"within": "2h", "calls": 5}, sample_percent=20, expires_on="2098-01-01"),
        change_policy(agents=["mail.clerk"]),
        change_policy(tool_codes=["mail.*"], when="has(args.body) && false"),
        {"auto_approvals": []},
        {"trusted_destinations": []},
        {"tools": [SEND | {"destinations": ["to", "body"]}]},
    ]

    def is_loosening(sections):
        mail.file = dict(base)
        return any(line.startswith("mail.send") for line in mail.apply(dry_run=True, **sections).loosened)

    assert [sections for sections in looser if not is_loosening(sections)] == []
    assert [sections for sections in not_looser if is_loosening(sections)] == []


def test_trusting_a_destination_loosens_only_where_a_policy_or_a_rule_reads_it(mail):
    trusted = ["*@trusted.example", "*@other.example"]
    assert mail.apply(dry_run=True, trusted_destinations=trusted).loosened == []

    mail.apply(trusted_destinations=[], rules=[HOLD_RULE | {"when": "size(call.new_destinations) > 0"}])

    assert len(mail.apply(dry_run=True, trusted_destinations=trusted).loosened) == 1


def test_the_export_applies_again_without_changes(mail):
    mail.apply(auto_approvals=[BASE_POLICY])
    exported = YAML(typ="safe").load(export_organization(mail.row))
    assert exported["trusted_destinations"] == ["*@trusted.example"]

    changes = mail.apply(auto_approvals=exported["auto_approvals"])

    assert (changes.changes, changes.loosened) == ([], [])


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"auto_approvals": [MAIL_POLICY | {"when": "args.bdy == ''"}]}, "args.bdy"),
        ({"auto_approvals": [MAIL_POLICY | {"when": "args.body"}]}, "true or false"),
        ({"auto_approvals": [MAIL_POLICY | {"when": "call.destinations == []"}]}, "new_destinations"),
        ({"auto_approvals": [MAIL_POLICY | {"members": ["nobody@example.com"]}]}, "nobody@example.com"),
        ({"trusted_destinations": ["*"]}, "not a destination pattern"),
    ],
)
def test_an_invalid_file_is_refused_with_its_line(mail, sections, cause):
    with pytest.raises(UserFacingError, match=r"acme\.yaml\W+(line )?\d+") as raised:
        mail.apply(**sections)

    assert cause in str(raised.value)
    assert not AutoApproval.objects.exists()


def test_trusted_destinations_are_set_on_the_settings_page_and_over_rest(mail):
    mail.apply(auto_approvals=[MAIL_POLICY])
    pages = mail.pages("admin")
    form = {"name": "Acme", "expires_after": "72h", "clients_without_prompt": "queue"}

    assert "not a destination pattern" in pages.post("/settings/", form | {"trusted_destinations": "a*b"}).text
    response = pages.post("/settings/", form | {"trusted_destinations": "*@trusted.example\r\n\r\n *.example.org"})
    assert is_confirmation_page(response)
    submit_confirmation(pages, response)

    assert mail.row.trusted_destinations == ["*@trusted.example", "*.example.org"]
    assert mail.api("admin").patch("organization", json={"trusted_destinations": ["*"]}).status_code == 422
    assert (
        mail.api("admin").patch("organization", json={"trusted_destinations": []}).json()["trusted_destinations"] == []
    )
    assert mail.api("support").get("organization").json()["trusted_destinations"] is None


def test_forgetting_twice_on_the_page_records_one_event(mail):
    mail.approve(mail.send(EVE))
    pages, path = mail.pages("admin"), f"/destinations/{KnownDestination.objects.get().pk}/forget/"
    assert EVE in pages.get("/destinations/").text

    assert [pages.post(path).status_code for _ in range(2)] == [302, 302]

    assert AuditEvent.objects.filter(action="known_destination.forgotten").count() == 1


def test_the_grant_preview_separates_writes_that_a_policy_covers(mail):
    mail.apply(auto_approvals=[MAIL_POLICY])
    snapshot = get_snapshot(mail.row.pk)

    preview = preview_grant(snapshot, snapshot.agents["mail.clerk"], ["mail.*"])

    assert [[tool.code for tool in tools] for tools in (preview.exempted, preview.held)] == [
        ["mail.send"],
        ["mail.sql"],
    ]


@pytest.mark.unit
def test_a_sql_parser_that_cannot_be_bounded_is_refused(monkeypatch):
    monkeypatch.setattr(Parser, "parse", lambda *args: [])

    with pytest.raises(ImproperlyConfigured, match="_advance"):
        create_bounded_sql_parser("postgres", 100)
