"""Sends due deliveries. A delivery is marked after it is sent, so a crash can repeat it but cannot lose it."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from uuid import UUID, uuid4

from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from accounts.audit import record_event, update_and_record
from calls.models import Call, CallState
from core.exceptions import UserFacingError
from core.fields import sanitize_text
from core.leases import acquire_lease, match_active_lease, release_lease, renew_in_background, renew_lease
from core.task_queue import enqueue_task
from notifications.backends import CHANNEL_BACKENDS, select_backend
from notifications.backends.base import Backend, ChannelGoneError, RateLimitedError
from notifications.models import Channel, Delivery, Preference

QUEUED_BATCH_LEASE = timedelta(minutes=2)  # nothing renews the lease while the batch waits in the queue
MAX_BATCH_DURATION = timedelta(minutes=1)  # after this, the rest of a batch is queued behind other recipients
MAX_ATTEMPTS = 10
MAX_BATCH_SIZE = 1000
MAX_RECIPIENTS_PER_TICK = 200


def _enqueue_batch(batch: UUID) -> None:
    enqueue_task("notifications.deliver", batch)


def dispatch_deliveries(start_batch: Callable[[UUID], object] = _enqueue_batch) -> None:
    """Queue one batch for each recipient with due deliveries, so that a slow recipient occupies one thread."""
    now = timezone.now()
    queued = Delivery.objects.filter(due_at__isnull=False)
    due = queued.filter(due_at__lte=now).exclude(match_active_lease())
    recipients = due.values_list("channel", "member", "channel__kind").distinct()
    for channel_id, member_id, kind in recipients[:MAX_RECIPIENTS_PER_TICK]:
        deliveries = queued.filter(channel=channel_id, member=member_id)
        if deliveries.filter(match_active_lease()).exists():
            continue
        paused_until = _get_recipient_row(channel_id, member_id).values_list("paused_until", flat=True).first()
        if paused_until and paused_until > now:
            deliveries.filter(due_at__lt=paused_until).update(due_at=paused_until)
            continue
        # A combined message also includes the deliveries that are not due yet.
        if kind and not CHANNEL_BACKENDS[kind].combines_deliveries:
            deliveries = deliveries.filter(due_at__lte=now)
        delivery_ids, batch = list(deliveries.order_by("id").values_list("pk", flat=True)[:MAX_BATCH_SIZE]), uuid4()
        if acquire_lease(queued.filter(pk__in=delivery_ids), QUEUED_BATCH_LEASE, batch=batch):
            start_batch(batch)


def deliver_batch(batch: UUID | str) -> None:
    """Send the deliveries of `batch`. Those that were leased again under another batch id are skipped."""
    rows = Delivery.objects.filter(batch=batch)
    if not renew_lease(rows):
        return
    _drop_obsolete_deliveries(rows)
    deliveries = list(rows.select_related("org", "channel", "member").order_by("id"))
    if not deliveries:
        return
    backend = select_backend(deliveries[0])
    messages = [deliveries] if backend.combines_deliveries else [[delivery] for delivery in deliveries]
    deadline = timezone.now() + MAX_BATCH_DURATION
    with renew_in_background(rows, f"delivery batch {batch}"):
        round_size = 1  # the first message is sent alone, so that a receiver that is rate limiting gets one request
        while messages and timezone.now() <= deadline and _send_and_record(backend, messages[:round_size], rows):
            messages, round_size = messages[round_size:], backend.messages_per_round
    release_lease(rows, batch=None)
    if len(deliveries) == MAX_BATCH_SIZE:
        dispatch_deliveries()  # a backlog must not wait for the next tick


def _get_recipient_row(channel_id: int | None, member_id: int | None) -> QuerySet[Channel] | QuerySet[Preference]:
    """Return the row that has the recipient's `paused_until`."""
    return Channel.objects.filter(pk=channel_id) if channel_id else Preference.objects.filter(member=member_id)


def _pause_recipient(delivery: Delivery, duration: timedelta) -> None:
    if delivery.member_id:
        Preference.objects.get_or_create(member_id=delivery.member_id)
    _get_recipient_row(delivery.channel_id, delivery.member_id).update(paused_until=timezone.now() + duration)


def _drop_obsolete_deliveries(rows: QuerySet[Delivery]) -> None:
    held_call_ids = Call.objects.filter(pk__in=rows.values("held_call_id"), state=CallState.HELD).values("pk")
    is_decided = Q(held_call_id__isnull=False) & ~Q(held_call_id__in=held_call_ids)
    is_absent = Q(member__active=False) | Q(member__away_until__gt=timezone.now())
    obsolete = rows.filter(is_decided | is_absent | Q(channel__active=False))
    release_lease(obsolete, state=Delivery.State.DROPPED, batch=None, due_at=None)


def _send_and_record(backend: Backend, messages: Sequence[Sequence[Delivery]], rows: QuerySet[Delivery]) -> bool:
    """Send `messages`, and return whether their recipient accepts more."""
    errors, delivered_ids = backend.send_messages(messages), []
    with transaction.atomic():
        for message, error in zip(messages, errors, strict=True):
            delivery_ids = [delivery.pk for delivery in message]
            if error:
                _record_failure(message, error, rows.filter(pk__in=delivery_ids))
            else:
                delivered_ids += delivery_ids
        if delivered_ids and backend.min_interval:
            _pause_recipient(messages[0][0], backend.min_interval)
        delivered = rows.filter(pk__in=delivered_ids)
        release_lease(
            delivered, state=Delivery.State.DELIVERED, attempts=F("attempts") + 1, detail="", batch=None, due_at=None
        )
    gone_error = next((error for error in errors if isinstance(error, ChannelGoneError)), None)
    if gone_error and (channel := messages[0][0].channel):
        _disable_channel(channel, str(gone_error))
    return not any(isinstance(error, RateLimitedError | ChannelGoneError) for error in errors)


def _record_failure(message: Sequence[Delivery], error: UserFacingError, rows: QuerySet[Delivery]) -> None:
    detail = sanitize_text(str(error))
    if isinstance(error, RateLimitedError):  # not counted in `attempts`, so that rate limiting loses no delivery
        _pause_recipient(message[0], error.delay)
        release_lease(rows, detail=detail, batch=None, due_at=timezone.now() + error.delay)
        return
    rows.update(attempts=F("attempts") + 1, detail=detail)
    failed = rows if isinstance(error, ChannelGoneError) else rows.filter(attempts__gte=MAX_ATTEMPTS)
    release_lease(failed, state=Delivery.State.FAILED, batch=None, due_at=None)
    release_lease(rows, batch=None, due_at=_get_retry_time(max(delivery.attempts for delivery in message) + 1))


def _disable_channel(channel: Channel, reason: str) -> None:
    with channel.org.change_atomically():
        current = Channel.objects.filter(pk=channel.pk).first()
        if current and current.active and (current.url, current.slack_channel) == (channel.url, channel.slack_channel):
            update_and_record("channel.changed", current, by=None, active=False, disabled_reason=reason)
            record_event("channel.disabled", subject=current, by=None, reason=reason)


def _get_retry_time(attempt_count: int) -> datetime:
    """Back off from 5 seconds by a factor of four, up to 8 hours. `MAX_ATTEMPTS` attempts span about a day."""
    return timezone.now() + min(timedelta(seconds=5 * 4 ** min(attempt_count - 1, 10)), timedelta(hours=8))
