"""Redaction of secret field values that a prompt, a model or a tool repeats in displayed text."""

import json
import re
from collections.abc import Iterable

from catalog.schemas import SECRET_PLACEHOLDER
from runs.models import Entry

MIN_SECRET_LENGTH = 4  # shorter values occur in ordinary text, where redaction would reveal them


class SecretRedactor:
    """Replaces each secret recorded in `entries`, in plain or JSON-escaped form, with `SECRET_PLACEHOLDER`."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        encodings = {
            encoding
            for entry in entries
            for secret in entry.body.get("secrets", ())
            if len(secret) >= MIN_SECRET_LENGTH
            for encoding in (secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1])
        }
        self.pattern = "|".join(map(re.escape, sorted(encodings, key=len, reverse=True)))

    def __call__(self, text: str) -> str:
        return re.sub(self.pattern, SECRET_PLACEHOLDER, text) if self.pattern else text
