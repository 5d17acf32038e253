"""Reader of crontabs, for Debian's cron and cronie."""

import re

from countersign_client.scan.expressions import CRON, normalize_expression
from countersign_client.scan.report import (
    ScanError,
    ScanResult,
    ScheduleEntry,
    find_comment_codes,
    find_wrapper_codes,
    validate_timezone,
)

VARIABLE_PATTERN = re.compile(r"""["']?([^\s="']+)["']?\s*=\s*(.*)""")


def read_crontab(text: str, filename: str, *, is_system: bool, daemon: str, timezone: str) -> ScanResult:
    """Read `text` as `daemon` does. `timezone` is the daemon's own; a TZ variable affects only the commands."""
    result = ScanResult()
    lines = [line.strip() for line in text.split("\n")]
    is_ignored = daemon == "debian" and bool(lines[-1]) and not lines[-1].startswith("#")
    if is_ignored:
        result.warnings.append(
            f"{filename}:{len(lines)}: Debian's cron ignores a crontab without a final newline; reported as suspended"
        )
    cron_timezone = ""
    for index, line in enumerate(lines):
        location = f"{filename}:{index + 1}"
        if "\r" in line:
            result.errors.append(f"{location}: the line contains a carriage return; cron needs LF line endings")
            continue
        if not line or line.startswith("#"):
            continue
        if variable := VARIABLE_PATTERN.fullmatch(line):
            if variable[1] == "CRON_TZ" and daemon == "cronie":
                cron_timezone = variable[2].strip("\"'")
            elif variable[1] == "CRON_TZ":
                result.warnings.append(f"{location}: Debian's cron ignores CRON_TZ; entries fire in {timezone}")
            continue
        with result.collect_error(location):
            # A leading "-" turns off cronie's logging.
            expression, command = _split_entry(line.removeprefix("-") if daemon == "cronie" else line, is_system)
            if expression == "@reboot":
                continue
            schedule = normalize_expression(expression, CRON)
            comment = lines[index - 1] if index and re.match(r"#\s*countersign:", lines[index - 1], re.I) else ""
            codes = find_comment_codes(command) or find_comment_codes(comment) or find_wrapper_codes(command)
            if not codes:
                result.warnings.append(
                    f"{location}: skipped: no 'countersign-client run CODE' or '# countersign: CODE'"
                )
            for code in codes:
                entry_timezone = validate_timezone(cron_timezone or timezone)
                result.entries.append(ScheduleEntry(code, schedule, entry_timezone, is_ignored, location, expression))
    if result.errors and daemon == "debian":
        result.warnings.append(f"{filename}: Debian's cron runs no entry of a crontab in which it finds a syntax error")
    return result


def _split_entry(line: str, is_system: bool) -> tuple[str, str]:
    """Return the schedule expression and the command."""
    field_count = 1 if line.startswith("@") else 5
    command_index = field_count + is_system
    parts = line.split(maxsplit=command_index)
    if len(parts) <= command_index:
        raise ScanError(f"expected a schedule{', a user' if is_system else ''} and a command")
    if parts[field_count] in ("*", "?"):
        raise ScanError("the schedule has more than 5 fields")
    return " ".join(parts[:field_count]), parts[command_index]
