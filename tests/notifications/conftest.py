import email.policy

import pytest
from aiosmtpd.controller import Controller

from harness.servers import find_free_port
from tests.approvals.conftest import bank, firm  # noqa: F401


@pytest.fixture
def inbox(settings):
    """The messages that a real SMTP server on loopback has received."""
    received = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            received.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    server = Controller(Handler(), hostname="127.0.0.1", port=find_free_port(), ready_timeout=30)
    server.start()
    settings.MAIL_IS_SET, settings.EMAIL_BACKEND = True, "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", server.port
    yield received
    server.stop()
