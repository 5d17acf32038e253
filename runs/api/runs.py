from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from django.http import StreamingHttpResponse
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from accounts.exports import DOWNLOAD_OPENAPI_SCHEMA
from accounts.permissions import RoleTokenAuth, TokenRequest
from catalog.definitions import Code
from catalog.permissions import get_visible_agents
from core.exceptions import ForbiddenError
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import Lowercased, StrictModel
from runs import actions, search, transcript
from runs.actions import start_workflow_run
from runs.models import Run
from runs.permissions import can_read_transcript, describe_transcript_readers, get_visible_run
from runs.search import RunFilter, search_runs

router = Router(tags=["runs"])


class RunOut(Schema):
    id: UUID
    agent: str
    standing_agent: str
    origin: str
    thread_id: UUID | None
    member: str = Field(alias="member.name")
    dry: bool
    status: str
    reason: str
    unreachable: bool = Field(description="It failed only because a tool's server gave no answer.")
    declared_tools: list[str]
    called_tools: list[str]
    binding: str
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    scheduled_for: datetime | None
    late_seconds: float | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class RunDetailOut(RunOut):
    output: str | None = Field(description="Null for anyone who may not read the transcript.")

    @staticmethod
    def resolve_output(run: Run, context: dict[str, Any]) -> str | None:
        return run.output if can_read_transcript(context["request"].member, run) else None


class TranscriptLineOut(Schema):
    kind: Literal["prompt", "model", "call"]
    text: str
    tool: str
    arguments: str = Field(description="A call's arguments as JSON text, with secret fields hidden.")
    state: str
    call_id: UUID | None


class RunIn(StrictModel):
    prompt: str
    tools: Annotated[list[Code], Field(max_length=1000)] | None = None
    on_hold: Annotated[Literal["wait", "continue"], Lowercased] = "wait"


@router.get("runs", auth=RoleTokenAuth("user"), response=PageOut[RunOut])
def list_runs(request: TokenRequest, filters: Query[RunFilter], paging: Query[PaginationParams]) -> Page[Run]:
    return paginate_queryset(search_runs(request.member, filters), "-id", paging.after, paging.limit)


@router.get("runs.jsonl", auth=RoleTokenAuth("user"), openapi_extra=DOWNLOAD_OPENAPI_SCHEMA)
def export_runs(request: TokenRequest, filters: Query[RunFilter]) -> StreamingHttpResponse:
    """JSON Lines: a `run_start` and a `run_end` event for each run."""
    return search.export_runs(request.member, filters)


@router.get("runs/{uuid:run_id}", auth=RoleTokenAuth("user"), response=RunDetailOut)
def get_run(request: TokenRequest, run_id: UUID) -> Run:
    return get_visible_run(request.member, run_id)


@router.get("runs/{uuid:run_id}/transcript", auth=RoleTokenAuth("user"), response=PageOut[TranscriptLineOut])
def get_transcript(request: TokenRequest, run_id: UUID) -> dict[str, Any]:
    run = get_visible_run(request.member, run_id)
    if not can_read_transcript(request.member, run):
        raise ForbiddenError(
            f"This transcript is for {describe_transcript_readers(run)} only.", code="transcript_forbidden"
        )
    return {"items": transcript.get_transcript(run), "next": None}


@router.post("runs/{uuid:run_id}/stop", auth=RoleTokenAuth("user"), response=RunOut)
def stop_run(request: TokenRequest, run_id: UUID) -> Run:
    run = get_visible_run(request.member, run_id)
    actions.stop_run(run, by=request.member)
    return run


@router.post("agents/{code}/runs", auth=RoleTokenAuth("user"), response={201: RunOut})
def start_run(request: TokenRequest, code: Code, body: RunIn) -> Status[Run]:
    """Start a run of an agent that has `expose_to_workflow`, as the token's member."""
    agent = get_object_or_404(get_visible_agents(request.member), code=code, active=True)
    return Status(201, start_workflow_run(agent, body.prompt, body.tools, body.on_hold, by=request.member))
