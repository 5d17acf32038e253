import json
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone
from standardwebhooks import Webhook
from starlette.requests import Request
from starlette.responses import Response

from accounts.models import User
from calls.models import Call
from harness.concurrency import run_concurrently, wait_until
from harness.servers import serve_asgi
from notifications.backends.chat import format_chat_message
from notifications.backends.mail import format_mail
from notifications.delivery import deliver_batch, dispatch_deliveries
from notifications.models import Delivery
from notifications.outbox import create_deliveries
from notifications.tasks import process_audit_events
from tests.support.slack_fixtures import send_due_deliveries

pytestmark = pytest.mark.both_databases

SECRET_TEXT = "my card is 4111"


class Receiver:
    def __init__(self):
        self.requests, self.status, self.headers = [], 200, {}

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            self.requests.append((await request.body(), dict(request.headers)))
            await Response(status_code=self.status, headers=self.headers)(scope, receive, send)


@pytest.fixture
def receiver():
    app = Receiver()
    with serve_asgi(app) as app.url:
        yield app


def add_channel(acme, receiver, kind, *events, as_operator=True, **settings):
    create_deliveries()
    User.objects.filter(email="admin@example.com").update(is_superuser=as_operator)
    body = {"name": kind, "kind": kind, "url": receiver.url, "events": events, **settings}
    return acme.api("admin").post("channels", json=body).raise_for_status().json()


def request_write(acme, number=0):
    return acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body=f"{SECRET_TEXT} {number}")


def test_a_burst_is_one_mail_for_each_decider_with_links_and_no_values(acme, inbox):
    ids = [request_write(acme, number) for number in range(3)]

    send_due_deliveries()

    assert sorted(message["To"] for message in inbox) == ["reviewer@example.com", "second@example.com"]
    body = inbox[0].get_content()
    assert all(f"{acme.site}/o/acme/calls/{call_id}/" in body for call_id in ids)
    assert SECRET_TEXT not in body
    assert acme.pages("reviewer").get(f"/o/acme/calls/{ids[0]}/").status_code == 200
    assert Call.objects.filter(state="held").count() == 3


def test_the_requester_hears_of_a_rejection_and_nobody_of_a_call_that_no_longer_waits(acme, inbox):
    acme.api("reviewer").post(
        f"approvals/{request_write(acme)}/reject", json={"reason": SECRET_TEXT}
    ).raise_for_status()

    send_due_deliveries()

    [message] = inbox
    assert (message["To"], "was rejected" in message["Subject"]) == ("support@example.com", True)
    assert SECRET_TEXT not in message.get_content()


def test_a_worker_sends_a_webhook_that_the_standard_library_verifies(acme, receiver, worker):
    secret = add_channel(acme, receiver, "webhook", "call.*")["secret"]
    call_id = request_write(acme)

    assert run_concurrently(process_audit_events, process_audit_events) == [None, None]

    wait_until(lambda: Delivery.objects.get().state == "delivered")
    [(body, headers)] = receiver.requests
    payload = Webhook(secret).verify(body, headers)
    assert (payload["type"], payload["data"]["subject"]["id"]) == ("call.held", call_id)
    assert SECRET_TEXT.encode() not in body


def test_a_failed_webhook_is_tried_again_and_resent_under_the_same_id(acme, receiver):
    add_channel(acme, receiver, "webhook", "call.held")
    request_write(acme)
    receiver.status = 503
    send_due_deliveries()
    [logged] = acme.api("admin").get("deliveries").json()["items"]
    assert (logged["state"], "HTTP 503" in logged["detail"]) == ("queued", True)

    receiver.status = 204
    send_due_deliveries(timedelta(minutes=1))
    acme.api("admin").post(f"deliveries/{logged['id']}/resend").raise_for_status()
    send_due_deliveries()

    assert len(receiver.requests) == 3
    assert len({headers["webhook-id"] for _, headers in receiver.requests}) == 1
    assert Delivery.objects.get().state == "delivered"


def test_a_batch_whose_worker_died_is_sent_when_its_lease_ends(acme, receiver):
    add_channel(acme, receiver, "webhook", "call.held")
    request_write(acme)
    create_deliveries()
    dispatch_deliveries()
    lost = Delivery.objects.get().batch

    with time_machine.travel(timezone.now() + timedelta(minutes=3)):
        dispatch_deliveries()
    deliver_batch(lost)
    assert receiver.requests == []

    deliver_batch(Delivery.objects.get().batch)
    assert len(receiver.requests) == 1


def test_only_the_hosts_operator_can_aim_a_channel_at_a_private_address(acme, receiver):
    add_channel(acme, receiver, "chat", as_operator=False)
    request_write(acme)

    send_due_deliveries()

    assert receiver.requests == []
    assert "private address" in Delivery.objects.get().detail


def test_chat_gets_a_burst_as_one_message(acme, receiver):
    add_channel(acme, receiver, "chat")
    ids = [request_write(acme, number) for number in range(2)]

    send_due_deliveries()

    [(body, _)] = receiver.requests
    assert all(call_id in json.loads(body)["text"] for call_id in ids)


def test_hostile_text_stays_text_in_chat_and_mail():
    hostile = "<!channel> @here <https://evil.example|click>\r\nBcc: x@example.com ``` [a](b)"
    deliveries = [Delivery(action="call.held", body=hostile), Delivery(action="run.output", body=f"Ran.\n{hostile}")]

    text = format_chat_message(deliveries)["text"]
    subject, _ = format_mail(hostile, deliveries[:1])

    assert not any(live in text for live in ("<", "@here"))
    assert text.count("`") == 2 + 2 + 6
    assert subject.splitlines() == [subject]
