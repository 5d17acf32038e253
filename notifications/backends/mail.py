"""Plain-text mail to a member."""

import smtplib
from collections.abc import Sequence
from datetime import timedelta

from django.core.mail import EmailMessage
from django.db import connection

from core.exceptions import UserFacingError
from notifications.backends.base import Backend
from notifications.formatting import collapse_whitespace, format_overflow
from notifications.models import Delivery

MAX_SUBJECT_CHARS = 200
MAX_MAILED_DELIVERIES = 100


class MailBackend(Backend):
    min_interval = timedelta(minutes=5)

    def send_message(self, deliveries: Sequence[Delivery]) -> None:
        member = deliveries[0].member
        assert member is not None
        subject, body = format_mail(deliveries[0].org.name, deliveries)
        message = EmailMessage(subject, body, to=[member.name], headers={"Auto-Submitted": "auto-generated"})
        connection.close()  # threads that wait for a slow mail server must not exhaust the database connection pool
        try:
            message.send()
        except (smtplib.SMTPException, OSError, ValueError) as error:
            raise UserFacingError(f"The mail server did not accept the message: {error}", code="mail_failed") from error


def format_mail(org_name: str, deliveries: Sequence[Delivery]) -> tuple[str, str]:
    """Return the subject and the body."""
    summary = deliveries[0].body if len(deliveries) == 1 else f"{len(deliveries)} notifications"
    subject = collapse_whitespace(f"[{org_name}] {summary}")[:MAX_SUBJECT_CHARS]
    listed = deliveries[:MAX_MAILED_DELIVERIES]
    paragraphs = [f"{collapse_whitespace(delivery.body)}\n{delivery.link}" for delivery in listed]
    return subject, "\n\n".join([*paragraphs, *format_overflow(deliveries, MAX_MAILED_DELIVERIES)]) + "\n"
