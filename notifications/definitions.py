"""The settings of channels and escalation, validated alike for the pages, the REST API and the organization file."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from catalog.codes import CodeMatcher
from catalog.definitions import CodePattern
from core.durations import Duration
from core.exceptions import UserFacingError
from core.http_client import parse_origin
from core.validation import Label, Name, StrictModel
from notifications.backends import CHANNEL_BACKENDS
from notifications.routing import NOTIFIED_ACTIONS

MAX_LIST_LENGTH = 100


class ChannelSettings(StrictModel):
    """The fields of a channel that can be edited after it is added."""

    events: Annotated[list[str], Field(max_length=MAX_LIST_LENGTH)] = []
    tool_codes: Annotated[list[CodePattern], Field(max_length=MAX_LIST_LENGTH)] = []
    agents: Annotated[list[CodePattern], Field(max_length=MAX_LIST_LENGTH)] = []
    rules: Annotated[list[Label], Field(max_length=MAX_LIST_LENGTH)] = []
    show_arguments: bool = False
    active: bool = True

    def to_field_values(self, kind: str) -> dict[str, Any]:
        return self.model_dump(include=set(ChannelSettings.model_fields)) | {
            "events": _validate_events(kind, self.events)
        }


class EscalationDefinition(StrictModel):
    after: Duration
    role: Name | None = None
    channel: Name | None = None

    @model_validator(mode="after")
    def _require_recipient(self) -> Self:
        if not (self.role or self.channel):
            raise ValueError("give a role, a channel or both")
        return self

    def to_field_values(self) -> dict[str, Any]:
        return {"after": self.after, "role": self.role or "", "channel": self.channel or ""}


def build_destination_values(kind: str, url: str, slack_channel: str) -> dict[str, Any]:
    """Return the `Channel` field values that say where a channel of `kind` sends."""
    url, slack_channel = url.strip(), slack_channel.strip()
    if kind == "slack":
        if url or not re.fullmatch(r"[CG][A-Z0-9]{2,30}|#[\w.-]{1,80}", slack_channel):
            raise UserFacingError(
                f"A slack channel takes no url, and a slack_channel such as C0123ABCD or #finance. "
                f"Its slack_channel is {slack_channel[:100]!r}.",
                code="invalid_slack_channel",
            )
        return {"kind": kind, "url": "", "host": slack_channel, "slack_channel": slack_channel}
    if slack_channel:
        raise UserFacingError(f"A {kind} channel takes a url, not a slack_channel.", code="invalid_slack_channel")
    try:
        host, port = parse_origin(url)
    except UserFacingError as error:  # the original message quotes the URL, which is a credential
        raise UserFacingError(str(error).replace(repr(url), "The url"), code=error.code) from None
    host = (host if port in (80, 443) else f"{host}:{port}")[:300]
    return {"kind": kind, "url": url, "host": host, "slack_channel": ""}


def _validate_events(kind: str, events: Sequence[str]) -> list[str]:
    patterns = list(dict.fromkeys(event.strip().lower() for event in events if event.strip()))
    for event in patterns:
        if not re.fullmatch(r"[a-z_.*]{1,64}", event):
            raise UserFacingError(
                f"{event!r} is not an event. Use the audit log's actions, such as call.held or call.*.",
                code="invalid_event_pattern",
            )
        has_notice = any(action in CodeMatcher([event]) for action in NOTIFIED_ACTIONS)
        if not CHANNEL_BACKENDS[kind].sends_raw_events and not has_notice:
            raise UserFacingError(
                f"A {kind} channel has no message for {event}. It can announce {', '.join(NOTIFIED_ACTIONS)}.",
                code="unsupported_channel_event",
            )
    return patterns
