"""Ledger exports: all calls, and writes with their decisions."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from django.db.models import QuerySet
from django.http import StreamingHttpResponse

from accounts import exports
from accounts.exports import ExportFormat, build_table_download
from accounts.models import Member
from calls.models import Call
from calls.search import CallFilter, search_calls

PLAIN_COLUMNS = (
    "tool",
    "server",
    "agent",
    "side_effects",
    "route",
    "client",
    "run_id",
    "verdict",
    "state",
    "gate",
    "reason",
)


def get_duration_ms(call: Call) -> int | None:
    """Return the time from `created_at` to `finished_at`, including any wait for approval."""
    return max(0, round((call.finished_at - call.created_at).total_seconds() * 1000)) if call.finished_at else None


def _serialize_decisions(call: Call) -> list[dict[str, Any]]:
    names = ("verdict", "role", "route", "reason", "rules", "revision", "at", "voided_at")
    return [
        {"member": decision.member.name} | {name: getattr(decision, name) for name in names}
        for decision in call.decisions.all()
    ]


def _build_decision_column(name: str) -> Callable[[Call], str]:
    return lambda call: "; ".join(str(getattr(decision, name)) for decision in call.decisions.all())


def _format_decision_routes(call: Call) -> str:
    routes = [decision.route for decision in call.decisions.all()]
    return "; ".join(["policy", *routes] if call.is_approved_by_policy else routes)


def _format_policy(call: Call) -> str:
    return f"{call.policy_name}: {call.policy_text}" if call.is_approved_by_policy or call.is_sampled else ""


def _format_rules(call: Call) -> str:
    """Format the rules recorded on the call's decisions and on its latest holds."""
    decided = [(rule["rule"], rule["text"]) for decision in call.decisions.all() for rule in decision.rules]
    held = [(hold.rule, hold.rule_text) for hold in call.holds if hold.rule]
    return "; ".join(f"{name}: {text}" for name, text in dict.fromkeys(decided + held))


def _format_undecided_note(call: Call) -> str:
    if call.decisions.all():
        return ""
    if call.is_approved_by_policy:
        return f"No person decided: the policy “{call.policy_name}” approved it."
    if call.verdict == "run":
        return f"No person decided: {call.agent} runs writes without approval."
    if call.verdict == "refuse":
        return "No person decided: it was refused by the preflight."
    return f"No person decided: it {'is still waiting' if call.is_open else f'ended as {call.state}'}."


CALL_COLUMNS: dict[str, Callable[[Call], Any]] = {
    "id": attrgetter("id"),
    "created_at": attrgetter("created_at"),
    "finished_at": attrgetter("finished_at"),
    "duration_ms": get_duration_ms,
    "member": attrgetter("member.name"),
    "on_behalf_of": lambda call: call.on_behalf_of and call.on_behalf_of.name,
    **{name: attrgetter(name) for name in PLAIN_COLUMNS},
    "arguments": attrgetter("arguments"),
    "revision": attrgetter("revision"),
    "edits": lambda call: [vars(edit) for edit in call.edits],
}
WRITE_COLUMNS: dict[str, Callable[[Call], Any]] = CALL_COLUMNS | {
    "attempts": lambda call: call.attempt or 0,
    "may_have_acted": lambda call: bool(call.may_have_acted),
    "decided_by_person": lambda call: bool(call.decisions.all()),
    "decided_by": _build_decision_column("member"),
    "decided": _build_decision_column("verdict"),
    "decided_in_role": _build_decision_column("role"),
    "decided_by_route": _format_decision_routes,
    "rules": _format_rules,
    "note": _format_undecided_note,
    "decisions": _serialize_decisions,
    "policy": _format_policy,
    "sampled": lambda call: bool(call.is_sampled),
    "new_destinations": lambda call: call.new_destinations or [],
    "sensitive_data": lambda call: call.sensitive_data or [],
}


def export_calls(by: Member, filters: CallFilter, format: ExportFormat) -> StreamingHttpResponse:
    rows = _get_export_queryset()
    return build_table_download(
        "calls",
        format,
        lambda after: search_calls(by, filters, rows, after, exports.EXPORT_PAGE_SIZE),
        CALL_COLUMNS,
        filters=filters,
        by=by,
    )


def export_writes(by: Member, filters: CallFilter, format: ExportFormat) -> StreamingHttpResponse:
    write_filters, rows = (
        filters.model_copy(update={"only": "writes"}),
        _get_export_queryset().prefetch_related("decisions__member"),
    )
    return build_table_download(
        "writes",
        format,
        lambda after: search_calls(by, write_filters, rows, after, exports.EXPORT_PAGE_SIZE),
        WRITE_COLUMNS,
        filters=filters,
        by=by,
    )


def _get_export_queryset() -> QuerySet[Call]:
    return Call.objects.select_related("member", "on_behalf_of").defer("result", "encrypted_arguments", "edit_data")
