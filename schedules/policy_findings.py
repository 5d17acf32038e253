"""The finding of an auto-approval policy that was suspended because a reviewer rejected a sampled call."""

from typing import Any

from accounts.models import Organization
from core.organization_urls import reverse_unprefixed
from policies.models import AutoApproval
from schedules.findings import sync_findings
from schedules.models import Finding


def refresh_policy_findings(org: Organization) -> None:
    """Keep one open finding for each suspended policy of `org`, and close the others."""
    kind = Finding.Kind.SUSPENDED_POLICY
    suspended = AutoApproval.objects.filter(org=org, active=True, suspended_at__isnull=False).select_related("owner")
    findings = (
        Finding(
            kind=kind,
            subject=policy.name,
            detail=f"A reviewer rejected the sampled call {policy.rejected_call_id}, which this policy would have "
            "approved. Its calls wait for a person until an admin switches it on again.",
            link=reverse_unprefixed("policy", policy.pk),
            owner=policy.owner if policy.owner and policy.owner.active and policy.owner.user_id else None,
        )
        for policy in suspended
    )
    sync_findings(org, Finding.objects.filter(kind=kind), findings)


def handle_suspension_change(policy: AutoApproval, **kwargs: Any) -> None:
    refresh_policy_findings(policy.org)
