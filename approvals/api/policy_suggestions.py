from datetime import datetime
from typing import Any
from uuid import UUID

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from approvals import policy_suggestions
from approvals.models import PolicyProposal
from approvals.policy_replay import PolicyTrial, try_policy
from approvals.policy_suggestions import Suggestion
from calls.permissions import get_visible_call
from catalog.models import Server
from core.pagination import PageOut, PaginationParams, paginate_queryset
from policies.definitions import AutoApprovalDefinition
from policies.profile_suggestions import ProfileSuggestion, accept_profile_suggestion, list_profile_suggestions
from policies.snapshot import PolicySnapshot, get_snapshot

router = Router(tags=["auto-approvals"])


class ObjectionOut(Schema):
    id: UUID = Field(validation_alias="call.id")
    tool: str = Field(validation_alias="call.tool")
    outcome: str


class PolicyReplayOut(Schema):
    summary: str
    calls: int
    complete: bool = Field(description="False if only the latest decided calls were replayed.")
    approved: int
    rejected: int
    corrected: int
    automatic: int = Field(description="Covered calls that a policy or an advance approval had approved.")
    over_limit: int
    saved_per_week: int
    mismatches: dict[str, int] = Field(description="Approved calls that it does not cover, by reason.")
    objections: list[ObjectionOut] = Field(description="The latest covered calls that were rejected or corrected.")


class PolicyTrialOut(Schema):
    tools: list[str]
    warnings: list[str]
    replay: PolicyReplayOut

    @staticmethod
    def resolve_tools(trial: PolicyTrial) -> list[str]:
        return [tool.code for tool in trial.tools]


class SuggestionOut(Schema):
    definition: dict[str, Any] = Field(description="The body of a `POST auto-approvals` that saves it.")
    replay: PolicyReplayOut

    @staticmethod
    def resolve_definition(suggestion: Suggestion) -> dict[str, Any]:
        return suggestion.definition.model_dump(mode="json", exclude_defaults=True)


class ProposalIn(Schema):
    call_id: UUID
    note: str = Field("", max_length=policy_suggestions.MAX_NOTE_LENGTH)


class ProposalOut(Schema):
    id: int
    call_id: UUID
    proposed_by: str
    note: str
    created_at: datetime
    definition: dict[str, Any] = Field(description="A draft that is inferred from the call alone.")


class ProfileSuggestionOut(Schema):
    key: str
    tools: list[str]
    read_when: str
    definition: dict[str, Any] | None

    @staticmethod
    def resolve_tools(suggestion: ProfileSuggestion) -> list[str]:
        return [tool.code for tool in suggestion.tools]

    @staticmethod
    def resolve_definition(suggestion: ProfileSuggestion) -> dict[str, Any] | None:
        return suggestion.definition.model_dump(mode="json", exclude_defaults=True) if suggestion.definition else None


class ProfileSuggestionIn(Schema):
    key: str


@router.post("auto-approvals/check", auth=RoleTokenAuth("admin"), response=PolicyTrialOut)
def check_policy(request: TokenRequest, body: AutoApprovalDefinition) -> PolicyTrial:
    """Check a policy against its tools and replay it against the decisions of the last 30 days. Nothing is saved."""
    return try_policy(get_snapshot(request.org.pk), body)


@router.get("auto-approvals/suggestions", auth=RoleTokenAuth("admin"), response=PageOut[SuggestionOut])
def list_suggestions(request: TokenRequest) -> dict[str, Any]:
    """Policies that cover many approved calls and no rejected one. None is in force until an admin saves it."""
    return {"items": policy_suggestions.list_suggestions(get_snapshot(request.org.pk)), "next": None}


@router.get("policy-proposals", auth=RoleTokenAuth("admin"), response=PageOut[ProposalOut])
def list_proposals(request: TokenRequest, paging: Query[PaginationParams]) -> dict[str, Any]:
    snapshot = get_snapshot(request.org.pk)
    page = paginate_queryset(policy_suggestions.get_proposals(request.org.pk), "id", paging.after, paging.limit)
    return {"items": [_serialize_proposal(snapshot, proposal) for proposal in page.items], "next": page.next}


@router.post("policy-proposals", auth=RoleTokenAuth("user"), response={201: ProposalOut})
def create_proposal(request: TokenRequest, body: ProposalIn) -> Status[dict[str, Any]]:
    """As a reviewer of a call, ask the admins for a policy that covers calls like it."""
    call = get_visible_call(request.member, body.call_id)
    proposal = policy_suggestions.propose_policy(call, body.note, by=request.member)
    return Status(201, _serialize_proposal(get_snapshot(request.org.pk), proposal))


@router.delete("policy-proposals/{int:proposal_id}", auth=RoleTokenAuth("admin"), response={204: None})
def decline_proposal(request: TokenRequest, proposal_id: int) -> Status[None]:
    proposal = get_object_or_404(policy_suggestions.get_proposals(request.org.pk), pk=proposal_id)
    policy_suggestions.close_proposal(proposal, None, by=request.member)
    return Status(204, None)


@router.get("servers/{code}/suggestions", auth=RoleTokenAuth("admin"), response=PageOut[ProfileSuggestionOut])
def list_server_suggestions(request: TokenRequest, code: str) -> dict[str, Any]:
    """The `read_when` conditions and policies that the server's profile suggests."""
    return {"items": list_profile_suggestions(get_object_or_404(Server, org=request.org, code=code)), "next": None}


@router.post("servers/{code}/suggestions", auth=RoleTokenAuth("admin"), response=ProfileSuggestionOut)
def accept_server_suggestion(request: TokenRequest, code: str, body: ProfileSuggestionIn) -> ProfileSuggestion:
    return accept_profile_suggestion(get_object_or_404(Server, org=request.org, code=code), body.key, by=request.member)


def _serialize_proposal(snapshot: PolicySnapshot, proposal: PolicyProposal) -> dict[str, Any]:
    values = {name: getattr(proposal, name) for name in ("id", "call_id", "note", "created_at")}
    definition = policy_suggestions.build_proposed_values(snapshot, proposal)
    return values | {"proposed_by": proposal.proposed_by.name, "definition": definition}
