"""A worker's execution of one run: its transcript entries, and writes fenced by `Run.claim`."""

import json
from collections.abc import Iterable
from typing import Any

from django.db import transaction

from calls.models import Call, CallState
from calls.outcomes import ToolResult, get_result_text
from catalog.models import Tool
from catalog.schemas import InputSchema
from core.event_loop import run_coroutine
from core.fields import sanitize_text
from gateway.invoke import collect_outcome, invoke
from gateway.responses import CallResponse
from policies.snapshot import get_snapshot
from runs.models import Entry, Run, RunStatus

MAX_RESULT_CHARS = 50_000  # per result, in the transcript and in model requests
QUEUED_MESSAGE = "Queued: {} has not run yet, and will run by itself if it is approved. Do not ask for it again. Go on."


class RunSupersededError(Exception):
    """Another worker has claimed the run, or a member has stopped it."""


class RunEnded(Exception):
    """Raised to end the run with `status` and `reason`."""

    def __init__(self, status: RunStatus, reason: str = "", *, unreachable: bool = False) -> None:
        self.status, self.reason, self.unreachable = status, reason, unreachable


class RunExecution:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.entries = list(run.entries.all())

    @property
    def calls(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == Entry.Kind.CALL]

    def save(self, *entries: Entry, **values: Any) -> None:
        """Save `entries` and set `values` on the run. Raise `RunSupersededError` if `Run.claim` has changed."""
        run = self.run
        with transaction.atomic():
            if not Run.objects.filter(pk=run.pk, claim=run.claim).update(**({"claim": run.claim} | values)):
                raise RunSupersededError
            for entry in entries:
                if entry.pk is None:
                    entry.run, entry.number = run, len(self.entries) + 1
                    self.entries.append(entry)
                entry.save()
        for name, value in values.items():
            setattr(run, name, value)

    def execute_call(self, entry: Entry, *, wait: bool, keep_value: bool = False) -> None:
        """Make the call of `entry`, or read its state if it was already made. A call is never made twice.

        With `wait`, the entry has no result while its call is open. With `keep_value`, the parsed result is stored for
        later steps.
        """
        run, step = self.run, str(entry.number)
        snapshot = get_snapshot(run.org_id)
        # A worker may have crashed between creating the call and storing `entry.call_id`.
        call_id = entry.call_id or Call.objects.filter(run_id=run.pk, step=step).values_list("pk", flat=True).first()
        if call_id:
            response = run_coroutine(collect_outcome(run.caller, call_id, wait=0))
        else:
            self.save()
            response = run_coroutine(
                invoke(snapshot, run.caller, entry.tool, entry.body["arguments"], step=step, lock_claim=self.save)
            )
        entry.state, entry.call_id, entry.is_pending = response.state, response.call_id, response.is_open
        if not response.is_open:
            entry.body |= _build_outcome_body(entry, snapshot.find_tool(entry.tool), response, keep_value)
        elif not wait:
            entry.body["text"] = QUEUED_MESSAGE.format(entry.tool)
        self.save(entry, called_tools=get_called_tools(run))


def build_call_entry(tool: Tool | None, name: str, arguments: dict[str, Any], **extra_body: Any) -> Entry:
    """Return an unsaved entry for a call. `tool` is None if the catalog has no tool called `name`."""
    body = {"arguments": arguments, "name": name} | extra_body
    if tool and tool.schema.secret_names:
        body["shown"] = tool.schema.mask_secrets(arguments)
        body["secrets"] = list(tool.schema.iter_secrets(arguments))
    return Entry(kind=Entry.Kind.CALL, tool=tool.code if tool else sanitize_text(name, 200), body=body)


def get_called_tools(run: Run) -> list[str]:
    """Return the codes of the tools that have a succeeded `Call` in `run`."""
    succeeded = Call.objects.filter(run_id=run.pk, state=CallState.SUCCEEDED)
    return sorted(succeeded.values_list("tool", flat=True).distinct())


def are_all_unreachable(entries: Iterable[Entry]) -> bool:
    return all(entry.body.get("unreachable") for entry in entries)


def describe_call_failure(entry: Entry) -> str:
    """Return a phrase such as "failed: <reason>", to follow the tool's code in a message."""
    descriptions = {"failed": "failed", "expired": "expired", "unknown": "may or may not have run"}
    return f"{descriptions.get(entry.state) or f'was {entry.state}'}: {entry.body['reason']}"


def _build_outcome_body(entry: Entry, tool: Tool | None, response: CallResponse, keep_value: bool) -> dict[str, Any]:
    content = response.result.get("content", [])
    value = _extract_result_value({**response.result, "content": content[: len(content) - response.note_count]})
    full_text = get_result_text(response.result) or json.dumps(value, ensure_ascii=False)
    text = sanitize_text(full_text, MAX_RESULT_CHARS)
    if len(full_text) > MAX_RESULT_CHARS:
        text += f"\n[Cut off after {MAX_RESULT_CHARS:,} of {len(full_text):,} characters.]"
    # `Run.reason` repeats this text to members who may not see the call or the reviewer's comment.
    reason = "A reviewer said no." if response.state == CallState.REJECTED else response.reason
    outcome = {"text": text, "reason": reason, "unreachable": response.unreachable}
    if tool and tool.output_schema and (schema := InputSchema(tool.output_schema)).secret_names:
        outcome["secrets"] = [*entry.body.get("secrets", ()), *schema.iter_secrets(value)]
    return outcome | ({"value": value} if keep_value else {})


def _extract_result_value(result: ToolResult) -> Any:
    """Return the structured content of `result`, else its text parsed as JSON, else its text."""
    if "structuredContent" in result:
        return result["structuredContent"]
    try:
        return json.loads(get_result_text(result))
    except (ValueError, RecursionError):
        return get_result_text(result)
