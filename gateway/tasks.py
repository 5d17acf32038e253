"""The periodic job that deletes unused OAuth clients and expired codes and tokens."""

from django.core.cache import cache
from oauth2_provider.models import clear_expired

from gateway.oauth.clients import remove_unused_clients

CLEANUP_INTERVAL_SECONDS = 3600


def remove_expired_oauth_records() -> None:
    if cache.add("gateway:swept", True, CLEANUP_INTERVAL_SECONDS):
        clear_expired()
        remove_unused_clients()
