"""Files in the data directory, other than the embedded database."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KEYS_FILE = "secret-keys"
URL_FILE = "url"


@contextmanager
def lock_data_directory(data_directory: Path) -> Iterator[None]:
    """Create `data_directory` if it is missing, and hold an exclusive inter-process lock on it."""
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (data_directory / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def load_secret_keys(data_directory: Path) -> list[str]:
    """Return the secret keys, newest first. Generate one if the key file is missing or empty."""
    path = data_directory / KEYS_FILE
    if not path.exists() or not path.stat().st_size:
        with lock_data_directory(data_directory):
            path.touch(mode=0o600)
            if not path.stat().st_size:
                path.write_text(secrets.token_urlsafe(48) + "\n")
    return path.read_text().split()


def read_last_url(data_directory: Path) -> str:
    """Return the URL on which `serve` last listened, so that other commands print the same URL."""
    path = data_directory / URL_FILE
    return path.read_text() if path.exists() else "http://127.0.0.1:8000"
