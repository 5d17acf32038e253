"""The `scan` command: read each source and send one report for it."""

import codecs
import json
import os
import pwd
import re
import signal
import socket
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from countersign_client.http_client import RequestError, request_api
from countersign_client.scan.crontab import read_crontab
from countersign_client.scan.github_actions import read_workflow
from countersign_client.scan.host import detect_daemon, get_host_timezone, read_user_crontab
from countersign_client.scan.kubernetes import read_cronjobs
from countersign_client.scan.report import ScanError, ScanResult, validate_timezone

SCHEDULERS = {"crontab": "cron", "kubernetes": "kubernetes", "github-actions": "github_actions"}
MAX_INPUT_BYTES = 32 * 1024 * 1024
REQUEST_TIMEOUT_SECONDS = 30


def run_scan(options: Namespace) -> int:
    """Return 0 if every report was complete and sent, 1 if not, and 2 if `options` are invalid."""
    try:
        _resolve_options(options)
    except ScanError as error:
        print(f"countersign-client: {error}", file=sys.stderr)
        return 2
    if options.dry_run:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Exit without a traceback when piped to head.
    exit_status = 0
    for path in options.paths or [None]:
        source, result = _build_source_name(path, options), _scan_source(path, options)
        report = {
            "source": source,
            "scheduler": SCHEDULERS[options.scheduler],
            "complete": not result.errors,
            "entries": [asdict(entry) for entry in result.entries],
        }
        if options.dry_run:
            print(json.dumps(report, indent=2))
        else:
            try:
                request_api("POST", "external-schedules/scans", report, timeout=REQUEST_TIMEOUT_SECONDS)
                print(f"{source}: report sent (entries: {len(result.entries)})")
            except RequestError as error:
                result.errors.append(f"{source}: report not sent: {error}")
        for level, messages in (("error", result.errors), ("warning", result.warnings)):
            for message in messages:
                print(f"{level}: {message}", file=sys.stderr)
        if result.errors:
            exit_status = 1
    return exit_status


def _resolve_options(options: Namespace) -> None:
    if options.source and len(options.paths) > 1:
        raise ScanError("--source names one input; pass one PATH, which can be a directory")
    if "-" in options.paths and not options.source:
        raise ScanError("standard input needs --source, a name that is the same on every scan")
    if options.scheduler == "github-actions":
        options.paths = options.paths or [".github/workflows"]
        return
    if options.scheduler == "crontab":
        if options.user and options.paths:
            raise ScanError("pass --user or PATH, not both")
        options.daemon = options.daemon or detect_daemon()
    options.timezone = validate_timezone(options.timezone or get_host_timezone())


def _build_source_name(path: str | None, options: Namespace) -> str:
    prefix = options.scheduler.replace("-", "_")
    if options.source:
        return f"{prefix}:{options.source}"
    if path is None:
        return f"{prefix}:{socket.gethostname()}:{_get_username(options)}"
    if repository := os.environ.get("GITHUB_REPOSITORY"):  # A runner's hostname changes on every run.
        return f"{prefix}:{repository}:{os.path.relpath(path, os.environ.get('GITHUB_WORKSPACE'))}"
    return f"{prefix}:{socket.gethostname()}:{os.path.normpath(Path(path).absolute())}"


def _get_username(options: Namespace) -> str:
    try:
        return str(options.user or pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        return str(os.getuid())


def _scan_source(path: str | None, options: Namespace) -> ScanResult:
    result = ScanResult()
    if path is None:
        filename = f"crontab of {_get_username(options)}"
        with result.collect_error(filename):
            return _parse_content(read_user_crontab(options.user), filename, options)
        return result
    filenames = []
    with result.collect_error(path):
        filenames = _list_files(Path(path), options) if os.path.isdir(path) else [path]  # noqa: PTH112 (never raises)
    for filename in filenames:
        with result.collect_error(filename):
            content = _read_file(filename)
            # The output of a failed export must not report every entry as removed. An empty crontab file is valid.
            if not content.strip() and filename == path and (path == "-" or options.scheduler != "crontab"):
                raise ScanError("the input is empty")
            file_result = _parse_content(content, "stdin" if filename == "-" else filename, options)
            result.entries += file_result.entries
            result.errors += file_result.errors
            result.warnings += file_result.warnings
    return result


def _list_files(directory: Path, options: Namespace) -> list[str]:
    """Return the files of `directory` that the scheduler loads."""
    if options.scheduler == "crontab":
        is_debian = options.daemon == "debian"
        pattern = r"[A-Za-z0-9_-]+" if is_debian else r"[^.#].*(?<!~)(?<!\.rpmsave)(?<!\.rpmorig)(?<!\.rpmnew)"
    else:
        pattern = r".*\.(ya?ml|json)" if options.scheduler == "kubernetes" else r".*\.ya?ml"
    filenames = []
    try:
        for path in sorted(directory.iterdir()):
            if not path.is_dir():
                filenames += [str(path)] if re.fullmatch(pattern, path.name) else []
            elif options.scheduler == "kubernetes" and not path.is_symlink() and not path.name.startswith("."):
                filenames += _list_files(path, options)
    except OSError as error:
        raise ScanError(f"cannot list {error.filename}: {error.strerror}") from error
    return filenames


def _read_file(filename: str) -> bytes:
    try:
        with sys.stdin.buffer if filename == "-" else Path(filename).open("rb") as file:
            content = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise ScanError(f"cannot read the file: {error.strerror}") from error
    if len(content) > MAX_INPUT_BYTES:
        raise ScanError(f"the input exceeds {MAX_INPUT_BYTES} bytes")
    return content


def _parse_content(content: bytes, filename: str, options: Namespace) -> ScanResult:
    if options.scheduler == "crontab":
        # cron reads bytes, so a byte order mark is a syntax error and any encoding is valid in a comment.
        path = Path(filename).absolute()
        is_system_path = path.parent.name == "cron.d" or path.parts[-2:] == ("etc", "crontab")
        is_system = options.format == "system" if options.format else is_system_path
        text = content.decode(errors="replace")
        return read_crontab(text, filename, is_system=is_system, daemon=options.daemon, timezone=options.timezone)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's redirection writes it.
    text = re.sub(r"\r\n?", "\n", content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace"))
    if options.scheduler == "kubernetes":
        return read_cronjobs(text, filename, timezone=options.timezone)
    return read_workflow(text, filename)
