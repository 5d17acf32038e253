from datetime import datetime

from ninja import Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import Name
from runs import bindings
from runs.bindings import BindingUpdate
from runs.model_queries import probe_binding
from runs.models import Binding
from runs.permissions import get_provider_binding

router = Router(tags=["provider bindings"])


class BindingOut(Schema):
    code: str
    provider: str
    address: str
    host_approved: bool
    has_key: bool
    model: str
    max_output_tokens: int
    prices: dict[str, dict[str, float]]
    is_default: bool
    active: bool
    tested_at: datetime | None
    test_passed: bool | None
    test_detail: str


class BindingCreate(BindingUpdate):
    code: Name


@router.get("bindings", auth=RoleTokenAuth("admin"), response=PageOut[BindingOut])
def list_bindings(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Binding]:
    return paginate_queryset(Binding.objects.filter(org=request.org), "code", paging.after, paging.limit)


@router.post("bindings", auth=RoleTokenAuth("admin"), response={201: BindingOut})
def create_binding(request: TokenRequest, body: BindingCreate) -> Status[Binding]:
    return Status(201, bindings.create_binding(body.code, body, by=request.member))


@router.get("bindings/{slug:code}", auth=RoleTokenAuth("admin"), response=BindingOut)
def get_binding(request: TokenRequest, code: str) -> Binding:
    return get_provider_binding(request.member, code)


@router.patch("bindings/{slug:code}", auth=RoleTokenAuth("admin"), response=BindingOut)
def update_binding(request: TokenRequest, code: str, body: BindingUpdate) -> Binding:
    binding = get_provider_binding(request.member, code)
    bindings.update_binding(binding, body, by=request.member)
    return binding


@router.post("bindings/{slug:code}/test", auth=RoleTokenAuth("admin"), response=BindingOut)
def probe_provider_binding(request: TokenRequest, code: str) -> Binding:
    """Send one short request to the binding's model. `test_passed` and `test_detail` report the result."""
    binding = get_provider_binding(request.member, code)
    probe_binding(binding, by=request.member)
    return binding
