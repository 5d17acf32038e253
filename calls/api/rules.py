from typing import Any
from uuid import UUID

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from calls.actions import RuleTrial, save_rule, set_rule_active, try_rule
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from policies.definitions import RuleDefinition
from policies.models import Rule
from policies.snapshot import get_snapshot

router = Router(tags=["rules"])


class RuleOut(Schema):
    id: int
    name: str
    active: bool
    source: str
    text: str
    definition: dict[str, Any] = Field(description="The rule as a file, POST and PUT give it.")

    @staticmethod
    def resolve_definition(rule: Rule) -> dict[str, Any]:
        return RuleDefinition.from_rule(rule).model_dump(mode="json", exclude_defaults=True)


class RuleStateIn(Schema):
    active: bool


class MatchedCallOut(Schema):
    id: UUID
    tool: str


class ReplayOut(Schema):
    summary: str
    calls: int
    held: int
    denied: int
    errored: int
    complete: bool
    examples: list[MatchedCallOut]


class TrialOut(Schema):
    tools: list[str]
    warnings: list[str]
    replay: ReplayOut

    @staticmethod
    def resolve_tools(trial: RuleTrial) -> list[str]:
        return [tool.code for tool in trial.tools]


@router.get("rules", auth=RoleTokenAuth("admin", "auditor"), response=PageOut[RuleOut])
def list_rules(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Rule]:
    return paginate_queryset(Rule.objects.filter(org=request.org), "name", paging.after, paging.limit)


@router.post("rules", auth=RoleTokenAuth("admin"), response={201: RuleOut})
def create_rule(request: TokenRequest, body: RuleDefinition) -> Status[Rule]:
    return Status(201, save_rule(request.org, body, by=request.member))


@router.post("rules/check", auth=RoleTokenAuth("admin"), response=TrialOut)
def check_rule(request: TokenRequest, body: RuleDefinition) -> RuleTrial:
    """Check a rule against its tools and replay it against the last week's calls. Nothing is saved."""
    return try_rule(get_snapshot(request.org.pk), body)


@router.get("rules/{int:rule_id}", auth=RoleTokenAuth("admin", "auditor"), response=RuleOut)
def get_rule(request: TokenRequest, rule_id: int) -> Rule:
    return get_object_or_404(Rule, org=request.org, pk=rule_id)


@router.put("rules/{int:rule_id}", auth=RoleTokenAuth("admin"), response=RuleOut)
def replace_rule(request: TokenRequest, rule_id: int, body: RuleDefinition) -> Rule:
    return save_rule(request.org, body, get_rule(request, rule_id), by=request.member)


@router.patch("rules/{int:rule_id}", auth=RoleTokenAuth("admin"), response=RuleOut)
def set_rule_state(request: TokenRequest, rule_id: int, body: RuleStateIn) -> Rule:
    rule = get_rule(request, rule_id)
    set_rule_active(rule, active=body.active, by=request.member)
    return rule
