from tests.support.mail import mail, mailbox  # noqa: F401
