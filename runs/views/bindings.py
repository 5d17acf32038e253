"""Pages that list, edit, price and test provider bindings."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from core.forms import catch_form_errors
from core.pagination import paginate_queryset
from policies.snapshot import get_snapshot
from runs import bindings
from runs.bindings import BindingUpdate, Price, create_binding, update_binding
from runs.budget import ModelSelection
from runs.forms import BindingForm, PriceForm
from runs.model_queries import probe_binding
from runs.models import Binding
from runs.permissions import get_provider_binding

STATE_UPDATES = {
    "default": BindingUpdate(is_default=True),
    "on": BindingUpdate(active=True),
    "off": BindingUpdate(active=False),
}


@require_roles("admin")
def list_bindings(request: MemberRequest) -> HttpResponse:
    rows = Binding.objects.filter(org=request.org)
    existing_codes = set(rows.values_list("code", flat=True))
    agents = get_snapshot(request.org.pk).agents.values()
    context = {
        "page": paginate_queryset(rows, "code", request.GET.get("after", "")),
        "missing_codes": sorted({agent.provider_binding for agent in agents if agent.active} - existing_codes - {""}),
    }
    return render(request, "runs/bindings.html", context)


@require_roles("admin")
def add_binding(request: MemberRequest) -> HttpResponse:
    form = BindingForm(request.POST if request.method == "POST" else None, by=request.member)
    if form.is_valid():
        with catch_form_errors(form):
            binding = create_binding(form.cleaned_data["code"].lower(), form.change, by=request.member)
            messages.success(request, f"{binding} is saved. Test it to see that the key and the model work.")
            return redirect(binding)
    return render(request, "runs/new_binding.html", {"form": form})


@require_roles("admin")
@with_organization_lock
def edit_binding(request: MemberRequest, code: str) -> HttpResponse:
    binding = get_provider_binding(request.member, code)
    form = BindingForm(request.POST if request.method == "POST" else None, by=request.member, binding=binding)
    if form.is_valid():
        with catch_form_errors(form):
            update_binding(binding, form.change, by=request.member)
            messages.success(request, f"{binding} is saved.")
            return redirect(binding)
    return _render_binding(request, binding, form=form)


@require_roles("admin")
@require_POST
def set_price(request: MemberRequest, code: str) -> HttpResponse:
    binding, form = get_provider_binding(request.member, code), PriceForm(request.POST)
    if "remove" in request.POST:
        bindings.set_price(binding, request.POST["remove"], None, by=request.member)
    elif form.is_valid():
        values = form.cleaned_data
        bindings.set_price(
            binding, values["priced"], Price(input=values["input"], output=values["output"]), by=request.member
        )
    else:
        return _render_binding(request, binding, price_form=form)
    return redirect(binding)


@require_roles("admin")
@require_POST
def set_binding_state(request: MemberRequest, code: str) -> HttpResponse:
    binding = get_provider_binding(request.member, code)
    update_binding(binding, STATE_UPDATES.get(request.POST.get("to", ""), BindingUpdate()), by=request.member)
    return redirect(binding)


@require_roles("admin")
@require_POST
def probe_provider_binding(request: MemberRequest, code: str) -> HttpResponse:
    binding = get_provider_binding(request.member, code)
    probe_binding(binding, by=request.member)
    return redirect(binding)


def _render_binding(request: MemberRequest, binding: Binding, **forms: Any) -> HttpResponse:
    names = (binding.code, "") if binding.is_default else (binding.code,)
    agents = [
        agent
        for agent in get_snapshot(request.org.pk).agents.values()
        if agent.active and agent.provider_binding in names
    ]
    models = sorted({binding.model, *binding.prices, *(agent.model for agent in agents)} - {""})
    context = {
        "binding": binding,
        "agents": sorted(agents, key=str),
        "prices": [_build_price_row(ModelSelection(binding, model)) for model in models],
        "form": BindingForm(None, by=request.member, binding=binding),
        "price_form": PriceForm(initial={"priced": binding.model}),
    }
    return render(request, "runs/binding.html", context | forms)


def _build_price_row(selection: ModelSelection) -> dict[str, Any]:
    # Extrapolate from 1,000 tokens, because some list prices are higher for very long requests.
    input_cost, output_cost = selection.compute_cost(1000, 0), selection.compute_cost(0, 1000)
    prices = (
        {}
        if input_cost is None or output_cost is None
        else {"input": f"{(input_cost * 1000).normalize():f}", "output": f"{(output_cost * 1000).normalize():f}"}
    )
    return {"model": selection.model, "is_custom": selection.model in selection.binding.prices} | prices
