from bisect import bisect_right
from typing import Any

from ninja import Field, Query, Router, Schema

from accounts.permissions import RoleTokenAuth, TokenRequest
from calls.explanations import build_tool_query
from core.date_ranges import FilterText
from core.pagination import PageOut, PaginationParams
from policies.explanations import Explanation
from policies.preflight import Verdict, list_allowed_tools
from policies.snapshot import get_snapshot

router = Router(tags=["why"])


class CallerParams(Schema):
    member: FilterText = Field("", description="Only an admin may name someone else.")
    agent: FilterText = Field("", description="Ask about a chat with this agent, and not about an MCP client.")
    can_prompt: bool = False


class WhyIn(CallerParams):
    tool: FilterText
    arguments: dict[str, Any] | None = None


class GateOut(Schema):
    gate: str
    passed: bool
    reason: str


class RuleExplanationOut(Schema):
    name: str = Field(validation_alias="rule.name")
    text: str = Field(validation_alias="rule.text")
    effect: str = Field(validation_alias="rule.effect")
    outcome: str
    counted: float | None


class PolicyExplanationOut(Schema):
    name: str = Field(validation_alias="policy.name")
    text: str = Field(validation_alias="policy.text")
    outcome: str = Field(description="covers, depends, or the reason why it does not cover the call.")


class HoldOut(Schema):
    role: str
    quorum: int
    second_person: bool
    seconds: float
    rule: str


class WhyOut(Schema):
    action: str = Field(validation_alias="verdict.action")
    owner: str | None = Field(None, validation_alias="verdict.owner.code")
    gate: str | None = Field(validation_alias="verdict.gate")
    reason: str = Field(validation_alias="verdict.reason")
    holds: list[HoldOut] = Field(validation_alias="verdict.holds")
    gates: list[GateOut]
    rules: list[RuleExplanationOut]
    policies: list[PolicyExplanationOut]
    as_read: bool = Field(validation_alias="verdict.as_read", description="The tool's read_when is, or may be, true.")


class ListedToolOut(Schema):
    code: str = Field(validation_alias="tool.code")
    mcp_name: str = Field(validation_alias="tool.mcp_name")
    side_effects: str = Field(validation_alias="tool.side_effects")
    owner: str = Field(validation_alias="owner.code")
    action: str
    policies: list[str] = Field(description="The auto-approval policies that cover some of its calls.")

    @staticmethod
    def resolve_policies(verdict: Verdict) -> list[str]:
        return [policy.name for policy in verdict.possible_policies]


@router.post("why", auth=RoleTokenAuth("user"), response=WhyOut)
def explain_call(request: TokenRequest, body: WhyIn) -> Explanation:
    """What would happen to a call now. Nothing is sent or recorded."""
    return build_tool_query(request.member, **body.model_dump()).build_explanation(get_snapshot(request.org.pk))


@router.get("why/listing", auth=RoleTokenAuth("user"), response=PageOut[ListedToolOut])
def list_client_tools(
    request: TokenRequest, caller_params: Query[CallerParams], paging: Query[PaginationParams]
) -> dict[str, Any]:
    """The tools that a member's client sees."""
    caller = build_tool_query(request.member, tool="", **caller_params.model_dump()).caller
    verdicts = list_allowed_tools(get_snapshot(request.org.pk), caller)
    remaining = verdicts[bisect_right(verdicts, paging.after, key=lambda verdict: str(verdict.tool)) :]
    return {
        "items": remaining[: paging.limit],
        "next": str(remaining[paging.limit - 1].tool) if remaining[paging.limit :] else None,
    }
