from ninja import Router, Schema

from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.models import Server
from console.operations.health import run_health_checks
from core.pagination import PageOut

router = Router(tags=["status"])


class CheckOut(Schema):
    name: str
    ok: bool
    detail: str


@router.get("status", auth=RoleTokenAuth("admin", "operator"), response=PageOut[CheckOut])
def get_status(request: TokenRequest) -> dict[str, object]:
    return {"items": list(run_health_checks(Server.objects.filter(org=request.org))), "next": None}
