"""The built-in tool through which an assistant proposes a standing agent. Grants and holds apply as to any tool."""

import asyncio

from django.db import connection

from accounts.audit import diff_fields, record_event
from accounts.models import Member
from calls.outcomes import DeliveryStatus, Outcome, build_text_result
from calls.sender import OutgoingCall
from catalog.models import Agent, RetryMode, Server, SideEffects, Tool
from core.exceptions import ConflictError
from core.validation import convert_validation_errors
from schedules.actions import create_standing_agent
from schedules.definitions import MAX_HISTORY, StandingAgentDefinition, build_standing_agent_values
from schedules.models import StandingAgent

BUILT_IN_SOURCE = "built-in"
SERVER_CODE, AGENT_CODE, ARMING_TOOL_CODE = "countersign", "countersign.scheduler", "countersign.arm_standing_agent"
DESCRIPTION = (
    "Creates a standing agent and ARMS ITS SCHEDULE: once a person approves this call, it fires at every scheduled "
    "time, unattended and as you, until someone pauses or removes it. Before arming, it checks every required tool "
    "and makes one dry run, which performs reads and only records writes; if either fails, nothing is created. "
    "Give either a prompt or steps."
)


def _build_string_schema(title: str, description: str) -> dict[str, str]:
    return {"type": "string", "title": title, "description": description}


INPUT_SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "required": ["code", "agent", "schedule", "timezone", "required_tools"],
    "properties": {
        "code": _build_string_schema("Code", "A new name of lower-case letters, digits and dashes."),
        "name": _build_string_schema("Name", "A short title."),
        "agent": _build_string_schema("Agent", "The code of an agent that you have opted into and that has the tools."),
        "schedule": _build_string_schema("Schedule", "Five-field cron, such as 30 8 * * MON-FRI."),
        "timezone": _build_string_schema("Time zone", "An IANA name, such as Europe/Berlin."),
        "required_tools": {
            "type": "array",
            "title": "Required tools",
            "description": "The only tools that it may call, by code or by the name under which they are listed.",
            "items": {"type": "string"},
            "minItems": 1,
        },
        "prompt": _build_string_schema("Prompt", "What a model is to do in each run."),
        "steps": {
            "type": "array",
            "title": "Steps",
            "description": "Fixed calls, made in order without a model.",
            "items": {
                "type": "object",
                "additionalProperties": False,
                "required": ["tool"],
                "properties": {"tool": {"type": "string"}, "arguments": {"type": "object"}},
            },
        },
        "history": {"type": "integer", "title": "Earlier outputs seen", "minimum": 0, "maximum": MAX_HISTORY},
        "on_hold": {"type": "string", "title": "When a write is held", "enum": ["wait", "continue"]},
    },
}


def install_arming_tool(*, by: Member) -> Agent:
    """Add the tool and an agent that claims it to the catalog. The tool is unusable until the agent is enabled."""
    common_fields = {"org": by.org, "source": BUILT_IN_SOURCE}
    with by.org.change_atomically():
        if Server.objects.filter(org=by.org, code=SERVER_CODE, source=BUILT_IN_SOURCE).exists():
            return Agent.objects.get(org=by.org, code=AGENT_CODE)
        for model, code in ((Server, SERVER_CODE), (Tool, ARMING_TOOL_CODE), (Agent, AGENT_CODE)):
            if model.objects.filter(org=by.org, code=code).exists():
                raise ConflictError(
                    f"The built-in tool needs the code {code}, which is taken in this organization.",
                    code="built_in_code_taken",
                )
        server = Server.objects.create(code=SERVER_CODE, kind=Server.Kind.BUILT_IN, **common_fields)
        Tool.objects.create(
            server=server,
            code=ARMING_TOOL_CODE,
            mcp_name=ARMING_TOOL_CODE.replace(".", "_"),
            title="Arm a standing agent",
            description=DESCRIPTION,
            input_schema=INPUT_SCHEMA,
            declared_side_effects=SideEffects.WRITE,
            declared_retry={"mode": RetryMode.INHERENT.value},
            **common_fields,
        )
        record_event("server.added", subject=server, by=by)
        description = "Lets an assistant propose a standing agent, which is armed once a person approves."
        return Agent.objects.create(
            code=AGENT_CODE,
            name="Scheduler",
            description=description,
            tool_codes=[ARMING_TOOL_CODE],
            expose_to_mcp=True,
            **common_fields,
        )


async def execute_arming_tool(call: OutgoingCall) -> Outcome:
    # Use a separate thread: this call blocks on the dry run, which needs the event loop's database threads.
    return Outcome(DeliveryStatus.ANSWERED, build_text_result(await asyncio.to_thread(_create_from_call, call)))


def _create_from_call(call: OutgoingCall) -> str:
    try:
        member = Member.objects.select_related("org").get(pk=call.member_id)
        member.route, member.issuer = "mcp", Member.objects.filter(pk=call.on_behalf_of or 0).first()
        with convert_validation_errors():
            definition = StandingAgentDefinition.model_validate(call.arguments)
        standing_agent = _find_previous_result(definition, member) or create_standing_agent(definition, by=member)
        schedule = standing_agent.schedule
        next_fire = (
            f"It next fires at {schedule.next_fire_at.isoformat()}." if schedule.next_fire_at else "It is paused."
        )
        return f"{standing_agent.code} is armed: {schedule.timing.description}, {schedule.timezone}. {next_fire}"
    finally:
        connection.close()


def _find_previous_result(definition: StandingAgentDefinition, member: Member) -> StandingAgent | None:
    """Return the standing agent created by an earlier attempt of this call, which makes retries idempotent."""
    standing_agent = StandingAgent.objects.filter(org=member.org, code=definition.code, active=True, armed=True).first()
    is_identical = standing_agent and not diff_fields(
        standing_agent, build_standing_agent_values(member.org, definition, member)
    )
    return standing_agent if is_identical else None
