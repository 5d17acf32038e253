"""Driving the scheduler from the host's cron, through django-crontab."""

import environ

from console.settings.base import PACKAGE_DIR

CRONJOBS = [("* * * * *", "django.core.management.call_command", ["tick"])]
CRONTAB_EXECUTABLE: str = environ.Env().str("COUNTERSIGN_CRONTAB", "crontab")
# django-crontab wants an entry point that exists. The line that `crontab add` writes reaches it through a script.
CRONTAB_DJANGO_MANAGE_PATH = str(PACKAGE_DIR / "cli.py")
