"""Inspect this host's cron installation."""

import os
import subprocess
from pathlib import Path

from countersign_client.scan.report import ScanError


def get_host_timezone(etc_directory: Path = Path("/etc")) -> str:
    """Return the system time zone. TZ is not consulted, since the daemon does not share this process's environment."""
    localtime, timezone_file = etc_directory / "localtime", etc_directory / "timezone"
    if localtime.is_symlink() and "zoneinfo/" in (target := str(localtime.readlink())):
        return target.rpartition("zoneinfo/")[2].removeprefix("posix/")
    if not localtime.exists():
        return "UTC"
    if timezone_file.is_file():
        return timezone_file.read_text().strip()
    raise ScanError(f"cannot determine the time zone from {localtime}; pass --timezone")


def detect_daemon() -> str:
    """Debian's daemon is named cron and cronie's is named crond."""
    if Path("/usr/sbin/crond").exists() or Path("/usr/bin/crond").exists():
        return "cronie"
    return "debian" if Path("/etc/debian_version").exists() else "cronie"


def read_user_crontab(user: str | None) -> bytes:
    command = ["crontab", "-l", *(["-u", user] if user else [])]
    try:
        process = subprocess.run(command, capture_output=True, timeout=30, env=os.environ | {"LC_ALL": "C"})
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ScanError(f"cannot run crontab -l: {error}") from error
    if process.returncode and b"no crontab for" not in process.stderr:
        raise ScanError(f"crontab -l failed: {process.stderr.decode(errors='replace').strip()}")
    return process.stdout
