"""Admits calls whose row must be committed before they are sent: writes, held calls and calls that a window counts."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from accounts.models import Member
from calls.attempts import begin_attempt
from calls.client_execution import begin_client_attempt
from calls.duplicates import find_unknown_duplicate
from calls.effect_keys import claim_effect
from calls.history import draw_sample, load_history
from calls.ledger import LedgerEntry, record_call_event
from calls.models import OPEN_CALL_STATES, Call, CallState, JoinedKey
from calls.refusals import check_rate_limit, truncate_arguments
from calls.sessions.registry import bind_call
from calls.windows.totals import add_call, read_totals
from catalog.models import SideEffects, Tool
from catalog.schemas import SECRET_PLACEHOLDER
from core.crypto import compute_keyed_digests
from core.exceptions import UserFacingError
from core.fields import generate_uuid7, sanitize_text
from core.leases import get_lease_expiry
from policies.callers import Caller, Route
from policies.gates import Gate
from policies.inspection import CallInspection
from policies.preflight import Action, Verdict, preflight
from policies.sensitive_data import mask_sensitive_data, mask_text
from policies.snapshot import PolicySnapshot, get_snapshot

RESULT_COLLECTION_PERIOD = timedelta(minutes=10)


@dataclass(frozen=True)
class Admission:
    snapshot: PolicySnapshot  # the snapshot under which the call was admitted
    call: Call
    joined: bool = False  # `call` is an earlier, identical call


def serialize_arguments(arguments: dict[str, Any]) -> str:
    """Return `arguments` as compact JSON. Raise `UserFacingError` if they exceed a limit or are not valid JSON."""
    level: list[Any] = [arguments]
    for _ in range(settings.MAX_ARGUMENT_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            break
    else:
        raise UserFacingError(
            f"The arguments are nested more than {settings.MAX_ARGUMENT_DEPTH} deep.", code="arguments_too_deep"
        )
    try:
        text = _dump_json(arguments)
        size = len(text.encode())
    except ValueError as error:
        raise UserFacingError(
            "The arguments hold NaN, Infinity or broken Unicode, which JSON cannot carry.", code="arguments_not_json"
        ) from error
    if size > settings.MAX_ARGUMENT_BYTES:
        raise UserFacingError(
            f"The arguments are {size:,} bytes, over the limit of {settings.MAX_ARGUMENT_BYTES:,}.",
            code="arguments_too_large",
        )
    return text


def mask_arguments(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` as the ledger stores them, with secret fields and sensitive data masked."""
    return dict(mask_sensitive_data(tool.schema.mask_secrets(arguments) if tool.schema.secret_names else arguments))


def build_inspection_values(inspection: CallInspection) -> dict[str, Any]:
    """Return the `Call` column values that record `inspection`."""
    return {
        "new_destinations": inspection.list_masked_new_values() or None,
        "sensitive_data": inspection.sensitive_data or None,
    }


def build_ledger_entry(
    caller: Caller, name: str, verdict: Verdict, arguments: dict[str, Any], text: str
) -> LedgerEntry:
    """Build the ledger row of a new call from its `verdict`. `text` is the serialized `arguments`."""
    tool, now = verdict.tool, timezone.now()
    is_refused = verdict.action == Action.REFUSE
    if tool is None:  # without a schema, any argument may be secret
        text = _dump_json(dict.fromkeys(arguments, SECRET_PLACEHOLDER))
    elif (public_arguments := mask_arguments(tool, arguments)) != arguments:
        text = _dump_json(public_arguments)
    if is_refused:
        text = truncate_arguments(text)
    return LedgerEntry(
        id=generate_uuid7(),
        org_id=caller.org_id,
        member_id=caller.member_id,
        tool=tool.code if tool else sanitize_text(name, 200),
        server=tool.server.code if tool else "",
        agent=verdict.owner.code if verdict.owner else "",
        side_effects="" if tool is None else SideEffects.READ.value if verdict.as_read else tool.side_effects,
        route=caller.route.value,
        connection=caller.connection,
        client=caller.client,
        run_id=caller.run_id,
        verdict=verdict.action.value,
        state="refused" if is_refused else "held" if verdict.holds else "approved",
        gate=verdict.gate.value if verdict.gate else "",
        reason=sanitize_text(mask_text(verdict.reason)),
        arguments_text=text,
        created_at=now,
        finished_at=now if is_refused else None,
    )


def is_stopped_by_dry_run(caller: Caller, tool: Tool, verdict: Verdict) -> bool:
    """Only a review context may use a call that is a read by `read_when`, such as a tool's own dry-run mode."""
    is_read = tool.is_read or (verdict.as_read and caller.route == Route.CONSOLE)
    return caller.dry_run and (bool(verdict.holds) or not is_read)


def admit_call(
    caller: Caller,
    code: str,
    arguments: dict[str, Any],
    text: str,
    step: str | None,
    approve_in_advance: Callable[[PolicySnapshot, Call], bool],
    lock_claim: Callable[[], None] | None = None,
) -> Admission:
    """Join an identical write, or commit a new row: refused, held, or running under its first attempt.

    `approve_in_advance` receives each call that would be held, before any notification, and returns True to run it.
    Raises `WindowNotReady`, with nothing saved, if a window has to be filled first.
    `lock_claim` locks the row of the caller's run, or raises if the run was stopped. A concurrent stop therefore
    either prevents the call or finds its row to cancel.
    """
    deduplication_keys = _compute_deduplication_keys(caller.member_id, caller.connection, code, arguments)
    with transaction.atomic():
        # The member lock serializes one member's calls, which makes deduplication and window totals atomic.
        Member(pk=caller.member_id).lock_row()
        if lock_claim:
            lock_claim()
        snapshot = get_snapshot(caller.org_id)  # the policy may have changed while waiting for the lock
        tool = snapshot.tools[code]
        if earlier := _find_duplicate_call(caller, deduplication_keys, step):
            earlier.org = snapshot.org
            if step and step != earlier.step and not caller.run_id:
                JoinedKey.objects.get_or_create(call=earlier, key=step)
            return Admission(snapshot, earlier, joined=True)
        totals = read_totals(snapshot, caller.member_id, tool, timezone.now())
        history = draw_sample(load_history(snapshot, caller.member_id, tool, arguments))
        effect_values = claim_effect(tool, arguments)
        history = replace(history, repeats_effect=bool(effect_values["repeated_call_id"]))
        verdict = preflight(snapshot, caller, tool.code, arguments, totals, history)
        if verdict.policy and not verdict.holds and _is_contested(caller, verdict, arguments, text, deduplication_keys):
            verdict = preflight(snapshot, replace(caller, allows_policies=False), tool.code, arguments, totals, history)
        if verdict.action != Action.REFUSE and is_stopped_by_dry_run(caller, tool, verdict):
            verdict = Verdict(Action.REFUSE, tool, verdict.owner, Gate.RULE, f"{code} would now need approval.")
        elif verdict.holds and _count_held_calls(caller) >= settings.MAX_HELD_CALLS:
            reason = f"This member already has {settings.MAX_HELD_CALLS} calls waiting, which is the limit."
            verdict = Verdict(Action.REFUSE, tool, verdict.owner, Gate.LIMIT, reason)
        if verdict.action == Action.REFUSE:
            verdict = replace(verdict, reason=check_rate_limit(caller, sanitize_text(verdict.reason, 1800)))
        call = Call(**build_ledger_entry(caller, tool.code, verdict, arguments, text)._asdict())
        call.org = snapshot.org
        if verdict.action != Action.REFUSE:
            call.definition_digest = tool.definition_digest
            bind_call(call, tool.server, caller)
            if (
                verdict.holds or call.side_effects != SideEffects.READ
            ):  # a read that runs keeps no result, so there is nothing to join
                call.deduplication_key, call.step = deduplication_keys[0], step
            if call.side_effects != SideEffects.READ:
                call.effect_digest = effect_values["effect_digest"]
                call.repeated_call_id = effect_values["repeated_call_id"]
            if caller.execution:
                call.client_executed, call.lease_expires_at = True, get_lease_expiry(caller.execution.lease)
                call.deduplication_key, call.step = deduplication_keys[0], step
            call.on_behalf_of_id = caller.on_behalf_of
            call.other_requester_ids = list(caller.other_requester_ids) or None
            call.encrypted_arguments = arguments if call.arguments_text != text else None
            for name, value in (build_inspection_values(history.inspection) | _build_policy_values(verdict)).items():
                setattr(call, name, value)
        if verdict.holds:
            succeeded_calls = Call.objects.filter(
                deduplication_key__in=deduplication_keys, state=CallState.SUCCEEDED
            ).order_by("-id")
            call.last_ran_at = succeeded_calls.values_list("finished_at", flat=True).first()
            for name, value in Call.build_hold_values(verdict.holds).items():
                setattr(call, name, value)
        call.save(force_insert=True)
        add_call(call, verdict.amounts)
        if verdict.action == Action.HOLD and (call.session_lost_at or not approve_in_advance(snapshot, call)):
            record_call_event(call, by=snapshot.members[caller.member_id])
        elif verdict.action != Action.REFUSE:
            if not caller.execution:
                begin_attempt(call, tool)
            elif caller.execution.claim:
                begin_client_attempt(call, caller.execution.report_timeout)
    return Admission(snapshot, call)


def find_replacement(call: Call) -> Call | None:
    """The call that repeated an expired `call` on the same connection. If that expired too, the one after it."""
    if call.state != CallState.EXPIRED or not call.deduplication_key or call.client_executed:
        return None
    deduplication_keys = {
        call.deduplication_key,
        *_compute_deduplication_keys(call.member_id, call.connection, call.tool, call.full_arguments),
    }
    later_calls = Call.objects.filter(deduplication_key__in=deduplication_keys, id__gt=call.pk).select_related(
        "org", "member"
    )
    return later_calls.exclude(state=CallState.EXPIRED).order_by("id").first() or later_calls.order_by("id").last()


def renew_deduplication_keys() -> None:
    """Recompute `deduplication_key` with the newest secret key for joinable calls, so older keys can be removed."""
    joinable = Q(state__in=(*OPEN_CALL_STATES, CallState.UNKNOWN)) | Q(step__isnull=False, run_id=None)
    joinable |= Q(pk__in=JoinedKey.objects.values("call"))
    for pk in list(Call.objects.filter(joinable, deduplication_key__isnull=False).values_list("pk", flat=True)):
        for call in Call.objects.defer("result").filter(pk=pk):
            newest, *older = _compute_deduplication_keys(
                call.member_id, call.connection, call.tool, call.full_arguments
            )
            Call.objects.filter(pk=pk, deduplication_key__in=older).update(deduplication_key=newest)


def _build_policy_values(verdict: Verdict) -> dict[str, Any]:
    values: dict[str, Any] = {"policy_mismatches": dict(verdict.policy_mismatches) or None}
    if policy := verdict.policy:
        values |= {"policy_id": policy.pk, "policy_name": policy.name, "policy_text": policy.text}
        values["is_sampled"] = bool(verdict.holds) or None
    return values


def _is_contested(
    caller: Caller, verdict: Verdict, arguments: dict[str, Any], text: str, deduplication_keys: Sequence[str]
) -> bool:
    """Whether a person rejected the last identical call, or an identical call has no known outcome."""
    identical_calls = Call.objects.filter(deduplication_key__in=deduplication_keys).order_by("-id")
    if identical_calls.values_list("state", flat=True).first() == CallState.REJECTED:
        return True
    entry = build_ledger_entry(caller, "", verdict, arguments, text)._replace(state=CallState.HELD)
    return find_unknown_duplicate(Call(**entry._asdict())) is not None


def _compute_deduplication_keys(member_id: int, connection: str, code: str, arguments: dict[str, Any]) -> list[str]:
    """Return one deduplication key for each secret key, newest first."""
    return compute_keyed_digests("identity", json.dumps([member_id, connection, code, arguments], sort_keys=True))


def _dump_json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _find_duplicate_call(caller: Caller, deduplication_keys: Sequence[str], step: str | None) -> Call | None:
    if step and (same_step := _find_call_by_step(caller, deduplication_keys, step)):
        return same_step
    if caller.execution:  # running the same command twice is two calls
        return None
    last = Call.objects.filter(deduplication_key__in=deduplication_keys).order_by("-id").first()
    if last is None or last.state in (*OPEN_CALL_STATES, CallState.UNKNOWN):
        return last
    is_recent = last.finished_at is not None and timezone.now() - last.finished_at < RESULT_COLLECTION_PERIOD
    return last if is_recent and last.collected_at is None else None


def _find_call_by_step(caller: Caller, deduplication_keys: Sequence[str], step: str) -> Call | None:
    """The call made at `step` of a run or, outside a run, with `step` as its `Idempotency-Key`."""
    calls = Call.objects.filter(run_id=caller.run_id, step=step)
    if caller.run_id:
        return calls.first()
    joined_keys = JoinedKey.objects.filter(key=step, call__member=caller.member_id, call__connection=caller.connection)
    if joined_call_id := joined_keys.values_list("call", flat=True).first():
        calls = Call.objects.filter(pk=joined_call_id)
    if identical := calls.filter(deduplication_key__in=deduplication_keys).first():
        return identical
    if other := calls.filter(member_id=caller.member_id, connection=caller.connection).only("id").first():
        key_name = "tool_use_id" if caller.execution else "Idempotency-Key"
        raise UserFacingError(
            f"This {key_name} was used for call {other.pk}, which has another tool or other arguments.",
            code="idempotency_key_reused",
        )
    return None


def _count_held_calls(caller: Caller) -> int:
    return Call.objects.filter(org_id=caller.org_id, state=CallState.HELD, member_id=caller.member_id).count()
