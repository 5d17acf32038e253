"""Tool-use ids for a client whose events have none. A file passes the id from the first event to the second."""

import hashlib
import json
import os
import time
from contextlib import suppress

MAX_AGE_SECONDS = 86_400


def save_tool_use_id(tool_use_id: str, *identity: object) -> None:
    directory = _get_directory()
    os.makedirs(directory, mode=0o700, exist_ok=True)
    for name in os.listdir(directory):  # a call that the user declined has no second event
        with suppress(FileNotFoundError):
            if os.path.getmtime(path := os.path.join(directory, name)) < time.time() - MAX_AGE_SECONDS:
                os.remove(path)
    with open(os.path.join(directory, _compute_prefix(identity) + tool_use_id), "w"):
        pass


def pop_tool_use_id(*identity: object) -> str | None:
    """Remove and return the newest id that was saved for `identity`."""
    directory, prefix = _get_directory(), _compute_prefix(identity)
    for name in sorted(os.listdir(directory) if os.path.isdir(directory) else (), reverse=True):
        if name.startswith(prefix):
            with suppress(FileNotFoundError):  # a concurrent hook took it
                os.remove(os.path.join(directory, name))
                return name.removeprefix(prefix)
    return None


def _get_directory() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "countersign", "tool-uses")


def _compute_prefix(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest() + "-"
