"""The view model of a call under review, shared by the pages and the REST API."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models.functions import Length

from accounts.models import Member
from approvals.actions import UNSENT_STATES, format_not_decider_reason
from approvals.advance_approvals import get_advance_approval_error
from approvals.evidence import EarlierCall, find_reason_argument, list_earlier_calls
from approvals.hold_reasons import describe_rule
from approvals.permissions import HoldProgress, can_approve, get_deciding_roles, get_hold_progress, was_sent
from approvals.rendered_arguments import RenderedArguments, render_arguments
from approvals.warnings import CallWarning, list_warnings
from calls.admission import find_replacement
from calls.models import Call, CallState
from calls.outcomes import ToolResult
from calls.permissions import can_see_result, get_visible_calls
from catalog.clients.encoding import format_request
from catalog.metadata import NO_METADATA, ToolMetadata, fill_summary
from catalog.models import Tool
from core.argument_paths import Location, find_values
from core.exceptions import UserFacingError
from policies.auto_approvals import Mismatch
from policies.holds import Hold
from policies.snapshot import PolicySnapshot

# A call with longer arguments can be approved only after it has been opened.
MAX_QUEUE_ARGUMENT_CHARS = 1500
MAX_COMPARED_CALLS = 200  # how many of the tool's latest calls are searched for similar ones
MAX_LISTED_ITEMS = 5


@dataclass(frozen=True)
class DisplayedArgument:
    name: str
    title: str
    description: str
    value: str


@dataclass(frozen=True)
class HoldStatus:
    """`HoldProgress` with member names instead of IDs."""

    hold: Hold
    approved: list[str]
    awaited: list[str]  # at most MAX_LISTED_ITEMS; `more_awaited` counts the rest
    awaited_labels: list[str]  # the names in `awaited`, each with the end of that member's absence, if any
    more_awaited: int
    condition: str  # the rule's condition in words, or ""


@dataclass(frozen=True)
class SimilarCall:
    call: Call
    identical: bool
    shared: list[str]  # the names of the arguments whose values are equal


@dataclass(frozen=True)
class CallReview:
    snapshot: PolicySnapshot
    call: Call
    viewer: Member
    preloaded_warnings: list[CallWarning] | None = None  # list views load those of all their calls at once

    @property
    def tool(self) -> Tool | None:
        return self.snapshot.tools.get(self.call.tool)

    @property
    def title(self) -> str:
        return self.tool.label if self.tool else self.call.tool

    @property
    def metadata(self) -> ToolMetadata:
        return self.tool.metadata if self.tool else NO_METADATA

    @cached_property
    def summary(self) -> str:
        return fill_summary(self.metadata.summary, self.call.arguments)

    @cached_property
    def warnings(self) -> list[CallWarning]:
        return list_warnings(self.snapshot, self.call) if self.preloaded_warnings is None else self.preloaded_warnings

    @property
    def warning_codes(self) -> str:
        """The value of an approval form's `warnings` field, which states what the form was shown with."""
        return " ".join(dict.fromkeys(warning.code for warning in self.warnings))

    @property
    def warning_labels(self) -> list[str]:
        return list(dict.fromkeys(warning.label for warning in self.warnings))

    @property
    def is_tool_changed(self) -> bool:
        """Whether the tool was removed, or its definition digest changed, after the call was made."""
        return self.tool is None or self.call.definition_digest not in (None, self.tool.definition_digest)

    @cached_property
    def is_decider(self) -> bool:
        return bool(get_deciding_roles(self.snapshot, self.call, self.viewer))

    @property
    def not_decider_reason(self) -> str:
        return format_not_decider_reason(self.snapshot, self.call, self.viewer)

    @property
    def can_reject(self) -> bool:
        return self.call.state == CallState.HELD and self.is_decider

    @cached_property
    def can_approve(self) -> bool:
        return self.can_reject and can_approve(self.snapshot, self.call, self.viewer)

    @property
    def would_release(self) -> bool:
        """Whether the viewer's approval is the last one needed."""
        return all(progress.missing_count <= (self.viewer.pk in progress.awaited) for progress in self._progress)

    @property
    def can_resolve(self) -> bool:
        return self.call.state == CallState.UNKNOWN and self.is_decider

    @property
    def can_cancel(self) -> bool:
        return self.call.state in UNSENT_STATES and self.viewer.pk in self.call.requesters

    @property
    def can_resubmit(self) -> bool:
        is_expired = self.call.state == CallState.EXPIRED
        is_requester = self.viewer.pk in self.call.requesters
        is_repeatable = not self.call.is_edited and not self.call.client_executed
        return is_expired and is_requester and is_repeatable and not self.replacement_id

    @cached_property
    def replacement_id(self) -> UUID | None:
        replacement = find_replacement(self.call)
        return replacement.pk if replacement else None

    @property
    def unknown_duplicate_id(self) -> UUID | None:
        return next((item.related_call_id for item in self.warnings if item.code == "unknown_duplicate"), None)

    @cached_property
    def editable_values(self) -> dict[Location, Any]:
        """The values that the viewer can correct now. One that is inside another is not listed separately."""
        if not self.can_reject or self.is_tool_changed or not self.metadata.editable or was_sent(self.call):
            return {}
        values = dict(item for path in self.metadata.editable for item in find_values(self.call.full_arguments, path))
        return {
            location: value
            for location, value in values.items()
            if not any(location[:length] in values for length in range(len(location)))
        }

    @property
    def is_editor_excluded(self) -> bool:
        """Whether the current holds would stop the viewer from approving their own edit."""
        return any(hold.second_person for hold in self.call.holds)

    @property
    def can_approve_in_advance(self) -> bool:
        if not self.can_approve or self.tool is None or any(hold.rule for hold in self.call.holds):
            return False
        return get_advance_approval_error(self.snapshot, self.tool, self.call.member_id, self.viewer) is None

    @property
    def has_context(self) -> bool:
        return self.metadata.review_context is not None and (self.can_reject or self.can_resolve)

    @property
    def is_context_required(self) -> bool:
        """Whether the arguments alone do not show the change, because it is rendered from or compared with a read."""
        context = self.metadata.review_context
        return context is not None and bool(context.compare or context.display or self.is_diffed_against_context)

    @property
    def is_diffed_against_context(self) -> bool:
        return any(display.against_context for display in self.metadata.display.values())

    @property
    def fits_in_queue(self) -> bool:
        return len(self.call.arguments_text) <= MAX_QUEUE_ARGUMENT_CHARS

    @property
    def is_approvable_in_queue(self) -> bool:
        return self.fits_in_queue and not self.warnings and not self.is_context_required

    @property
    def visible_values(self) -> dict[str, Any]:
        """The argument values. Secrets are unmasked only for a decider, and only while the call is held."""
        return self.call.full_arguments if self.can_reject else self.call.arguments

    def render_arguments(self, context_text: str | None = None) -> RenderedArguments:
        schema = self.tool.input_schema if self.tool else None
        return render_arguments(self.visible_values, self.metadata, schema, context_text=context_text)

    @property
    def raw_arguments(self) -> str:
        return json.dumps(self.visible_values, indent=2, ensure_ascii=False)

    @property
    def argument_titles(self) -> dict[str, str]:
        fields = self.tool.input_schema.get("properties", {}) if self.tool else {}
        return {
            name: field["title"] for name, field in fields.items() if isinstance(field, dict) and field.get("title")
        }

    @property
    def stated_reason(self) -> str:
        return find_reason_argument(self.call.arguments)

    @cached_property
    def repeated_call(self) -> "CallReview | None":
        """The first call with the same `effect_key` values, if the viewer can see it."""
        if self.call.repeated_call_id is None:
            return None
        call = get_visible_calls(self.viewer).filter(pk=self.call.repeated_call_id).select_related("member").first()
        return CallReview(self.snapshot, call, self.viewer) if call else None

    @property
    def policy_mismatches(self) -> dict[str, Mismatch]:
        """Why each auto-approval policy of the tool did not cover the original call, by policy name."""
        return {name: Mismatch(value) for name, value in (self.call.policy_mismatches or {}).items()}

    @cached_property
    def earlier_calls(self) -> list[EarlierCall]:
        return list_earlier_calls(self.snapshot, self.call, self.viewer) if self.call.holds else []

    @property
    def listed_arguments(self) -> list[DisplayedArgument]:
        """The arguments for list views, with secrets always masked."""
        return describe_arguments(self.call.arguments, self.tool.input_schema if self.tool else None)

    @cached_property
    def hold_statuses(self) -> list[HoldStatus]:
        return [
            HoldStatus(
                progress.hold,
                [member.name for member in self._get_sorted_members(progress.approved)],
                [member.name for member in awaited[:MAX_LISTED_ITEMS]],
                [member.name_with_absence for member in awaited[:MAX_LISTED_ITEMS]],
                len(awaited[MAX_LISTED_ITEMS:]),
                describe_rule(progress.hold.rule_text, self.argument_titles),
            )
            for progress in self._progress
            for awaited in [self._get_sorted_members(progress.awaited) if progress.missing_count else []]
        ]

    @property
    def quorum_text(self) -> str:
        """The approval count, such as "1 of 2", or "" if one approval is enough."""
        required_count = sum(progress.hold.quorum for progress in self._progress)
        return (
            f"{required_count - sum(progress.missing_count for progress in self._progress)} of {required_count}"
            if required_count > 1
            else ""
        )

    @property
    def request_text(self) -> str:
        """The upstream request, with credentials, configured headers and the idempotency key masked."""
        tool = self.tool
        if tool is None or tool.server.client or self.is_tool_changed or self.call.verdict == "refuse":
            return ""
        try:
            return format_request(tool, self.visible_values)
        except UserFacingError as error:
            return f"It cannot be sent. {error}"

    @cached_property
    def result(self) -> ToolResult | None:
        return self.call.result if self.call.result and can_see_result(self.viewer, self.call) else None

    @cached_property
    def similar_calls(self) -> list[SimilarCall]:
        """The tool's recent calls that `viewer` can see and that share an argument value, most similar first."""
        call = self.call
        if call.side_effects == "read" or call.verdict == "refuse":
            return []
        latest_ids = (
            Call.objects.filter(org_id=call.org_id, tool=call.tool).order_by("-id").values("pk")[:MAX_COMPARED_CALLS]
        )
        others = get_visible_calls(self.viewer).filter(pk__in=latest_ids).exclude(pk=call.pk).exclude(verdict="refuse")
        others = others.alias(size=Length("arguments_text")).filter(size__lte=MAX_QUEUE_ARGUMENT_CHARS * 10)
        similar_calls = [
            SimilarCall(other, other.arguments == call.arguments, shared)
            for other in others.select_related("member").defer("result", "encrypted_arguments").order_by("-id")
            for shared in [[name for name, value in call.arguments.items() if (name, value) in other.arguments.items()]]
            if shared or other.arguments == call.arguments
        ]
        return sorted(similar_calls, key=lambda similar_call: (not similar_call.identical, -len(similar_call.shared)))[
            :MAX_LISTED_ITEMS
        ]

    @cached_property
    def _progress(self) -> list[HoldProgress]:
        return get_hold_progress(self.snapshot, self.call, self.call.holds)

    def _get_sorted_members(self, member_ids: set[int]) -> list[Member]:
        return sorted((self.snapshot.members[member_id] for member_id in member_ids), key=lambda member: member.name)


def describe_arguments(values: dict[str, Any], schema: dict[str, Any] | None) -> list[DisplayedArgument]:
    """Pair each of `values` with its title and description from `schema`."""
    fields = (schema or {}).get("properties", {})
    return [
        DisplayedArgument(name, field.get("title") or name, field.get("description", ""), _format_value(value))
        for name, value in values.items()
        for field in [fields[name] if isinstance(fields.get(name), dict) else {}]
    ]


def _format_value(value: Any) -> str:
    """Return a non-blank string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) and value.strip() else json.dumps(value, indent=2, ensure_ascii=False)
