"""The entry point of `countersign` and `manage.py`. Installed crontab scripts import `main` by this path."""

import atexit
import io
import os
import shutil
import sys
import tempfile

from django.core.management import execute_from_command_line


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
    if isinstance(sys.stdout, io.TextIOWrapper):  # an export is read back as UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.argv[1:2] == ["demo"]:
        _isolate_demo()
    execute_from_command_line()


def _isolate_demo() -> None:
    """Point the environment at a temporary data directory. This must run before the settings are loaded."""
    for name in list(os.environ):
        if name.startswith("COUNTERSIGN_") or name in ("DATABASE_URL", "REDIS_URL"):
            del os.environ[name]
    data_directory = os.environ["COUNTERSIGN_DATA_DIR"] = tempfile.mkdtemp(prefix="countersign-demo-")
    os.environ["no_proxy"] = "127.0.0.1"
    atexit.register(shutil.rmtree, data_directory, ignore_errors=True)
