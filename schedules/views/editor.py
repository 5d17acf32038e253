"""The standing agent editor: the form, its htmx fragments, and drafting from a sentence."""

import json
from itertools import islice
from typing import Any

from django.contrib import messages
from django.core.exceptions import ValidationError as FormValidationError
from django.http import HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST
from pydantic import ValidationError

from accounts.permissions import MemberRequest, require_roles
from catalog.models import Tool
from core.exceptions import UserFacingError
from policies.snapshot import get_snapshot
from runs.models import Binding
from schedules import actions
from schedules.actions import create_standing_agent, update_standing_agent
from schedules.built_in_tool import ARMING_TOOL_CODE, install_arming_tool
from schedules.choices import filter_tools, get_declarable_tools
from schedules.cron import get_timezones
from schedules.definitions import MAX_STEPS, serialize_standing_agent
from schedules.drafts import draft_standing_agent
from schedules.forms import StandingAgentForm, TimingForm
from schedules.models import StandingAgent
from schedules.permissions import get_editable_standing_agent, get_visible_standing_agent
from schedules.scheduler import get_silence_start
from schedules.step_builder import BUILDER_STEPS, describe_tool, encode_value, parse_steps

MAX_PICKER_TOOLS = 40


@require_roles("user")
def add_standing_agent(request: MemberRequest) -> HttpResponse:
    if request.method != "POST":
        return _render_editor(request, _build_new_form(request, {}))
    form = StandingAgentForm(request.POST, by=request.member)
    if form.is_valid():
        try:
            standing_agent = create_standing_agent(form.definition, by=request.member)
        except UserFacingError as error:
            form.add_error(None, f"Nothing was armed. {error}")
        else:
            messages.success(request, f"{standing_agent.name} passed its dry run and is armed.")
            return redirect(standing_agent)
    return _render_editor(request, form)


@require_roles("user")
@require_POST
def show_draft(request: MemberRequest) -> HttpResponse:
    sentence = request.POST.get("sentence", "")
    try:
        draft = draft_standing_agent(sentence, timezone.get_current_timezone_name(), by=request.member)
    except UserFacingError as error:
        # The page posts the main form's fields with the sentence. They become initial values, which show no errors.
        posted_form = StandingAgentForm(request.POST, by=request.member)
        form = _build_new_form(request, {field.name: field.data for field in posted_form if field.name in request.POST})
        return _render_editor(request, form, sentence=sentence, draft_error=str(error))
    return _render_editor(
        request, StandingAgentForm(initial=draft, by=request.member), sentence=sentence, is_draft=True
    )


@require_roles("user")
def edit_standing_agent(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = get_editable_standing_agent(request.member, code)
    steps = json.dumps(standing_agent.steps, indent=2, ensure_ascii=False) if standing_agent.steps else ""
    initial = serialize_standing_agent(standing_agent) | {"steps": steps}
    form = StandingAgentForm(request.POST or None, initial=initial, by=request.member, editing=True)
    if form.is_valid():
        try:
            update_standing_agent(standing_agent, form.definition, by=request.member)
        except UserFacingError as error:
            form.add_error(None, f"It goes on as it was. {error}")
        else:
            messages.success(request, f"{standing_agent.name} is saved.")
            return redirect(standing_agent)
    return _render_editor(request, form, standing_agent)


@require_roles("user")
@require_POST
def remove_standing_agent(request: MemberRequest, code: str) -> HttpResponse:
    standing_agent = get_visible_standing_agent(request.member, code)
    actions.remove_standing_agent(standing_agent, by=request.member)
    messages.success(request, f"{standing_agent.name} is removed. Its runs are kept.")
    return redirect("standing_agents")


@require_roles("user")
def show_tool_picker(request: MemberRequest) -> HttpResponse:
    form = StandingAgentForm(request.GET, by=request.member)
    return render(request, "schedules/tool_picker.html", _build_picker_context(form, request.GET.get("search", "")))


@require_roles("user")
@require_POST
def describe_steps(request: MemberRequest) -> HttpResponse:
    """Return the posted `steps` and the fields of their tools, for the step builder. It changes nothing."""
    form = StandingAgentForm(request.POST, by=request.member)
    try:
        steps = BUILDER_STEPS.validate_python(parse_steps(form.fields["steps"].clean(form["steps"].data)) or [])
    except UserFacingError as error:
        return JsonResponse({"error": str(error)})
    except FormValidationError as error:
        return JsonResponse({"error": " ".join(error.messages)})
    except ValidationError:
        return JsonResponse({"error": f"Steps: expected a list of at most {MAX_STEPS}, each with tool and arguments."})
    snapshot, usable = get_snapshot(request.org.pk), _get_usable_tools(form)
    codes = [
        tool.code if (tool := snapshot.find_tool(step.tool)) and tool.code in usable else step.tool for step in steps
    ]
    return JsonResponse(
        {
            "steps": [
                {"tool": code, "arguments": encode_value(step.arguments)}
                for code, step in zip(codes, steps, strict=True)
            ],
            "tools": {code: describe_tool(usable[code]) for code in usable.keys() & codes},
        }
    )


@require_roles("user")
def explain_schedule(request: MemberRequest) -> HttpResponse:
    return render(
        request,
        "schedules/schedule_explanation.html",
        build_schedule_explanation(TimingForm(initial=request.GET.dict())),
    )


@require_roles("admin")
@require_POST
def add_arming_tool(request: MemberRequest) -> HttpResponse:
    agent = install_arming_tool(by=request.member)
    messages.success(request, "The tool is in the catalog. Enable this agent, and members can opt into it.")
    return redirect(agent)


def build_schedule_explanation(form: TimingForm) -> dict[str, Any]:
    """Return template context with the description and next fire times of the schedule in `form`."""
    bound_form = TimingForm({name: form[name].value() for name in TimingForm.base_fields})
    if bound_form.is_valid():
        return {"timing": bound_form.timing, "times": bound_form.timing.get_upcoming_fires(timezone.now())}
    show_error = bound_form["schedule"].value() and not form.is_bound  # a bound form displays its own errors
    return {"timing_error": next(iter(bound_form.errors.values()))[0] if show_error else ""}


def _build_new_form(request: MemberRequest, values: dict[str, Any]) -> StandingAgentForm:
    initial = {"schedule": "0 9 * * MON-FRI", "timezone": timezone.get_current_timezone_name()}
    return StandingAgentForm(initial=initial | values, by=request.member)


def _get_usable_tools(form: StandingAgentForm) -> dict[str, Tool]:
    snapshot, principal_and_agent = get_snapshot(form.principal.org_id), (form.principal.pk, form.selected_agent)
    return snapshot.memoize(
        ("declarable", principal_and_agent),
        lambda: {tool.code: tool for tool in get_declarable_tools(snapshot, *principal_and_agent)},
    )


def _build_picker_context(form: StandingAgentForm, search: str = "") -> dict[str, Any]:
    usable = _get_usable_tools(form)
    selected = {code: usable.get(code) for code in (form["required_tools"].value() or [])[:200]}
    matches = {tool.code: tool for tool in filter_tools(list(usable.values()), search)} if search.strip() else usable
    others = islice((tool for code, tool in matches.items() if code not in selected), MAX_PICKER_TOOLS)
    return {
        "tool_options": [
            *((code, tool, True) for code, tool in selected.items()),
            *((tool.code, tool, False) for tool in others),
        ],
        "omitted_count": max(len(matches) - sum(code in matches for code in selected) - MAX_PICKER_TOOLS, 0),
        "search": search,
    }


def _render_editor(
    request: MemberRequest, form: StandingAgentForm, standing_agent: StandingAgent | None = None, **extra_context: Any
) -> HttpResponse:
    context = {
        "form": form,
        "standing_agent": standing_agent,
        "zones": get_timezones().values(),
        "has_model": Binding.objects.filter(org=request.org, is_default=True, active=True).exists(),
        "has_tool": ARMING_TOOL_CODE in get_snapshot(request.org.pk).tools,
        "silent_since": get_silence_start(),
    }
    return render(
        request,
        "schedules/form.html",
        context | _build_picker_context(form) | build_schedule_explanation(form) | extra_context,
    )
