"""The result of reading a source, and the conventions that link an entry to an external schedule's code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from zoneinfo import available_timezones

CODE_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
COMMENT_PATTERN = re.compile(r"(?:^|\s)#\s*countersign:\s*(\S+)\s*$", re.IGNORECASE)
WRAPPER_PATTERN = re.compile(
    r"""countersign[-_]client["']?\s+run\s+(?:--[a-z-]+[=\s]+(?:"[^"]*"|'[^']*'|[^\s"']+)\s+)*(\S+)"""
)


class ScanError(Exception):
    """An input cannot be read. The message is printed locally and never sent."""


@dataclass(frozen=True)
class ScheduleEntry:
    code: str
    schedule: str
    timezone: str
    suspended: bool
    location: str
    expression: str


@dataclass
class ScanResult:
    entries: list[ScheduleEntry] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def collect_error(self, location: str) -> Iterator[None]:
        """Record a `ScanError` at `location`, so that the caller continues with the next entry."""
        try:
            yield
        except ScanError as error:
            self.errors.append(f"{location}: {error}")


def validate_code(code: object) -> str:
    if not isinstance(code, str) or not CODE_PATTERN.fullmatch(code):
        raise ScanError("the external schedule's code must be a literal of letters, digits, '_', '.' and '-'")
    return code


def validate_timezone(name: object) -> str:
    if not isinstance(name, str) or name not in _get_timezone_names():
        raise ScanError(f"{name!r} is not an IANA time zone, such as Europe/Berlin")
    return name


@cache
def _get_timezone_names() -> set[str]:
    return available_timezones() - {"localtime"}


def find_comment_codes(line: str) -> list[str]:
    return [validate_code(code) for code in COMMENT_PATTERN.findall(line)]


def find_wrapper_codes(script: str) -> list[str]:
    """Return each CODE of `countersign-client run CODE` in a shell script."""
    script = re.sub(r"(?m)^[ \t]*#.*", "", script).replace("\\\n", " ")
    return list(dict.fromkeys(validate_code(code.strip("\"'")) for code in WRAPPER_PATTERN.findall(script)))
