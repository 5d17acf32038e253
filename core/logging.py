"""Log formatters. They log an exception's type and frames but not its message, which may contain secrets."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

EXTRA_FIELDS = ("call", "org", "tool", "state")


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatException(self, ei: Any) -> str:
        error = ei[1]
        return "".join(traceback.format_tb(ei[2])) + f"{type(error).__module__}.{type(error).__qualname__}"


class JSONFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: str(getattr(record, name)) for name in EXTRA_FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
