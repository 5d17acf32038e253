"""The `channels` and `escalation` sections of an organization's file."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from accounts.models import Organization
from core.documents import Document
from core.durations import format_duration
from core.exceptions import UserFacingError
from core.validation import Lowercased, Name, Text
from notifications.actions import check_escalation, get_channel_settings
from notifications.backends import CHANNEL_BACKENDS
from notifications.definitions import ChannelSettings, EscalationDefinition, build_destination_values
from notifications.models import Channel, Escalation, SlackApp, SlackMessage
from notifications.outbox import refresh_slack_messages
from notifications.routing import list_unmatched_filters
from policies.snapshot import get_snapshot
from provisioning.importers.sources import FileSource
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet

WEBHOOK_SECRET = re.compile(r"whsec_(?:[A-Za-z0-9+/]{4}){8,}(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")


class ChannelEntry(ChannelSettings):
    name: Name
    kind: Annotated[Literal[*CHANNEL_BACKENDS], Lowercased]  # type: ignore[valid-type]
    url: Annotated[Text, Field(max_length=2000)] | None = None  # None keeps the stored URL
    secret: Annotated[Text, Field(max_length=200)] | None = None  # None keeps the stored secret
    slack_channel: Text = ""


def save_channels(
    changes: ChangeSet, document: Document, entries: list[ChannelEntry], file_source: FileSource, *, is_operator: bool
) -> None:
    existing, declared = {row.name: row for row in Channel.objects.filter(org=changes.org)}, {}
    for index, entry in enumerate(entries):
        with document.locate_errors("channels", index):
            if values := _build_channel_values(entry, existing.get(entry.name), file_source, is_operator):
                declared[entry.name] = values
            else:
                changes.notes.append(f"The channel {entry.name} is not added, because the file lacks its url.")
    saved = changes.sync_rows(
        Channel.objects.all(),
        lambda row: row.name,
        declared,
        ORGANIZATION_FILE_SOURCE,
        editable=list(ChannelSettings.model_fields),
    )
    changed_names = {change.name for change in changes.changes if change.kind == "channel"}
    for channel in (saved[name] for name in saved if name in changed_names):
        messages = SlackMessage.objects.filter(channel=channel)
        if channel.name in existing and existing[channel.name].slack_channel != channel.slack_channel:
            messages.delete()  # they are in the previous Slack channel, to which the new settings do not apply
        refresh_slack_messages(messages)
        if unmatched := list_unmatched_filters(get_snapshot(changes.org.pk), channel):
            changes.notes.append(f"These filters of the channel {channel} match nothing: {', '.join(unmatched)}.")
        if channel.kind == "slack" and not SlackApp.objects.filter(org=changes.org).exists():
            changes.notes.append(f"The channel {channel} gets nothing until an admin connects the Slack app.")


def save_escalation(changes: ChangeSet, document: Document, definition: EscalationDefinition | None) -> None:
    if definition:
        with document.locate_errors("escalation"):
            check_escalation(changes.org, definition)
    declared = {changes.org.pk: definition.to_field_values()} if definition else {}
    changes.sync_rows(Escalation.objects.all(), lambda row: row.org_id, declared, ORGANIZATION_FILE_SOURCE)


def serialize_notifications(org: Organization) -> dict[str, Any]:
    escalation = Escalation.objects.filter(org=org, active=True).first()
    channels = Channel.objects.filter(org=org).order_by("name")
    escalation_channel = escalation.channel if escalation else ""
    return {
        "channels": [
            _serialize_channel(row)
            for row in channels
            if row.active or row.overridden or not row.source or row.name == escalation_channel
        ],
        "escalation": escalation
        and {"after": format_duration(escalation.after)}
        | {name: value for name in ("role", "channel") if (value := getattr(escalation, name))},
    }


def _serialize_channel(channel: Channel) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": channel.name, "kind": channel.kind}
    entry |= {"slack_channel": channel.slack_channel} if channel.kind == "slack" else {"url": None}
    entry |= {"secret": None} if channel.secret else {}
    settings = ChannelSettings(**get_channel_settings(channel))
    return entry | {"events": channel.events} | settings.model_dump(exclude_defaults=True)


def _build_channel_values(
    entry: ChannelEntry, existing: Channel | None, file_source: FileSource, is_operator: bool
) -> dict[str, Any] | None:
    """Return None if neither `entry` nor `existing` has the URL."""
    if existing and existing.kind != entry.kind:
        raise UserFacingError(
            f"{entry.name} has the kind {existing.kind}, which cannot change. Use another name",
            code="channel_kind_changed",
        )
    stored_url = existing.url if existing else ""
    url = stored_url if entry.url is None else file_source.expand_variables(entry.url).strip()
    if entry.kind != "slack" and entry.url is None and not url and "url" in entry.model_fields_set:
        return None
    values = build_destination_values(entry.kind, url, file_source.expand_variables(entry.slack_channel))
    if "events" not in entry.model_fields_set:
        entry = entry.model_copy(update={"events": list(CHANNEL_BACKENDS[entry.kind].default_events)})
    # The operator approves only an address that the file itself gives.
    is_approved = (is_operator and entry.url is not None) or bool(
        existing and existing.host_approved and url == stored_url
    )
    secret = _resolve_secret(entry, existing, file_source)
    return (
        values
        | entry.to_field_values(entry.kind)
        | {"name": entry.name, "host_approved": is_approved, "secret": secret}
    )


def _resolve_secret(entry: ChannelEntry, existing: Channel | None, file_source: FileSource) -> str | None:
    if entry.kind != "webhook":
        if entry.secret:
            raise UserFacingError(f"a {entry.kind} channel has no secret", code="invalid_channel_secret")
        return None
    secret: str = file_source.expand_variables(entry.secret) if entry.secret else existing.secret if existing else ""
    if not WEBHOOK_SECRET.fullmatch(secret):
        raise UserFacingError(
            "a webhook needs a secret, which is whsec_ followed by at least 24 random bytes in base64",
            code="invalid_channel_secret",
        )
    return secret
