"""Model fields and value helpers that several apps share."""

import json
import secrets
import time
from typing import Any
from uuid import UUID

from django.db import models

from core.crypto import get_cipher


def generate_uuid7() -> UUID:
    """Return a version 7 UUID (RFC 9562, with sub-millisecond bits), which is unguessable and sorts by time."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction = nanoseconds * 4096 // 1_000_000
    return UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | secrets.randbits(62))


def sanitize_text(text: str, limit: int = 2000) -> str:
    """Truncate `text` to `limit` characters, and replace the NULs and lone surrogates that databases reject."""
    return text[:limit].replace("\0", "\ufffd").encode(errors="replace").decode()


class JSONTextField(models.Field[Any, Any]):
    """JSON stored as text, because `jsonb` reorders keys, normalizes numbers and rejects NUL."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def from_db_value(self, value: str | None, expression: object, connection: object) -> Any:
        return None if value is None else json.loads(value)

    def value_to_string(self, obj: models.Model) -> Any:
        return self.value_from_object(obj)


class EncryptedField(JSONTextField):
    """A JSON value that is encrypted at rest. Reading it without its key raises `InvalidToken`."""

    def get_prep_value(self, value: Any) -> str | None:
        text = super().get_prep_value(value)
        return text and get_cipher().encrypt(text.encode()).decode()

    def from_db_value(self, value: str | None, expression: object, connection: object) -> Any:
        return super().from_db_value(value and get_cipher().decrypt(value).decode(), expression, connection)
