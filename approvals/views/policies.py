"""The list of auto-approval policies, their editor, and the suggestions and proposals that lead to it."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import Count, Max, Q
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from approvals import policy_suggestions
from approvals.models import PolicyProposal
from approvals.policy_replay import WEEK, try_policy
from calls.models import Call
from calls.permissions import get_visible_call
from catalog.models import Server
from core.date_ranges import get_min_uuid7
from core.exceptions import UserFacingError
from core.forms import check_form_not_stale
from core.pagination import paginate_queryset
from core.validation import capitalize_message
from policies import actions
from policies.forms import PolicyForm
from policies.models import AutoApproval
from policies.profile_suggestions import accept_profile_suggestion
from policies.recipes import build_policy_recipes
from policies.rule_validation import RuleExpressionError
from policies.snapshot import PolicySnapshot, get_snapshot

MAX_LISTED_PROPOSALS = 50
FIELDS_BY_ERROR_CODE = {
    "policy_name_taken": "name",
    "policy_agent_unknown": "agents",
    "policy_member_unknown": "members",
}


@require_roles("admin", "auditor")
def list_policies(request: MemberRequest) -> HttpResponse:
    snapshot, policies = get_snapshot(request.org.pk), AutoApproval.objects.filter(org=request.org)
    page = paginate_queryset(policies.select_related("owner"), "name", request.GET.get("after", ""))
    recent_calls = Call.objects.filter(policy__in=page.items, id__gte=get_min_uuid7(timezone.now() - WEEK))
    totals = recent_calls.values("policy").annotate(
        covered_count=Count("pk", filter=Q(deciding_roles=None)),
        sampled_count=Count("pk", filter=Q(is_sampled=True)),
        last_used_at=Max("created_at"),
    )
    usage = {row["policy"]: row for row in totals}
    rows = [
        (
            policy,
            usage.get(policy.pk),
            _find_unconfirmed_tools(snapshot, policy),
            actions.describe_uncovered_tools(policy, snapshot.match_tools(policy.tool_codes)),
        )
        for policy in page.items
    ]
    context: dict[str, Any] = {"page": page, "rows": rows}
    if request.member.has_role("admin") and not request.GET.get("after"):
        context["suggestions"] = policy_suggestions.list_suggestions(snapshot)
        context["proposals"] = policy_suggestions.get_proposals(request.org.pk)[:MAX_LISTED_PROPOSALS]
        context["recipes"] = build_policy_recipes(snapshot)
    return render(request, "approvals/policies.html", context)


def _find_unconfirmed_tools(snapshot: PolicySnapshot, policy: AutoApproval) -> dict[str, str]:
    """Return the definition digest, by code, of each tool that is new or has changed since `policy` was confirmed."""
    digests = actions.collect_definition_digests(snapshot, policy.tool_codes)
    return {code: digest for code, digest in digests.items() if policy.confirmed_definitions.get(code) != digest}


@require_roles("admin")
@with_organization_lock
def edit_policy(request: MemberRequest, policy_id: int | None = None) -> HttpResponse:
    snapshot, proposal = get_snapshot(request.org.pk), _find_proposal(request)
    policy = None if policy_id is None else _get_policy(request, policy_id)
    if policy or request.method == "POST":
        saved_values = PolicyForm.get_initial_values(policy) if policy else {}
        form = PolicyForm(request.POST if request.method == "POST" else None, initial=saved_values)
    else:
        form = PolicyForm(initial=_get_draft_values(request, snapshot, proposal))
    context: dict[str, Any] = {
        "policy": policy,
        "form": form,
        "proposal": proposal,
        "recipes": {} if policy or proposal or "suggestion" in request.GET else build_policy_recipes(snapshot),
        "trial_template": "approvals/policy_trial.html",
        "writes_only": True,
    }
    try:
        if form.is_valid() and form.definition:
            if "save" in request.POST:
                saved = actions.save_policy(request.org, form.definition, policy, by=request.member)
                if proposal:
                    policy_suggestions.close_proposal(proposal, saved, by=request.member)
                messages.success(request, f"“{saved.name}” is saved, and is {saved.state}.")
                return redirect("policies")
            context["trial"] = try_policy(snapshot, form.definition)
    except RuleExpressionError as error:
        form.add_error(error.key, capitalize_message(error.message))
    except UserFacingError as error:
        form.add_error(FIELDS_BY_ERROR_CODE.get(error.code), str(error))
    return render(request, "calls/rule_validation.html" if request.htmx else "approvals/policy.html", context)


def _get_policy(request: MemberRequest, policy_id: int) -> AutoApproval:
    return get_object_or_404(AutoApproval, org=request.org, pk=policy_id)


def _find_proposal(request: MemberRequest) -> PolicyProposal | None:
    """Return the proposal in the query string, or None if there is none or another admin has decided it."""
    proposal_id = request.GET.get("proposal", "")[:18]
    return (
        policy_suggestions.get_proposals(request.org.pk).filter(pk=proposal_id).first()
        if proposal_id.isdecimal()
        else None
    )


def _get_draft_values(
    request: MemberRequest, snapshot: PolicySnapshot, proposal: PolicyProposal | None
) -> dict[str, Any]:
    if proposal:
        return policy_suggestions.build_proposed_values(snapshot, proposal)
    if tool_code := request.GET.get("suggestion"):
        for suggestion in policy_suggestions.list_suggestions(snapshot):
            if suggestion.tool.code == tool_code:
                return suggestion.definition.model_dump(mode="json", exclude_defaults=True)
        messages.warning(request, "Recent decisions no longer suggest this policy.")
    recipe = build_policy_recipes(snapshot).get(request.GET.get("start", ""))
    return (recipe.values if recipe else {}) | ({"tool_codes": request.GET["tool"]} if "tool" in request.GET else {})


@require_roles("admin")
@require_POST
def set_policy_state(request: MemberRequest, policy_id: int) -> HttpResponse:
    policy = _get_policy(request, policy_id)
    actions.set_policy_active(policy, active="on" in request.POST, by=request.member)
    messages.success(request, f"“{policy.name}” is {policy.state}.")
    return redirect_back(request)


@require_roles("admin")
@require_POST
@with_organization_lock
def confirm_policy_tools(request: MemberRequest, policy_id: int) -> HttpResponse:
    policy = _get_policy(request, policy_id)
    check_form_not_stale(
        request.POST, "one of its tools", _find_unconfirmed_tools(get_snapshot(request.org.pk), policy)
    )
    actions.confirm_policy_tools(policy, by=request.member)
    messages.success(request, f"“{policy.name}” applies to its tools as they are now.")
    return redirect("policies")


@require_roles("admin")
@require_POST
def delete_policy(request: MemberRequest, policy_id: int) -> HttpResponse:
    policy = _get_policy(request, policy_id)
    actions.delete_policy(policy, by=request.member)
    messages.success(request, f"“{policy.name}” is deleted.")
    return redirect("policies")


@require_roles("user")
@require_POST
def propose_policy(request: MemberRequest, call_id: UUID) -> HttpResponse:
    call = get_visible_call(request.member, call_id)
    policy_suggestions.propose_policy(call, request.POST.get("note", ""), by=request.member)
    messages.success(request, "Your proposal is with the admins. Until one saves a policy, these calls keep waiting.")
    return redirect(call)


@require_roles("admin")
@require_POST
def decline_proposal(request: MemberRequest, proposal_id: int) -> HttpResponse:
    proposal = get_object_or_404(policy_suggestions.get_proposals(request.org.pk), pk=proposal_id)
    policy_suggestions.close_proposal(proposal, None, by=request.member)
    messages.success(request, f"The proposal of {proposal.proposed_by} is declined.")
    return redirect("policies")


@require_roles("admin")
@require_POST
def accept_suggestion(request: MemberRequest, code: str) -> HttpResponse:
    server = get_object_or_404(Server, org=request.org, code=code)
    suggestion = accept_profile_suggestion(server, request.POST.get("suggestion", ""), by=request.member)
    if suggestion.definition:
        messages.success(request, f"The policy “{suggestion.definition.name}” is active.")
    else:
        messages.success(request, f"Calls to {suggestion.tools[0].code} that only read now run without approval.")
    return redirect_back(request)
