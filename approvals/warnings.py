"""The warnings of a held call. A call that has one can be approved only where it is shown in full."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from uuid import UUID

from approvals.rendered_arguments import RenderedArguments, render_arguments
from approvals.renderers import WarningCode
from calls.duplicates import find_unknown_duplicates
from calls.models import Call, CallState
from catalog.metadata import NO_METADATA
from core.exceptions import ConflictError
from policies.snapshot import PolicySnapshot

MAX_NAMED_DESTINATIONS = 10


@dataclass(frozen=True)
class CallWarning:
    code: str
    label: str  # a few words without any argument value, for lists and notifications
    message: str  # plain text, which may quote argument values
    related_call_id: UUID | None = None

    @property
    def is_from_renderer(self) -> bool:
        return self.code in set(WarningCode)


def list_warnings(snapshot: PolicySnapshot, call: Call) -> list[CallWarning]:
    """Return the warnings of `call`, or an empty list if it is not held."""
    return list_warnings_by_call(snapshot, [call])[call.pk]


def list_warnings_by_call(
    snapshot: PolicySnapshot, calls: list[Call], *, max_argument_chars: int | None = None
) -> dict[UUID, list[CallWarning]]:
    """`list_warnings` for each of `calls`, in a constant number of queries.

    Arguments longer than `max_argument_chars` are not rendered, which bounds the cost of a list.
    """
    unknown_duplicates = find_unknown_duplicates(calls)
    warnings: dict[UUID, list[CallWarning]] = {call.pk: [] for call in calls}
    for call in calls:
        if call.state == CallState.HELD:
            warnings[call.pk] += _list_state_warnings(snapshot, call, unknown_duplicates) + _list_inspection_warnings(
                call
            )
            if max_argument_chars is None or len(call.arguments_text) <= max_argument_chars:
                warnings[call.pk] += _list_renderer_warnings(snapshot, call)
    return warnings


def check_warnings_shown(snapshot: PolicySnapshot, call: Call, shown_codes: Collection[str] | None) -> None:
    """Raise `ConflictError` if `call` has a warning whose code is not in `shown_codes`. None skips the check."""
    if shown_codes is None:
        return
    labels = dict.fromkeys(
        warning.label for warning in list_warnings(snapshot, call) if warning.code not in shown_codes
    )
    if labels:
        raise ConflictError(
            f"Nothing was approved: this call has a warning ({', '.join(labels)}). Open it and read the warning first.",
            code="warning_not_shown",
        )


def _list_state_warnings(
    snapshot: PolicySnapshot, call: Call, unknown_duplicates: Mapping[UUID, UUID]
) -> list[CallWarning]:
    warnings = []
    tool = snapshot.tools.get(call.tool)
    if call.session_lost_at:
        warnings.append(CallWarning("session_lost", "Session lost", call.reason))
    if tool is None or call.definition_digest not in (None, tool.definition_digest):
        message = "The tool's definition or address has changed since this was asked. It will not be sent."
        warnings.append(CallWarning("tool_changed", "Tool changed", message))
    if duplicate_id := unknown_duplicates.get(call.pk):
        message = "An identical call may already have run: it was sent, and its outcome is not known."
        warnings.append(CallWarning("unknown_duplicate", "May already have run", message, duplicate_id))
    if call.last_ran_at:
        message = "An identical call already ran. Approving runs it once more."
        warnings.append(CallWarning("repeated", "Already ran", message))
    if call.repeated_call_id:
        message = "An earlier call has the same effect key, so this one may repeat its effect."
        warnings.append(CallWarning("repeated_effect", "Same effect", message, call.repeated_call_id))
    if call.is_edited:
        message = "A reviewer changed the arguments that the agent sent. Earlier approvals no longer count."
        warnings.append(CallWarning("edited", "Edited", message))
    return warnings


def _list_inspection_warnings(call: Call) -> list[CallWarning]:
    warnings = []
    if destinations := call.new_destinations:
        message = f"New destination: {', '.join(destinations[:MAX_NAMED_DESTINATIONS])}"
        if remaining_count := len(destinations[MAX_NAMED_DESTINATIONS:]):
            message += f" and {remaining_count:,} more"
        warnings.append(CallWarning("new_destination", "New destination", f"{message}."))
    if call.sensitive_data:
        kinds = ", ".join(kind.replace("_", " ").replace("api", "API") for kind in call.sensitive_data)
        warnings.append(CallWarning("sensitive_data", "Sensitive data", f"It contains sensitive data: {kinds}."))
    return warnings


def _list_renderer_warnings(snapshot: PolicySnapshot, call: Call) -> list[CallWarning]:
    return [
        CallWarning(warning.code, _format_label(warning.code), warning.message)
        for warning in _render_masked_arguments(snapshot, call).warnings
    ]


def _render_masked_arguments(snapshot: PolicySnapshot, call: Call) -> RenderedArguments:
    tool = snapshot.tools.get(call.tool)
    return render_arguments(call.arguments, tool.metadata if tool else NO_METADATA, tool.input_schema if tool else None)


def _format_label(code: str) -> str:
    return code.replace("_", " ").capitalize().replace("Sql", "SQL").replace("where", "WHERE")
