"""Drafting a standing agent from a sentence. Nothing is saved until a member submits the draft."""

import json
from typing import Any

from pydantic import BaseModel, Field

from accounts.models import Member
from core.exceptions import UserFacingError
from core.fields import sanitize_text
from policies.snapshot import get_snapshot
from runs.model_queries import request_structured_output
from runs.verification import get_usable_agents
from schedules.choices import get_declarable_tools, rank_tools
from schedules.definitions import derive_code

MAX_SENTENCE_CHARS = 2000
MAX_PROMPT_TOOLS = 60
INSTRUCTIONS = """\
Turn the user's request into a standing agent: a prompt that a model carries out on a schedule, with nobody watching.
Pick one agent, and the fewest of that agent's tools that can do the job. Use only the codes listed below.
Unless the request names a place or a zone, the time zone is {zone}.
Each tool, with the agents that have it:
{tools}"""


class StandingAgentDraft(BaseModel):
    name: str = Field(description="A title of two to four words.")
    agent: str
    schedule: str = Field(description="Five-field cron: minute, hour, day of month, month, day of week.")
    timezone: str = Field(description="An IANA name.")
    required_tools: list[str]
    prompt: str = Field(description="What to do in one run, without the schedule.")


def draft_standing_agent(sentence: str, zone: str, *, by: Member) -> dict[str, Any]:
    if not 0 < len(sentence.strip()) <= MAX_SENTENCE_CHARS:
        raise UserFacingError(
            f"Say what it should do and when, in at most {MAX_SENTENCE_CHARS:,} characters.",
            code="draft_sentence_invalid",
        )
    snapshot = get_snapshot(by.org_id)
    agents_by_tool: dict[str, list[str]] = {}
    for agent in get_usable_agents(snapshot, by.pk):
        for tool in get_declarable_tools(snapshot, by.pk, agent):
            agents_by_tool.setdefault(tool.code, []).append(agent)
    if not agents_by_tool:
        raise UserFacingError(
            "You have no tools that it could use. Opt into an agent first.", code="no_declarable_tools"
        )
    ranked_tools = rank_tools([snapshot.tools[code] for code in agents_by_tool], sentence, MAX_PROMPT_TOOLS)
    lines = (
        json.dumps(
            {
                "tool": tool.code,
                "is": tool.side_effects,
                "does": tool.description[:200],
                "agents": agents_by_tool[tool.code],
            }
        )
        for tool in ranked_tools
    )
    instructions = INSTRUCTIONS.format(zone=zone, tools="\n".join(lines))
    draft = request_structured_output(by.org_id, instructions, sanitize_text(sentence.strip()), StandingAgentDraft)
    return draft.model_dump() | {"code": derive_code(draft.name), "description": sentence.strip()}
