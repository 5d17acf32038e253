"""Creates deliveries from new audit events, processing each event exactly once."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.urls import reverse
from django.utils import timezone

from accounts.models import AuditEvent
from calls.models import Call, CallState
from catalog.codes import CodeMatcher
from notifications.backends import CHANNEL_BACKENDS
from notifications.call_text import format_summary, get_masked_arguments
from notifications.escalation import report_absent_reviewers
from notifications.models import Channel, Delivery, Preference, SlackMessage
from notifications.routing import NOTIFIED_ACTIONS, Notice, build_link, build_notice, matches_filters
from policies.sensitive_data import mask_text
from policies.snapshot import PolicySnapshot, get_snapshot
from runs.models import Run

BATCH_SIZE = 500
BATCHING_DELAY = timedelta(seconds=10)  # notices within this interval are combined into one message
DIGEST_DELAY = timedelta(hours=1)
AWAITED_CHANGING_ACTIONS = ("call.held", "call.approval_added", "call.reminder")


def create_deliveries() -> bool:
    """Process all new audit events, including those that processing writes, and return whether there were any."""
    has_events = False
    while _process_event_batch():
        has_events = True
    return has_events


def build_webhook_body(org: str, action: str, timestamp: str, **data: Any) -> str:
    return json.dumps({"type": action, "timestamp": timestamp, "data": {"org": org, **data}})


def build_slack_delivery(message: SlackMessage, action: str) -> Delivery:
    """Return an unsaved delivery that posts or updates `message`. Its content is rendered when it is sent."""
    channel = message.channel
    link = build_link(get_snapshot(channel.org_id), reverse("call", args=[message.call_id]))
    return Delivery(
        org_id=channel.org_id,
        channel=channel,
        slack_message=message,
        action=action,
        body="",
        link=link,
        due_at=timezone.now(),
    )


def refresh_slack_messages(messages: QuerySet[SlackMessage]) -> None:
    """Update those of `messages` whose call is held, after a setting has changed their buttons or values."""
    held = messages.filter(call__state=CallState.HELD).select_related("channel")
    Delivery.objects.bulk_create((build_slack_delivery(message, "call.held") for message in held), BATCH_SIZE)


def _process_event_batch() -> int:
    unprocessed = AuditEvent.objects.filter(is_notified=False).order_by("id")
    if not unprocessed.exists():  # checked first, because on SQLite a transaction blocks every writer
        return 0
    with transaction.atomic():
        events = list(unprocessed.select_for_update(skip_locked=True).defer("data")[:BATCH_SIZE])
        by_org = defaultdict(list)
        for event in events:
            by_org[event.org_id].append(event)
        for org_id, org_events in by_org.items():
            channels = list(Channel.objects.filter(org_id=org_id, active=True).defer("url", "secret"))
            preferences = Preference.objects.filter(member__org=org_id)
            if channels or settings.MAIL_IS_SET or preferences.filter(medium=Preference.Medium.SLACK).exists():
                builder = DeliveryBuilder(get_snapshot(org_id), org_events, channels)
                Delivery.objects.bulk_create(builder.build_deliveries(), batch_size=BATCH_SIZE)
                _check_absences(builder.snapshot, org_events)
        AuditEvent.objects.filter(pk__in=[event.pk for event in events]).update(is_notified=True)
    return len(events)


def _check_absences(snapshot: PolicySnapshot, events: Sequence[AuditEvent]) -> None:
    calls = Call.objects.filter(org=snapshot.org)
    if any(event.action == "member.away_changed" or event.subject_type == "role" for event in events):
        report_absent_reviewers(snapshot, calls)
    elif call_ids := [event.subject_id for event in events if event.action in AWAITED_CHANGING_ACTIONS]:
        report_absent_reviewers(snapshot, calls.filter(pk__in=call_ids))


class DeliveryBuilder:
    """Builds the deliveries of one organization's events, loading each kind of related row in one query."""

    def __init__(self, snapshot: PolicySnapshot, events: Sequence[AuditEvent], channels: Sequence[Channel]) -> None:
        self.snapshot, self.events, self.channels = snapshot, events, channels
        self.call_ids = {event.subject_id for event in events if event.subject_type == "call"}

    @cached_property
    def calls_by_id(self) -> dict[str, Call]:
        calls = Call.objects.filter(pk__in=self.call_ids).select_related("member")
        unused_fields = ["result", "encrypted_arguments"]
        if not any(channel.show_arguments for channel in self.channels):
            unused_fields.append("arguments_text")
        return {str(call.pk): call for call in calls.defer(*unused_fields)}

    @cached_property
    def preferences_by_member_id(self) -> dict[int, Preference]:
        return {row.member_id: row for row in Preference.objects.filter(member__org=self.snapshot.org)}

    def build_deliveries(self) -> Iterator[Delivery]:
        matchers = {channel: CodeMatcher(channel.events) for channel in self.channels}
        for event in self.events:
            call = self.calls_by_id.get(event.subject_id) if event.subject_type == "call" else None
            notice = build_notice(self.snapshot, event, call) if event.action in NOTIFIED_ACTIONS else None
            for channel, matcher in matchers.items():
                is_subscribed = event.action in matcher and matches_filters(channel, call)
                if is_subscribed or (notice and notice.channel_name == channel.name):
                    yield from self._build_channel_deliveries(channel, event, call, notice)
            if notice:
                yield from self._build_member_deliveries(event, call, notice)
            if event.action == "run.ended":
                yield from self._build_output_deliveries(event)
        if slack_channels := [channel for channel in self.channels if channel.kind == "slack"]:
            last_actions = {event.subject_id: event.action for event in self.events if event.subject_type == "call"}
            messages = SlackMessage.objects.filter(call__in=[*map(UUID, self.call_ids)], channel__in=slack_channels)
            for message in messages.select_related("channel").order_by("id"):
                yield build_slack_delivery(message, last_actions[str(message.call_id)])

    def _build_channel_deliveries(
        self, channel: Channel, event: AuditEvent, call: Call | None, notice: Notice | None
    ) -> Iterator[Delivery]:
        backend = CHANNEL_BACKENDS[channel.kind]
        if backend.sends_raw_events:
            data: dict[str, Any] = {}
            if call and channel.show_arguments:
                data["summary"] = format_summary(self.snapshot, call, show_arguments=True)
                data["arguments"] = get_masked_arguments(self.snapshot, call)
            yield self._build_webhook_delivery(event, channel, event.action, **data)
        elif notice:
            if channel.kind == "slack" and notice.held_call_id:
                SlackMessage.objects.get_or_create(channel=channel, call_id=notice.held_call_id)
                if event.action == "call.held":
                    return  # an update notifies nobody, so each later notice is also a line of its own
            delay = BATCHING_DELAY if backend.combines_deliveries else timedelta(0)
            yield self._build_notice_delivery(event, call, notice, delay, channel=channel)

    def _build_member_deliveries(self, event: AuditEvent, call: Call | None, notice: Notice) -> Iterator[Delivery]:
        for member in map(self.snapshot.members.get, notice.member_ids):
            if member is None or member.is_service_account or member.is_away:
                continue
            preference = self.preferences_by_member_id.get(member.pk) or Preference()
            if settings.MAIL_IS_SET or preference.medium == Preference.Medium.SLACK:
                is_digest = preference.frequency == Preference.Frequency.DIGEST and event.action != "call.escalated"
                delay = DIGEST_DELAY if is_digest else BATCHING_DELAY
                yield self._build_notice_delivery(event, call, notice, delay, member_id=member.pk)

    def _build_notice_delivery(
        self,
        event: AuditEvent,
        call: Call | None,
        notice: Notice,
        delay: timedelta,
        *,
        channel: Channel | None = None,
        member_id: int | None = None,
    ) -> Delivery:
        show_arguments = channel is not None and channel.show_arguments
        summary = format_summary(self.snapshot, call, show_arguments=show_arguments) if call else ""
        return Delivery(
            org=self.snapshot.org,
            channel=channel,
            member_id=member_id,
            action=event.action,
            body=f"{notice.line} {summary}".strip(),
            link=notice.link,
            held_call_id=notice.held_call_id,
            due_at=timezone.now() + delay,
        )

    def _build_webhook_delivery(self, event: AuditEvent, channel: Channel, action: str, **extra_data: Any) -> Delivery:
        org, has_page = self.snapshot.org, event.subject_type in ("call", "run", "finding")
        link = build_link(self.snapshot, reverse(event.subject_type, args=[event.subject_id])) if has_page else ""
        body = build_webhook_body(
            org.slug,
            action,
            event.at.isoformat(),
            actor=event.actor or None,
            subject={"type": event.subject_type, "id": event.subject_id, "name": event.subject},
            url=link or None,
            **extra_data,
        )
        return Delivery(org=org, channel=channel, action=action, body=body, link=link, due_at=timezone.now())

    def _build_output_deliveries(self, event: AuditEvent) -> Iterator[Delivery]:
        """Yield a delivery of the run's output to the channel in `Run.channel`, if any."""
        runs = Run.objects.filter(pk=event.subject_id, dry=False).exclude(channel="")
        run = runs.only("standing_agent", "status", "output", "channel").first()
        if run is None:
            return
        output = mask_text(run.output)
        for channel in (channel for channel in self.channels if channel.name == run.channel):
            if CHANNEL_BACKENDS[channel.kind].sends_raw_events:
                yield self._build_webhook_delivery(event, channel, "run.output", status=run.status, output=output)
            else:
                yield Delivery(
                    org=self.snapshot.org,
                    channel=channel,
                    action="run.output",
                    body=f"A run of {run.standing_agent} ended: {run.get_status_display()}.\n{output}",
                    link=build_link(self.snapshot, run.get_absolute_url()),
                    due_at=timezone.now(),
                )
