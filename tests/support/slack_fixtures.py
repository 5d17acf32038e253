"""Fixtures and helpers that connect an organization to the loopback Slack server."""

import re
from datetime import timedelta
from urllib.parse import urlsplit

import httpx2
import pytest
import time_machine
from django.utils import timezone

from calls.models import Call
from catalog.models import Tool
from core.exceptions import UserFacingError
from harness.organization import Org
from notifications.delivery import deliver_batch, dispatch_deliveries
from notifications.models import Channel, Delivery, SlackAccount, SlackApp, SlackMessage
from notifications.outbox import create_deliveries
from notifications.slack import interactions
from notifications.slack.socket_mode import close_connections
from tests.support.slack import BOT_TOKEN, SIGNING_SECRET, TEAM_ID, SlackServer, get_user_id


@pytest.fixture
def slack(settings, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"):  # slack-sdk would use them for loopback
        monkeypatch.delenv(name, raising=False)
    with SlackServer().serve() as server:
        settings.SLACK_API_URL = server.api_url
        yield server
        close_connections()


def send_due_deliveries(after=timedelta(seconds=11)):
    """Create deliveries, and send those that are due `after` from now."""
    create_deliveries()
    with time_machine.travel(timezone.now() + after):
        dispatch_deliveries()
        for batch in set(Delivery.objects.exclude(batch=None).values_list("batch", flat=True)):
            deliver_batch(batch)


def request_link_path(org, slack, who):
    """Ask for a link on the member's page, and return the path that the direct message has."""
    org.pages(who).post("/account/slack/request/")
    url = urlsplit(slack.get_messages(get_user_id(who))[-1].text.split()[-1])
    return f"{url.path}?{url.query}"


def link_account(org, slack, who):
    assert org.pages(who).post(request_link_path(org, slack, who)).status_code == 302
    assert SlackAccount.objects.filter(member=org.member(who)).exists()


def get_interactions_url(org):
    return f"{org.site}/slack/{org.file['org']}/interactions/"


@pytest.fixture(params=["rest", "slack"])
def decision_route(request, monkeypatch, site):
    """Run a test twice. The second time, each approval or rejection through `Org.api` is a signed click in Slack.

    The response has the status and error of the action's refusal, or else the call. A click that Slack's own checks
    refuse fails the test, so that a 403 always comes from the question who may decide.
    """
    if request.param == "rest":
        yield request.param
        return
    server, errors, clicks = request.getfixturevalue("slack"), [], []
    create_client, decide_call = Org.api, interactions._decide_call

    def record_refusal(app, click):
        clicks.append(click)
        try:
            decide_call(app, click)
        except UserFacingError as error:
            errors.append(error)
            raise

    def click_button(member, call_id, action_id):
        call = Call.objects.select_related("org").get(pk=call_id)
        with call.org.change_atomically():  # a tool with a review context has no buttons
            tool = Tool.objects.get(org=call.org, code=call.tool)
            tool.override_metadata |= {"review_context": None}
            tool.save()
        credentials = {"team_id": TEAM_ID, "bot_token": BOT_TOKEN, "signing_secret": SIGNING_SECRET}
        app, _ = SlackApp.objects.get_or_create(org=call.org, allow_decisions=True, defaults=credentials)
        options = {"kind": "slack", "url": "", "slack_channel": "CFINANCE", "events": ["call.held"]}
        Channel.objects.get_or_create(org=call.org, name="finance", show_arguments=True, defaults=options)
        who = f"{member.pk}"
        if member.org == call.org:
            SlackAccount.objects.get_or_create(app=app, member=member, slack_user_id=get_user_id(who))
        send_due_deliveries(timedelta(0))
        timestamp = SlackMessage.objects.get(call=call_id).timestamp
        [message] = (message for message in server.messages if message.ts == timestamp)
        version = max(index for index in range(len(message.versions)) if action_id in message.get_buttons(index))
        errors.clear()
        payload = server.build_click(message, action_id, who, version)
        server.post_interaction(f"{site}/slack/{call.org.slug}/interactions/", payload).raise_for_status()
        assert member.org != call.org or not any(error.code.startswith("slack_") for error in errors), errors
        return errors[0] if errors else None

    def create_slack_client(org, who):
        client = create_client(org, who)
        post = client.post

        def post_or_click(path, **options):
            match = re.fullmatch(r"approvals/([^/]+)/(approve|reject)", path)
            if not match or options:
                return post(path, **options)
            if error := click_button(org.member(who), *match.groups()):
                body = {"error": {"code": error.code, "reason": error.code, "message": str(error)}}
                return httpx2.Response(error.status, json=body, request=client.build_request("POST", path))
            return client.get(f"calls/{match[1]}")

        client.post = post_or_click
        return client

    monkeypatch.setattr(interactions, "_decide_call", record_refusal)
    monkeypatch.setattr(Org, "api", create_slack_client)
    yield request.param
    assert clicks, "the test decided nothing through Slack"
