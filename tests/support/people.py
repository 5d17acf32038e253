"""Account flows driven through the pages: passwords, invitations, authenticator codes and mail."""

import base64
import email.policy
import re
import time

import pytest
from aiosmtpd.controller import Controller
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from django.test import Client

from accounts.models import User
from harness.servers import find_free_port

PASSWORD = "correct horse battery"


def set_password(who, password=PASSWORD):
    user = User.objects.get(email=f"{who}@example.com")
    user.set_password(password)
    user.save()


def sign_in(who, password=PASSWORD, **defaults):
    """Submit the sign-in form and return the client. Its `answer` attribute is the final response."""
    client = Client(**defaults)
    client.answer = client.post("/accounts/login/", {"login": f"{who}@example.com", "password": password}, follow=True)
    return client


def get_organization_slugs(client):
    """Return the slugs of the organizations that `client` is signed in to."""
    response = client.get("/account/", follow=True)
    return {member.org.slug for member in getattr(response.wsgi_request, "memberships", [])}


def follow_invitation(link, password=PASSWORD, client=None):
    """Submit the invitation form at `link` and return the client. Its `answer` attribute is the final response."""
    client = client or Client()
    client.answer = client.post(link, {"password": password}, follow=True)
    return client


def generate_totp_code(key):
    return TOTP(base64.b32decode(key), 6, SHA1(), 30).generate(int(time.time())).decode()


def add_second_factor(client):
    """Set up an authenticator app, and return the recovery codes."""
    key = re.search(r'id="key">(\w+)', client.get("/accounts/2fa/on/").text)[1]
    html = client.post("/accounts/2fa/on/", {"code": generate_totp_code(key)}, follow=True).text
    return re.search(r'id="codes">([^<]+)', html)[1].split()


class Mailbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def link(self):
        return re.search(r"http\S+", self[-1].get_content())[0]


@pytest.fixture
def mailbox(settings):
    """The messages that an SMTP server on loopback has received."""
    server = Controller(received := Mailbox(), hostname="127.0.0.1", port=find_free_port(), ready_timeout=60)
    server.start()
    settings.MAIL_IS_SET = True
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", server.port
    yield received
    server.stop()
