"""Reader of the `on.schedule` entries of GitHub Actions workflows."""

import re
import unicodedata
from pathlib import PurePath
from typing import Any

from countersign_client.scan.documents import get_line_index, get_list, get_value, load_documents
from countersign_client.scan.expressions import GITHUB_ACTIONS, normalize_expression
from countersign_client.scan.report import (
    ScanError,
    ScanResult,
    ScheduleEntry,
    find_comment_codes,
    find_wrapper_codes,
    validate_code,
    validate_timezone,
)

CONDITION_PATTERN = re.compile(r"github\.event\.schedule\s*([=!]=)\s*'([^']*)'")


def read_workflow(text: str, filename: str) -> ScanResult:
    result = ScanResult()
    lines = text.split("\n")
    for workflow, line_offset in load_documents(text, filename, result):
        triggers = get_value(workflow, "on")
        if triggers is None:
            result.errors.append(f"{filename}:{line_offset + 1}: expected a workflow with the key 'on'")
        elif isinstance(triggers, dict) and "schedule" in triggers and not get_list(triggers, "schedule"):
            line_number = line_offset + (get_line_index(triggers, "schedule") or 0) + 1
            result.errors.append(f"{filename}:{line_number}: on.schedule must be a list of '- cron: ...' items")
        for item in get_list(triggers, "schedule"):
            line_index = line_offset + (get_line_index(item, "cron") or get_line_index(triggers, "schedule") or 0)
            location = f"{filename}:{line_index + 1}"
            with result.collect_error(location):
                expression = get_value(item, "cron")
                if not isinstance(expression, str):
                    raise ScanError("an item of on.schedule needs a string 'cron'")
                schedule = normalize_expression(expression, GITHUB_ACTIONS)
                timezone = validate_timezone(item.get("timezone", "UTC"))
                previous_line = lines[line_index - 1] if lines[line_index - 1].lstrip().startswith("#") else ""
                codes = (
                    find_comment_codes(lines[line_index])
                    or find_comment_codes(previous_line)
                    or _find_step_codes(workflow, expression)
                    or [_build_default_code(workflow, filename)]
                )
                expression = " ".join(expression.split())
                result.entries += [
                    ScheduleEntry(code, schedule, timezone, False, location, expression) for code in codes
                ]
    return result


def _find_step_codes(workflow: Any, expression: str) -> list[str]:
    jobs = get_value(workflow, "jobs")
    scripts = [
        script
        for job in (jobs.values() if isinstance(jobs, dict) else [])
        for step in get_list(job, "steps")
        if isinstance(script := get_value(step, "run"), str)
        and _matches_schedule(job, expression)
        and _matches_schedule(step, expression)
    ]
    return find_wrapper_codes("\n".join(scripts))


def _matches_schedule(job_or_step: Any, expression: str) -> bool:
    """Apply the comparisons with `github.event.schedule` in `if`, by which workflows route their entries to jobs."""
    condition = get_value(job_or_step, "if")
    comparisons = CONDITION_PATTERN.findall(condition) if isinstance(condition, str) else []
    included = [value for operator, value in comparisons if operator == "=="]
    return ("!=", expression) not in comparisons and (not included or expression in included)


def _build_default_code(workflow: Any, filename: str) -> str:
    name = workflow.get("name")
    if not isinstance(name, str) or not re.search("[A-Za-z0-9]", name):
        name = PurePath(filename).stem
    name = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return validate_code(re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_"))
