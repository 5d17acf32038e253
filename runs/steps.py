"""Runs that execute fixed steps, without a model."""

from typing import Any

from calls.models import CallState
from core.exceptions import UserFacingError
from policies.snapshot import get_snapshot
from runs.execution import RunEnded, RunExecution, are_all_unreachable, build_call_entry, describe_call_failure
from runs.models import Entry, RunStatus
from runs.references import MissingItemError, get_referenced_steps, resolve_references


def execute_steps(execution: RunExecution) -> None:
    """Execute the remaining steps. Return if one must wait for its call; otherwise raise `RunEnded`."""
    run = execution.run
    referenced_steps = get_referenced_steps([step["arguments"] for step in run.steps])
    for number, step in enumerate(run.steps, 1):
        if number > len(execution.entries):
            execution.save(_build_step_entry(execution, number, step))
        entry = execution.entries[number - 1]
        if not entry.has_result:
            execution.execute_call(
                entry, wait=run.on_hold == "wait" or number in referenced_steps, keep_value=number in referenced_steps
            )
        if not entry.has_result:
            return
        if not entry.is_successful:
            break
    else:
        raise RunEnded(RunStatus.OK)
    if are_all_unreachable([entry]):
        reason = f"Step {number}, {entry.tool}, could not reach its server. {entry.body['reason']}"
        raise RunEnded(RunStatus.FAILED, reason, unreachable=True)
    raise RunEnded(RunStatus.FAILED, f"Step {number}, {entry.tool}, {describe_call_failure(entry)}")


def _build_step_entry(execution: RunExecution, number: int, step: dict[str, Any]) -> Entry:
    tool = get_snapshot(execution.run.org_id).find_tool(step["tool"])
    sources = [execution.entries[source - 1] for source in sorted(get_referenced_steps(step["arguments"]))]
    try:
        # Only a dry run continues past a step that has no result.
        if unsent := [source.number for source in sources if source.state != CallState.SUCCEEDED]:
            raise MissingItemError(f"it uses the result of step {unsent[0]}, which a dry run does not send.")
        results = {source.number: source.body["value"] for source in sources}
        return build_call_entry(tool, step["tool"], resolve_references(step["arguments"], results))
    except UserFacingError as error:
        if not (execution.run.dry and isinstance(error, MissingItemError)):
            raise RunEnded(RunStatus.FAILED, f"Step {number}, {step['tool']}, was not sent: {error}") from error
        entry = build_call_entry(tool, step["tool"], step["arguments"], text=f"Not checked: {error}")
        entry.state = "skipped"
        return entry
