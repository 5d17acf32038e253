"""Cryptographic keys, each derived for one purpose from `SECRET_KEY` and `SECRET_KEY_FALLBACKS`."""

import hmac
from functools import cache

from cryptography.fernet import Fernet, MultiFernet
from django.conf import settings
from jwt.utils import base64url_encode


@cache
def derive_keys(purpose: str) -> tuple[bytes, ...]:
    """Return a 32-byte key for `purpose` from each secret key, newest first."""
    secrets = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    return tuple(hmac.digest(str(secret).encode(), purpose.encode(), "sha256") for secret in secrets)


def compute_keyed_digest(purpose: str, text: str) -> str:
    """Return the HMAC of `text` under the newest key for `purpose`."""
    return compute_keyed_digests(purpose, text)[0]


def compute_keyed_digests(purpose: str, text: str) -> list[str]:
    """Return the HMAC of `text` under each key, newest first, so that a lookup still matches after a key rotation."""
    return [hmac.digest(key, text.encode(), "sha256").hex() for key in derive_keys(purpose)]


@cache
def get_cipher() -> MultiFernet:
    return MultiFernet(Fernet(base64url_encode(key) + b"=") for key in derive_keys("encryption"))
