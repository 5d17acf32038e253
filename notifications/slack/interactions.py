"""Button clicks, from either transport. The caller has already authenticated Slack as the sender."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from accounts.actions.tokens import is_sign_in_expired
from accounts.models import Member
from approvals.actions import approve_call, reject_call
from calls.models import Call, CallState
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.organization_urls import build_organization_url
from core.task_queue import enqueue_task
from notifications.backends.chat import escape_chat_text
from notifications.models import SlackAccount, SlackApp, SlackInteraction, SlackMessage
from notifications.outbox import build_slack_delivery
from notifications.slack.messages import compute_call_version, get_link_only_reason
from policies.snapshot import get_snapshot

MAX_CLICK_AGE = timedelta(minutes=5)  # equal to the lifetime of a signature
DECIDING_ACTIONS: dict[str, Callable[..., None]] = {"approve": approve_call, "reject": reject_call}


@dataclass(frozen=True)
class Click:
    team_id: str
    slack_user_id: str
    conversation_id: str
    message_timestamp: str
    clicked_at: float
    action_id: str
    call_id: UUID
    call_version: str


def parse_click(payload: Any) -> Click | None:
    """Return None for a payload that decides nothing, such as the one that Slack sends for a link button."""
    try:
        if payload["type"] != "block_actions" or payload["actions"][0]["action_id"] not in DECIDING_ACTIONS:
            return None
        action, container = payload["actions"][0], payload["container"]
        call_id, version = action["value"].split(":")
        identifiers = (payload["team"]["id"], payload["user"]["id"], container["channel_id"], container["message_ts"])
        if not all(identifier.replace(".", "").isalnum() for identifier in identifiers):
            raise ValueError("an identifier is not alphanumeric")
        return Click(*identifiers, float(action["action_ts"]), action["action_id"], UUID(call_id), version)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserFacingError(f"The payload is not a button click: {error!r}.", code="invalid_slack_payload") from error


def handle_interaction(app: SlackApp, payload: Any) -> None:
    """Apply a click, or queue a reply that says why not. It makes no request, as Slack waits only three seconds."""
    if (click := parse_click(payload)) is None:
        return
    _reject_replay(app, click)
    with transaction.atomic():
        try:  # inside the transaction, so that a call which the action finds expired stays expired
            _decide_call(app, click)
        except UserFacingError as error:
            text = escape_chat_text(str(error))
            enqueue_task("notifications.reply_in_slack", app.pk, click.conversation_id, click.slack_user_id, text)


def _reject_replay(app: SlackApp, click: Click) -> None:
    SlackInteraction.objects.filter(received_at__lt=timezone.now() - 3 * MAX_CLICK_AGE).delete()
    if not abs(time.time() - click.clicked_at) <= MAX_CLICK_AGE.total_seconds():
        raise ConflictError("The click's action_ts is more than five minutes from now.", code="slack_click_expired")
    digest = hashlib.sha256(repr((app.pk, click)).encode()).hexdigest()
    if not SlackInteraction.objects.get_or_create(digest=digest)[1]:
        raise ConflictError("This click has been processed already.", code="slack_click_replayed")


def _decide_call(app: SlackApp, click: Click) -> None:
    member = _get_linked_member(app, click)
    messages = SlackMessage.objects.filter(
        channel__org_id=app.org_id,
        call_id=click.call_id,
        conversation_id=click.conversation_id,
        timestamp=click.message_timestamp,
    )
    if (message := messages.select_related("channel").first()) is None:
        raise ConflictError(
            "Nothing was changed: this message is no longer connected to a call. Decide it in Countersign.",
            code="slack_message_unknown",
        )
    if click.action_id == "reject" and Call.objects.filter(pk=click.call_id, is_sampled=True).exists():
        app.org.lock_row()  # `reject_call` needs this lock, which comes before a call's
    call = Call.objects.select_for_update().get(pk=click.call_id)  # the lock keeps an edit from following the checks
    if call.state == CallState.HELD:
        reason = get_link_only_reason(get_snapshot(app.org_id), app, message.channel, call)
        is_outdated = click.call_version != compute_call_version(call)
        if reason or is_outdated:
            build_slack_delivery(message, "call.held").save()
        if is_outdated:
            raise ConflictError(
                "Nothing was changed: this call has changed since that button was shown. Read it again.",
                code="stale_revision",
            )
        if reason:
            raise ForbiddenError(
                f"Nothing was changed. Decide this call in Countersign, because {reason}: {call.link}",
                code="slack_decision_not_allowed",
            )
    DECIDING_ACTIONS[click.action_id](call, by=member, revision=call.revision)


def _get_linked_member(app: SlackApp, click: Click) -> Member:
    accounts = SlackAccount.objects.filter(app=app, slack_user_id=click.slack_user_id)
    account = accounts.select_related("member__user").first() if click.team_id == app.team_id else None
    if account is None:
        url = build_organization_url(app.org.slug, reverse("notification_preferences"))
        raise ForbiddenError(
            f"Nothing was changed: your Slack account is not linked. Link it at {url} and click again.",
            code="slack_account_not_linked",
        )
    member = account.member
    if member.user is None or not member.user.get_memberships().filter(pk=member.pk).exists():
        raise ForbiddenError("Nothing was changed: your membership is suspended.", code="member_inactive")
    if is_sign_in_expired(member.user):
        raise ForbiddenError("Nothing was changed: sign in to Countersign again first.", code="sign_in_expired")
    member.route = "slack"
    return member
