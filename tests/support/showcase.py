"""An organization with one object of every kind, created through the product's own interfaces."""

from django.utils import timezone
from starlette.responses import Response

from calls.models import Call
from harness.organization import MANIFEST
from notifications.delivery import MAX_ATTEMPTS, deliver_batch, dispatch_deliveries
from notifications.models import Delivery
from notifications.outbox import create_deliveries
from policies.models import Rule
from runs.engine import advance_run
from runs.models import Run
from schedules.models import Finding, Schedule
from schedules.scheduler import fire_due_schedules
from tests.support.dispatch import dispatch_approved_calls
from tests.support.mcp_servers import build_text_response, build_tool, create_raw_server, make_host_operator
from tests.support.oauth import OAuthClient
from tests.support.periodic_jobs import run_standing_agent_jobs
from tests.support.provider import script_error, script_text, script_tool_calls

EVERY_ROLE = ["admin", "reviewer", "operator", "auditor"]


class Showcase:
    """`transform_text` is applied to every free-text value before it is stored."""

    def __init__(self, org, crm, provider, transform_text):
        self.org, self.crm, self.provider, self.transform_text = org, crm, provider, transform_text
        self.admin = org.api("admin")

    def fill(self):
        """Create the objects, and return the path of each page that shows one, by page name."""
        make_host_operator(self.org)
        self.create_catalog()
        return (
            self.create_people()
            | self.create_calls()
            | self.create_runs()
            | self.create_external_schedule()
            | self.create_deliveries()
            | self.create_changes()
        )

    def post(self, path, who="admin", **body):
        response = self.org.api(who).post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def create_catalog(self):
        transform_text, file = self.transform_text, self.org.file
        note = {"type": "string", "title": transform_text("Note"), "description": transform_text("Colleagues see it.")}
        schema = {"type": "object", "properties": {"note": note}}
        self.crm.tools = [
            build_tool(
                name,
                effects,
                title=transform_text(title),
                description=transform_text(f"{title} in the CRM."),
                inputSchema=schema,
            )
            for name, effects, title in [
                ("search", "read", "Find a customer"),
                ("add_note", "write", "Add a note"),
                ("merge", "destructive", "Merge two customers"),
            ]
        ]
        self.crm.answers = {
            tool["name"]: build_text_response(transform_text("Done for 1 customer.")) for tool in self.crm.tools
        }
        agent_codes = ["helpdesk.assistant", "crm.assistant"]
        agent = {
            "code": "crm.assistant",
            "name": transform_text("Sales assistant"),
            "description": transform_text("Keeps the CRM."),
        }
        briefing = {"agent": "helpdesk.assistant", "run_as": "briefings", "required_tools": ["helpdesk.list_tickets"]}
        missing = {"tool": "helpdesk.get_ticket", "arguments": {"ticket_id": 99}}
        self.provider.bind(self.org, prices={"scripted-1": {"input": "300", "output": "1500"}})
        self.provider.script(script_tool_calls("helpdesk_list_tickets"), script_text("Nothing is late."))
        self.org.apply(
            name=transform_text("Acme Outfitters"),
            servers=[*file["servers"], {"code": "crm", "url": self.crm.url}],
            agents=[agent | {"tool_codes": ["crm.*"], "expose_to_mcp": True}],
            grants=[*file["grants"], {"agent": "crm.assistant", "allowed_tool_codes": ["crm.*"]}],
            members=[
                {"email": "admin@example.com", "roles": EVERY_ROLE, "agents": agent_codes},
                *(member | {"agents": agent_codes} if "agents" in member else member for member in file["members"][1:]),
            ],
            rules=[
                {"name": transform_text("Large refunds"), "tool_codes": ["helpdesk.refund_order"], "effect": "hold"}
                | {"when": "args.amount > 50", "quorum": 2},
                {"name": transform_text("No merges"), "tool_codes": ["crm.merge"], "effect": "deny"},
            ],
            standing_agents=[
                briefing
                | {
                    "code": "briefing",
                    "name": transform_text("Morning briefing"),
                    "description": transform_text("What is open."),
                }
                | {"schedule": "0 13 * * *", "prompt": transform_text("Sum up the open tickets.")},
                briefing
                | {"code": "handover", "name": transform_text("Evening handover"), "schedule": "0 18 * * MON-FRI"}
                | {"timezone": "America/New_York", "steps": [{"tool": "helpdesk.list_tickets"}]},
                briefing
                | {"code": "chaser", "name": transform_text("Parcel chaser"), "schedule": "@hourly"}
                | {"required_tools": [missing["tool"]], "steps": [missing]},
            ],
        )
        self.post("servers", code="calendar", address=self.crm.url, member_auth="token")

    def create_people(self):
        invitation = self.post("invitations", email="new@example.com", roles=["reviewer"])["link"]
        self.post("channels", name="approvers", kind="webhook", url=self.crm.url, events=["call.held"])
        desk = OAuthClient(self.org, client_name=self.transform_text("Desk"))
        desk.connect("admin")
        member = f"/members/{self.org.member('support').pk}/"
        return {
            "invitation": invitation[invitation.index("/invitations/") :],
            "consent": desk.consent_path(),
            "member": member,
            "member-suspend": f"{member}suspend/",
            "member-remove": f"{member}remove/",
            "member-take-role": f"{member}take-role/?role=support&server=helpdesk",
            "service-account": f"/members/{self.org.member('briefings').pk}/",
        }

    def create_calls(self):
        transform_text, support = self.transform_text, self.org.mcp("support")
        support.call("crm_search", note=transform_text("Lindqvist"))
        support.call("crm_merge", note=transform_text("Same person"))
        refused = Call.objects.latest("id").pk
        ran, rejected, unknown = (
            support.ask("crm_add_note", note=transform_text(note))
            for note in ("Called back", "Seems rude", "Wants a quote")
        )
        self.post(f"approvals/{rejected}/reject", "reviewer", reason=transform_text("Keep to the facts."))
        self.approve_call(ran)
        self.crm.in_front = create_raw_server(lambda request: Response(transform_text("It broke."), 502))
        self.approve_call(unknown)
        self.crm.in_front = None
        support.ask("helpdesk_reply_to_ticket", ticket_id=1, body=transform_text("Your tent arrives on Thursday."))
        held = support.ask("helpdesk_refund_order", ticket_id=1, amount=89.5)
        self.post(f"approvals/{held}/approve", "reviewer", reason=transform_text("The photo shows the crack."))
        self.post("advance-approvals", "reviewer", member="member@example.com", tool="crm.add_note", hours=8)
        policy = {
            "name": transform_text("Routine notes"),
            "tool_codes": ["crm.add_note"],
            "when": 'args.note == "Seen"',
        }
        policy_id = self.post("auto-approvals", **policy)["id"]
        self.post("policy-proposals", "reviewer", call_id=ran, note=transform_text("Notes are harmless."))
        call_ids = {"succeeded": ran, "rejected": rejected, "unknown": unknown, "held": held, "refused": refused}
        assert {state: Call.objects.get(pk=pk).state for state, pk in call_ids.items()} == {
            state: state for state in call_ids
        }
        return {f"call-{state}": f"/calls/{pk}/" for state, pk in call_ids.items()} | {
            "why-call": f"/why/?call={refused}",
            "why-tool": "/why/?member=member@example.com&tool=helpdesk.refund_order",
            "rule": f"/rules/{Rule.objects.get(effect='hold').pk}/",
            "policy": f"/policies/{policy_id}/",
            "search-results": "/search/?q=crm",
        }

    def approve_call(self, call_id):
        self.post(f"approvals/{call_id}/approve", "reviewer")
        dispatch_approved_calls(Call.objects.get(pk=call_id))

    def create_runs(self):
        transform_text = self.transform_text
        self.provider.script(script_error(400, message=transform_text("The model is retired.")))
        failed = self.post("standing-agents/briefing/runs")
        advance_run(failed["id"])
        self.provider.script(
            script_tool_calls("helpdesk_list_tickets"), script_text(transform_text("One parcel is late."))
        )
        run = self.post("standing-agents/briefing/runs")
        advance_run(run["id"])
        self.provider.script(
            script_tool_calls("crm_search", note=transform_text("Lindqvist")),
            script_tool_calls("crm_add_note", note=transform_text("VIP")),
        )
        chat = self.post("threads", agent="crm.assistant", text=transform_text("Mark Lindqvist as a VIP."))
        advance_run(chat["id"])
        self.admin.patch("standing-agents/briefing/schedule", json={"cron": "5 13 * * *"}).raise_for_status()
        Schedule.objects.filter(standing_agent__code="handover").update(next_fire_at=timezone.now())
        fire_due_schedules()
        for queued in Run.objects.filter(status="queued"):
            advance_run(queued.pk)
        run_standing_agent_jobs()
        return {
            "run": f"/runs/{run['id']}/",
            "run-failed": f"/runs/{failed['id']}/",
            "thread": f"/chat/{chat['thread_id']}/",
            "binding": "/models/scripted/",
            "finding": Finding.objects.earliest("id").get_absolute_url(),
            "standing-agent": "/standing-agents/briefing/",
            "standing-agent-unarmed": "/standing-agents/chaser/",
            "standing-agent-edit": "/standing-agents/briefing/edit/",
            "standing-agent-schedule": "/standing-agents/briefing/schedule/",
            "standing-agent-reconcile": "/standing-agents/briefing/reconcile/",
        }

    def create_external_schedule(self):
        text = self.transform_text
        schedule = self.post("external-schedules", code="export", name=text("Nightly export"), schedule="0 2 * * *")
        entry = {"code": "export", "schedule": "5 2 * * *", "location": text("/etc/cron.d/export:3")}
        entries = [entry, entry | {"code": "backup"}]
        self.post("external-schedules/scans", source=text("web-1"), scheduler="cron", complete=True, entries=entries)
        tools = {"declared_tools": [text("crm.report")], "called_tools": [text("crm.search")]}
        self.admin.post(schedule["check_in_url"], json=tools).raise_for_status()
        return {
            "external-schedule": "/external-schedules/export/",
            "external-schedule-edit": "/external-schedules/export/edit/",
            "external-schedule-reconcile": "/external-schedules/export/reconcile/",
        }

    def create_deliveries(self):
        """Create one delivered, one permanently failed and several queued deliveries."""
        create_deliveries()
        statuses, rows = iter([204]), Delivery.objects.order_by("id")
        rows.filter(pk=rows[1].pk).update(attempts=MAX_ATTEMPTS - 1)

        async def receive_webhook(*asgi):
            await Response(status_code=next(statuses, 503))(*asgi)
            return True

        self.crm.in_front = receive_webhook
        dispatch_deliveries()
        deliver_batch(rows[0].batch)
        self.crm.in_front = None
        assert {row.state for row in rows} == {"delivered", "failed", "queued"}
        return {"channel": "/notifications/channels/approvers/"}

    def create_changes(self):
        transform_text = self.transform_text
        self.crm.tools[0]["description"] = transform_text("Find a customer in the CRM, by name or by address.")
        self.crm.tools.append(build_tool("export", "read", description=transform_text("Gives every customer.")))
        self.post("servers/crm/sync")
        self.admin.patch(
            "agents/crm.assistant", json={"description": transform_text("Keeps it tidy.")}
        ).raise_for_status()
        self.org.apply()  # the file now differs from what a person changed
        manifest = MANIFEST.read_text().replace("It cannot be undone.", "It takes three days.")
        return {
            "publish-diff": self.org.pages("admin").post("/publish/", {"text": manifest})["Location"],
            "server": "/servers/crm/",
            "server-app": "/servers/helpdesk/",
            "server-local": "/servers/-/add/?kind=local",
            "server-edit": "/servers/crm/edit/",
            "server-changes": "/servers/crm/changes/",
            "tool": "/tools/crm.add_note/",
            "tool-metadata": "/tools/-/metadata/crm.add_note/",
            "agent": "/agents/crm.assistant/",
            "agent-not-enabled": "/agents/helpdesk.autoresponder/",
            **{f"agent-{tab}": f"/agents/crm.assistant/{tab}/" for tab in ("edit", "own", "members", "disable")},
        }
