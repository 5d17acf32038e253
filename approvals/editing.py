"""Edit, then approve: a reviewer's correction becomes a new revision of a held call."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from django.db import transaction
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member
from approvals.actions import approve_call, expire_if_due, lock_for_decision
from approvals.argument_changes import merge_changes
from approvals.permissions import can_approve, was_sent
from approvals.warnings import check_warnings_shown
from calls.admission import build_inspection_values, build_ledger_entry, serialize_arguments
from calls.effect_keys import claim_effect
from calls.history import load_history
from calls.models import Call, CallState, Edit, Tally
from calls.windows.backfill import fill_window
from calls.windows.totals import WindowNotReady, add_call, read_totals, recompute_buckets
from catalog.models import Tool
from core.argument_paths import Location, format_location, is_covered
from core.exceptions import ConflictError, UserFacingError
from core.fields import sanitize_text
from policies.destinations import forget_approvals
from policies.holds import Hold
from policies.preflight import Action, preflight
from policies.snapshot import PolicySnapshot, get_snapshot

MAX_EDIT_COUNT = 10
MAX_RECORDED_PATHS = 50


def edit_and_approve(
    call: Call,
    arguments: dict[str, Any],
    *,
    by: Member,
    reason: str = "",
    revision: int | None,
    shown_warnings: Collection[str] | None = None,
    expects_session: bool = False,
) -> None:
    """Replace the arguments of the held `call` with `arguments`, and approve the new revision if `by` still can.

    `by` becomes a requester, so the call stays held where it needs a second person. If `arguments` change nothing,
    this is a plain approval. The other parameters are those of `approve_call`. An error leaves the call unchanged.
    """
    serialize_arguments(arguments)
    expire_if_due(call)
    while True:
        try:
            with transaction.atomic():
                Member(pk=call.member_id).lock_row()  # protects the window totals, and must precede the call's lock
                snapshot = get_snapshot(call.org_id)
                lock_for_decision(snapshot, call, by, CallState.HELD, revision)
                check_warnings_shown(snapshot, call, shown_warnings)
                corrected, locations = merge_changes(call.full_arguments, call.arguments, arguments)
                if locations:
                    _save_revision(snapshot, call, corrected, locations, by, reason)
                if not locations or can_approve(snapshot, call, by):
                    approve_call(call, by=by, reason=reason, expects_session=expects_session, revision=call.revision)
            return
        except WindowNotReady as error:
            fill_window(error.rule, error.member_id)


def _save_revision(
    snapshot: PolicySnapshot, call: Call, arguments: dict[str, Any], locations: list[Location], by: Member, note: str
) -> None:
    tool = _get_editable_tool(snapshot, call, locations)
    text = serialize_arguments(arguments)
    requester_ids = tuple(sorted({*(call.other_requester_ids or ()), by.pk}))
    caller = replace(call.caller, other_requester_ids=requester_ids, allows_policies=False)
    forget_approvals([call.pk])
    effect_values = claim_effect(tool, arguments, without=call.pk)
    history = load_history(snapshot, call.member_id, tool, arguments)
    history = replace(history, repeats_effect=bool(effect_values["repeated_call_id"]))
    verdict = preflight(snapshot, caller, call.tool, arguments, _withdraw_from_windows(snapshot, call, tool), history)
    if verdict.action == Action.REFUSE:
        raise UserFacingError(f"Nothing was changed: the edited call is refused. {verdict.reason}", code="edit_refused")
    # An edited call always needs a person, even if no rule would hold its new arguments.
    holds = verdict.holds or call.holds
    _check_deciders(snapshot, call, holds, caller.requesters)
    now, paths = timezone.now(), [format_location(location) for location in locations[:MAX_RECORDED_PATHS]]
    entry = build_ledger_entry(caller, call.tool, verdict, arguments, text)
    edit = Edit(call.revision + 1, by.name, now.isoformat(), paths, call.arguments, sanitize_text(note.strip()))
    # `deduplication_key` is kept, so that a repetition of the original arguments joins this call.
    Call.objects.filter(pk=call.pk).update(
        arguments_text=entry.arguments_text,
        side_effects=entry.side_effects,
        encrypted_arguments=arguments if entry.arguments_text != text else None,
        edit_count=edit.revision - 1,
        edit_data=[vars(item) for item in (*call.edits, edit)],
        other_requester_ids=list(caller.other_requester_ids),
        last_ran_at=None,
        **build_inspection_values(history.inspection),
        **effect_values,
        **Call.build_hold_values(holds),
    )
    call.decisions.filter(voided_at=None).update(voided_at=now)
    call.refresh_from_db()
    add_call(call, verdict.amounts)
    record_event("call.edited", subject=call, by=by, revision=edit.revision, changed=paths)


def _get_editable_tool(snapshot: PolicySnapshot, call: Call, locations: list[Location]) -> Tool:
    """Return the tool of `call`. Raise unless the call can be edited at each of `locations`."""
    tool = snapshot.tools.get(call.tool)
    if tool is None or tool.definition_digest != call.definition_digest:
        raise ConflictError(f"Nothing was changed: {call.tool} changed after this call was made.", code="tool_changed")
    editable_paths = tool.metadata.editable
    for location in locations:
        if not any(is_covered(location, path) for path in editable_paths):
            raise UserFacingError(
                f"arguments.{format_location(location)[:200]} differs from the call's value and is not editable. "
                f"Editable arguments of {tool.code}: {', '.join(editable_paths) or 'none'}.",
                code="argument_not_editable",
            )
    if was_sent(call):  # the tool may have stored the earlier arguments under the call's idempotency key
        raise ConflictError("Nothing was changed: a call that was already sent cannot be edited.", code="call_sent")
    if len(call.edits) >= MAX_EDIT_COUNT:
        raise ConflictError(f"Nothing was changed: a call can be edited {MAX_EDIT_COUNT} times.", code="too_many_edits")
    return tool


def _withdraw_from_windows(snapshot: PolicySnapshot, call: Call, tool: Tool) -> dict[int, float]:
    """Delete the tallies of `call`, and return the window totals that its new revision is checked against."""
    tallies = Tally.objects.filter(call=call)
    rule_ids = list(tallies.values_list("rule_id", flat=True))
    tallies.delete()
    for rule_id in rule_ids:
        recompute_buckets(rule_id, call.member_id, [call.created_at])
    # Later calls were admitted against the old amount, so the current window has to hold the new amount too.
    original_totals = read_totals(snapshot, call.member_id, tool, call.created_at, without=call.pk)
    current_totals = read_totals(snapshot, call.member_id, tool, timezone.now())
    return {rule_id: max(total, current_totals[rule_id]) for rule_id, total in original_totals.items()}


def _check_deciders(snapshot: PolicySnapshot, call: Call, holds: Collection[Hold], requesters: frozenset[int]) -> None:
    for hold in holds:
        if len(snapshot.get_deciders(hold, call.server, call.member_id, requesters)) < hold.quorum:
            raise UserFacingError(
                f"Nothing was changed: an editor counts as a requester, which leaves fewer than {hold.quorum} "
                f"other members with the {hold.role} role to approve the edited call.",
                code="edit_refused",
            )
