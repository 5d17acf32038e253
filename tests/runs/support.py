from accounts.models import User
from calls.models import Call
from catalog.models import Agent
from runs.engine import advance_run
from runs.models import Run
from tests.support.dispatch import dispatch_approved_calls

LIST, GET, REPLY, REFUND = (
    f"helpdesk.{name}" for name in ("list_tickets", "get_ticket", "reply_to_ticket", "refund_order")
)


def create_run(org, tools=(LIST,), who="briefings", **values):
    member = org.member(who)
    defaults = {"agent": "helpdesk.assistant", "standing_agent": "briefing"}
    defaults |= {} if "steps" in values else {"prompt": "Brief me."}
    return Run.objects.create(org_id=member.org_id, member=member, declared_tools=list(tools), **defaults | values)


def advance_and_reload(run):
    advance_run(run.pk)
    return Run.objects.get(pk=run.pk)


def execute_run(org, tools=(LIST,), **values):
    return advance_and_reload(create_run(org, tools, **values))


def build_step(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def approve_held_calls(org):
    for call in Call.objects.filter(state="held").order_by("id"):
        org.api("reviewer").post(f"approvals/{call.pk}/approve").raise_for_status()
        dispatch_approved_calls(call)


def update_test_agent(org, **values):
    with org.row.change_atomically():
        Agent.objects.filter(org=org.row, code="helpdesk.assistant").update(**values)


def as_host_operator(org):
    User.objects.filter(email="admin@example.com").update(is_superuser=True)
    return org.api("admin")
