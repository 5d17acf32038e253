"""Creating and updating provider bindings, and selecting the binding and model for an agent."""

from decimal import Decimal
from typing import Annotated, Any

from django.db.models import Q
from pydantic import Field, StringConstraints

from accounts.audit import diff_fields, record_event, update_and_record
from accounts.models import Member
from catalog.models import Agent
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.http_client import parse_origin
from core.validation import Lowercased, StrictModel
from runs.budget import MIN_OUTPUT_TOKENS, ModelSelection
from runs.models import Binding

ModelName = Annotated[str, StringConstraints(pattern=r"^[!-~]+$", max_length=200)]
Dollars = Annotated[Decimal, Field(ge=0, le=100_000, decimal_places=6)]


class Price(StrictModel):
    """US dollars per million tokens."""

    input: Dollars
    output: Dollars


class BindingUpdate(StrictModel):
    """Omitted fields keep their values."""

    provider: Annotated[Binding.Provider, Lowercased] | None = None
    address: Annotated[str, StringConstraints(pattern=r"^[!-~]*$", max_length=2000)] | None = None
    key: Annotated[str, StringConstraints(pattern=r"^[!-~]*$", max_length=4000)] | None = None
    model: ModelName | None = None
    max_output_tokens: Annotated[int, Field(ge=MIN_OUTPUT_TOKENS, le=128_000)] | None = None
    prices: dict[ModelName, Price] | None = None
    host_approved: bool | None = Field(None, description="The address may be private. For the host's operator.")
    is_default: bool | None = None
    active: bool | None = None


def select_model(org_id: int, agent: Agent | None = None) -> ModelSelection:
    """Return the binding and model for `agent`, or the default. Raise `UserFacingError` if they are unusable."""
    binding_code = agent.provider_binding if agent else ""
    binding = Binding.objects.filter(
        Q(code=binding_code) if binding_code else Q(is_default=True), org_id=org_id
    ).first()
    if binding is None:
        cause = (
            f"There is no provider binding {binding_code}, which {agent} names."
            if binding_code
            else "No default model is set up."
        )
        raise UserFacingError(f"{cause} An admin can add one under Settings, Models.", code="binding_not_found")
    if not binding.active:
        raise UserFacingError(
            f"The provider binding {binding} is switched off. An admin can switch it on under Settings, Models.",
            code="binding_inactive",
        )
    selection = ModelSelection(binding, (agent.model if agent else "") or binding.model)
    if agent and agent.max_cost_usd_per_run and selection.compute_cost(1, 1) is None:
        raise UserFacingError(
            f"{agent} has a budget in dollars, and the price of {selection.model} is not known. "
            f"An admin can give it in the provider binding {binding}.",
            code="model_price_unknown",
        )
    return selection


def create_binding(code: str, change: BindingUpdate, *, by: Member) -> Binding:
    """The organization's first binding becomes its default."""
    with by.org.change_atomically():  # the new revision retries standing agents that lacked a model
        existing = Binding.objects.filter(org=by.org)
        if existing.filter(code=code).exists():
            raise ConflictError(
                f"There is already a provider binding {code}. Pick another name.", code="binding_code_taken"
            )
        binding = Binding(org=by.org, code=code, is_default=not existing.exists())
        values = _build_field_values(binding, change, by)
        changes = diff_fields(binding, values)
        for name, value in values.items():
            setattr(binding, name, value)
        binding.save()
        record_event("binding.created", subject=binding, by=by, changes=changes)
    return binding


def update_binding(binding: Binding, change: BindingUpdate, *, by: Member) -> None:
    with by.org.change_atomically():
        binding.refresh_from_db()  # validate the key against the currently stored address
        values = _build_field_values(binding, change, by)
        if diff_fields(binding, values).keys() & {"provider", "address", "key", "model", "host_approved"}:
            Binding.objects.filter(pk=binding.pk).update(tested_at=None, test_passed=None, test_detail="")
        update_and_record("binding.changed", binding, by=by, **values)
        binding.refresh_from_db()


def set_price(binding: Binding, model: str, price: Price | None, *, by: Member) -> None:
    """Set the price of `model`, or remove it if `price` is None."""
    with by.org.change_atomically():
        binding.refresh_from_db()
        prices = {name: stored_price for name, stored_price in binding.prices.items() if name != model}
        update_and_record(
            "binding.changed", binding, by=by, prices=prices | ({model: price.model_dump(mode="json")} if price else {})
        )


def _build_field_values(binding: Binding, change: BindingUpdate, by: Member) -> dict[str, Any]:
    """Validate `change` and return the new field values. If it sets `is_default`, clear the previous default."""
    values = change.model_dump(mode="json", exclude_none=True, include=set(BindingUpdate.model_fields))
    provider = values.get("provider", binding.provider)
    address = values["address"] = values.get("address", binding.address).rstrip("/")
    updated = Binding(provider=provider, address=address)
    if not provider or not values.get("model", binding.model):
        raise UserFacingError(
            "Give the provider, and the model to use for agents that name none.", code="binding_incomplete"
        )
    if not updated.location:
        raise UserFacingError(
            "An OpenAI-compatible provider needs its address, such as http://127.0.0.1:11434/v1.",
            code="binding_address_required",
        )
    if values.get("host_approved") and not by.is_host_operator:
        raise ForbiddenError("Only the host's operator can open a private address.", code="host_operator_required")
    if updated.location != binding.location:
        parse_origin(updated.location)
        if "?" in address or "#" in address:
            raise UserFacingError(
                "The address cannot have a ? or a #, since the API's paths are added to it.",
                code="binding_address_invalid",
            )
        values.setdefault("host_approved", by.is_host_operator)
        values.setdefault("key", "")
    if provider != Binding.Provider.COMPATIBLE and not values.get("key", binding.key):
        suffix = " again: a stored key never follows to a new address" if binding.key else ""
        raise UserFacingError(
            f"Give the {updated.get_provider_display()} API key{suffix}.", code="binding_key_required"
        )
    if values.get("is_default"):
        for other in Binding.objects.filter(org=by.org, is_default=True).exclude(code=binding.code):
            update_and_record("binding.changed", other, by=by, is_default=False)
    return values
