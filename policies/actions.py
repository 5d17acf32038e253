"""Actions on auto-approval policies. One that lets more calls run asks for the loosening confirmation."""

from collections.abc import Iterable, Sequence
from uuid import UUID

from django.dispatch import Signal
from django.utils import timezone

from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization
from catalog.models import Tool
from core.exceptions import ConflictError, UserFacingError
from core.validation import suggest_closest_match
from policies.auto_approvals import Mismatch, find_tool_mismatch, is_coverable
from policies.definitions import AutoApprovalDefinition
from policies.models import AutoApproval, Rule
from policies.rule_validation import validate_rule
from policies.snapshot import PolicySnapshot, get_snapshot

# Sent with `policy`, in the transaction that suspends it, or that changes a suspended one.
suspension_changed = Signal()
_REMEDIES = {
    Mismatch.UNCONSTRAINED: "Add a condition, or declare the destinations in the tool's metadata.",
    Mismatch.DESTRUCTIVE: "To cover it, choose “destructive tools” in the editor, or set allow: [destructive].",
}


def validate_policy(snapshot: PolicySnapshot, policy: AutoApproval) -> list[str]:
    """Raise `UserFacingError` if `policy` has an unknown agent or member, or an invalid condition. Return warnings."""
    member_names = {member.name for member in snapshot.all_members.values()}
    for key, names, existing in (("agents", policy.agents, snapshot.agents), ("members", policy.members, member_names)):
        if unknown_name := next((name for name in names if name not in existing), None):
            raise UserFacingError(
                f"{key}: there is no {key[:-1]} {unknown_name!r}.{suggest_closest_match(unknown_name, existing)}",
                code=f"policy_{key[:-1]}_unknown",
            )
    return validate_policy_tools(policy, snapshot.match_tools(policy.tool_codes))


def validate_policy_tools(policy: AutoApproval, tools: Iterable[Tool]) -> list[str]:
    """Raise `RuleExpressionError` if `policy.when` would fail on a matching write in `tools`. Return warnings."""
    writes = [tool for tool in tools if tool.active and tool.code in policy.tools and is_coverable(tool)]
    condition = Rule(name=policy.name, tool_codes=policy.tool_codes, when=policy.when)
    return validate_rule(condition, writes, noun="policy") + describe_uncovered_tools(policy, writes)


def describe_uncovered_tools(policy: AutoApproval, tools: Sequence[Tool]) -> list[str]:
    """Return a warning, with its remedy, for each reason why `policy` can cover no call to some of `tools`."""
    warnings = []
    for mismatch, remedy in _REMEDIES.items():
        if codes := [tool.code for tool in tools if find_tool_mismatch(policy, tool) == mismatch]:
            others = f" and {len(codes) - 1:,} more" if len(codes) > 1 else ""
            warnings.append(
                f"The policy “{policy.name}” does not cover {codes[0]}{others}, because {mismatch.description}. "
                f"{remedy}"
            )
    return warnings


def collect_definition_digests(snapshot: PolicySnapshot, tool_codes: Iterable[str]) -> dict[str, str]:
    """Return the `confirmed_definitions` of a policy for `tool_codes` that is confirmed now."""
    return {tool.code: tool.definition_digest for tool in snapshot.match_tools(tool_codes) if is_coverable(tool)}


def save_policy(
    org: Organization, definition: AutoApprovalDefinition, policy: AutoApproval | None = None, *, by: Member | None
) -> AutoApproval:
    """Create a policy from `definition`, or update `policy`, for the current definitions of its tools."""
    values = definition.to_field_values()
    with org.change_atomically():
        snapshot = get_snapshot(org.pk)
        validate_policy(snapshot, AutoApproval(**values))
        existing_policy = AutoApproval.objects.filter(org=org, name__iexact=definition.name).first()
        if existing_policy and existing_policy != policy:
            raise ConflictError(
                f"There is already a policy named “{existing_policy.name}”. Edit it, or pick another name.",
                code="policy_name_taken",
            )
        if policy is None:
            policy = AutoApproval.objects.create(org=org, **values)
            recorded_values = definition.model_dump(mode="json", exclude_defaults=True)
            record_event("auto_approval.created", subject=policy, by=by, **recorded_values)
        else:
            policy.refresh_from_db()
            update_and_record("auto_approval.changed", policy, by=by, **values)
        bind_definitions(snapshot, policy, by=by)
        if policy.suspended_at:  # its finding has its name
            suspension_changed.send(AutoApproval, policy=policy)
    return policy


def confirm_policy_tools(policy: AutoApproval, *, by: Member | None) -> None:
    """Extend `policy` to the current definitions of the tools that it matches, including new ones."""
    with policy.org.change_atomically():
        policy.refresh_from_db()
        snapshot = get_snapshot(policy.org_id)
        validate_policy_tools(policy, snapshot.match_tools(policy.tool_codes))
        bind_definitions(snapshot, policy, by=by)


def bind_definitions(snapshot: PolicySnapshot, policy: AutoApproval, *, by: Member | None) -> None:
    """Bind `policy` to the tools in `snapshot`, and make `by` its owner. Call it inside `change_atomically()`."""
    digests = collect_definition_digests(snapshot, policy.tool_codes)
    if changed_codes := [code for code in digests if policy.confirmed_definitions.get(code) != digests[code]]:
        record_event(
            "auto_approval.tools_confirmed",
            subject=policy,
            by=by,
            tool_count=len(changed_codes),
            tools=changed_codes[:200],
        )
    policy.confirmed_definitions, policy.owner = digests, by.author if by else policy.owner
    policy.save(update_fields=["confirmed_definitions", "owner"])


def set_policy_active(policy: AutoApproval, *, active: bool, by: Member | None) -> None:
    """Switch `policy` on or off. Either ends a suspension."""
    with policy.org.change_atomically():
        policy.refresh_from_db()
        action = "auto_approval.switched_on" if active else "auto_approval.switched_off"
        update_and_record(action, policy, by=by, active=active)
        _end_suspension(policy, by=by)


def delete_policy(policy: AutoApproval, *, by: Member | None) -> None:
    """Delete `policy`. The calls that it covered keep its name and text."""
    if policy.source and (policy.active or policy.overridden):  # otherwise the file has dropped it
        raise ConflictError(
            f"The policy “{policy.name}” is in the organization's file. Remove it there, or switch it off here.",
            code="policy_managed_by_file",
        )
    with policy.org.change_atomically():
        _end_suspension(policy, by=by)
        record_event("auto_approval.deleted", subject=policy, by=by, text=policy.text)
        AutoApproval.objects.filter(pk=policy.pk).delete()


def suspend_policy(org: Organization, policy_id: int, call_id: UUID, *, by: Member) -> None:
    """Suspend a policy because `by` rejected the sampled call `call_id`."""
    with org.change_atomically(check_loosening=False):
        if policy := AutoApproval.objects.filter(pk=policy_id, active=True, suspended_at=None).first():
            policy.suspended_at, policy.rejected_call_id = timezone.now(), call_id
            policy.save(update_fields=["suspended_at", "rejected_call_id"])
            record_event("auto_approval.suspended", subject=policy, by=by, call=call_id)
            suspension_changed.send(AutoApproval, policy=policy)


def _end_suspension(policy: AutoApproval, *, by: Member | None) -> None:
    if (
        AutoApproval.objects.filter(pk=policy.pk)
        .exclude(suspended_at=None)
        .update(suspended_at=None, rejected_call_id=None)
    ):
        policy.suspended_at = policy.rejected_call_id = None
        record_event("auto_approval.suspension_ended", subject=policy, by=by)
        suspension_changed.send(AutoApproval, policy=policy)
