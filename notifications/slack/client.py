"""Requests to Slack's Web API. Their only destination is `settings.SLACK_API_URL`, which the host's operator sets."""

from http import HTTPStatus
from http.client import HTTPException
from typing import Any

from django.conf import settings
from django.db import connection
from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError, SlackClientError
from slack_sdk.web import SlackResponse

from core.exceptions import UserFacingError
from notifications.backends.base import TIMEOUT_SECONDS, ChannelGoneError, RateLimitedError
from notifications.models import SlackApp

GONE_CODES = ("channel_not_found", "is_archived")
HINTS = {
    "channel_not_found": "Check the channel's ID, and invite the app if the channel is private.",
    "not_in_channel": "Invite the app to the channel.",
    "invalid_auth": "Check the token.",
    "missing_scope": "Create the app from the manifest, and give an app-level token the scope connections:write.",
    "users_not_found": "Your Slack profile needs the email address that you sign in with here.",
}


class SlackError(UserFacingError):
    code = "slack_request_failed"

    def __init__(self, message: str, slack_code: str = "") -> None:
        super().__init__(message)
        self.slack_code = slack_code


def get_app(org_id: int) -> SlackApp:
    if app := SlackApp.objects.filter(org_id=org_id).first():
        return app
    raise UserFacingError(
        "The Slack app is not connected. An admin connects it under Settings › Notifications.",
        code="slack_not_connected",
    )


def create_web_client(token: str) -> WebClient:
    # No retry handlers: a retry after a lost response would post a message twice.
    return WebClient(token, base_url=settings.SLACK_API_URL, timeout=TIMEOUT_SECONDS, retry_handlers=[])


def call_api(token: str, method: str, **arguments: Any) -> SlackResponse:
    """Call the Web API `method`, and raise a subclass of `UserFacingError` if it fails."""
    if not connection.in_atomic_block:
        connection.close()  # threads that wait for Slack must not exhaust the database connection pool
    # Slack accepts a JSON body only for methods that write.
    body: dict[str, Any] = {"json" if method.startswith("chat.") else "params": arguments}
    try:
        return create_web_client(token).api_call(method, **body)
    except SlackApiError as error:
        raise _convert_error(method, error.response) from error
    except (SlackClientError, OSError, HTTPException) as error:
        raise SlackError(f"Slack cannot be reached: {error}") from error


def _convert_error(method: str, response: Any) -> UserFacingError:
    status = getattr(response, "status_code", None)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        headers = {name.lower(): value for name, value in response.headers.items()}
        return RateLimitedError("Slack", headers.get("retry-after", ""))
    slack_code = str(response.get("error"))[:100] if status == HTTPStatus.OK else f"HTTP {status}"
    message = f"Slack answered {method} with {slack_code}. {HINTS.get(slack_code, '')}".strip()
    # An update can address a channel that has since been replaced, so only a new message disables the channel.
    if method == "chat.postMessage" and (slack_code in GONE_CODES or status == HTTPStatus.GONE):
        return ChannelGoneError(message)
    return SlackError(message, slack_code)
