"""The rule list, and the editor that validates and replays a rule while it is typed."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from calls.actions import save_rule, set_rule_active, try_rule
from core.exceptions import ConflictError
from core.pagination import paginate_queryset
from core.validation import capitalize_message
from policies.forms import RuleForm
from policies.models import Rule
from policies.recipes import RULE_RECIPES
from policies.rule_validation import RuleExpressionError
from policies.snapshot import get_snapshot


@require_roles("admin", "auditor")
def list_rules(request: MemberRequest) -> HttpResponse:
    snapshot = get_snapshot(request.org.pk)
    page = paginate_queryset(Rule.objects.filter(org=request.org), "name", request.GET.get("after", ""))
    rows = [(rule, len(snapshot.pattern_cache.expand_patterns(rule.tool_codes))) for rule in page.items]
    return render(request, "calls/rules.html", {"page": page, "rows": rows, "recipes": RULE_RECIPES})


@require_roles("admin")
@with_organization_lock
def edit_rule(request: MemberRequest, rule_id: int | None = None) -> HttpResponse:
    rule = None if rule_id is None else get_object_or_404(Rule, org=request.org, pk=rule_id)
    if rule or request.method == "POST":
        saved_values = RuleForm.get_initial_values(rule) if rule else {}
        form = RuleForm(request.POST if request.method == "POST" else saved_values, initial=saved_values)
    else:
        recipe = RULE_RECIPES.get(request.GET.get("start", ""))
        form = RuleForm(initial={"tool_codes": request.GET.get("tool", "")} | (recipe.values if recipe else {}))
    context: dict[str, Any] = {
        "rule": rule,
        "form": form,
        "recipes": {} if rule else RULE_RECIPES,
        "trial_template": "calls/rule_trial.html",
    }
    try:
        if form.is_valid() and form.definition:
            if "save" in request.POST:
                saved = save_rule(request.org, form.definition, rule, by=request.member)
                messages.success(request, f"“{saved.name}” is saved{'' if saved.active else ', and is switched off'}.")
                return redirect("rules")
            if request.method == "POST":  # replay is slow, so a saved rule's page requests it after loading
                context["trial"] = try_rule(get_snapshot(request.org.pk), form.definition)
    except RuleExpressionError as error:
        form.add_error(error.key, capitalize_message(error.message))
    except ConflictError as error:
        form.add_error("name", str(error))
    return render(request, "calls/rule_validation.html" if request.htmx else "calls/rule.html", context)


@require_roles("admin")
@require_POST
def set_rule_state(request: MemberRequest, rule_id: int) -> HttpResponse:
    rule = get_object_or_404(Rule, org=request.org, pk=rule_id)
    set_rule_active(rule, active="on" in request.POST, by=request.member)
    messages.success(request, f"“{rule.name}” is switched {'on' if rule.active else 'off'}.")
    return redirect_back(request)
