"""Populate an empty install with release 0.1.0, and write what a later release must preserve to a JSON file.

Usage: python populate.py INPUT_JSON OUTPUT_JSON, with the release's source tree as working directory and PYTHONPATH.
Every import resolves in that tree, `tests.support` included, so renames in the current tree must skip this file.
"""

import asyncio
import json
import sys
from pathlib import Path

import django

django.setup()

# ruff: noqa: E402
import httpx2
from allauth.account.models import EmailAddress, EmailConfirmation
from allauth.socialaccount.models import SocialAccount, SocialApp, SocialToken
from console.notifications import announcing
from django.conf import settings
from django.contrib.auth.models import Group, Permission
from django.core.cache import cache
from django.db import connection
from django.utils import timezone
from oauth2_provider.models import DeviceGrant, IDToken
from tests.support.approved import carry_out
from tests.support.organization import MANIFEST, Org
from tests.support.waiting import eventually

import console
from accounts import loop
from accounts.models import User
from calls.models import Call
from console import backup, serving, starting
from console.models import WorkerPulse
from runs import engine
from runs.models import Run
from schedules import firing, sweep
from schedules.models import Schedule
from tests.support import people
from tests.support.mcp_servers import make_operator
from tests.support.oauth import Desk

AGENTS = ["helpdesk.assistant", "crm.assistant"]
LIST, REPLY, REFUND = (f"helpdesk.{name}" for name in ("list_tickets", "reply_to_ticket", "refund_order"))
LEAP_DAY = "0 3 29 2 *"  # a schedule that does not fire during the test
LIST_ROUTES = """
advance-approvals agents audit-log bindings calls channels connections credentials file-mismatches findings
invitations members permissions rules runs servers servers/wiki/changes standing-agents standing-agents/digest/slots
threads tokens tools agents/helpdesk.assistant/opt-ins
"""


def send_request(org, who, method, path, **body):
    response = org.api(who).request(method, path, json=body)
    assert response.is_success, f"{method} {path}: {response.text}"
    return response.json()


def apply_file(org, urls):
    admin, *others = org.file["members"]
    standing = {"agent": "helpdesk.assistant", "run_as": "briefings", "schedule": LEAP_DAY}
    first_ticket = "{{ steps.1.tickets.0.id }}"
    org.apply(
        approval_policy={"second_person": True, "expires_after": "48h"},
        servers=[
            *org.file["servers"],
            {
                "code": "crm",
                "url": urls["crm"] + "?key=${UNSET_KEY:-address-secret}",
                "headers": {"X-Key": "header-secret"},
            },
        ],
        tools=[{"code": "crm.add_note", "approval_retry": {"mode": "inherent"}}],
        permissions=[{"code": "helpdesk.ticket.reply", "roles": ["auditor"]}],
        agents=[
            {"code": "crm.assistant", "description": "From the file", "tool_codes": ["crm.*"], "expose_to_mcp": True}
        ],
        grants=[*org.file["grants"], {"agent": "crm.assistant", "allowed_tool_codes": ["crm.*"]}],
        members=[
            admin | {"roles": ["admin", "reviewer", "operator", "auditor"], "agents": AGENTS},
            *(member | {"agents": AGENTS} if "agents" in member else member for member in others),
        ],
        rules=[
            {"name": "Large refunds", "tool_codes": [REFUND], "when": "args.amount > 50", "effect": "hold"}
            | {"quorum": 2},
            {"name": "Daily refunds", "tool_codes": [REFUND], "effect": "deny"}
            | {"window": {"within": "1d", "sum": "args.amount", "over": 100}},
        ],
        standing_agents=[
            standing | {"code": "digest", "required_tools": [LIST], "steps": [{"tool": LIST}]},
            standing
            | {"code": "steps", "required_tools": [LIST, REPLY]}
            | {
                "steps": [
                    {"tool": LIST},
                    {"tool": REPLY, "arguments": {"ticket_id": first_ticket, "body": "Step 2"}},
                    {"tool": REPLY, "arguments": {"ticket_id": first_ticket, "body": "Step 3"}},
                ]
            },
            standing | {"code": "model", "required_tools": [REPLY], "prompt": "Reply to ticket 1.", "history": 1},
        ],
    )


def connect_upstream_accounts(org, urls):
    """Connect `drive` by OAuth and `wiki` by a pasted token. The first listing of `wiki` stays unaccepted."""
    send_request(org, "admin", "POST", "servers", code="drive", address=urls["drive"], member_auth="oauth")
    pages = org.pages("admin")
    consent_url = pages.post("/credentials/drive/connect/")["Refresh"].partition("url=")[2]
    pages.get(httpx2.get(consent_url, trust_env=False).headers["location"], follow=True)
    send_request(org, "admin", "POST", "servers/drive/changes/accept", up_to=2**62)
    send_request(org, "admin", "POST", "servers/drive/agent")
    send_request(org, "admin", "POST", "servers", code="wiki", address=urls["crm"], member_auth="token")
    send_request(org, "admin", "PUT", "credentials/wiki", token="pasted-secret")
    send_request(org, "admin", "POST", "servers/wiki/sync")


def create_calls(org):
    client = org.mcp("support")
    client.call("helpdesk_list_tickets")
    calls = {
        "succeeded": client.ask("crm_add_note", note="Succeeded"),
        "rejected": client.ask("crm_add_note", note="Rejected"),
        "unknown": client.ask("crm_charge", amount=5),
        "held": client.ask("helpdesk_reply_to_ticket", ticket_id=1, body="Held, with ünïcode"),
        "secret": client.ask("crm_set_password", password="argument-secret"),
        "partly_approved": client.ask("helpdesk_refund_order", ticket_id=1, amount=89.5),
    }
    send_request(org, "reviewer", "POST", f"approvals/{calls['rejected']}/reject", reason="Not this one.")
    for name in ("succeeded", "unknown", "partly_approved"):
        send_request(org, "reviewer", "POST", f"approvals/{calls[name]}/approve", reason="Checked.")
        carry_out(Call.objects.get(pk=calls[name]))
    keyed_call = {"agent": "crm.assistant", "tool": "crm.add_note", "arguments": {"note": "Keyed"}}
    calls["keyed"] = org.api("support").post("calls", json=keyed_call, headers={"Idempotency-Key": "k1"}).json()["id"]
    send_request(org, "reviewer", "POST", f"approvals/{calls['keyed']}/approve")
    carry_out(Call.objects.get(pk=calls["keyed"]))
    calls["approved"] = client.ask("crm_add_note", note="Approved")
    send_request(org, "reviewer", "POST", f"approvals/{calls['approved']}/approve")
    advance = {"member": "member@example.com", "tool": "crm.add_note", "hours": 8, "arguments": {"note": "Covered"}}
    send_request(org, "reviewer", "POST", "advance-approvals", **advance)
    return calls


def create_runs(org):
    Schedule.objects.filter(standing_agent__code="digest").update(next_fire_at=timezone.now())
    firing.fire_due()
    runs = {code: send_request(org, "admin", "POST", f"standing-agents/{code}/runs") for code in ("steps", "model")}
    runs["chat"] = send_request(org, "admin", "POST", "threads", agent="crm.assistant", text="First message")
    for run in Run.objects.filter(status="queued"):
        engine.advance(run.pk)
    return {name: run["id"] for name, run in runs.items()}


def override_file(org):
    send_request(org, "admin", "PATCH", "standing-agents/digest/schedule", cron="5 3 29 2 *")
    send_request(org, "admin", "PATCH", "agents/crm.assistant", description="From the console")
    org.apply()
    sweep.sweep()


def create_sign_in():
    """Give the admin a password and a second factor, and return a browser session and a recovery code."""
    people.give_password("admin")
    browser = people.sign_in("admin")
    recovery_codes = people.add_second_factor(browser)
    session = browser.cookies[settings.SESSION_COOKIE_NAME].value
    return {"session": session, "password": people.PASSWORD, "recovery_code": recovery_codes[0]}


def populate_remaining_tables():
    """Insert rows that need a worker or an identity provider, or that only the libraries define."""
    user, now = User.objects.get(email="auditor@example.com"), timezone.now()
    WorkerPulse.objects.create(name="old-host:1", at=now)
    cache.set("upgrade", 1, 3600)
    Group.objects.create(name="unused").permissions.add(Permission.objects.earliest("id"))
    address = EmailAddress.objects.get_or_create(user=user, email=user.email)[0]
    EmailConfirmation.objects.create(email_address=address, key="unused")
    SocialApp.objects.create(provider="unused", name="unused", client_id="unused")
    SocialToken.objects.create(account=SocialAccount.objects.create(user=user, provider="company", uid="1"), token="t")
    IDToken.objects.create(user=user, expires=now)
    DeviceGrant.objects.create(device_code="unused", user_code="unused", client_id="unused", expires=now)


def get_empty_tables():
    with connection.cursor() as cursor:
        tables = connection.introspection.table_names()
        return [table for table in tables if not cursor.execute(f'SELECT 1 FROM "{table}" LIMIT 1').fetchone()]


def record_responses(org, runs):
    admin = org.api("admin")
    paths = [f"{route}?limit=1000" for route in LIST_ROUTES.split()]
    paths += ["organization", *(f"runs/{run_id}/transcript" for run_id in runs.values())]
    responses = {path: admin.get(path).raise_for_status().json() for path in paths}
    assert all(response.get("items", True) for response in responses.values()), responses
    return responses | {f"runs/{runs['chat']}": admin.get(f"runs/{runs['chat']}").json()}


def populate_install(urls, directory):
    org = Org(settings.URL, directory, Org.standard("acme", urls["helpdesk"]))
    org.apply()
    make_operator(org)
    binding = {"provider": "openai_compatible", "address": urls["provider"], "key": "provider-secret", "model": "m"}
    send_request(org, "admin", "POST", "bindings", code="scripted", is_default=True, **binding)
    apply_file(org, urls)
    connect_upstream_accounts(org, urls)
    announcing.announce()
    channel = {"name": "approvers", "kind": "webhook", "url": urls["webhook"], "events": ["call.held"]}
    webhook_secret = send_request(org, "admin", "POST", "channels", **channel)["secret"]
    desk = Desk(org)
    oauth = desk.connect("member") | {"client_id": desk.id}
    desk.code("support")  # an authorization code that was never exchanged
    revoked = send_request(org, "member", "POST", "tokens", label="Revoked", scope="api")
    org.api("member").delete(f"tokens/{revoked['token']['id']}").raise_for_status()
    calls, runs = create_calls(org), create_runs(org)
    override_file(org)
    manifest = MANIFEST.read_text().replace("It cannot be undone.", "It takes three days.")
    draft_path = org.pages("admin").post("/publish/", {"text": manifest})["Location"]
    invitation = send_request(org, "admin", "POST", "invitations", email="new@example.com", roles=["reviewer"])
    sign_in = create_sign_in()
    names = ("admin", "reviewer", "second", "support", "member")
    tokens = {scope: {name: org.token(name, scope) for name in names} for scope in ("api", "mcp")}
    announcing.announce()
    populate_remaining_tables()
    return {
        "tokens": tokens,
        "revoked_token": revoked["secret"],
        "oauth": oauth,
        "sign_in": sign_in,
        "calls": calls,
        "runs": runs,
        "links": [Call.objects.get(pk=calls["held"]).link, settings.URL + draft_path],
        "invitation_link": invitation["link"],
        "webhook_secret": webhook_secret,
        "deliveries": org.api("admin").get("deliveries").json()["items"],
        "responses": record_responses(org, runs),
        "empty_tables": get_empty_tables(),
    }


def main(input_path, output_path):
    assert Path(console.__file__).is_relative_to(Path.cwd()), f"console was imported from {console.__file__}"
    parameters = json.loads(input_path.read_text())
    settings.ALLOWED_HOSTS.append("testserver")  # the host that Django's test client sends
    starting.prepare()
    server = serving.web_server()
    listener = serving.listen("127.0.0.1", parameters["port"])
    running = asyncio.run_coroutine_threadsafe(server.serve([listener]), loop.current())
    eventually(lambda: server.started)
    output_path.write_text(json.dumps(populate_install(parameters["urls"], output_path.parent)))
    if parameters["backup_path"]:
        backup.back_up(Path(parameters["backup_path"]), print)
    server.should_exit = True
    running.result(timeout=40)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
