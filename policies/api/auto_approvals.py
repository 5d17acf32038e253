from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from policies import actions
from policies.definitions import AutoApprovalDefinition
from policies.models import AutoApproval
from policies.snapshot import get_snapshot

router = Router(tags=["auto-approvals"])


class AutoApprovalOut(Schema):
    id: int
    name: str
    active: bool = Field(description="False if it is switched off or suspended.")
    state: str = Field(description="active, off, suspended or expired")
    source: str
    text: str
    owner: str | None = Field(None, validation_alias="owner.name", description="The admin who last confirmed it.")
    suspended_at: datetime | None
    rejected_call_id: UUID | None = Field(description="The sampled call whose rejection suspended it.")
    unconfirmed_tools: list[str] = Field(description="Matching tools that are new or changed since it was confirmed.")
    definition: dict[str, Any] = Field(description="The policy as a file, POST and PUT give it.")

    @staticmethod
    def resolve_active(policy: AutoApproval) -> bool:
        return policy.active and not policy.suspended_at

    @staticmethod
    def resolve_unconfirmed_tools(policy: AutoApproval) -> list[str]:
        digests = actions.collect_definition_digests(get_snapshot(policy.org_id), policy.tool_codes)
        return [code for code, digest in digests.items() if policy.confirmed_definitions.get(code) != digest]

    @staticmethod
    def resolve_definition(policy: AutoApproval) -> dict[str, Any]:
        return AutoApprovalDefinition.from_policy(policy).model_dump(mode="json", exclude_defaults=True)


class AutoApprovalStateIn(Schema):
    active: bool


def _get_policies(request: TokenRequest) -> QuerySet[AutoApproval]:
    return AutoApproval.objects.filter(org=request.org).select_related("owner")


@router.get("auto-approvals", auth=RoleTokenAuth("admin", "auditor"), response=PageOut[AutoApprovalOut])
def list_auto_approvals(request: TokenRequest, paging: Query[PaginationParams]) -> Page[AutoApproval]:
    return paginate_queryset(_get_policies(request), "name", paging.after, paging.limit)


@router.post("auto-approvals", auth=RoleTokenAuth("admin"), response={201: AutoApprovalOut})
def create_auto_approval(request: TokenRequest, body: AutoApprovalDefinition) -> Status[AutoApproval]:
    return Status(201, actions.save_policy(request.org, body, by=request.member))


@router.get("auto-approvals/{int:policy_id}", auth=RoleTokenAuth("admin", "auditor"), response=AutoApprovalOut)
def get_auto_approval(request: TokenRequest, policy_id: int) -> AutoApproval:
    return get_object_or_404(_get_policies(request), pk=policy_id)


@router.put("auto-approvals/{int:policy_id}", auth=RoleTokenAuth("admin"), response=AutoApprovalOut)
def replace_auto_approval(request: TokenRequest, policy_id: int, body: AutoApprovalDefinition) -> AutoApproval:
    """Saving a policy also confirms it for the current definitions of its tools."""
    return actions.save_policy(request.org, body, get_auto_approval(request, policy_id), by=request.member)


@router.patch("auto-approvals/{int:policy_id}", auth=RoleTokenAuth("admin"), response=AutoApprovalOut)
def set_auto_approval_state(request: TokenRequest, policy_id: int, body: AutoApprovalStateIn) -> AutoApproval:
    """Switch a policy on or off. Either ends a suspension."""
    policy = get_auto_approval(request, policy_id)
    actions.set_policy_active(policy, active=body.active, by=request.member)
    return policy


@router.delete("auto-approvals/{int:policy_id}", auth=RoleTokenAuth("admin"), response={204: None})
def delete_auto_approval(request: TokenRequest, policy_id: int) -> Status[None]:
    actions.delete_policy(get_auto_approval(request, policy_id), by=request.member)
    return Status(204, None)
