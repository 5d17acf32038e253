"""The product's settings, with a temporary data directory."""

import atexit
import os
import shutil
import tempfile
from urllib.parse import urlsplit

os.environ["COUNTERSIGN_DATA_DIR"] = tempfile.mkdtemp(prefix="countersign-tests-")
atexit.register(shutil.rmtree, os.environ["COUNTERSIGN_DATA_DIR"], ignore_errors=True)
os.environ["COUNTERSIGN_SLACK_API_URL"] = "http://127.0.0.1:9/api/"  # no test may contact Slack

if os.environ.get("REDIS_URL"):
    # Each pytest-xdist process has two Redis databases: this one, and the next for the installs that it starts.
    _number = 2 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    os.environ["REDIS_URL"] = urlsplit(os.environ["REDIS_URL"])._replace(path=f"/{_number}").geturl()

from console.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
