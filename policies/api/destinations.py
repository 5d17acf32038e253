from datetime import datetime
from uuid import UUID

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.date_ranges import FilterText
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from policies.destinations import forget_destination, get_known_destinations, search_known_destinations
from policies.models import KnownDestination

router = Router(tags=["auto-approvals"])


class KnownDestinationOut(Schema):
    id: int
    server: str
    kind: str
    value: str
    member: str | None = Field(None, validation_alias="member.name", description="Set if known for one member only.")
    approved_by: str = Field(validation_alias="approved_by.name")
    approved_at: datetime
    call_id: UUID


class KnownDestinationParams(Schema):
    q: FilterText = Field("", description="Part of the destination, or a server's code.")


@router.get("known-destinations", auth=RoleTokenAuth("admin", "auditor"), response=PageOut[KnownDestinationOut])
def list_known_destinations(
    request: TokenRequest, filters: Query[KnownDestinationParams], paging: Query[PaginationParams]
) -> Page[KnownDestination]:
    """The destinations to which a person approved a call in the last 90 days, newest first."""
    return paginate_queryset(search_known_destinations(request.org.pk, filters.q), "-id", paging.after, paging.limit)


@router.delete("known-destinations/{int:destination_id}", auth=RoleTokenAuth("admin"), response={204: None})
def forget_known_destination(request: TokenRequest, destination_id: int) -> Status[None]:
    """Make a destination new again on its server, for every member."""
    forget_destination(get_object_or_404(get_known_destinations(request.org.pk), pk=destination_id), by=request.member)
    return Status(204, None)
