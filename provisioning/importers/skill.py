"""A skill folder: SKILL.md declares a standing agent, and actions.json may give its steps."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from catalog.definitions import Code
from core.documents import Document, DocumentError
from core.validation import Name, StrictModel
from provisioning.importers.sources import FileSource, read_document
from schedules.definitions import StandingAgentDefinition

SKILL_FILE_NAME = "SKILL.md"
# Keys that the skill format defines for other consumers. `allowed-tools` implies a restriction, so it is refused.
IGNORED_KEYS = ("license", "compatibility", "metadata", "version")


class SkillStep(StrictModel):
    server: Name = ""
    tool: Code
    arguments: dict[str, Any] = {}


class SkillActions(StrictModel):
    steps: Annotated[list[SkillStep], Field(min_length=1)]


class SkillName(StrictModel):
    name: Name


@dataclass(frozen=True)
class Skill:
    document: Document
    definition: StandingAgentDefinition
    notes: list[str]


def read_skill(file_source: FileSource, file: str = SKILL_FILE_NAME) -> Skill:
    name = file_source.get_display_name(file)
    match = re.fullmatch(r"(\n*---\n.*?\n)---(?:\n(.*))?", file_source.read_text(file), re.DOTALL)
    if not match:
        raise DocumentError(
            f"{name}, line 1: a skill starts with its settings, between two lines of ---", code="front_matter_missing"
        )
    document = Document(name, match[1])
    if not isinstance(document.data, dict):
        raise DocumentError(
            f"{name}, line 2: expected keys and values between the two lines of ---", code="invalid_front_matter"
        )
    for key in document.data.keys() & {"code", "steps", "prompt"}:
        raise DocumentError(
            document.format_error((key,), "a skill gives this as its name, in actions.json or as its text"),
            code="reserved_skill_key",
        )
    values = {key: value for key, value in document.data.items() if key not in IGNORED_KEYS}
    values["code"] = (
        document.create_subdocument({key: values[key] for key in values.keys() & {"name"}}).parse(SkillName).name
    )
    if file_source.has_file("actions.json"):
        values["steps"] = [
            {"tool": f"{step.server}.{step.tool}".removeprefix("."), "arguments": step.arguments}
            for step in read_document(file_source, "actions.json").parse(SkillActions).steps
        ]
    else:
        values["prompt"] = match[2] or ""
    notes = [f"Skipped {key} in {name}: it is not for Countersign." for key in IGNORED_KEYS if key in document.data]
    return Skill(document, document.create_subdocument(values).parse(StandingAgentDefinition), notes)
