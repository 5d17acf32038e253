"""Messages that are sent by the organization's Slack app."""

import json
from collections.abc import Sequence

from core.crypto import compute_keyed_digest
from notifications.backends.base import Backend, ChannelBackend
from notifications.backends.chat import CHAT_DEFAULT_EVENTS, format_chat_message
from notifications.models import Delivery, SlackAccount, SlackApp, SlackMessage
from notifications.slack import client
from notifications.slack.messages import build_call_message
from policies.snapshot import get_snapshot


class SlackChannelBackend(ChannelBackend):
    label = "Slack (through the Slack app)"
    default_events = CHAT_DEFAULT_EVENTS
    combines_deliveries = False

    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        [delivery] = deliveries
        assert delivery.channel is not None
        app = client.get_app(delivery.org_id)
        if delivery.slack_message_id:
            _sync_call_message(app, delivery.slack_message_id)
        else:
            content = format_chat_message(deliveries)
            client.call_api(app.bot_token, "chat.postMessage", channel=delivery.channel.slack_channel, **content)


class SlackDirectMessageBackend(Backend):
    def __init__(self, account: SlackAccount) -> None:
        self.account = account

    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        content = format_chat_message(deliveries)
        client.call_api(self.account.app.bot_token, "chat.postMessage", channel=self.account.slack_user_id, **content)


def _sync_call_message(app: SlackApp, message_id: int) -> None:
    """Post or update a message to show its call's current state, so that the order of deliveries does not matter."""
    rows = SlackMessage.objects.filter(pk=message_id)
    message = rows.select_related("channel", "call__member", "call__org").first()
    if message is None or not (message.timestamp or message.call.state == "held"):
        return
    content = build_call_message(get_snapshot(app.org_id), app, message.channel, message.call)
    digest = compute_keyed_digest("slack message", json.dumps(content))
    if not message.timestamp:
        options = {"channel": message.channel.slack_channel, "unfurl_links": False, "unfurl_media": False}
        response = client.call_api(app.bot_token, "chat.postMessage", **options, **content)
        rows.update(conversation_id=response["channel"], timestamp=response["ts"], content_digest=digest)
    elif digest != message.content_digest:
        try:
            client.call_api(
                app.bot_token, "chat.update", channel=message.conversation_id, ts=message.timestamp, **content
            )
        except client.SlackError as error:
            if error.slack_code != "message_not_found":  # someone deleted the message in Slack
                raise
        rows.update(content_digest=digest)
