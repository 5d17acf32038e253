"""The `auto_approvals` section of an organization file."""

from collections.abc import Sequence

from core.documents import Document
from policies.actions import collect_definition_digests, validate_policy
from policies.definitions import AutoApprovalDefinition
from policies.models import AutoApproval
from policies.snapshot import get_snapshot
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet
from schedules.policy_findings import refresh_policy_findings


def save_auto_approvals(changes: ChangeSet, document: Document, definitions: Sequence[AutoApprovalDefinition]) -> None:
    """Save the policies, and bind them to the current definitions of their tools. Call it at a new revision."""
    declared = {definition.name: definition.to_field_values() for definition in definitions}
    if not declared and not AutoApproval.objects.filter(org=changes.org).exists():
        return
    snapshot, first_change = get_snapshot(changes.org.pk), len(changes.changes)
    for index, values in enumerate(declared.values()):
        with document.locate_errors("auto_approvals", index):
            changes.notes += validate_policy(snapshot, AutoApproval(**values))
    policies = changes.sync_rows(
        AutoApproval.objects.all(), lambda policy: policy.name, declared, ORGANIZATION_FILE_SOURCE
    )
    verbs = {change.name: change.verb for change in changes.changes[first_change:]}
    for name, policy in policies.items():
        old_digests, digests = policy.confirmed_definitions, collect_definition_digests(snapshot, policy.tool_codes)
        confirmed_codes = [code for code, digest in digests.items() if old_digests.get(code) != digest]
        if confirmed_codes and verbs.get(name) != "added":
            changes.add_change("changed", policy, {"digests": digests}, {"confirmed_tools": ([], confirmed_codes)})
        if confirmed_codes or name in verbs:
            policy.confirmed_definitions, policy.owner = digests, changes.by.author if changes.by else policy.owner
            policy.save(update_fields=["confirmed_definitions", "owner"])
        if policy.state == "suspended":
            changes.notes.append(f"The policy “{name}” stays suspended until an admin switches it on again.")
    refresh_policy_findings(changes.org)
