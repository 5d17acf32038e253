"""An admin's changes to channels, deliveries and escalation, and a member's changes to their preferences."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization, Role
from core.durations import format_duration
from core.exceptions import ConflictError, UserFacingError
from core.organization_urls import build_organization_url
from core.validation import convert_validation_errors, suggest_closest_match, validate_name
from notifications.backends import CHANNEL_BACKENDS
from notifications.definitions import ChannelSettings, EscalationDefinition, build_destination_values
from notifications.models import Channel, Delivery, Escalation, Preference, SlackAccount, SlackMessage
from notifications.outbox import build_webhook_body, refresh_slack_messages
from notifications.slack.client import get_app

MAX_ABSENCE = timedelta(days=366)


def create_channel(
    name: str, kind: str, url: str, events: Sequence[str], *, by: Member, slack_channel: str = "", **settings: Any
) -> Channel:
    """`settings` are the other fields of `ChannelSettings`."""
    name, backend = validate_name(name, "a channel"), CHANNEL_BACKENDS[kind]
    values = build_destination_values(kind, url, slack_channel)
    with convert_validation_errors():
        values |= ChannelSettings(events=list(events or backend.default_events), **settings).to_field_values(kind)
    values |= {"host_approved": by.is_host_operator, "secret": backend.generate_secret()}
    if kind == "slack":
        get_app(by.org_id)
    with by.org.change_atomically():  # the new revision refreshes the findings of standing agents
        channel, created = Channel.objects.get_or_create(org=by.org, name=name, defaults=values)
        if not created:
            raise ConflictError(f"There is a channel named {name} already.", code="channel_name_taken")
        record_event("channel.added", subject=channel, by=by, host=channel.host, **get_channel_settings(channel))
    return channel


def get_channel_settings(channel: Channel) -> dict[str, Any]:
    return {name: getattr(channel, name) for name in ChannelSettings.model_fields}


def update_channel(channel: Channel, *, by: Member, **settings: Any) -> None:
    """`settings` are the fields of `ChannelSettings` to change."""
    with convert_validation_errors():
        values = ChannelSettings(**get_channel_settings(channel) | settings).to_field_values(channel.kind)
    if values["active"]:
        values["disabled_reason"] = ""
    with by.org.change_atomically():
        if update_and_record("channel.changed", channel, by=by, **values):
            refresh_slack_messages(SlackMessage.objects.filter(channel=channel))


def delete_channel(channel: Channel, *, by: Member) -> None:
    with by.org.change_atomically():
        if channel.source and (channel.active or channel.overridden):
            raise ConflictError(
                f"The organization's file declares {channel}. Remove it there first, or switch it off here.",
                code="managed_by_file",
            )
        if Escalation.objects.filter(org=by.org, active=True, channel=channel.name).exists():
            raise ConflictError(f"Escalations go to {channel}. Change the escalation first.", code="channel_in_use")
        record_event("channel.removed", subject=channel, by=by, host=channel.host)
        channel.delete()


def send_test_message(channel: Channel, *, by: Member) -> Delivery:
    now = timezone.now()
    if CHANNEL_BACKENDS[channel.kind].sends_raw_events:
        body = build_webhook_body(by.org.slug, "channel.test", now.isoformat(), actor=by.name)
    else:
        body = f"{by} is testing this channel."
    return Delivery.objects.create(
        org=by.org,
        channel=channel,
        action="channel.test",
        body=body,
        link=build_organization_url(by.org.slug, "/"),
        due_at=now,
    )


def resend_delivery(delivery: Delivery, *, by: Member) -> None:
    """Queue `delivery` again under the same id, so that the receiver can deduplicate it."""
    with transaction.atomic():
        unleased = Delivery.objects.filter(pk=delivery.pk, batch=None)
        if not unleased.update(state=Delivery.State.QUEUED, attempts=0, due_at=timezone.now()):
            raise ConflictError("This delivery is being sent right now.", code="delivery_in_progress")
        Preference.objects.filter(member=delivery.member_id).update(paused_until=None)
        record_event("delivery.resent", subject=delivery, by=by)
    delivery.refresh_from_db()


def check_escalation(org: Organization, definition: EscalationDefinition) -> None:
    """Raise `UserFacingError` if `definition` names a channel or a role that does not exist."""
    channel_names = Channel.objects.filter(org=org).exclude(active=False, overridden=False, source="file")
    known_names = {
        "channel": set(channel_names.values_list("name", flat=True)),
        "role": {*Role.CONSOLE, *Role.objects.filter(org=org, active=True).values_list("name", flat=True)},
    }
    for field, names in known_names.items():
        if (name := getattr(definition, field)) and name not in names:
            raise UserFacingError(
                f"There is no {field} {name}.{suggest_closest_match(name, names)}", code=f"{field}_not_found"
            )


def set_escalation(definition: EscalationDefinition, *, by: Member) -> None:
    with transaction.atomic():
        by.org.lock_row()
        check_escalation(by.org, definition)
        values = definition.to_field_values()
        escalation, created = Escalation.objects.get_or_create(org=by.org, defaults=values)
        if created:
            data = values | {"after": format_duration(definition.after)}
            record_event("escalation.added", subject=escalation, by=by, **data)
        else:
            update_and_record("escalation.changed", escalation, by=by, active=True, **values)


def disable_escalation(*, by: Member) -> None:
    with transaction.atomic():
        for escalation in Escalation.objects.filter(org=by.org):
            update_and_record("escalation.removed", escalation, by=by, active=False)


def get_preferences(member: Member) -> dict[str, Any]:
    preference = Preference.objects.filter(member=member).first() or Preference()
    away_until = member.away_until if member.is_away else None
    return {"medium": str(preference.medium), "frequency": str(preference.frequency), "away_until": away_until}


def update_preferences(*, medium: str, frequency: str, away_until: datetime | None, by: Member) -> None:
    now = timezone.now()
    if away_until and not now < away_until <= now + MAX_ABSENCE:
        raise UserFacingError(
            f"away_until is {away_until:%Y-%m-%d %H:%M %Z}. It should be in the future, and within a year.",
            code="invalid_away_until",
        )
    if medium == Preference.Medium.SLACK and not SlackAccount.objects.filter(member=by).exists():
        raise UserFacingError("Link your Slack account before you choose Slack.", code="slack_account_not_linked")
    with transaction.atomic():
        if away_until != (by.away_until if by.is_away else None):
            with by.org.change_atomically(check_loosening=False):  # the snapshot caches members
                # Not `update_and_record`, which would mark the membership as overriding its file.
                by.away_until = away_until
                by.save(update_fields=["away_until"])
                record_event("member.away_changed", subject=by, by=by, away_until=away_until)
        preference, _ = Preference.objects.get_or_create(member=by)
        if update_and_record("preference.changed", preference, by=by, medium=medium, frequency=frequency):
            Delivery.objects.filter(org=by.org, member=by, due_at__gt=now).update(due_at=now)
