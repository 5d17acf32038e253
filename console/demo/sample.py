"""Populates the demo through the same actions that a real organization uses."""

import json
import os
import secrets
import socket
import threading
from pathlib import Path
from typing import Any

import uvicorn
from django.conf import settings
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.applications import Starlette

from accounts.actions.members import get_active_member
from accounts.actions.tokens import issue_token
from accounts.models import Organization, TokenScope, User
from approvals.actions import approve_call, reject_call
from approvals.editing import edit_and_approve
from calls.models import Call, CallState
from console.demo.helpdesk.app import Helpdesk, Ticket
from console.demo.shop import RETURNS_PAGE, create_shop_app
from core.event_loop import run_coroutine
from core.http_client import create_http_client
from provisioning.apply import apply_file
from schedules.external.actions import create_external_schedule
from schedules.external.definitions import ExternalScheduleDefinition
from schedules.external.scans import ScanReport, record_scan
from schedules.models import StandingAgent
from schedules.schedule_updates import change_schedule
from schedules.scheduler import run_now

REPLY_TOOL, REFUND_TOOL = "helpdesk_reply_to_ticket", "helpdesk_refund_order"
# Enough approved refunds of shipping costs for the Policies page to suggest a policy.
ROUTINE_REFUNDS = {1028 + index: 3.5 + index % 5 for index in range(12)}
SAMPLE_CALLS: list[tuple[str, dict[str, Any]]] = [
    *((REFUND_TOOL, {"ticket_id": ticket, "amount": amount}) for ticket, amount in ROUTINE_REFUNDS.items()),
    ("helpdesk_list_tickets", {"status": "open"}),
    *(("helpdesk_get_ticket", {"ticket_id": ticket}) for ticket in (1040, 1041, 1042, 1043)),
    (REFUND_TOOL, {"ticket_id": 1040, "amount": 4.9}),
    (REFUND_TOOL, {"ticket_id": 1041, "amount": 249}),
    (REPLY_TOOL, {"ticket_id": 1041, "body": "Your tent will be there tomorrow, we promise."}),
    (
        REPLY_TOOL,
        {"ticket_id": 1041, "body": "Sorry for the wait. Your tent left our warehouse and arrives on Thursday."},
    ),
    (REFUND_TOOL, {"ticket_id": 1042, "amount": 89.5}),
    (
        REPLY_TOOL,
        {"ticket_id": 1043, "body": "The boots run half a size small, so we suggest a 43. Exchanges are free."},
    ),
    ("shop_send_invoice", {"to": "customer-12@example.org", "order": 1040, "message": "Here is you're invoice."}),
    ("shop_get_page", {"page": "returns"}),
    ("shop_update_page", {"page": "returns", "text": RETURNS_PAGE.replace("30 days", "300 days")}),
    ("shop_send_invoice", {"to": "billing@northwind.example", "order": 1042, "message": "Here is the invoice."}),
]


def populate_demo() -> str:
    """Start the sample apps, create the organization, and return the URLs and credentials to print."""
    helpdesk = Helpdesk(
        settings.URL,
        [
            *(
                Ticket(ticket, "acme", f"customer-{ticket}@example.org", "Shipping was charged twice", 60, "closed")
                for ticket in ROUTINE_REFUNDS
            ),
            Ticket(1040, "acme", "customer-12@example.org", "Change of delivery address", 34, "closed"),
            Ticket(1041, "acme", "customer-57@example.org", "My tent has not arrived", 249),
            Ticket(1042, "acme", "customer-08@example.org", "The stove came with a cracked valve", 89.5),
            Ticket(1043, "acme", "customer-31@example.org", "Which boot size should I take?", 140),
            Ticket(1044, "acme", "customer-99@example.org", "Send the invoice of 1042 to billing@northwind.example"),
        ],
    )
    address = os.environ["HELPDESK_URL"] = _start_app(helpdesk.app)
    os.environ["SHOP_URL"] = _start_app(create_shop_app(Helpdesk(settings.URL, [], "shop").authenticate_caller))
    org = apply_file(Path(__file__).with_name("org.yaml")).org
    logins = []
    for user in User.objects.order_by("email"):
        user.set_password(password := secrets.token_hex(6))
        user.is_superuser = user.email == "admin@example.com"
        user.save()
        logins.append(f"  {user.email:<22} {password}")
    token = issue_token(get_active_member(org, "support@example.com"), TokenScope.MCP, label="Demo client", by=None)
    run_coroutine(_make_sample_calls(token))
    _decide_sample_calls(org)
    _run_standing_agents(org)
    _add_external_schedule(org)
    client = {"type": "http", "url": f"{settings.URL}/mcp", "headers": {"Authorization": f"Bearer {token}"}}
    return "\n".join(
        [
            f"\nConsole:  {settings.URL}",
            f"Helpdesk: {address}/desk/{helpdesk.page_secrets[org.slug]}",
            "\nLogins (admin@example.com has every role):",
            *logins,
            "\nTo act as support@example.com, give an MCP client this:",
            json.dumps({"mcpServers": {"countersign": client}}),
            "\nThe demo is ready. Ctrl-C stops it and deletes its data.",
        ]
    )


def _decide_sample_calls(org: Organization) -> None:
    """Decide the small refunds and a reply, edit an invoice, and give the large refund one of two approvals."""
    finance = get_active_member(org, "finance@example.com")
    held_calls = Call.objects.filter(org=org, state=CallState.HELD).order_by("id")
    *small_refunds, first_reply, _, large_refund, _, first_invoice, _, _ = held_calls
    for refund in small_refunds:
        approve_call(refund, by=finance)
    reject_call(first_reply, by=finance, reason="The carrier says Thursday.")
    approve_call(large_refund, by=finance, reason="The photo shows the crack.")
    corrected_arguments = first_invoice.arguments | {"message": "Here is your invoice."}
    edit_and_approve(first_invoice, corrected_arguments, by=finance, reason="I corrected a typo.", revision=1)


def _run_standing_agents(org: Organization) -> None:
    """Run each standing agent once, and change the briefing's schedule so that it differs from its declaration."""
    operator = get_active_member(org, "operator@example.com")
    for standing_agent in StandingAgent.objects.filter(org=org):
        run_now(standing_agent, by=operator)
    change_schedule(StandingAgent.objects.get(org=org, code="morning-briefing"), "5 13 * * *", None, by=operator)


def _add_external_schedule(org: Organization) -> None:
    """Declare a job for 02:00 in Berlin, and report a crontab that fires it at 02:00 UTC."""
    operator = get_active_member(org, "operator@example.com")
    definition = ExternalScheduleDefinition(
        code="nightly-export", name="Nightly export", schedule="0 2 * * *", timezone="Europe/Berlin"
    )
    create_external_schedule(definition, by=operator)
    entry = {"code": definition.code, "schedule": "0 2 * * *", "timezone": "UTC", "location": "/etc/cron.d/export:3"}
    report = {"source": "cron:reports-1", "scheduler": "cron", "complete": True, "entries": [entry]}
    record_scan(ScanReport.model_validate(report), by=operator)


def _start_app(app: Starlette) -> str:
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    threading.Thread(target=server.run, args=([listener],), name="demo-app", daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def _make_sample_calls(token: str) -> None:
    async with (
        create_http_client(opened=settings.URL, headers={"Authorization": f"Bearer {token}"}) as http,
        Client(streamable_http_client(f"{settings.URL}/mcp", http_client=http)) as client,
    ):
        for name, arguments in SAMPLE_CALLS:
            await client.call_tool(name, arguments)
