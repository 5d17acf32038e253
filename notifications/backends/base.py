"""The interface of a notification backend, and the HTTP request that channel backends share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from http import HTTPStatus
from typing import Any

import httpx2
from django.utils import timezone
from django.utils.http import parse_http_date_safe

from catalog.clients.connections import describe_error
from core.exceptions import UserFacingError
from core.http_client import create_http_client
from notifications.models import Channel, Delivery

TIMEOUT_SECONDS = 15
DEFAULT_RETRY_AFTER_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 3600
MAX_DRAINED_BYTES = 64 * 1024


class RateLimitedError(UserFacingError):
    """The receiver answered HTTP 429. `delay` is its `Retry-After` header, which is in seconds or a date."""

    code = "channel_rate_limited"

    def __init__(self, receiver: str, retry_after: str) -> None:
        seconds: float = DEFAULT_RETRY_AFTER_SECONDS
        if retry_after.isdecimal():
            seconds = float(retry_after)
        elif timestamp := parse_http_date_safe(retry_after):
            seconds = timestamp - timezone.now().timestamp()
        self.delay = timedelta(seconds=min(max(seconds, 1), MAX_RETRY_AFTER_SECONDS))
        super().__init__(f"{receiver} answered HTTP 429, so sending pauses for {self.delay.total_seconds():.0f} s.")


class ChannelGoneError(UserFacingError):
    """The channel's destination no longer exists, so a retry cannot succeed."""

    code = "channel_gone"


class Backend(ABC):
    # If True, the backend can subscribe to any audit action, and `Delivery.body` is JSON instead of a line of text.
    sends_raw_events = False
    combines_deliveries = True  # the queued deliveries of one recipient form one message
    messages_per_round = 1  # how many messages `send_messages` receives at a time
    min_interval = timedelta(0)  # between two messages to one member

    @abstractmethod
    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        """Send `deliveries`, which have one recipient, as one message. Raise `UserFacingError` to have it retried."""

    def send_messages(self, messages: Sequence[Sequence[Delivery]]) -> list[UserFacingError | None]:
        """Return the error of each of `messages`, or None for one that was delivered."""
        [message] = messages
        try:
            self.send_message(message)
        except UserFacingError as error:
            return [error]
        return [None]


class ChannelBackend(Backend):
    label: str
    default_events: Sequence[str]

    def generate_secret(self) -> str | None:
        """Return the `Channel.secret` of a new channel."""
        return None


def create_channel_client(channel: Channel) -> httpx2.AsyncClient:
    return create_http_client(opened=channel.url if channel.host_approved else None, timeout=TIMEOUT_SECONDS)


async def post_to_channel(channel: Channel, **request_options: Any) -> None:
    async with create_channel_client(channel) as client:
        await post_with_client(client, channel, **request_options)


async def post_with_client(client: httpx2.AsyncClient, channel: Channel, **request_options: Any) -> None:
    """POST to `channel.url`, and raise `UserFacingError` unless the response status is 2xx."""
    response = None
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), client.stream("POST", channel.url, **request_options) as response:
            async for _ in response.aiter_raw():  # a connection is reused only after its body has been read
                if response.num_bytes_downloaded > MAX_DRAINED_BYTES:
                    break
    except (httpx2.HTTPError, TimeoutError) as error:
        if response is None:  # otherwise the status has arrived, and it decides
            message = f"{channel.host} cannot be reached: {describe_error(error)}"
            raise UserFacingError(message, code="channel_unreachable") from error
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        raise RateLimitedError(channel.host, response.headers.get("Retry-After", ""))
    if response.status_code == HTTPStatus.GONE:
        raise ChannelGoneError(f"{channel.host} answered HTTP 410 Gone.")
    if not response.is_success:
        raise UserFacingError(f"{channel.host} answered HTTP {response.status_code}.", code="channel_rejected_message")
