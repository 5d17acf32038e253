"""Notification backends. To add a channel kind, subclass `ChannelBackend` in a module here and list it below."""

from notifications.backends.base import Backend, ChannelBackend
from notifications.backends.chat import ChatBackend
from notifications.backends.mail import MailBackend
from notifications.backends.slack import SlackChannelBackend, SlackDirectMessageBackend
from notifications.backends.teams import TeamsBackend
from notifications.backends.webhook import WebhookBackend
from notifications.models import Delivery, Preference, SlackAccount

# The keys are stored in `Channel.kind`, whose `max_length` limits them.
CHANNEL_BACKENDS: dict[str, ChannelBackend] = {
    "chat": ChatBackend(),
    "slack": SlackChannelBackend(),
    "teams": TeamsBackend(),
    "webhook": WebhookBackend(),
}


def select_backend(delivery: Delivery) -> Backend:
    """Return the backend of the delivery's channel, or the one that its member prefers."""
    if delivery.channel:
        return CHANNEL_BACKENDS[delivery.channel.kind]
    preferences = Preference.objects.filter(member=delivery.member_id, medium=Preference.Medium.SLACK)
    account = SlackAccount.objects.filter(member__in=preferences.values("member")).select_related("app").first()
    return SlackDirectMessageBackend(account) if account else MailBackend()
