"""Connecting the Slack app, and linking members' Slack accounts."""

from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.core import signing
from django.db import transaction
from django.urls import reverse

from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.organization_urls import build_organization_url, reverse_unprefixed
from notifications.backends.chat import escape_chat_text
from notifications.models import Delivery, Preference, SlackAccount, SlackApp, SlackMessage
from notifications.outbox import refresh_slack_messages
from notifications.slack.client import call_api, get_app

BOT_SCOPES = ["chat:write", "users:read", "users:read.email"]
LINK_LIFETIME = timedelta(minutes=15)
LINK_SALT = "slack account link"


def build_manifest(org: Organization, transport: str) -> dict[str, Any]:
    """Return the manifest from which Slack creates the app. `transport` is "socket" or "http"."""
    interactivity: dict[str, Any] = {"is_enabled": True}
    if transport == "http":
        interactivity["request_url"] = settings.URL + reverse_unprefixed("slack_interactions", org.slug)
    return {
        "display_information": {"name": "Countersign", "description": "Calls from AI agents that wait for approval"},
        "features": {
            "app_home": {"messages_tab_enabled": True, "messages_tab_read_only_enabled": True},
            "bot_user": {"display_name": "countersign", "always_online": True},
        },
        "oauth_config": {"scopes": {"bot": BOT_SCOPES}},
        "settings": {
            "interactivity": interactivity,
            "socket_mode_enabled": transport == "socket",
            "org_deploy_enabled": False,
            "token_rotation_enabled": False,
        },
    }


def connect_app(*, bot_token: str, app_token: str = "", signing_secret: str = "", by: Member) -> SlackApp:
    """Verify the credentials with Slack and store them. A change of workspace deletes the account links."""
    bot_token, app_token, signing_secret = bot_token.strip(), app_token.strip(), signing_secret.strip()
    if bool(app_token) == bool(signing_secret):
        raise UserFacingError(
            "Give either app_token, for Socket Mode, or signing_secret, for HTTP.", code="invalid_slack_credentials"
        )
    _check_token_format("bot_token", bot_token, "xoxb-")
    if app_token:
        _check_token_format("app_token", app_token, "xapp-")
        call_api(app_token, "apps.connections.open")
    identity = call_api(bot_token, "auth.test")
    values = {
        "team_id": identity["team_id"],
        "team_name": identity["team"][:200],
        "bot_token": bot_token,
        "app_token": app_token or None,
        "signing_secret": signing_secret or None,
        "connection_id": None,
        "lease_expires_at": None,
        "connection_error": "",
    }
    with transaction.atomic():
        by.org.lock_row()
        if SlackApp.objects.filter(org=by.org).exclude(team_id=identity["team_id"]).exists():
            disconnect_app(by=by)
        app, _ = SlackApp.objects.update_or_create(org=by.org, defaults=values)
        record_event("slack.connected", subject=app, by=by, transport=app.transport)
    return app


def set_decisions_allowed(is_allowed: bool, *, by: Member) -> None:
    with transaction.atomic():
        if update_and_record("slack.changed", get_app(by.org_id), by=by, allow_decisions=is_allowed):
            refresh_slack_messages(SlackMessage.objects.filter(channel__org=by.org))


def disconnect_app(*, by: Member) -> None:
    with transaction.atomic():
        app = get_app(by.org_id)
        record_event("slack.disconnected", subject=app, by=by)
        Preference.objects.filter(member__org=by.org).update(medium=Preference.Medium.MAIL)
        Delivery.objects.filter(org=by.org, slack_message__isnull=False).delete()
        SlackMessage.objects.filter(channel__org=by.org).delete()
        app.delete()


def send_link_request(member: Member) -> None:
    """Send a confirmation link to the Slack user who has the email address of `member`.

    The link works only for `member`, signed in. A link that any Slack user could request and any member could confirm
    would let someone pass theirs to a reviewer, and then decide in that reviewer's name.
    """
    app = get_app(member.org_id)
    slack_user_id = call_api(app.bot_token, "users.lookupByEmail", email=member.name)["user"]["id"]
    token = signing.dumps([app.pk, member.pk, slack_user_id], salt=LINK_SALT)
    url = build_organization_url(member.org.slug, f"{reverse('link_slack_account')}?{urlencode({'token': token})}")
    text = f"To link this Slack account to `{escape_chat_text(member.name)}`, open this within 15 minutes: {url}"
    call_api(app.bot_token, "chat.postMessage", channel=slack_user_id, text=text, unfurl_links=False)


def read_link_token(token: str, member: Member) -> tuple[SlackApp, str]:
    """Return the app and the Slack user ID that `token` offers to `member`."""
    app = get_app(member.org_id)
    try:
        app_id, member_id, slack_user_id = signing.loads(token, salt=LINK_SALT, max_age=LINK_LIFETIME)
    except signing.BadSignature as error:
        raise UserFacingError(
            "This link is invalid or older than 15 minutes. Request another.", code="invalid_link_token"
        ) from error
    if (app_id, member_id) != (app.pk, member.pk):
        raise ForbiddenError(f"This link was not requested by {member}. Request your own.", code="invalid_link_token")
    return app, slack_user_id


def link_account(token: str, *, by: Member) -> None:
    with transaction.atomic():
        by.org.lock_row()
        app, slack_user_id = read_link_token(token, by)
        if app.accounts.filter(slack_user_id=slack_user_id).exclude(member=by).exists():
            raise ConflictError(
                f"The Slack user {slack_user_id} is linked to another member.", code="slack_account_taken"
            )
        SlackAccount.objects.update_or_create(member=by, defaults={"app": app, "slack_user_id": slack_user_id})
        record_event("member.slack_linked", subject=by, by=by, slack_user_id=slack_user_id)


def unlink_account(member: Member, *, by: Member) -> None:
    with transaction.atomic():
        if SlackAccount.objects.filter(member=member).delete()[0]:
            Preference.objects.filter(member=member).update(medium=Preference.Medium.MAIL)
            record_event("member.slack_unlinked", subject=member, by=by)


def _check_token_format(name: str, token: str, prefix: str) -> None:
    if not (token.startswith(prefix) and token.isascii() and token.replace("-", "").isalnum()):
        raise UserFacingError(
            f"{name} should start with {prefix} and have only letters, digits and hyphens.",
            code="invalid_slack_credentials",
        )
