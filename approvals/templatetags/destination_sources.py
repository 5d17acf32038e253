"""Names the reads in which an agent met the new destinations of a call."""

from dataclasses import dataclass
from uuid import UUID

from django import template

from approvals.review import CallReview
from approvals.warnings import MAX_NAMED_DESTINATIONS
from calls.permissions import get_visible_calls
from calls.provenance import SourceRead, find_source_reads

register = template.Library()


@dataclass(frozen=True)
class DestinationSource:
    destination: str
    read: SourceRead
    title: str
    is_visible: bool

    @property
    def elapsed_text(self) -> str:
        minutes = int(self.read.elapsed.total_seconds() // 60)
        if minutes >= 120:
            return f"{minutes // 60} h"
        return f"{minutes} min" if minutes else "under a minute"


@register.filter
def list_destination_sources(review: CallReview) -> list[DestinationSource]:
    """Return the source read of each new destination that has one, up to `MAX_NAMED_DESTINATIONS`."""
    reads = sorted(find_source_reads(review.call).items())[:MAX_NAMED_DESTINATIONS]
    if not reads:
        return []
    visible_calls = get_visible_calls(review.viewer).filter(pk__in=[read.call_id for _, read in reads])
    visible_ids: set[UUID] = set(visible_calls.values_list("pk", flat=True))
    return [
        DestinationSource(destination, read, tool.label if tool else read.tool, read.call_id in visible_ids)
        for destination, read in reads
        for tool in [review.snapshot.tools.get(read.tool)]
    ]
