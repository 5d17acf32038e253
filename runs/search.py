"""Run filtering, for the run list and the `runs.jsonl` export."""

from typing import Any, Literal

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from ninja import Field, Schema
from pydantic import AwareDatetime

from accounts import exports
from accounts.exports import build_streaming_download, format_json_lines
from accounts.models import Member
from core.pagination import paginate_queryset
from runs.models import Run, RunStatus
from runs.permissions import get_visible_runs


class RunFilter(Schema):
    status: RunStatus | None = None
    kind: Literal["standing", "chat", "api", "dry"] | None = Field(
        None, description="Dry runs are listed only if asked."
    )
    agent: str = Field("", max_length=200)
    standing_agent: str = Field("", max_length=64)
    since: AwareDatetime | None = None


def search_runs(member: Member, filters: RunFilter) -> QuerySet[Run]:
    lookups = {
        "status": filters.status,
        "origin": None if filters.kind == "dry" else filters.kind,
        "agent": filters.agent.strip(),
        "standing_agent": filters.standing_agent.strip().lower(),
        "created_at__gte": filters.since,
    }
    runs = get_visible_runs(member).filter(
        dry=filters.kind == "dry", **{name: value for name, value in lookups.items() if value}
    )
    return runs.select_related("member").defer("steps", "prompt", "output")


def export_runs(member: Member, filters: RunFilter) -> StreamingHttpResponse:
    """Stream a `run_start` line for each started run and a `run_end` line for each finished run, oldest first."""
    runs = search_runs(member, filters)
    return build_streaming_download(
        "runs",
        "runs.jsonl",
        lambda after: paginate_queryset(runs, "id", after, exports.EXPORT_PAGE_SIZE),
        lambda batch: format_json_lines(event for run in batch for event in _build_run_events(run)),
        filters=filters,
        by=member,
    )


def _build_run_events(run: Run) -> list[dict[str, Any]]:
    common = {
        "run_id": str(run.pk),
        "agent": run.agent,
        "standing_agent": run.standing_agent,
        "origin": run.origin,
        "dry": run.dry,
        "member": run.member.name,
        "declared_tools": run.declared_tools,
    }
    start = {"scheduled_for": run.scheduled_for, "late_seconds": run.late_seconds}
    end = {
        "called_tools": run.called_tools,
        "status": run.status,
        "reason": run.reason,
        "model": run.model,
        "input_tokens": run.input_tokens,
        "output_tokens": run.output_tokens,
        "cost_usd": None if run.cost_usd is None else float(run.cost_usd),
    }
    events = (("run_start", run.started_at, start), ("run_end", run.finished_at, end))
    return [{"event": event, "at": timestamp} | common | fields for event, timestamp, fields in events if timestamp]
