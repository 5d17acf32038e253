"""Webhooks that are signed according to the Standard Webhooks specification."""

import asyncio
import base64
import secrets
from collections.abc import Sequence

from django.utils import timezone
from standardwebhooks import Webhook

from core.event_loop import run_coroutine
from core.exceptions import UserFacingError
from notifications.backends.base import (
    ChannelBackend,
    ChannelGoneError,
    RateLimitedError,
    create_channel_client,
    post_with_client,
)
from notifications.models import Channel, Delivery

MAX_CONCURRENT_REQUESTS = 16


class WebhookBackend(ChannelBackend):
    label = "Signed webhook"
    default_events = ("*",)
    sends_raw_events = True
    combines_deliveries = False
    messages_per_round = 4 * MAX_CONCURRENT_REQUESTS

    def generate_secret(self) -> str:
        return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"

    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        if error := self.send_messages([deliveries])[0]:
            raise error

    def send_messages(self, messages: Sequence[Sequence[Delivery]]) -> list[UserFacingError | None]:
        deliveries = [delivery for [delivery] in messages]
        assert deliveries[0].channel is not None
        return run_coroutine(_post_concurrently(deliveries[0].channel, deliveries))


async def _post_concurrently(channel: Channel, deliveries: Sequence[Delivery]) -> list[UserFacingError | None]:
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
    channel_error: UserFacingError | None = None  # once set, it applies to the deliveries that have not been sent

    async def post_delivery(delivery: Delivery) -> UserFacingError | None:
        nonlocal channel_error
        async with semaphore:
            if channel_error:
                return channel_error
            try:
                await post_with_client(
                    client, channel, content=delivery.body, headers=_build_headers(channel, delivery)
                )
            except UserFacingError as error:
                if isinstance(error, RateLimitedError | ChannelGoneError):
                    channel_error = error
                return error
        return None

    async with create_channel_client(channel) as client:
        return await asyncio.gather(*map(post_delivery, deliveries))


def _build_headers(channel: Channel, delivery: Delivery) -> dict[str, str]:
    message_id, now = f"msg_{delivery.pk.hex}", timezone.now()
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(channel.secret).sign(message_id, now, delivery.body),
    }
