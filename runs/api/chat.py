from datetime import datetime
from uuid import UUID

from ninja import Query, Router, Schema, Status

from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.definitions import Code
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import StrictModel
from runs import actions
from runs.actions import create_thread
from runs.api.runs import RunDetailOut, RunOut
from runs.models import Run, Thread
from runs.permissions import get_own_thread, get_own_threads

router = Router(tags=["chat"])


class ThreadOut(Schema):
    id: UUID
    agent: str
    title: str
    created_at: datetime


class MessageIn(StrictModel):
    text: str


class FirstMessageIn(MessageIn):
    agent: Code


@router.get("threads", auth=RoleTokenAuth("user"), response=PageOut[ThreadOut])
def list_threads(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Thread]:
    return paginate_queryset(get_own_threads(request.member), "-id", paging.after, paging.limit)


@router.post("threads", auth=RoleTokenAuth("user"), response={201: RunOut})
def start_thread(request: TokenRequest, body: FirstMessageIn) -> Status[Run]:
    """Start a chat. The response is the run that replies, with its `thread_id`."""
    return Status(201, create_thread(body.agent, body.text, by=request.member))


@router.delete("threads/{uuid:thread_id}", auth=RoleTokenAuth("user"), response={204: None})
def delete_thread(request: TokenRequest, thread_id: UUID) -> Status[None]:
    actions.delete_thread(get_own_thread(request.member, thread_id), by=request.member)
    return Status(204, None)


@router.get("threads/{uuid:thread_id}/messages", auth=RoleTokenAuth("user"), response=PageOut[RunDetailOut])
def list_messages(request: TokenRequest, thread_id: UUID, paging: Query[PaginationParams]) -> Page[Run]:
    """List the run of each message, newest first."""
    runs = get_own_thread(request.member, thread_id).runs.select_related("member")
    return paginate_queryset(runs, "-id", paging.after, paging.limit, large_fields=("prompt", "output"))


@router.post("threads/{uuid:thread_id}/messages", auth=RoleTokenAuth("user"), response={201: RunOut})
def send_message(request: TokenRequest, thread_id: UUID, body: MessageIn) -> Status[Run]:
    return Status(201, actions.send_message(get_own_thread(request.member, thread_id), body.text, by=request.member))
